"""Responses, chunks and errors in OpenAI's shapes."""

import time
from collections.abc import Sequence
from typing import Any

from disagg_core.errors import Code, RequestError
from disagg_core.settings import RouterSettings
from disagg_router.api.job import Job
from disagg_router.choice import Choice, Delta

Json = dict[str, Any]


def error_body(error: RequestError) -> Json:
    kind = "server_error" if error.code.http_status >= 500 else "invalid_request_error"
    if error.code is Code.OVERLOADED:
        kind = "rate_limit_error"
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def error_headers(error: RequestError) -> dict[str, str]:
    if error.final:
        return {"x-should-retry": "false"}
    return {"retry-after": "1"} if error.code is Code.OVERLOADED else {}


def usage(job: Job, choices: Sequence[Choice]) -> Json:
    prompt, output = sum(map(len, job.prompts)), sum(len(choice.output) for choice in choices)
    cached = 0
    for first in range(
        0, len(choices), job.body.n
    ):  # what one choice finds cached, another may have computed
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

    def response(self, deltas: list[Delta], choices: Sequence[Choice]) -> Json:
        by_choice: list[list[Delta]] = [[] for _ in choices]
        for delta in deltas:
            by_choice[delta.choice].append(delta)
        kind = "chat.completion" if self._job.chat else "text_completion"
        shaped = [self._choice(own, "message") for own in by_choice]
        return self._head | {"object": kind, "choices": shaped, "usage": usage(self._job, choices)}

    def chunk(self, delta: Delta) -> Json | None:
        """None if the token has nothing to show yet."""
        body = self._job.body
        visible = delta.text or delta.finish or body.alternatives is not None or body.return_token_ids
        return (
            self._chunk([self._choice([delta], "delta")])
            if visible or delta.choice not in self._begun
            else None
        )

    def usage_chunk(self, choices: Sequence[Choice]) -> Json:
        return self._chunk([]) | {"usage": usage(self._job, choices)}

    def _chunk(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self._job.chat else "text_completion"
        return self._head | {"object": kind, "choices": choices}

    def _choice(self, deltas: list[Delta], key: str) -> Json:
        job, index, text = self._job, deltas[0].choice, "".join(delta.text for delta in deltas)
        shaped: Json = {"index": index, "logprobs": None, "finish_reason": deltas[-1].finish}
        if job.chat:
            shaped[key] = (
                {"content": text} if index in self._begun else {"role": "assistant", "content": text}
            )
        else:
            shaped["text"] = text
        self._begun.add(index)
        if job.body.alternatives is not None:
            shaped["logprobs"] = (
                self._chat_logprobs(deltas) if job.chat else self._completion_logprobs(deltas)
            )
        if job.body.return_token_ids:
            shaped["token_ids"] = [delta.token.id for delta in deltas if delta.token]
        return shaped

    def _chat_logprobs(self, deltas: list[Delta]) -> Json:
        def entry(token: int, logprob: float | None) -> Json:
            spelling = self._job.vocabulary.spelling(token)
            return {"token": spelling.decode(errors="replace"), "logprob": logprob, "bytes": list(spelling)}

        tokens = [delta.token for delta in deltas if delta.token]
        content = [
            entry(t.id, t.logprob) | {"top_logprobs": [entry(*top) for top in t.top or ()]} for t in tokens
        ]
        return {"content": content, "refusal": None}

    def _completion_logprobs(self, deltas: list[Delta]) -> Json:
        def name(token: int) -> str:
            # Escapes keep parts of characters apart, as keys must be.
            return self._job.vocabulary.spelling(token).decode(errors="backslashreplace")

        tokens = [delta.token for delta in deltas if delta.token]
        return {
            "tokens": [name(token.id) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [{name(i): p for i, p in [*(t.top or ()), (t.id, t.logprob)]} for t in tokens],
            "text_offset": [delta.offset for delta in deltas if delta.token],
        }
