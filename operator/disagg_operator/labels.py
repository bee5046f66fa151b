"""How children and their pods are marked."""

DEPLOYMENT = "disagg.dev/deployment"
COMPONENT = "disagg.dev/component"
WORKER = "disagg.dev/worker"
REVISION = "disagg.dev/revision"
"""An annotation: the hash of the pod template that a pod was made from."""
RETRY = "disagg.dev/retry"


def container_name(component: str) -> str:
    return "router" if component == "router" else "worker"
