"""Manifests as people write them: YAML in, and deployments or a message that names the field out."""

import difflib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from disagg_core.spec import GROUP, KIND, DisaggDeployment

MAX_BYTES = 3 * 2**20  # the API server's limit on a request


class ManifestError(Exception):
    """One line for each thing that is wrong."""


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which plain YAML silently keeps the last."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen: set[Hashable] = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value} is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return node


# To kubectl, as in JSON, a date is text.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def load(source: bytes) -> list[DisaggDeployment]:
    """Every DisaggDeployment in a YAML or JSON file. Other kinds are skipped."""
    if len(source) > MAX_BYTES:
        raise ManifestError(f"the file is larger than {MAX_BYTES // 2**20} MiB")
    try:
        documents = list(_objects(list(yaml.load_all(source, _Loader))))
    except (yaml.YAMLError, RecursionError) as error:
        raise ManifestError(f"not valid YAML: {error}") from None
    deployments = [parse(document) for document in documents if _is_ours(document)]
    if not deployments:
        kinds = ", ".join(sorted({str(document.get("kind", "no kind")) for document in documents}))
        raise ManifestError(f"no {KIND} found" + (f", only: {kinds}" if kinds else ""))
    return deployments


def parse(document: dict[str, Any]) -> DisaggDeployment:
    try:
        return DisaggDeployment.model_validate(document)
    except ValidationError as error:
        raise ManifestError("\n".join(map(_explain, error.errors()))) from None


def _objects(documents: Sequence[Any]) -> Iterator[dict[str, Any]]:
    for document in documents:
        if isinstance(document, dict):
            if document.get("kind") == "List" and isinstance(document.get("items"), list):
                yield from _objects(document["items"])
            else:
                yield document


def _is_ours(document: dict[str, Any]) -> bool:
    """By either mark, so that a typo in the other is reported and not skipped."""
    return document.get("kind") == KIND or str(document.get("apiVersion")).startswith(GROUP)


def _explain(error: ErrorDetails) -> str:
    path, given = error["loc"], error["input"]
    if error["type"] == "extra_forbidden":
        names = _field_names(path[:-1])
        nearest = difflib.get_close_matches(str(path[-1]), names, n=1)
        hint = f"Did you mean {nearest[0]}?" if nearest else f"The fields here are {', '.join(names)}."
        problem = f"unknown field. {hint}"
    elif error["type"] == "missing":
        problem = "this field is required"
    elif error["type"] == "model_type":
        problem = f"expected a mapping with fields such as {_field_names(path)[0]}"
    else:
        problem = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if not isinstance(given, dict | list):
            problem += f" (got {given!r:.80})"
        if error["type"] == "string_type" and isinstance(given, int | float):
            problem += ". Put it in quotes."
    return f"{'.'.join(map(str, path))}: {problem}"


def _field_names(path: Sequence[int | str]) -> list[str]:
    section: type[BaseModel] = DisaggDeployment
    for name in path:
        kind: Any = next(field.annotation for field in section.model_fields.values() if field.alias == name)
        section = (get_args(kind) or (kind,))[0]
    return [field.alias or name for name, field in section.model_fields.items()]
