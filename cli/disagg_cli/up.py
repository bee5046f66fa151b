"""`disagg up` runs a manifest as local processes, until Ctrl-C or until the deployment has ended."""

import asyncio
import contextlib
import json
import shlex
import signal

from rich.console import Console

from disagg_cli.loading import Loading
from disagg_cli.local.deployment import TURN_SECONDS, LocalDeployment
from disagg_cli.terminal import EXIT_FAILED, describe_result, show_event
from disagg_core.credentials import key_variable

_LAST_ANSWERS_SECONDS = 5


async def up(deployment: LocalDeployment, console: Console) -> int:
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    console.print(f"Starting the router at {deployment.url}, and {len(deployment.workers)} workers.")
    async with deployment.running():
        supervising = asyncio.create_task(_supervise(deployment, console))
        signalled = asyncio.create_task(signals.get())
        await asyncio.wait([supervising, signalled], return_when=asyncio.FIRST_COMPLETED)
        supervising.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await supervising
        if signalled.done() and signalled.result() == signal.SIGTERM:
            draining = asyncio.create_task(deployment.drain())
            second_signal = asyncio.create_task(signals.get())
            await asyncio.wait([draining, second_signal], return_when=asyncio.FIRST_COMPLETED)
        await deployment.interrupt()
    return EXIT_FAILED if deployment.status.phase == "Failed" else 0


async def _supervise(deployment: LocalDeployment, console: Console) -> None:
    loading = Loading(console)
    showed_example = False
    warned = False
    try:
        while not deployment.over:
            events = deployment.turn()
            loading.show(deployment)
            for event in events:
                show_event(console, event)
            if deployment.status.phase == "Ready" and not showed_example:
                showed_example = True
                console.print(f"\nTry it:\n\n  {_example_command(deployment)}\n\nCtrl-C stops everything.")
            if deployment.status.phase == "Failed" and deployment.serves and not warned:
                warned = True
                console.print(f"The other workers still serve at {deployment.url}. Ctrl-C stops everything.")
            await asyncio.sleep(TURN_SECONDS)
    finally:
        loading.hide()
    if deployment.status.fill_gate and (result := deployment.status.fill_gate.result):
        console.print(describe_result(result))
    await asyncio.sleep(_LAST_ANSWERS_SECONDS)


def _example_command(deployment: LocalDeployment) -> str:
    if deployment.spec.fill_gate:  # A single request would only wait at the gate.
        return f"disagg bench {deployment.url}"
    model = deployment.spec.model.name_for_clients
    question = {"role": "user", "content": "What is the capital of France?"}
    body = json.dumps({"model": model, "messages": [question], "max_tokens": 64})
    url = f"{deployment.url}/v1/chat/completions"
    router = deployment.spec.router
    callers = [""] if router.api_key_secret_ref else [tenant.name for tenant in router.tenants]
    key = f' -H "Authorization: Bearer ${key_variable(callers[0])}"' if callers else ""
    return shlex.join(["curl", url, "-H", "Content-Type: application/json", "-d", body]) + key
