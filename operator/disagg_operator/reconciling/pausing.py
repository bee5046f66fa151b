"""A change that arrives during a rollout may have to wait.

Kubernetes makes room for it by deleting the oldest pods that are not available. A pod that has been ready for
less than `minReadySeconds` is such a pod, even if it is the only one that serves.
"""

from disagg_core.record import Json
from disagg_operator.objects import is_rolling, revision


def paused_until_safe(wanted: Json, actual: Json) -> Json:
    """This returns the Deployment to apply, paused while its new revision would cost a serving pod."""
    spec = actual["spec"]
    status = actual.get("status", {})
    is_pending = spec.get("paused") or revision(spec["template"]) != revision(wanted["spec"]["template"])
    settling = status.get("availableReplicas", 0) < min(status.get("readyReplicas", 0), spec["replicas"])
    if is_pending and settling and is_rolling(actual):
        return wanted | {"spec": wanted["spec"] | {"paused": True}}
    return wanted
