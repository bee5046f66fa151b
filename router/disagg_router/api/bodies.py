"""The bodies of requests."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import FailFast, Field, field_validator, model_validator

from disagg_core import wire
from disagg_core.record import Json
from disagg_router.api.parsing import Parsed
from disagg_router.api.parts import (
    Function,
    Message,
    NamedTool,
    ResponseFormat,
    StreamOptions,
    StructuredOutputs,
    Tool,
    at_most,
)

MAX_CHOICES = 128
MAX_MESSAGES = 10_000
MAX_TOOLS = 128
MAX_STOP_STRINGS = 16
MAX_STOP_LENGTH = 256
MAX_BIASES = 1024

TokenCount = Annotated[int, Field(ge=0, lt=2**31)]
Messages = Annotated[list[Message], Field(max_length=MAX_MESSAGES), FailFast()]
StopStrings = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]], Field(max_length=MAX_STOP_STRINGS)
]


class Body(Parsed):
    """Where a sampling field is left out, the model's generation_config.json decides."""

    neutral: ClassVar = {
        "best_of": [1],
        "echo": [False],
        "function_call": ["none"],
        "functions": [[]],
        "include_stop_str_in_output": [False],
        "modalities": [["text"]],
        "skip_special_tokens": [True],
        "suffix": [""],
        "tool_choice": ["none", "auto"],
        "tools": [[]],
        "use_beam_search": [False],
    }
    ignored: ClassVar = (
        "metadata",
        "parallel_tool_calls",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
    )

    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    """Takes the place of max_tokens."""
    min_tokens: TokenCount = 0
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: wire.Temperature | None = None
    top_p: wire.Fraction | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: wire.Fraction | None = None
    repetition_penalty: wire.RepetitionPenalty | None = None
    presence_penalty: wire.Penalty = 0.0
    frequency_penalty: wire.Penalty = 0.0
    seed: wire.Seed | None = None
    logit_bias: Annotated[
        dict[wire.TokenId, wire.Bias], Field(max_length=MAX_BIASES), at_most(MAX_BIASES)
    ] = {}
    stop: StopStrings = []
    stop_token_ids: Annotated[list[wire.TokenId], Field(max_length=MAX_BIASES)] = []
    ignore_eos: bool = False
    return_token_ids: bool = False
    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputs | None = None

    @field_validator("stop", mode="before", json_schema_input_type=StopStrings | str)
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.token_limit == 0 and not self.echoes:
            raise ValueError("max_tokens must be at least 1, unless a completion has echo.")
        if self.token_limit is not None and self.min_tokens > self.token_limit:
            raise ValueError(f"min_tokens is {self.min_tokens}, and max_tokens is {self.token_limit}.")
        if self.structured_outputs and self.response_format.type != "text":
            raise ValueError("Give response_format or structured_outputs, and not both.")
        return self

    def settings(self) -> Self:
        """Returns a copy without the parts of free form, which parsed can take twenty times their bytes."""
        emptied = {
            "prompt": [],
            "messages": [],
            "tools": [],
            "tool_choice": "auto",
            "chat_template_kwargs": {},
        }
        plain = {
            "response_format": ResponseFormat(),
            "structured_outputs": None,
            "stream_options": StreamOptions(include_usage=self.stream_options.include_usage),
        }
        return self.model_copy(
            update={name: empty for name, empty in emptied.items() if hasattr(self, name)} | plain
        )

    @property
    def token_limit(self) -> int | None:
        """None means as many as fit."""
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def echoes(self) -> bool:
        return False

    @property
    def scores_prompt(self) -> bool:
        return self.echoes and self.alternatives is not None

    @property
    def alternatives(self) -> int | None:
        """How many other tokens to report with each token's logprob. None means no logprobs."""
        raise NotImplementedError


class CompletionBody(Body):
    max_tokens: TokenCount = 16
    prompt: list[Any]
    """Text, token ids, or a list of either."""
    logprobs: wire.LogprobCount | None = None
    echo: bool = False
    add_special_tokens: bool = True

    @field_validator("prompt", mode="before", json_schema_input_type=str | list[int] | list[str | list[int]])
    @classmethod
    def _as_list(cls, prompt: Any) -> list[Any]:
        def is_prompt(value: Any) -> bool:
            return isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) <= {int})

        if is_prompt(prompt):
            return [prompt]
        if isinstance(prompt, list) and len(prompt) > MAX_CHOICES and is_prompt(prompt[0]):
            raise ValueError(f"there are {len(prompt)} prompts, and the limit is {MAX_CHOICES}")
        if isinstance(prompt, list) and all(map(is_prompt, prompt)):
            return prompt
        raise ValueError("expected text, a list of token ids, or a list of either")

    @model_validator(mode="after")
    def _few_choices(self) -> Self:
        if (choices := self.n * len(self.prompt)) > MAX_CHOICES:
            raise ValueError(f"n times the number of prompts is {choices}, and the limit is {MAX_CHOICES}.")
        return self

    @property
    def echoes(self) -> bool:
        return self.echo

    @property
    def alternatives(self) -> int | None:
        return self.logprobs


class Conversation(Parsed):
    """What goes into the chat template."""

    messages: Annotated[Messages, Field(min_length=1)]
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS), FailFast()] = []
    chat_template_kwargs: Json = {}
    add_generation_prompt: bool | None = None
    """By default, unless the last message is to be continued."""
    continue_final_message: bool = False
    add_special_tokens: bool = False


class ChatBody(Body, Conversation):
    logprobs: bool = False
    top_logprobs: wire.LogprobCount = 0
    tool_choice: NamedTool | Literal["none", "auto", "required"] = "auto"
    parallel_tool_calls: bool = True

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true.")
        if self.forces_call and not self.functions:
            raise ValueError("tool_choice asks for a function that tools does not have.")
        return self

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    @property
    def functions(self) -> list[Function]:
        """Those that may be called."""
        offered = [] if self.tool_choice == "none" else [tool.function for tool in self.tools]
        if isinstance(self.tool_choice, NamedTool):
            return [function for function in offered if function.name == self.tool_choice.function.name]
        return offered

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


class TokenizeBody(Conversation):
    """With either a prompt or messages."""

    messages: Messages = []
    prompt: str | None = None
    add_special_tokens: bool | None = None  # type: ignore[assignment]
    """By default, for a prompt and not for messages."""
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _one_input(self) -> Self:
        if (self.prompt is None) != bool(self.messages):
            raise ValueError("Give either prompt or messages.")
        return self


class DetokenizeBody(Parsed):
    tokens: Annotated[list[wire.TokenId], FailFast()]
