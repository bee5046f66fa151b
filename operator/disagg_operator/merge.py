"""Kubernetes' strategic merge, for pod templates."""

from typing import Any

# The lists that are merged item by item, and the key that names an item. Other lists are replaced.
_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "env": "name",
    "volumes": "name",
    "imagePullSecrets": "name",
    "resourceClaims": "name",
    "schedulingGates": "name",
    "volumeMounts": "mountPath",
    "volumeDevices": "devicePath",
    "ports": "containerPort",
    "hostAliases": "ip",
    "topologySpreadConstraints": "topologyKey",
}
_ONE_SOURCE = ("env", "volumes")  # an item has one of several sources, so two cannot be merged


def merge(base: Any, patch: Any, field: str = "") -> Any:
    """Changes neither argument. What is malformed is kept, for the API server to name."""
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


def _merge_items(base: list[dict[str, Any]], patch: list[dict[str, Any]], field: str) -> list[Any]:
    key, replace = _KEYS[field], {"$patch": "replace"}
    items = {} if replace in patch else {repr(item.get(key)): item for item in base}
    for item in patch:
        name = repr(item.get(key))
        if item.get("$patch") == "delete":
            items.pop(name, None)
        elif item != replace:
            items[name] = merge(None if field in _ONE_SOURCE else items.get(name), item)
    return list(items.values())


def _is_items(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)
