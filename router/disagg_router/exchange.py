"""One client's request, from its first byte to its last. Whatever ends it, it is finalised here, once."""

import asyncio
import contextlib
import logging
import time
import uuid
from collections.abc import Callable

from pydantic_core import to_json
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from disagg_core import logs
from disagg_core.errors import Code, RequestError
from disagg_router.api.bodies import Body, ChatBody
from disagg_router.api.job import Job, check_logprobs, prepare
from disagg_router.api.prompts import CHARACTERS_PER_TOKEN
from disagg_router.api.shapes import Shapes, error_body, error_headers, event
from disagg_router.choice import Delta
from disagg_router.connection import CLIENT_SILENCE_SECONDS, raise_on_disconnect, read_body
from disagg_router.generation import Generation
from disagg_router.service import Service
from disagg_router.workers.dispatcher import ModelReplaced

log = logging.getLogger(__name__)

MAX_LABEL_LENGTH = 256
_INLINE_ENTRIES = 4096  # tokens and their alternatives, in a response that is shaped on the event loop
_DONE = b"data: [DONE]\n\n"


class Exchange(Response):
    def __init__(self, service: Service, request: Request, kind: type[Body]) -> None:
        super().__init__()
        self.id = f"{'chatcmpl' if kind is ChatBody else 'cmpl'}-{uuid.uuid4().hex}"
        self.label = request.headers.get("x-request-id", "")[:MAX_LABEL_LENGTH] or None
        self._service, self._request, self._kind = service, request, kind
        self._began = time.monotonic()
        self._generation: Generation | None = None
        self._early_stops: list[RequestError | None] = []
        self._outcome = "cancelled"
        self._status_sent = False

    def stop(self, error: RequestError | None = None) -> None:
        if self._generation:
            self._generation.stop(error)
        else:
            self._early_stops.append(error)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        self._service.exchanges.add(self)
        try:
            with self._service.bodies.share() as self._share, contextlib.suppress(ClientDisconnect):
                if error := await self._serve(receive):
                    self._outcome = error.code
                    await self._send_error(error)
        finally:
            self._service.exchanges.remove(self)
            self._finalise()

    async def _serve(self, receive: Receive) -> RequestError | None:
        error: Exception | None = None
        try:
            self._service.authorize(self._request)
            raw = await read_body(self._request, self._share)
            async with asyncio.TaskGroup() as tasks:
                watching = tasks.create_task(raise_on_disconnect(receive))
                while not await self._generate(raw, tasks):
                    pass
                watching.cancel()
        except* Exception as group:
            error = group.exceptions[0]
        if error is None or isinstance(error, RequestError):
            return error
        if isinstance(error, ClientDisconnect):
            raise error
        log.error(
            "%s met a fault in the router.", self.id, exc_info=error, extra=logs.about(self.id, self.label)
        )
        return RequestError(
            Code.INTERNAL_ERROR, f"The router failed. Its log has the details, under {self.id}."
        )

    async def _generate(self, raw: bytes, tasks: asyncio.TaskGroup) -> bool:
        """False if the request has to start again, for another model."""
        self._generation = None
        generation = self._generation = Generation(await self._prepare(raw), self._service.dispatcher)
        for stop in self._early_stops:
            generation.stop(stop)
        tasks.create_task(generation.run(self.id, self.label, self._service.metrics))
        try:
            await self._answer(generation)
        except ModelReplaced:
            if self._status_sent:
                raise
            return False
        return True

    async def _prepare(self, raw: bytes) -> Job:
        """After this the queue and the KV pools bound the prompts, and the budget the rest of the body."""
        service = self._service
        job, gate = await service.work_on(raw, self._kind, prepare), service.dispatcher.settings.fill_gate
        if job.body.scores_prompt and gate and gate.skip_context:
            problem = "echo with logprobs needs a prefill, and spec.fillGate.skipContext is set."
            raise RequestError(Code.INVALID_REQUEST, problem, "echo")
        if job.constraint:
            job.grammar = await service.compiler.compile(job.constraint, job.model.vocab_size)
        self._share.give_back(CHARACTERS_PER_TOKEN * sum(map(len, job.prompts)))
        return job

    async def _answer(self, generation: Generation) -> None:
        job = generation.job
        shapes = Shapes(job, self.id, self._service.dispatcher.settings)
        if job.body.stream:
            while deltas := await generation.read():
                await self._write(await self._shaped(shapes.events, deltas, job))
            counted = job.body.stream_options.include_usage
            ending, headers = (event(shapes.usage_chunk(generation.choices)) if counted else b"") + _DONE, {}
        else:
            whole: list[Delta] = []
            tokens = 0
            while deltas := await generation.read():
                whole += deltas
                tokens += _tokens_in(deltas)
                check_logprobs(job.body, tokens)
            ending = await self._shaped(lambda each: shapes.response(each, generation.choices), whole, job)
            headers = _server_timing(generation)
        if all(choice.finish != "cancelled" for choice in generation.choices):
            self._outcome = "completed"
        await self._write(ending, last=True, headers=headers)

    async def _shaped(self, shape: Callable[[list[Delta]], bytes], deltas: list[Delta], job: Job) -> bytes:
        if _tokens_in(deltas) * (1 + (job.body.alternatives or 0)) <= _INLINE_ENTRIES:
            return shape(deltas)
        return await self._service.shape(shape, deltas)

    async def _send_error(self, error: RequestError) -> None:
        if self._status_sent:
            await self._write(event(error_body(error)) + _DONE, last=True)
        else:
            self.status_code = error.code.http_status
            await self._write(to_json(error_body(error)), last=True, headers=error_headers(error))

    async def _write(self, body: bytes, *, last: bool = False, headers: dict[str, str] | None = None) -> None:
        """The status is held until there is something to say."""
        if not self._status_sent:
            self._status_sent = True
            whole = {"content-type": "application/json", "content-length": str(len(body))}
            events = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}
            headers = (whole if last else events) | (headers or {}) | {"x-request-id": self.label or self.id}
            if self._service.leaving:  # so that the client's next request goes to a router that stays
                headers["connection"] = "close"
            raw = [(name.encode(), value.encode("latin-1")) for name, value in headers.items()]
            await self._send({"type": "http.response.start", "status": self.status_code, "headers": raw})
        try:
            async with asyncio.timeout(CLIENT_SILENCE_SECONDS):
                await self._send({"type": "http.response.body", "body": body, "more_body": not last})
        except TimeoutError:
            self._outcome = Code.CLIENT_TOO_SLOW
            raise ClientDisconnect from None

    def _finalise(self) -> None:
        metrics, generation = self._service.metrics, self._generation
        if generation and (started := [choice for choice in generation.choices if choice.output]):
            first_token = min(choice.first_token_at for choice in started) - self._began
            if generation.ended_at and (later := len(started[0].output) - 1):
                metrics.per_token.observe((generation.ended_at - started[0].first_token_at) / later)
            output = sum(len(choice.output) for choice in started)
            metrics.generated(sum(map(len, generation.job.prompts)), output, first_token)
        seconds, name = time.monotonic() - self._began, f"{self.id} {self.label!r}" if self.label else self.id
        metrics.ended(self._outcome, seconds)
        about = logs.about(self.id, self.label)
        log.info("%s ended as %s after %.3f s", name, self._outcome, seconds, extra=about)


def _tokens_in(deltas: list[Delta]) -> int:
    return sum(len(delta.scored) or 1 for delta in deltas)


def _server_timing(generation: Generation) -> dict[str, str]:
    """Of the first choice, in milliseconds."""
    first = generation.choices[0]
    if not (first.prefilled and generation.ended_at):
        return {}
    parts = {
        "queue": first.prefilled.queue,
        "prefill": first.prefilled.prefill,
        "transfer": first.prefilled.transfer,
        "decode": generation.ended_at - first.first_token_at,
    }
    return {"server-timing": ", ".join(f"{name};dur={seconds * 1000:.1f}" for name, seconds in parts.items())}
