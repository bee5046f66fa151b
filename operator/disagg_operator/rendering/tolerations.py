"""How long a pod may stay on a node that Kubernetes has stopped hearing from."""

from disagg_core.record import Json
from disagg_operator.rendering.merge import items_of

_TAINTS = ("node.kubernetes.io/unreachable", "node.kubernetes.io/not-ready")
_TOLERATION_SECONDS = 60


def short_tolerations(template: Json) -> Json:
    """Returns a patch. A pod that was not ready shows no mark, so Kubernetes is told to evict it sooner."""
    theirs = items_of(template.get("spec"), "tolerations")
    evicting = [each.get("key") or None for each in theirs if each.get("effect") in (None, "", "NoExecute")]
    ours = [
        {"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": _TOLERATION_SECONDS}
        for key in _TAINTS
        if key not in evicting and None not in evicting
    ]
    is_malformed = template.get("spec", {}).get("tolerations", theirs) != theirs
    return {} if is_malformed else {"spec": {"tolerations": [*theirs, *ours]}}
