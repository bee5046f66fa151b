"""One choice of a request, from its first attempt to its last token."""

import asyncio
import logging
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from disagg_core import logs, wire
from disagg_router.api.job import Job
from disagg_router.metrics import Metrics
from disagg_router.text.reply import Reply, Said, Style
from disagg_router.text.transcript import Transcript
from disagg_router.workers.attempt import Attempt
from disagg_router.workers.dispatcher import Dispatcher
from disagg_router.workers.placement import Need, Pair
from disagg_router.workers.retries import Retries

log = logging.getLogger(__name__)

Finish = Literal["stop", "length", "tool_calls", "cancelled"]

_RETRY_SECONDS = 1.5 * wire.HEARTBEAT_SECONDS  # for the pool to learn what became of the workers


class Delta(NamedTuple):
    choice: int
    text: str
    offset: int
    """How much text came before."""
    token: wire.Token | None
    finish: Finish | None
    said: Said | None = None
    """The text, told apart, if it may hold reasoning or calls."""
    scored: Sequence[tuple[wire.Token, int]] = ()
    """If the text is the prompt's echo, its tokens and their offsets."""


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
        self._transcript = Transcript(job.stop_strings)
        self._reply = Reply(job.style) if job.style != Style() else None
        self._echo = job.echoes[index // job.body.n] if job.echoes else None
        self._scores: list[wire.Token] = []
        self._retries = Retries(dispatcher.settings.max_retries)
        self._fingerprint: str | None = None
        self._length = 0
        self._waited = 0.0

    async def run(self, response_id: str, label: str | None, metrics: Metrics) -> bool:
        """Says whether it ran to its end, and was not cancelled on a worker."""
        pool, retries, began = self._dispatcher.pool, self._retries, time.monotonic()
        if self._job.body.token_limit == 0 and not self._job.body.scores_prompt:
            return self._say_prompt()
        while True:
            self._scores = [wire.Token(self.prompt[0])]  # nothing predicts the first token
            async with self._dispatcher.place(self._need(), retries.last) as (pair, queue_timeout):
                self._waited, self._fingerprint = time.monotonic() - began, pair.gen.status.fingerprint
                request = self._request(pair, response_id, label, queue_timeout)
                attempt = Attempt(pool.session, pair, request, self._take)
                outcome = await attempt.run()
                self._dispatcher.placement.note(pair.gen, self._need())  # a next turn starts with this answer
            if not isinstance(outcome, wire.Failure):
                return isinstance(outcome, wire.Done)
            retries.note(outcome, pair, attempt.working)
            await asyncio.sleep(_RETRY_SECONDS)
            retries.check_not_deadly()
            metrics.retried(outcome.code)
            about = logs.about(response_id, label)
            log.info("%s is retried after %s: %s", response_id, outcome.code, outcome.message, extra=about)

    def cancel(self) -> None:
        if not self.finish:
            self._say(self._transcript.add(b"", last=True), None, "cancelled")

    @property
    def _owes_scores(self) -> bool:
        return self._echo is not None and self._job.body.scores_prompt

    def _need(self) -> Need:
        known, limit = len(self.prompt) + len(self.output), self._job.body.token_limit
        return Need(
            tokenizer=self._job.model.identity.tokenizer,
            fingerprint=self._fingerprint if self.prefilled else None,
            tokens=self.prompt + self.output,
            total_tokens=len(self.prompt) + limit if limit else known + 1,
            local=self._owes_scores,
            failed=self._retries.failed,
            hashes=self._job.hashes[self.index // self._job.body.n],
        )

    def _request(
        self, pair: Pair, response_id: str, label: str | None, queue_timeout: float
    ) -> wire.Generate:
        job = self._job
        tokens = self.prompt + self.output
        limit = self._job.body.token_limit
        done = len(self.output)
        return wire.Generate(
            attempt=uuid.uuid4().hex,
            response_id=response_id,
            label=label,
            router=self._dispatcher.pool.incarnation,
            incarnation=pair.gen.status.incarnation,
            tokens=tokens,
            max_tokens=pair.gen.max_length - len(tokens) if limit is None else max(1, limit - done),
            min_tokens=max(0, job.body.min_tokens - done),
            resumed=done,
            sampling=job.sampling(self.index),
            stop_tokens=job.stop_tokens,
            grammar=job.grammar,
            score_prompt=self._owes_scores,
            local_tokens=self._dispatcher.settings.local_prefill_max_tokens,
            queue_timeout=queue_timeout,
            source=pair.ctx.peer() if pair.ctx else None,
        )

    def _take(self, event: wire.Scores | wire.Prefilled | wire.Token) -> bool:
        if isinstance(event, wire.Token):
            return self._take_token(event)
        if isinstance(event, wire.Scores):
            self._scores += event.tokens
        elif not self.prefilled:
            event.queue += self._waited
            self.prefilled, self.first_token_at = event, time.monotonic()
            return self._say_prompt()
        return False

    def _take_token(self, token: wire.Token) -> bool:
        job = self._job
        if token.finish == "stop" and token.id in job.stop_tokens:  # or else it completes a grammar
            piece = b""
        elif job.chat and not (self.output or job.grammar):
            piece = job.vocabulary.opening_piece(token.id)
        else:
            piece = job.vocabulary.piece(token.id)
        self.output.append(token.id)
        self._retries.progress()
        may_stop = len(self.output) > job.body.min_tokens
        text = self._transcript.add(piece, last=token.finish is not None, may_stop=may_stop)
        self._say(text, token, "stop" if self._transcript.stopped else token.finish)
        return self.finish is not None

    def _say_prompt(self) -> bool:
        """If it is to be echoed. Says whether that is all."""
        if echo := self._echo:
            scored = list(zip(self._scores, echo.offsets, strict=True)) if self._owes_scores else []
            self.finish = "length" if self._job.body.token_limit == 0 else None
            self._emit(Delta(self.index, echo.text, 0, None, self.finish, scored=scored))
            self._echo, self._length = None, len(echo.text)
        return self.finish is not None

    def _say(self, text: str, token: wire.Token | None, finish: Finish | None) -> None:
        said = None
        if reply := self._reply:
            said = reply.add(text, last=finish is not None)
            if reply.over or (reply.calls and finish == "stop"):
                finish = "tool_calls"
        self.finish = finish
        self._emit(Delta(self.index, text, self._length, token, finish, said))
        self._length += len(text)
