"""This module runs a local deployment for as long as a command needs it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from rich.console import Console

from disagg_cli.local.deployment import TURN_SECONDS, LocalDeployment
from disagg_cli.terminal import show_event
from disagg_core.spec import DisaggDeployment


class DeploymentFailed(Exception):
    pass


@contextlib.asynccontextmanager
async def supervised(
    manifest: DisaggDeployment, log: int, console: Console
) -> AsyncIterator[LocalDeployment]:
    """Yields the deployment once it is Ready. A failure raises DeploymentFailed in an exception group."""

    async def supervise() -> None:
        while not deployment.status.finished:
            for event in deployment.turn():
                if event.warning and deployment.status.phase == "Pending":
                    show_event(console, event)
            await asyncio.sleep(TURN_SECONDS)
        raise DeploymentFailed(deployment.status.condition and deployment.status.condition.message)

    async with LocalDeployment(manifest, 0, log).running() as deployment, asyncio.TaskGroup() as tasks:
        console.print(f"Starting {', '.join(worker.name for worker in deployment.workers)}.")
        supervising = tasks.create_task(supervise())
        await until_whole(deployment)
        yield deployment
        supervising.cancel()


async def until_whole(deployment: LocalDeployment) -> None:
    await asyncio.sleep(3 * TURN_SECONDS)  # The phase may be stale until the next probe.
    while deployment.status.phase != "Ready":
        await asyncio.sleep(TURN_SECONDS)


def first_cause(error: BaseException) -> BaseException:
    return first_cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
