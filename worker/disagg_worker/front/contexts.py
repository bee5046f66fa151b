"""A GEN lists the CTX workers that it cannot reach, so that routers do not pair it with them."""

import asyncio
import contextlib

import aiohttp

from disagg_core.wire import Peer

_PROBE_SECONDS = 1
# After this long the CTX has most likely gone. If it has not, the next attempt lists it again.
_FORGET_SECONDS = 300


class UnreachableContexts:
    def __init__(self) -> None:
        self._probes: dict[str, asyncio.Task[None]] = {}

    @property
    def incarnations(self) -> list[str]:
        return list(self._probes)

    def add(self, ctx: Peer, session: aiohttp.ClientSession) -> None:
        """Lists the CTX until something answers at its address, or `_FORGET_SECONDS` have passed."""
        if ctx.incarnation not in self._probes:
            self._probes[ctx.incarnation] = asyncio.create_task(self._probe(ctx, session))

    async def _probe(self, ctx: Peer, session: aiohttp.ClientSession) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FORGET_SECONDS):
                while not session.closed and not await _answers(ctx, session):
                    await asyncio.sleep(_PROBE_SECONDS / 2)
        del self._probes[ctx.incarnation]


async def _answers(ctx: Peer, session: aiohttp.ClientSession) -> bool:
    with contextlib.suppress(aiohttp.ClientError, OSError):
        async with session.get(f"{ctx.url}/live", timeout=aiohttp.ClientTimeout(_PROBE_SECONDS)):
            return True
    return False
