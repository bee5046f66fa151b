"""Finding what a schema's references point to. Nothing outside the schema is known, so nothing is fetched."""

import contextlib
from typing import Any
from urllib.parse import urljoin

import referencing
import referencing.jsonschema

MAX_SUBSCHEMAS = 65_536
MAX_ID_LENGTH = 1024
MALFORMED = (AttributeError, TypeError, ValueError)
"""What `referencing` raises where a schema has the wrong shape."""


class SchemaError(Exception):
    pass


def dialect_of(root: Any) -> referencing.Specification[Any]:
    """With no `$schema` it is 2019-09, which knows both spellings of `$defs` and of `items`."""
    named = str(root.get("$schema")) if isinstance(root, dict) else ""
    draft = referencing.jsonschema.specification_with(named, default=referencing.jsonschema.DRAFT201909)

    def id_of(schema: Any) -> str | None:
        """Some generators give every subschema its own pointer as an id, which is no new base."""
        own = draft.id_of(schema)
        return own if isinstance(own, str) and not own.startswith("#") else None

    return referencing.Specification(  # type: ignore[call-arg]
        name=draft.name,
        id_of=id_of,
        subresources_of=draft.subresources_of,
        maybe_in_subresource=draft.maybe_in_subresource,
        anchors_in=lambda _, schema: draft.anchors_in(schema),
    )


def resolver_for(root: referencing.Resource[Any]) -> Any:
    """The ids and anchors are indexed once. In a malformed schema, pointers alone still work."""
    registry: referencing.Registry[Any] = referencing.Registry().with_resource("", root)
    with contextlib.suppress(*MALFORMED):
        registry = registry.with_resource(root.id() or "", root)
        _check_size(root)
        registry = registry.crawl()
    return registry.resolver()


def check_count(subschemas: int) -> None:
    if subschemas > MAX_SUBSCHEMAS:
        raise SchemaError(f"the schema has more than {MAX_SUBSCHEMAS} subschemas.")


def _check_size(root: referencing.Resource[Any]) -> None:
    """Goes the way that indexing will, which keeps each id joined to all those above it."""
    unvisited = [("", root)]
    found = 1
    while unvisited:
        base, resource = unvisited.pop()
        if own := resource.id():
            base = urljoin(base, own)
        if len(base) > MAX_ID_LENGTH:
            raise SchemaError(f"the id {base:.80}... is longer than {MAX_ID_LENGTH} characters.")
        for subresource in resource.subresources():
            check_count(found := found + 1)
            unvisited.append((base, subresource))
