"""The parts of request bodies: messages, tools and formats."""

import itertools
from typing import Annotated, Any, Literal, Self

import pydantic_core
from pydantic import BaseModel, BeforeValidator, ConfigDict, FailFast, Field, field_validator, model_validator

from disagg_core.record import Json
from disagg_router.api import json_text


def at_most(count: int) -> BeforeValidator:
    """Checks the length of a list or a map before its items, which pydantic's own limit does not."""

    def check(items: Any) -> Any:
        if isinstance(items, list | dict) and len(items) > count:
            raise ValueError(f"it has {len(items)} items, and the limit is {count}")
        return items

    return BeforeValidator(check)


def allow_nulls(schema: Json) -> None:
    """For the OpenAPI description of a model to which null means unset."""
    for name, field in schema["properties"].items():
        if name not in schema.get("required", ()):
            notes = {key: field.pop(key) for key in ("title", "description", "default") if key in field}
            options = [option for option in field.get("anyOf", [field]) if option != {"type": "null"}]
            schema["properties"][name] = notes | {"anyOf": [*options, {"type": "null"}]}


class Part(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, json_schema_extra=allow_nulls)

    @model_validator(mode="before")
    @classmethod
    def _null_means_unset(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        given = ((key, value) for key, value in data.items() if value is not None)
        if cls.model_config["extra"] == "forbid":
            # One more than it has fields is sure to be refused, and each of the rest would be an error too.
            return dict(itertools.islice(given, len(cls.model_fields) + 1))
        return dict(given)


class OpenPart(Part):
    """Clients add fields of their own, or send back all that a response had."""

    model_config = ConfigDict(extra="allow")


class StreamOptions(OpenPart):
    include_usage: bool = False


class JsonSchema(Part):
    name: str = ""
    description: str = ""
    schema_: Json | bool = Field({"type": "object"}, alias="schema")
    strict: bool = True
    """The schema is enforced either way."""


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _schema_goes_with_its_type(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("json_schema must be given if the type is json_schema, and only then")
        return self


class StructuredOutputs(Part):
    """Exactly one of these."""

    json_: Json | bool | None = Field(None, alias="json")
    """A schema, or its text."""
    json_object: Literal[True] | None = None
    regex: str | None = None
    choice: Annotated[list[str], Field(min_length=1, fail_fast=True)] | None = None
    grammar: str | None = None
    """In GBNF."""

    @field_validator("json_", mode="before", json_schema_input_type=Json | bool | str)
    @classmethod
    def _from_text(cls, schema: Any) -> Any:
        return json_text.parse(schema.encode()) if isinstance(schema, str) else schema

    @model_validator(mode="after")
    def _exactly_one(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise ValueError("give exactly one of json, json_object, regex, choice and grammar")
        return self


class Named(OpenPart):
    name: Annotated[str, Field(min_length=1, max_length=128)]


class Function(Named):
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False
    """Enforce `parameters` even where the model chooses whether to call."""


class Tool(OpenPart):
    type: Literal["function"] = "function"
    function: Function

    def for_template(self) -> Json:
        return {"type": "function", "function": self.function.model_dump(exclude_unset=True)}


class NamedTool(Part):
    type: Literal["function"] = "function"
    function: Named


class CalledFunction(Named):
    arguments: str | Json = "{}"

    def for_template(self) -> Json:
        """Templates take arguments as an object. Those of a call that was cut off stay text."""
        try:
            return {"name": self.name, "arguments": pydantic_core.from_json(self.arguments)}  # type: ignore[arg-type]
        except (ValueError, TypeError):
            return {"name": self.name, "arguments": self.arguments}


class ToolCall(OpenPart):
    id: str = ""
    function: CalledFunction


class TextPart(OpenPart):
    type: Literal["text"]
    text: str


class Message(OpenPart):
    """Other fields go to the chat template as they are."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    tool_calls: Annotated[list[ToolCall], FailFast()] = []

    @model_validator(mode="before")
    @classmethod
    def _has_content(cls, data: Any) -> Any:
        """Or text under another name would be dropped, and the model would answer an empty message."""
        if isinstance(data, dict) and "content" not in data and data.get("role") != "assistant":
            raise ValueError("a message needs its text in content")
        return data

    @field_validator("content", mode="before", json_schema_input_type=str | list[TextPart])
    @classmethod
    def _as_text(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        for part in content:
            kind = part.get("type") if isinstance(part, dict) else type(part).__name__
            if kind != "text":
                raise ValueError(f"a part of type {kind!s:.100} is not supported, only text")
            if not isinstance(part.get("text"), str):
                raise ValueError("a text part needs its text")
        return "\n".join(part["text"] for part in content)

    def for_template(self) -> Json:
        message = {"role": "system" if self.role == "developer" else self.role, "content": self.content}
        calls = [
            {"id": c.id, "type": "function", "function": c.function.for_template()} for c in self.tool_calls
        ]
        extra = dict(self.model_extra or {})
        if "reasoning" in extra:
            extra.setdefault("reasoning_content", extra.pop("reasoning"))
        return message | extra | ({"tool_calls": calls} if calls else {})
