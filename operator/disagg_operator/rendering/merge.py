"""This module implements Kubernetes' strategic merge for pod templates."""

import itertools
from typing import Any

# These lists are merged item by item, and `_KEYS` identifies an item. Other lists are replaced.
_BY_NAME = (
    "containers",
    "initContainers",
    "env",
    "volumes",
    "imagePullSecrets",
    "resourceClaims",
    "claims",
    "schedulingGates",
)
_KEYS = dict.fromkeys(_BY_NAME, ("name",)) | {
    "volumeMounts": ("mountPath",),
    "volumeDevices": ("devicePath",),
    "ports": ("containerPort", "protocol"),
    "hostAliases": ("ip",),
    "topologySpreadConstraints": ("topologyKey", "whenUnsatisfiable"),
}
_DEFAULTS = {"protocol": "TCP"}
_ONE_SOURCE = ("env", "volumes")  # an item has one of several sources, so two cannot be merged


def merge(base: Any, patch: Any, field: str = "") -> Any:
    """Neither argument is changed. Malformed values are kept, so that the API server reports them."""
    if isinstance(patch, dict):
        merged = dict(base) if isinstance(base, dict) and patch.get("$patch") != "replace" else {}
        for key, value in patch.items():
            if value is None or (isinstance(value, dict) and value.get("$patch") == "delete"):
                merged.pop(key, None)
            elif key != "$patch":
                merged[key] = merge(merged.get(key), value, key)
        return merged
    if field in _KEYS and _is_items(patch):
        return _merge_items(base if _is_items(base) else [], patch, field)
    return patch


def containers_of(template: dict[str, Any]) -> list[dict[str, Any]]:
    return items_of(template.get("spec"), "containers")


def items_of(section: Any, field: str) -> list[dict[str, Any]]:
    """This returns the list in a field, or an empty list if the field is missing or malformed."""
    items: Any = section.get(field) if isinstance(section, dict) else None
    return items if _is_items(items) else []


def _merge_items(base: list[dict[str, Any]], patch: list[dict[str, Any]], field: str) -> list[Any]:
    """The patch's items keep their order, since a variable can refer only to those before it."""

    def name_of(item: dict[str, Any]) -> str:
        return repr([item.get(key) or _DEFAULTS.get(key) for key in _KEYS[field]])

    replace = {"$patch": "replace"}
    unplaced = {} if replace in patch else {name_of(item): item for item in base}
    patched = set(map(name_of, patch))
    items: dict[str, Any] = {}
    for item in patch:
        name = name_of(item)
        for earlier in list(itertools.takewhile(name.__ne__, unplaced)):
            if earlier not in patched:
                items[earlier] = unplaced.pop(earlier)
        own = unplaced.pop(name, items.get(name))
        if item.get("$patch") == "delete":
            items.pop(name, None)
        elif item != replace:
            items[name] = merge(None if field in _ONE_SOURCE else own, item)
    return [*items.values(), *unplaced.values()]


def _is_items(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)
