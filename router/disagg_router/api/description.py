"""The OpenAPI description. Responses are built as plain dicts, for speed, and tests hold them to these."""

from typing import Any, Literal

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel, ConfigDict
from pydantic.json_schema import models_json_schema

from disagg_core.errors import Code
from disagg_router.api.bodies import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from disagg_router.api.parts import Json
from disagg_router.choice import Finish

_REFERENCE = "#/components/schemas/{model}"
_STREAM = (
    "With `stream`, a `data:` event for each chunk, in which a chat's choices have a `delta` for their "
    "`message`. An error is one more event. The last is `data: [DONE]`."
)


class Shape(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Problem(Shape):
    message: str
    type: Literal["invalid_request_error", "rate_limit_error", "server_error"]
    param: str | None
    code: Code


class Error(Shape):
    error: Problem


class PromptDetails(Shape):
    cached_tokens: int


class Usage(Shape):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


class _Choice(Shape):
    index: int
    finish_reason: Finish
    token_ids: list[int] = []


class _Response(Shape):
    id: str
    created: int
    model: str
    usage: Usage
    warning: str = ""


class CompletionLogprobs(Shape):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(_Choice):
    text: str
    logprobs: CompletionLogprobs | None


class Completion(_Response):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class Alternative(Shape):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(Alternative):
    top_logprobs: list[Alternative]


class ChatLogprobs(Shape):
    content: list[TokenLogprob]
    refusal: None


class FunctionCall(Shape):
    name: str
    arguments: str


class Call(Shape):
    id: str
    type: Literal["function"]
    function: FunctionCall


class AssistantMessage(Shape):
    role: Literal["assistant"]
    content: str | None
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: list[Call] = []


class ChatChoice(_Choice):
    message: AssistantMessage
    logprobs: ChatLogprobs | None


class ChatCompletion(_Response):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class Tokens(Shape):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Text(Shape):
    prompt: str


class Cancellation(Shape):
    id: str
    cancelled: Literal[True]


class Model(Shape):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "disagg"
    max_model_len: int | None


class Models(Shape):
    object: Literal["list"] = "list"
    data: list[Model]


def errors(*statuses: int) -> dict[int | str, Json]:
    return {
        status: {
            "model": Error,
            "description": ", ".join(code for code in Code if code.http_status == status),
        }
        for status in statuses
    }


def posted(body: type[BaseModel], answer: type[BaseModel], *, generates: bool = False) -> dict[str, Any]:
    """The options of a route that reads its own body, within our limits and with our errors."""
    schema = {"$ref": _REFERENCE.format(model=body.__name__)}
    responses = errors(400, 401, 404, 408, 413, 503, *((422, 429, 502) if generates else ()))
    responses[200] = {"model": answer}
    if generates:
        responses[200]["content"] = {"text/event-stream": {"schema": {"description": _STREAM}}}
    content = {"application/json": {"schema": schema}}
    return {"responses": responses, "openapi_extra": {"requestBody": {"required": True, "content": content}}}


def describe(app: FastAPI) -> Json:
    document = get_openapi(title=app.title, version=app.version, routes=app.routes)
    bodies = (CompletionBody, ChatBody, TokenizeBody, DetokenizeBody)
    _, schemas = models_json_schema([(body, "validation") for body in bodies], ref_template=_REFERENCE)
    document["components"]["schemas"] |= schemas["$defs"]
    # FastAPI describes its own refusal of a parameter, and ours are any text.
    for operation in (each for path in document["paths"].values() for each in path.values()):
        if "parameters" in operation:
            del operation["responses"]["422"]
    for unused in ("HTTPValidationError", "ValidationError"):
        del document["components"]["schemas"][unused]
    return document
