"""The bodies of completion and chat requests."""

import difflib
from typing import Annotated, Any, Literal, Self

import pydantic_core
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from disagg_core import wire
from disagg_core.errors import Code, RequestError

MAX_BODY_BYTES = 8 * 2**20
MAX_CHOICES = 128
MAX_MESSAGES = 10_000
MAX_STOP_STRINGS = 16
MAX_STOP_LENGTH = 256
MAX_BIASES = 1024

# These would change the answer, so each is taken only with a value that leaves it as it is.
_NEUTRAL: dict[str, list[Any]] = {
    "best_of": [1],
    "echo": [False],
    "frequency_penalty": [0],
    "functions": [[]],
    "min_tokens": [0],
    "modalities": [["text"]],
    "presence_penalty": [0],
    "repetition_penalty": [1],
    "response_format": [{"type": "text"}],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
}
_IGNORED = {
    "metadata",
    "parallel_tool_calls",
    "prompt_cache_key",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}

TokenCount = Annotated[int, Field(ge=1, lt=2**31)]
StopString = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]


class StreamOptions(BaseModel):
    include_usage: bool | None = False


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    model: str | None = None
    max_tokens: TokenCount | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: wire.Temperature = 1.0
    top_p: wire.Fraction = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0
    min_p: wire.Fraction = 0.0
    seed: wire.Seed | None = None
    logit_bias: Annotated[dict[wire.TokenId, wire.Bias], Field(max_length=MAX_BIASES)] = {}
    stop: Annotated[list[StopString], Field(max_length=MAX_STOP_STRINGS)] = []
    stop_token_ids: Annotated[list[wire.TokenId], Field(max_length=MAX_BIASES)] = []
    ignore_eos: bool = False
    return_token_ids: bool = False

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            given = pydantic_core.from_json(raw.decode("utf-8-sig"), allow_inf_nan=False)
        except ValueError as error:
            raise RequestError(Code.INVALID_REQUEST, f"The body is not JSON in UTF-8: {error}.") from None
        if not isinstance(given, dict):
            raise RequestError(Code.INVALID_REQUEST, "The body must be a JSON object.")
        given = {name: value for name, value in given.items() if not _means_nothing(name, value)}
        if unknown := next((name for name in given if name not in cls.model_fields), None):
            raise RequestError(Code.INVALID_REQUEST, cls._unsupported(unknown[:100]), unknown[:100])
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            path = ".".join(str(part)[:100] for part in first["loc"])
            problem = first["msg"].removeprefix("Value error, ")
            param = str(first["loc"][0]) if path else None
            raise RequestError(
                Code.INVALID_REQUEST, f"{path}: {problem}" if path else problem, param
            ) from None

    @classmethod
    def _unsupported(cls, name: str) -> str:
        if name in _NEUTRAL:
            return f"{name} is not supported, except as {pydantic_core.to_json(_NEUTRAL[name][0]).decode()}."
        nearest = difflib.get_close_matches(name, cls.model_fields, n=1, cutoff=0.8)
        return f"{name} is not supported." + (f" Did you mean {nearest[0]}?" if nearest else "")

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @property
    def token_limit(self) -> int | None:
        """None means as many as fit."""
        return self.max_tokens

    @property
    def alternatives(self) -> int | None:
        """How many other tokens to report with each token's logprob. None means no logprobs."""
        raise NotImplementedError


def _means_nothing(name: str, value: Any) -> bool:
    return value is None or name in _IGNORED or value in _NEUTRAL.get(name, ())


class CompletionBody(Body):
    max_tokens: TokenCount = 16
    prompt: list[Any]
    """Each prompt, as text or as token ids."""
    logprobs: wire.LogprobCount | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_list(cls, prompt: Any) -> list[Any]:
        def is_prompt(value: Any) -> bool:
            return isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) <= {int})

        if is_prompt(prompt):
            return [prompt]
        if isinstance(prompt, list) and all(map(is_prompt, prompt)):
            return prompt
        raise ValueError("expected text, a list of token ids, or a list of either")

    @model_validator(mode="after")
    def _few_choices(self) -> Self:
        if (choices := self.n * len(self.prompt)) > MAX_CHOICES:
            raise ValueError(f"n times the number of prompts is {choices}, and the limit is {MAX_CHOICES}.")
        return self

    @property
    def alternatives(self) -> int | None:
        return self.logprobs


class Message(BaseModel):
    """Other fields, such as tool_calls, go to the chat template as they are."""

    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""

    @field_validator("content", mode="before")
    @classmethod
    def _as_text(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return "" if content is None else content
        for part in content:
            kind = part.get("type") if isinstance(part, dict) else type(part).__name__
            if kind != "text":
                raise ValueError(f"a part of type {kind!s:.100} is not supported, only text")
            if not isinstance(part.get("text"), str):
                raise ValueError("a text part needs its text")
        return "\n".join(part["text"] for part in content)

    def for_template(self) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role
        return self.model_dump(exclude_none=True) | {"role": role}


class ChatBody(Body):
    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: wire.LogprobCount = 0

    @model_validator(mode="after")
    def _top_needs_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true.")
        return self

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None
