"""A worker of several pods runs as a process for each. They connect as pods would, but on loopback."""

import asyncio
import dataclasses
import signal

import aiohttp

from disagg_cli.local.launcher import Launcher
from disagg_cli.local.ports import HOST
from disagg_cli.local.slot import Slot
from disagg_core.settings import WorkerSettings
from disagg_core.supervision.groups import as_one
from disagg_core.supervision.observation import Replica

_POLL_SECONDS = 0.1


class Group(Slot):
    """The slot itself is the first pod. The followers have no port, since the front watches them."""

    def __init__(self, settings: WorkerSettings, launcher: Launcher) -> None:
        """`settings` are the whole worker's, under the group's name."""

        def of_pod(node: int) -> WorkerSettings:
            own = {
                "name": f"{settings.name}-{node}",
                "port": 0 if node else settings.port,
                "front_address": f"{HOST}:{settings.port}",
                "local_index": settings.local_index + settings.ranks_of(node).start,
            }
            return settings.model_copy(update=own)

        super().__init__(settings.role, of_pod(0), launcher)
        self.followers = [Slot(settings.role, of_pod(node), launcher) for node in range(1, settings.nodes)]

    @property
    def exit_code(self) -> int | None:
        codes = self._exit_codes
        if None in codes:
            return None
        return 0 if 0 in codes else codes[0]

    @property
    def _exit_codes(self) -> list[int | None]:
        return [super().exit_code, *(follower.exit_code for follower in self.followers)]

    def start(self) -> None:
        super().start()
        for follower in self.followers:
            follower.start()

    def signal(self, number: int) -> None:
        super().signal(number)
        for follower in self.followers:
            follower.signal(number)

    async def probe(self, session: aiohttp.ClientSession) -> None:
        await asyncio.gather(super().probe(session), self._exit_together())

    def observe(self, reached: set[str]) -> Replica:
        followers = [follower.observe(set()) for follower in self.followers]
        replica = as_one(self.run, super().observe(reached), followers)
        return dataclasses.replace(replica, ended=None) if 0 in self._exit_codes else replica

    async def _exit_together(self) -> None:
        """One clean exit ends the group, since it means that the worker has drained or had never formed."""
        while True:
            if 0 in self._exit_codes:
                self.signal(signal.SIGKILL)
            await asyncio.sleep(_POLL_SECONDS)
