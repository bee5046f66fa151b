"""A queue for work that must be done one piece at a time."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from disagg_core.errors import Code, RequestError


class Lane:
    """The smallest piece goes next, so none waits for more than one that is larger."""

    def __init__(self, purpose: str, timeout: float, most_waiting: int | None = None) -> None:
        self._purpose = purpose
        self._timeout = timeout
        self._most_waiting = most_waiting
        self._is_busy = False
        self._sizes: dict[asyncio.Future[None], int] = {}  # in order of arrival

    @property
    def waiting(self) -> int:
        return len(self._sizes)

    @contextlib.asynccontextmanager
    async def turn(self, size: int) -> AsyncIterator[None]:
        """Raises `overloaded` if the queue is full, or if the turn does not come in time."""
        if self._is_busy:
            await self._wait(size)
        self._is_busy = True
        try:
            yield
        finally:
            self._pass_on()

    async def _wait(self, size: int) -> None:
        if self.waiting == self._most_waiting:
            raise RequestError(Code.OVERLOADED, f"{self.waiting} requests already wait to {self._purpose}.")
        ticket: asyncio.Future[None] = asyncio.Future()
        self._sizes[ticket] = size
        try:
            await asyncio.wait([ticket], timeout=self._timeout)
        except asyncio.CancelledError:
            if ticket.done():
                self._pass_on()
            raise
        finally:
            self._sizes.pop(ticket, None)
        if not ticket.done():
            waited = f"{self._timeout:g} s (spec.router.queueTimeoutSeconds)"
            raise RequestError(Code.OVERLOADED, f"The request waited {waited} to {self._purpose}.")

    def _pass_on(self) -> None:
        self._is_busy = bool(self._sizes)
        if self._sizes:
            ticket = min(self._sizes, key=self._sizes.__getitem__)
            del self._sizes[ticket]
            ticket.set_result(None)
