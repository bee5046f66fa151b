"""The OpenAPI description."""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from disagg_core.errors import Code
from disagg_core.record import Json
from disagg_router.api.bodies import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from disagg_router.api.responses import (
    Error,
)

_REFERENCE = "#/components/schemas/{model}"
_STREAM = (
    "With `stream`, a `data:` event for each chunk, in which a chat's choices have a `delta` for their "
    "`message`. An error is one more event. The last is `data: [DONE]`."
)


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
    responses = errors(400, 401, 404, 408, 413, 429, 503, *((422, 502) if generates else ()))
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
