"""`disagg wait`, which says what it waits for."""

import asyncio

from rich.console import Console

from disagg_cli.terminal import EXIT_FAILED
from disagg_cli.watch.source import Source, open_source

_POLL_SECONDS = 0.25
_GONE_POLLS = 40  # longer than a router takes to restart


async def wait(target: str, namespace: str | None, timeout: float, console: Console) -> int:
    try:
        async with asyncio.timeout(timeout or None), open_source(target, namespace, workers=False) as look:
            return await _follow(look, console)
    except TimeoutError:
        console.print(f"Gave up after {timeout:g} s (--timeout).")
        return 1


async def _follow(look: Source, console: Console) -> int:
    said, silent_polls = "", None
    while True:
        snapshot = await look()
        if (line := f"{snapshot.phase}: {snapshot.message}") != said:
            console.print(said := line)
        if snapshot.done or snapshot.phase == "Failed":
            return 0 if snapshot.done else EXIT_FAILED
        if snapshot.router:
            silent_polls = 0
        elif silent_polls is not None and (silent_polls := silent_polls + 1) > _GONE_POLLS:
            console.print("Failed: the router has gone, as it does when `disagg up` has ended.")
            return EXIT_FAILED
        await asyncio.sleep(_POLL_SECONDS)
