"""What a request's output must look like, as text for the compiler."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from disagg_core.errors import Code, RequestError
from disagg_router.api.parts import Function, ResponseFormat, StructuredOutputs
from disagg_router.grammar.references import SchemaError
from disagg_router.grammar.schema import MAX_GRAMMAR_LENGTH, enforceable
from disagg_router.text.reply import CLOSE_CALL, CLOSE_THOUGHT, OPEN_CALL, OPEN_THOUGHT, CallFormat

_ANY_OBJECT: dict[str, Any] = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


@dataclass(frozen=True)
class Constraint:
    param: str
    """The field of the request that it comes from."""
    syntax: str
    text: str

    def __post_init__(self) -> None:
        _check_length(len(self.text), self.param)


def answer_constraint(shape: ResponseFormat, outputs: StructuredOutputs | None) -> Constraint | None:
    if outputs is None:
        if shape.type == "text":
            return None
        schema = shape.json_schema.schema_ if shape.json_schema else _ANY_OBJECT
        return Constraint("response_format", "json", _schema(schema, "response_format"))
    param = "structured_outputs"
    if outputs.regex is not None:
        return Constraint(param, "regex", outputs.regex)
    if outputs.choice is not None:
        # As one terminal. A rule would cost the parser an item for each option.
        _check_length(len(outputs.choice), param)
        options = "|".join(json.dumps(option, ensure_ascii=False) for option in outputs.choice)
        return Constraint(param, "lark", f"start: CHOICE\nCHOICE: {options}")
    if outputs.grammar is not None:
        return Constraint(param, "gbnf", outputs.grammar)
    return Constraint(param, "json", _schema(_ANY_OBJECT if outputs.json_object else outputs.json_, param))


def call_constraint(
    functions: list[Function],
    form: CallFormat,
    token_of: Callable[[str], int | None],
    *,
    forced: bool,
    several: bool,
    answer: Constraint | None,
) -> Constraint:
    """Calls in the model's own format. Unless they are `forced`, the `answer` or any text will do instead."""

    def marker(text: str) -> str:
        # To llguidance, no text matches a token that was added to the vocabulary.
        return json.dumps(text) if (token := token_of(text)) is None else f"<[{token}]>"

    key, rules = "arguments" if form == "tagged" else "parameters", []
    for index, function in enumerate(functions):
        head = json.dumps(f'{{"name": {json.dumps(function.name)}, "{key}": ')
        schema = _ANY_OBJECT
        if forced or function.strict:
            schema = (function.parameters or _NO_ARGUMENTS) | _ANY_OBJECT
        rules += [f'call_{index}: {head} arguments_{index} "}}"']
        rules += [f"arguments_{index}: %json {_schema(schema, 'tools', function.name)}"]
        _check_length(sum(map(len, rules)), "tools")
    rules.append("call: " + " | ".join(f"call_{index}" for index in range(len(functions))))
    if form == "tagged":
        more = f'("\\n" {marker(OPEN_CALL)} rest)*' if several else ""
        rules += [f'rest: "\\n" call "\\n" {marker(CLOSE_CALL)}', f"calls: {marker(OPEN_CALL)} rest {more}"]
        rules += [r"TEXT: /(.|\n)*/", f"spelled[lazy]: TEXT {json.dumps(OPEN_CALL)}"]
        free = f"TEXT | spelled rest {more}" + ("" if token_of(OPEN_CALL) is None else " | TEXT calls")
    else:
        python = "" if (tag := token_of("<|python_tag|>")) is None else f"<[{tag}]>?"
        rules.append(f"calls: {python} call")
        free = r"/\s{0,4}[^{\s](.|\n)*/"
    if forced:
        start = "calls"
    elif answer:
        start = "calls | answer"
        rules.append(f"answer: %json {answer.text}")
    elif token_of(OPEN_THOUGHT) is not None:
        start = rf"{marker(OPEN_THOUGHT)}? (/(.|\n)*/ {marker(CLOSE_THOUGHT)})? (calls | {free})"
    else:
        start = f"calls | {free}"
    return Constraint("tools", "lark", "\n".join([f"start: {start}", *rules]))


def _check_length(length: int, param: str) -> None:
    if length > MAX_GRAMMAR_LENGTH:
        problem = f"{param}: it has {length} characters or more, and the limit is {MAX_GRAMMAR_LENGTH}."
        raise RequestError(Code.INVALID_GRAMMAR, problem, param)


def _schema(schema: Any, param: str, function: str | None = None) -> str:
    try:
        return json.dumps(enforceable(schema), ensure_ascii=False, separators=(",", ":"))
    except SchemaError as error:
        place = f"{param}, {function}" if function else param
        raise RequestError(Code.INVALID_GRAMMAR, f"{place}: {error!s:.1000}", param) from None
