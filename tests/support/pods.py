"""The tests' own scripts, as pods on the test cluster."""

import contextlib
from pathlib import Path

from tests.support import hub
from tests.support.cluster import kubectl, router_image


@contextlib.contextmanager
def script_in_pod(path, *arguments, port=None, node=None):
    """Yields the pod's address, once it listens on `port`. It has the claim of models at /models."""
    name = path.stem.replace("_", "-")
    container = {
        "name": name,
        "image": router_image(),
        "command": ["python", "-c", path.read_text(), *arguments],
        "volumeMounts": [{"name": "models", "mountPath": "/models"}],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    if port:
        container["readinessProbe"] = {"tcpSocket": {"port": port}, "periodSeconds": 1}
    spec = {
        "containers": [container],
        "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 0,
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
    }
    if node:
        spec["nodeName"] = node
    metadata = {"name": name, "labels": {"script": name}}
    kubectl("create", "-f-", stdin={"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    try:
        kubectl("wait", f"pod/{name}", "--for=condition=Ready", "--timeout=120s")
        yield kubectl("get", f"pod/{name}", "--output=jsonpath={.status.podIP}")
    finally:
        kubectl("delete", f"pod/{name}")


@contextlib.contextmanager
def hub_in_pod(name, folder, download_seconds=0):
    """Yields the part of a role's spec that sends its workers there, since pods may reach no other hub."""
    with script_in_pod(Path(hub.__file__), name, folder, str(download_seconds), port=hub.POD_PORT) as address:
        endpoint = {"name": "HF_ENDPOINT", "value": f"http://{address}:{hub.POD_PORT}"}
        yield {"podTemplate": {"spec": {"containers": [{"name": "worker", "env": [endpoint]}]}}}
