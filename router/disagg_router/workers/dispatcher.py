"""The bounded queue in front of the GEN workers' places."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from disagg_core.errors import Code, RequestError
from disagg_core.settings import RouterSettings
from disagg_core.wire import HEARTBEAT_SECONDS, Failure
from disagg_router.workers.placement import Need, Pair, Placement, Room
from disagg_router.workers.pool import Pool

_LOOK_SECONDS = 1
_LEAST_WAIT_SECONDS = 1  # on GEN, for the blocks of requests that have just ended to come back


class ModelReplaced(RequestError):
    """A rollout has taken away the tokenizer that a waiting request was prepared with."""


class Dispatcher:
    def __init__(self, settings: RouterSettings, pool: Pool) -> None:
        self.settings = settings
        self.pool = pool
        self.placement = Placement(
            settings.disaggregated,
            settings.local_prefill_fallback,
            settings.policy,
            settings.local_prefill_max_tokens,
        )
        self._queue: OrderedDict[asyncio.Future[Pair | Failure], Need] = OrderedDict()
        self._admitted = 0
        pool.on_change = self._on_heartbeat

    @property
    def queued(self) -> int:
        return len(self._queue)

    def room(self) -> Room:
        """Raises unless a request could be served."""
        if failure := self.pool.gates.failure:
            raise RequestError(failure.code, failure.message)
        if room := self.placement.room(self.pool.workers, time.monotonic()):
            return room
        remedy = "Try again once the deployment is Ready."
        raise RequestError(Code.NO_WORKERS, f"No worker can serve now. {self.pool.why_not()} {remedy}")

    def check_space(self, choices: int) -> None:
        places = sum(gen.places for gen in self.placement.usable(self.pool.workers))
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
    async def place(self, need: Need, after: Failure | None) -> AsyncIterator[tuple[Pair, float]]:
        """Yields a place on a GEN, and how many seconds the request may still wait for room there.

        A request that comes back `after` a failure has had its wait, and goes first.
        """
        ticket: asyncio.Future[Pair | Failure] = asyncio.Future()
        self._queue[ticket] = need
        self._queue.move_to_end(ticket, last=after is None)
        try:
            self._advance()
            since = time.monotonic()
            while not ticket.done():
                self._check_not_replaced(need)
                if self.pool.gates.closed:  # then the gate's own clock bounds the wait
                    since = time.monotonic()
                left = since + self.settings.queue_timeout - time.monotonic()
                if left <= 0 and not self.pool.gates.closed:
                    raise self._timed_out(need, after)
                await asyncio.wait([ticket], timeout=min(_LOOK_SECONDS, max(left, HEARTBEAT_SECONDS)))
            if isinstance(answer := ticket.result(), Failure):
                raise RequestError(answer.code, answer.message)
            yield answer, max(_LEAST_WAIT_SECONDS, since + self.settings.queue_timeout - time.monotonic())
        finally:
            self._queue.pop(ticket, None)
            if ticket.done() and isinstance(pair := ticket.result(), Pair):
                pair.gen.legs -= 1
                self._advance()

    def _on_heartbeat(self) -> None:
        if self.settings.fill_gate and (failure := self.pool.gates.update(self.pool.workers)):
            for worker in self.pool.workers:
                if worker.gate_closed:
                    worker.fail_legs(failure)
        self._advance()

    def _advance(self) -> None:
        while self._queue and self.pool.gates.failure:
            self._queue.popitem()[0].set_result(self.pool.gates.failure)
        if not self._queue:
            return
        workers, now = self.pool.workers, time.monotonic()
        placed: list[asyncio.Future[Pair | Failure]] = []
        free = sum(max(0, gen.places - gen.legs) for gen in self.placement.usable(workers))
        for ticket, need in self._queue.items():
            if len(placed) == free:
                break
            if pair := self.placement.choose(need, workers, now):
                pair.gen.legs += 1
                pair.gen.promised_blocks += pair.gen.blocks_for(len(need.tokens))
                for worker in filter(None, pair):
                    worker.last_chosen = time.monotonic()
                    self.placement.note(worker, need)
                ticket.set_result(pair)
                placed.append(ticket)
        for ticket in placed:
            del self._queue[ticket]

    def _check_not_replaced(self, need: Need) -> None:
        tokenizers = {gen.model.identity.tokenizer for gen in self.placement.usable(self.pool.workers)}
        if tokenizers and need.tokenizer not in tokenizers and not need.fingerprint:
            raise ModelReplaced(Code.NO_WORKERS, "The model was replaced before every choice had begun.")

    def _timed_out(self, need: Need, after: Failure | None) -> RequestError:
        waited = f"within {self.settings.queue_timeout:g} s (spec.router.queueTimeoutSeconds)."
        if after:
            return RequestError(after.code, f"{after.message} No worker could take over {waited}")
        if self.placement.candidates(need, self.pool.workers):
            return RequestError(Code.OVERLOADED, f"No place on a GEN worker came free {waited}")
        return RequestError(
            Code.NO_WORKERS, f"No worker could take the request {waited} {self.pool.why_not()}"
        )
