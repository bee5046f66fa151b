"""Which JSON schemas are taken. llguidance skips a keyword that it does not know, and this refuses it."""

import difflib
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

MAX_DEPTH = 64
# Unbounded, a model can go on with whitespace until its tokens run out.
_STYLE = {"whitespace_pattern": r"\x20|\x0A[\x20\x09]{0,24}"}

_ONE = {"items", "additionalItems", "additionalProperties"}
_LISTED = {"anyOf", "oneOf", "allOf", "prefixItems"}
_NAMED = {"properties", "patternProperties", "$defs", "definitions"}
_ENFORCED = {
    *_ONE, *_LISTED, *_NAMED, "$ref", "type", "const", "enum", "required", "minProperties", "maxProperties",
    "minItems", "maxItems", "minLength", "maxLength", "pattern", "format",
    "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf",
}  # fmt: skip
_ANNOTATIONS = {
    "$schema", "$id", "$comment", "title", "description", "default", "example", "examples",
    "deprecated", "readOnly", "writeOnly", "discriminator",
}  # fmt: skip


class SchemaError(Exception):
    pass


def enforceable(schema: Any) -> dict[str, Any]:
    """The schema as llguidance is to have it."""
    nodes = dict(_walk(schema, "#", 0))
    for path, node in nodes.items():
        if isinstance(node, dict):
            _check(node, path, nodes)
    if schema is False:
        raise SchemaError("the schema is false, which nothing satisfies.")
    return ({} if schema is True else schema) | {"x-guidance": _STYLE}


def _walk(node: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    if depth > MAX_DEPTH:
        raise SchemaError(f"the schema is more than {MAX_DEPTH} levels deep.")
    if not isinstance(node, dict | bool):
        raise SchemaError(f"{path} must be a schema: an object, true or false.")
    yield path, node
    for keyword, value in node.items() if isinstance(node, dict) else ():
        if keyword in _NAMED and isinstance(value, dict):
            for name, child in value.items():
                yield from _walk(
                    child, f"{path}/{keyword}/{name.replace('~', '~0').replace('/', '~1')}", depth + 1
                )
        elif keyword in (*_LISTED, "items") and isinstance(value, list):
            for index, child in enumerate(value):
                yield from _walk(child, f"{path}/{keyword}/{index}", depth + 1)
        elif keyword in _ONE:
            yield from _walk(value, f"{path}/{keyword}", depth + 1)


def _check(node: dict[str, Any], path: str, nodes: dict[str, Any]) -> None:
    for keyword in node:
        if keyword == "x-guidance":
            raise SchemaError(f"x-guidance, at {path}, can loosen enforcement.")
        if not (keyword in _ENFORCED or keyword in _ANNOTATIONS or keyword.startswith("x-")):
            nearest = difflib.get_close_matches(keyword[:100], _ENFORCED, n=1, cutoff=0.85)
            hint = f" Did you mean {nearest[0]}?" if nearest else ""
            raise SchemaError(f"the keyword {keyword:.100}, at {path}, would not be enforced.{hint}")
    if node.get("enum") == []:
        raise SchemaError(f"the enum at {path} is empty.")
    if "$ref" in node and unquote(str(node["$ref"])) not in nodes:
        raise SchemaError(f"the $ref {node['$ref']!r:.200}, at {path}, points to no schema in this one.")
    # A grammar cannot keep free names from repeating, and a repeated one counts once.
    least, named = node.get("minProperties"), node.get("required")
    free = node.get("additionalProperties") is not False or "patternProperties" in node
    if isinstance(least, int) and free and least > 1 + (len(named) if isinstance(named, list) else 0):
        raise SchemaError(f"minProperties, at {path}, would not be enforced where names are free.")
