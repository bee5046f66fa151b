"""`disagg wait` polls a deployment until it is done or has failed, and prints each change of state."""

import asyncio

from rich.console import Console

from disagg_cli.terminal import EXIT_FAILED
from disagg_cli.watch.source import Source, open_source

_POLL_SECONDS = 0.25
_GONE_POLLS = 40  # These polls take longer than a router's restart.


async def wait(target: str, namespace: str | None, timeout: float, console: Console) -> int:
    try:
        async with asyncio.timeout(timeout or None), open_source(target, namespace, workers=False) as poll:
            return await _follow(poll, console)
    except TimeoutError:
        console.print(f"Gave up after {timeout:g} s (--timeout).")
        return 1


async def _follow(poll: Source, console: Console) -> int:
    last_line = ""
    silent_polls = None
    while True:
        snapshot = await poll()
        if (line := f"{snapshot.phase}: {snapshot.message}") != last_line:
            console.print(line)
            last_line = line
        if snapshot.done or snapshot.phase == "Failed":
            return 0 if snapshot.done else EXIT_FAILED
        if snapshot.router:
            silent_polls = 0
        elif silent_polls is not None:
            silent_polls += 1
            if silent_polls > _GONE_POLLS:
                console.print("Failed: the router has gone, as it does when `disagg up` has ended.")
                return EXIT_FAILED
        await asyncio.sleep(_POLL_SECONDS)
