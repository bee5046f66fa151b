"""A lost pod is one that the kubelet has evicted or rejected.

Kubernetes replaces such a pod, and may keep the failed one for days.
"""

from datetime import datetime

from disagg_core.errors import Reason
from disagg_core.record import Json
from disagg_core.supervision.observation import LostPod
from disagg_core.worker_status import Fault
from disagg_operator.objects import component_of

# These reasons are no fault of the pod.
_NODE_IS_LEAVING = ("Terminated", "Shutdown", "NodeShutdown", "Preempting")


def lost_pod(pod: Json) -> LostPod | None:
    metadata = pod["metadata"]
    status = pod["status"]
    reason = status.get("reason")
    if status.get("phase") != "Failed" or not reason or reason in _NODE_IS_LEAVING:
        return None
    component = component_of(pod)
    cause = f"{reason}: {status.get('message', '').strip()[:500].rstrip('.')}"
    if reason == "Evicted":
        remedy = f"Request what it uses in spec.{component}.resources, or give the node more."
        fault = Fault(reason=Reason.CRASHED, message=f"{cause}. {remedy}")
    else:
        remedy = f"Check the node {pod.get('spec', {}).get('nodeName')}, and its device plugin."
        fault = Fault(reason=Reason.POD_NOT_STARTED, message=f"{cause}. {remedy}")
    times = [
        metadata["creationTimestamp"],
        status.get("startTime"),
        *(condition.get("lastTransitionTime") for condition in status.get("conditions", ())),
    ]
    return LostPod(
        name=metadata["name"],
        component=component,
        uid=metadata["uid"],
        created=datetime.fromisoformat(metadata["creationTimestamp"]),
        ended=max(map(datetime.fromisoformat, filter(None, times))),
        fault=fault,
    )
