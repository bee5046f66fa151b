"""This module reads YAML manifests into deployments, or says which field is wrong."""

import functools
import itertools
import json
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import yaml
from pydantic import ValidationError

from disagg_core.mistakes import NO_BREAK_SPACE_HINT, explain
from disagg_core.spec import GROUP, KIND, VERSION, DisaggDeployment

MAX_BYTES = 3 * 2**20  # the API server's limit on a request


class ManifestError(Exception):
    """The message has one line for each mistake in the manifest."""


class _Loader(yaml.SafeLoader):
    """This loader produces only JSON's types, as kubectl does."""

    expanded_size = 0

    def construct_document(self, node: yaml.Node) -> Any:
        """Aliases can double a document with every line, so it is measured before it is built."""

        @functools.cache
        def size(part: yaml.Node) -> int:
            if isinstance(part, yaml.ScalarNode):
                return len(part.value) or 1
            is_mapping = isinstance(part, yaml.MappingNode)
            return 1 + sum(map(size, itertools.chain(*part.value) if is_mapping else part.value))

        self.expanded_size += size(node)
        if self.expanded_size > MAX_BYTES:
            raise ManifestError(
                f"with its aliases written out, the file is larger than {MAX_BYTES // 2**20} MiB"
            )
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        mapping = super().construct_mapping(node, deep)
        return {key if isinstance(key, str) else json.dumps(key): value for key, value in mapping.items()}

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Refuses a repeated key, of which plain YAML silently keeps the last."""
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


# JSON has no dates, bytes or sets.
for _tag, _replacement in {"timestamp": "str", "binary": "str", "set": "map"}.items():
    _Loader.add_constructor(
        f"tag:yaml.org,2002:{_tag}", _Loader.yaml_constructors[f"tag:yaml.org,2002:{_replacement}"]
    )

# JSON and kubectl read 1e6 as a number, where PyYAML wants a point and a sign.
_EXPONENTIAL = re.compile(r"[-+]?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]{1,2}$")
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENTIAL, list("-+0123456789"))


def load(source: bytes) -> list[DisaggDeployment]:
    """Returns every DisaggDeployment in a YAML or JSON file. Other kinds are skipped."""
    if len(source) > MAX_BYTES:
        raise ManifestError(f"the file is larger than {MAX_BYTES // 2**20} MiB")
    try:
        documents = list(_objects(list(yaml.load_all(source, _Loader))))
    except RecursionError:
        raise ManifestError(
            "not valid YAML: it is nested too deeply, or an alias is inside its own anchor"
        ) from None
    except (yaml.YAMLError, ValueError, LookupError) as error:
        # PyYAML raises the last two for a value that does not fit its tag.
        problem = str(error).replace('in "<byte string>", ', "at ")
        remedies = ["Indent with spaces, not tabs."] if "character '\\t'" in problem else []
        if "\N{NO-BREAK SPACE}".encode() in source:  # YAML complains some lines after it
            remedies.append(NO_BREAK_SPACE_HINT)
        raise ManifestError("\n".join([f"not valid YAML: {problem}", *remedies])) from None
    deployments = [parse(document) for document in documents if _is_deployment(document)]
    if not deployments:
        kinds = ", ".join(sorted({str(document.get("kind", "no kind")) for document in documents}))
        found = f"no {KIND} found" + (f", only: {kinds}" if kinds else "")
        raise ManifestError(f"{found}. One has `apiVersion: {GROUP}/{VERSION}` and `kind: {KIND}`.")
    return deployments


def parse(document: dict[str, Any]) -> DisaggDeployment:
    try:
        return DisaggDeployment.model_validate(document)
    except ValidationError as error:
        raise ManifestError("\n".join(map(explain, error.errors()))) from None


def _objects(documents: Sequence[Any]) -> Iterator[dict[str, Any]]:
    for document in documents:
        if isinstance(document, dict):
            if document.get("kind") == "List" and isinstance(document.get("items"), list):
                yield from _objects(document["items"])
            else:
                yield document


def _is_deployment(document: dict[str, Any]) -> bool:
    """Either the kind or the API group suffices, so a typo in the other is reported and not skipped."""
    return document.get("kind") == KIND or str(document.get("apiVersion")).startswith(GROUP)
