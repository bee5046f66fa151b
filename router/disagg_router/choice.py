"""One choice of a request, from its first attempt to its last token."""

import asyncio
import time
import uuid
from collections.abc import Callable
from typing import Literal, NamedTuple

from disagg_core import wire
from disagg_router.api.job import Job
from disagg_router.metrics import Metrics
from disagg_router.text.transcript import Transcript
from disagg_router.workers.attempt import Attempt
from disagg_router.workers.dispatcher import Dispatcher
from disagg_router.workers.placement import Need, Pair
from disagg_router.workers.retries import Retries

Finish = Literal["stop", "length", "cancelled"]

_RETRY_SECONDS = 1.5 * wire.HEARTBEAT_SECONDS  # for the pool to learn what became of the workers


class Delta(NamedTuple):
    choice: int
    text: str
    offset: int
    """How much text came before."""
    token: wire.Token | None
    finish: Finish | None


class Choice:
    def __init__(self, job: Job, index: int, dispatcher: Dispatcher, emit: Callable[[Delta], None]) -> None:
        self.index = index
        self.prompt = job.prompts[index // job.body.n]
        self.output: list[int] = []
        self.finish: Finish | None = None
        self.prefilled: wire.Prefilled | None = None
        """Of the attempt that gave the first token, with the wait at the router added."""
        self.first_token_at = 0.0
        self._job, self._dispatcher, self._emit = job, dispatcher, emit
        self._transcript = Transcript(job.body.stop)
        self._retries = Retries(dispatcher.settings.max_retries)
        self._fingerprint: str | None = None
        self._length = 0
        self._waited = 0.0

    async def run(self, response_id: str, label: str | None, metrics: Metrics) -> bool:
        """Says whether it ran to its end, and was not cancelled on a worker."""
        pool, retries, began = self._dispatcher.pool, self._retries, time.monotonic()
        while True:
            async with self._dispatcher.place(self._need(), retries.last) as pair:
                self._waited, self._fingerprint = time.monotonic() - began, pair.gen.status.fingerprint
                attempt = Attempt(pool.session, pair, self._request(pair, response_id, label), self._take)
                outcome = await attempt.run()
            if not isinstance(outcome, wire.Failure):
                return isinstance(outcome, wire.Done)
            retries.note(outcome, pair, attempt.working)
            await asyncio.sleep(_RETRY_SECONDS)
            retries.check_not_deadly()
            metrics.retried(response_id, outcome)

    def cancel(self) -> None:
        if not self.finish:
            self._say(self._transcript.add(b"", last=True), None, "cancelled")

    def _need(self) -> Need:
        known, limit = len(self.prompt) + len(self.output), self._job.body.token_limit
        return Need(
            tokenizer=self._job.tokenizer,
            fingerprint=self._fingerprint if self.output else None,
            known_tokens=known,
            total_tokens=len(self.prompt) + limit if limit else known + 1,
            failed=self._retries.failed,
        )

    def _request(self, pair: Pair, response_id: str, label: str | None) -> wire.Generate:
        job, tokens, limit = self._job, self.prompt + self.output, self._job.body.token_limit
        return wire.Generate(
            attempt=uuid.uuid4().hex,
            response_id=response_id,
            label=label,
            router=self._dispatcher.pool.incarnation,
            incarnation=pair.gen.status.incarnation,
            tokens=tokens,
            max_tokens=limit - len(self.output) if limit else pair.gen.max_length - len(tokens),
            sampling=job.sampling(self.index % job.body.n),
            stop_tokens=job.stop_tokens,
            source=pair.ctx.peer() if pair.ctx else None,
        )

    def _take(self, event: wire.Prefilled | wire.Token) -> bool:
        if isinstance(event, wire.Prefilled):
            if not self.output:
                event.queue += self._waited
                self.prefilled, self.first_token_at = event, time.monotonic()
            return False
        vocabulary = self._job.vocabulary
        if event.finish == "stop":
            piece = b""
        elif self._job.chat and not self.output:
            piece = vocabulary.opening_piece(event.id)
        else:
            piece = vocabulary.piece(event.id)
        self.output.append(event.id)
        self._retries.progress()
        text = self._transcript.add(piece, last=event.finish is not None)
        self._say(text, event, "stop" if self._transcript.stopped else event.finish)
        return self.finish is not None

    def _say(self, text: str, token: wire.Token | None, finish: Finish | None) -> None:
        self.finish = finish
        self._emit(Delta(self.index, text, self._length, token, finish))
        self._length += len(text)
