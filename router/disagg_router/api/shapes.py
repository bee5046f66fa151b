"""Responses, chunks and errors in OpenAI's shapes."""

import functools
import secrets
import time
from collections.abc import Sequence

from pydantic_core import to_json

from disagg_core.errors import Code, RequestError
from disagg_core.record import Json
from disagg_core.settings import RouterSettings
from disagg_core.wire import Token
from disagg_router.api.job import Job
from disagg_router.choice import Choice, Delta
from disagg_router.text.reply import CallPart


def error_body(error: RequestError) -> Json:
    kind = "server_error" if error.code.http_status >= 500 else "invalid_request_error"
    if error.code is Code.OVERLOADED:
        kind = "rate_limit_error"
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def error_headers(error: RequestError) -> dict[str, str]:
    if error.final:
        return {"x-should-retry": "false"}
    if error.code is Code.INVALID_API_KEY:
        return {"www-authenticate": "Bearer"}
    return {"retry-after": "1"} if error.code is Code.OVERLOADED else {}


def event(data: Json) -> bytes:
    return b"data: " + to_json(data) + b"\n\n"


def usage(job: Job, choices: Sequence[Choice]) -> Json:
    prompt, output = sum(map(len, job.prompts)), sum(len(choice.output) for choice in choices)
    cached = 0
    for first in range(0, len(choices), job.body.n):
        # What one choice finds cached, another may have computed.
        siblings = choices[first : first + job.body.n]
        cached += min((choice.prefilled.cached_tokens for choice in siblings if choice.prefilled), default=0)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": output,
        "total_tokens": prompt + output,
        "prompt_tokens_details": {"cached_tokens": cached},
    }


class Shapes:
    def __init__(self, job: Job, response_id: str, settings: RouterSettings) -> None:
        self._job = job
        self._head = {"id": response_id, "created": int(time.time()), "model": settings.served_name}
        if settings.fill_gate and settings.fill_gate.skip_context:
            self._head["warning"] = (
                "spec.fillGate.skipContext is set, so KV is noise and this text is meaningless."
            )
        self._begun: set[int] = set()

    def response(self, deltas: list[Delta], choices: Sequence[Choice]) -> bytes:
        """Empties `deltas` as it encodes a choice at a time. All at once would hold the interpreter."""
        by_choice: list[list[Delta]] = [[] for _ in choices]
        for delta in deltas:
            by_choice[delta.choice].append(delta)
        deltas.clear()
        kind = "chat.completion" if self._job.chat else "text_completion"
        rest = to_json(self._head | {"object": kind, "usage": usage(self._job, choices)})
        body = bytearray(rest[:-1] + b',"choices":[')
        for own in by_choice:
            body += to_json(self._choice(own, streamed=False)) + b","
            own.clear()
        body[-1:] = b"]}"
        return bytes(body)

    def events(self, deltas: list[Delta]) -> bytes:
        return b"".join(event(chunk) for chunk in map(self._delta_chunk, deltas) if chunk)

    def _delta_chunk(self, delta: Delta) -> Json | None:
        """None if the token has nothing to show yet."""
        body, said = self._job.body, delta.said
        text = said.content or said.reasoning or said.calls if said else delta.text
        visible = text or delta.finish or body.alternatives is not None or body.return_token_ids
        if not visible and delta.choice in self._begun:
            return None
        chunk = self._chunk([self._choice([delta], streamed=True)])
        if body.stream_options.include_usage:
            chunk["usage"] = None
        return chunk

    def usage_chunk(self, choices: Sequence[Choice]) -> Json:
        return self._chunk([]) | {"usage": usage(self._job, choices)}

    def _chunk(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self._job.chat else "text_completion"
        return self._head | {"object": kind, "choices": choices}

    def _choice(self, deltas: list[Delta], *, streamed: bool) -> Json:
        job, index = self._job, deltas[0].choice
        shaped: Json = {"index": index, "logprobs": None, "finish_reason": deltas[-1].finish}
        if job.chat:
            role = {} if index in self._begun else {"role": "assistant"}
            message = role | _message(deltas, streamed)
            shaped |= {"delta": message} if streamed else {"message": message | {"refusal": None}}
        else:
            shaped["text"] = "".join([delta.text for delta in deltas])
        self._begun.add(index)
        if job.body.alternatives is not None:
            shaped["logprobs"] = (
                self._chat_logprobs(deltas) if job.chat else self._completion_logprobs(deltas)
            )
        if job.body.return_token_ids:
            shaped["token_ids"] = [delta.token.id for delta in deltas if delta.token]
        return shaped

    def _chat_logprobs(self, deltas: list[Delta]) -> Json:
        @functools.cache
        def spelled(token: int) -> tuple[str, list[int]]:
            spelling = self._job.vocabulary.spelling(token)
            return spelling.decode(errors="replace"), list(spelling)

        def entry(token: int, logprob: float | None) -> Json:
            text, numbers = spelled(token)
            return {"token": text, "logprob": logprob, "bytes": numbers}

        tokens = [delta.token for delta in deltas if delta.token]
        content = [
            entry(t.id, t.logprob) | {"top_logprobs": [entry(*top) for top in t.top or ()]} for t in tokens
        ]
        return {"content": content, "refusal": None}

    def _completion_logprobs(self, deltas: list[Delta]) -> Json:
        def top(token: Token) -> Json | None:
            entries = [*(token.top or ()), (token.id, token.logprob)]
            return None if token.logprob is None else {name(each): logprob for each, logprob in entries}

        name = self._job.vocabulary.name
        placed = [*deltas[0].scored, *((delta.token, delta.offset) for delta in deltas if delta.token)]
        return {
            "tokens": [name(token.id) for token, _ in placed],
            "token_logprobs": [token.logprob for token, _ in placed],
            "top_logprobs": [top(token) for token, _ in placed],
            "text_offset": [offset for _, offset in placed],
        }


def _message(deltas: list[Delta], streamed: bool) -> Json:
    if not (sayings := [delta.said for delta in deltas if delta.said]):
        return {"content": "".join([delta.text for delta in deltas])}
    message: Json = {"content": "".join(said.content for said in sayings)}
    if reasoning := "".join(said.reasoning for said in sayings):
        message |= {"reasoning": reasoning, "reasoning_content": reasoning}  # clients know one or the other
    if parts := [part for said in sayings for part in said.calls]:
        message |= {"content": message["content"] or None, "tool_calls": _calls(parts, streamed)}
    return message


def _calls(parts: list[CallPart], streamed: bool) -> list[Json]:
    calls: dict[int, Json] = {}
    for index, name, arguments in parts:
        call = calls.setdefault(
            index, {"function": {"arguments": ""}} | ({"index": index} if streamed else {})
        )
        call["function"]["arguments"] += arguments
        if name:
            call["function"]["name"] = name
            # Mistral's template takes an id of no other length.
            call |= {"id": secrets.token_hex(5)[:9], "type": "function"}
    return list(calls.values())
