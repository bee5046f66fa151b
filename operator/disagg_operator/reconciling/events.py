"""An event of the policy's, as a Kubernetes Event."""

from datetime import UTC, datetime

from disagg_core.record import Json
from disagg_core.spec import KIND
from disagg_core.supervision.policy import Event
from disagg_operator.api import MANAGER


def kubernetes_event(resource: Json, event: Event, nanoseconds: int) -> Json:
    """Its name ends with the Unix time, so that the names sort as the events happened."""
    subject = {key: resource["metadata"][key] for key in ("name", "namespace", "uid")}
    now = datetime.fromtimestamp(nanoseconds // 10**9, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": f"{subject['name']}.{nanoseconds:x}"},
        "involvedObject": subject | {"apiVersion": resource["apiVersion"], "kind": KIND},
        "type": "Warning" if event.warning else "Normal",
        "reason": event.reason,
        "message": event.message[:1024],
        "source": {"component": MANAGER},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
