"""A change that arrives during a rollout.

Kubernetes makes room for it by deleting the oldest pods that are not available. A pod that has been ready for
less than `minReadySeconds` is such a pod, even if it is the only one that serves.
"""

from disagg_core.record import Json
from disagg_operator.objects import is_rolling, revision


def paused_until_safe(wanted: Json, actual: Json) -> Json:
    """The Deployment to apply: paused, for as long as its new revision would cost a serving pod."""
    spec, status = actual["spec"], actual.get("status", {})
    unbegun = spec.get("paused") or revision(spec["template"]) != revision(wanted["spec"]["template"])
    settling = status.get("availableReplicas", 0) < min(status.get("readyReplicas", 0), spec["replicas"])
    if unbegun and settling and is_rolling(actual):
        return wanted | {"spec": wanted["spec"] | {"paused": True}}
    return wanted
