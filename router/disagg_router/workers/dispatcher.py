"""The bounded queue in front of the GEN workers' places."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from disagg_core.errors import Code, RequestError
from disagg_core.settings import RouterSettings
from disagg_core.wire import Failure
from disagg_router.workers.placement import Need, Pair, Placement, Room
from disagg_router.workers.pool import Pool


class Dispatcher:
    def __init__(self, settings: RouterSettings, pool: Pool) -> None:
        self.settings = settings
        self.pool = pool
        self._placement = Placement(settings.local_prefill_fallback or not settings.disaggregated)
        self._queue: OrderedDict[asyncio.Future[Pair], Need] = OrderedDict()
        self._admitted = 0
        pool.on_change = self._advance

    @property
    def queued(self) -> int:
        return len(self._queue)

    def room(self) -> Room:
        """Raises unless a request could be served."""
        if room := self._placement.room(self.pool.workers, time.monotonic()):
            return room
        raise RequestError(Code.NO_WORKERS, f"No worker can serve now. {self.pool.why_not()}")

    def check_space(self, choices: int) -> None:
        places = sum(gen.places for gen in self._placement.usable(self.pool.workers))
        if self._admitted + choices > places + self.settings.max_queued_requests:
            problem = (
                f"There is no space for {choices} more among {self._admitted} running and waiting choices. "
                f"GEN has {places} places, and spec.router.maxQueuedRequests is "
                f"{self.settings.max_queued_requests}."
            )
            raise RequestError(Code.OVERLOADED, problem)

    @contextmanager
    def admit(self, choices: int) -> Iterator[None]:
        """All of a request's choices, or none."""
        self.check_space(choices)
        self._admitted += choices
        try:
            yield
        finally:
            self._admitted -= choices

    @asynccontextmanager
    async def place(self, need: Need, after: Failure | None) -> AsyncIterator[Pair]:
        """A place on a GEN. A request that comes back `after` a failure has had its wait, and goes first."""
        ticket: asyncio.Future[Pair] = asyncio.Future()
        self._queue[ticket] = need
        self._queue.move_to_end(ticket, last=after is None)
        try:
            self._advance()
            if not ticket.done():
                await asyncio.wait([ticket], timeout=self.settings.queue_timeout)
            if not ticket.done():
                raise self._timed_out(need, after)
            yield ticket.result()
        finally:
            self._queue.pop(ticket, None)
            if ticket.done():
                ticket.result().gen.legs -= 1
                self._advance()

    def _advance(self) -> None:
        if not self._queue:
            return
        workers, now, placed = self.pool.workers, time.monotonic(), []
        free = sum(max(0, gen.places - gen.legs) for gen in self._placement.usable(workers))
        for ticket, need in self._queue.items():
            if len(placed) == free:
                break
            if pair := self._placement.choose(need, workers, now):
                pair.gen.legs += 1
                pair.gen.last_chosen = time.monotonic()
                if pair.ctx:
                    pair.ctx.last_chosen = time.monotonic()
                ticket.set_result(pair)
                placed.append(ticket)
        for ticket in placed:
            del self._queue[ticket]

    def _timed_out(self, need: Need, after: Failure | None) -> RequestError:
        waited = f"within {self.settings.queue_timeout:g} s (spec.router.queueTimeoutSeconds)."
        if after:
            return RequestError(after.code, f"{after.message} No worker could take over {waited}")
        if self._placement.candidates(need, self.pool.workers):
            return RequestError(Code.OVERLOADED, f"No place on a GEN worker came free {waited}")
        return RequestError(
            Code.NO_WORKERS, f"No worker could take the request {waited} {self.pool.why_not()}"
        )
