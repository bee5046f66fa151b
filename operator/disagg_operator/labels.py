"""How children and their pods are marked."""

PREFIX = "disagg.dev/"
DEPLOYMENT = "disagg.dev/deployment"
COMPONENT = "disagg.dev/component"
WORKER = "disagg.dev/worker"
GROUP = "disagg.dev/group"
POD_INDEX = "apps.kubernetes.io/pod-index"
"""Kubernetes numbers a group's pods with this. A lone worker has 0 too, so that 0 selects the fronts."""
RESTING = "disagg.dev/resting"
"""An annotation: why a group has no pods for now."""
REVISION = "disagg.dev/revision"
"""An annotation: the hash of the pod template that a pod was made from."""
RETRY = "disagg.dev/retry"
TOKEN = "disagg.dev/token"
"""An annotation: a hash of the workers' token, so that a new one replaces the pods."""
TOKEN_KEY = "token"
"""Within its Secret."""
WORKER_CONTAINER = "worker"


def of_component(name: str, component: str) -> dict[str, str]:
    return {DEPLOYMENT: name, COMPONENT: component}


def container_name(component: str) -> str:
    return "router" if component == "router" else WORKER_CONTAINER


def common(name: str) -> dict[str, str]:
    return {"app.kubernetes.io/name": "disagg", "app.kubernetes.io/managed-by": "disagg", DEPLOYMENT: name}


def workers_name(name: str) -> str:
    """Of the headless Service, the NetworkPolicy and the token's Secret."""
    return f"{name}-workers"
