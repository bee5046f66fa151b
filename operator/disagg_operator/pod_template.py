"""The pods of a deployment, before the user's `podTemplate` is merged in."""

import math
import os
from dataclasses import dataclass
from typing import Any, Self, cast

from disagg_core.settings import ROUTER_PORT, WORKER_PORT, Settings, router_settings, worker_settings
from disagg_core.spec import Device, Role, Spec
from disagg_core.supervision.policy import GRACE_SECONDS
from disagg_operator import labels

Json = dict[str, Any]

_USER = 65532  # as in the Dockerfile
_PROBE_SECONDS = 2
_UNPUBLISH_SECONDS = 5  # for every node to stop sending connections to a router that leaves


@dataclass(frozen=True)
class Defaults:
    """What the chart decides."""

    image: str = "disagg:0.1.0"
    worker_image: str = "disagg-worker:0.1.0"
    pull_policy: str = "IfNotPresent"
    device: Device = "cuda"

    @classmethod
    def from_environment(cls) -> Self:
        return cls(
            image=os.environ.get("DISAGG_IMAGE", cls.image),
            worker_image=os.environ.get("DISAGG_WORKER_IMAGE", cls.worker_image),
            pull_policy=os.environ.get("DISAGG_PULL_POLICY", cls.pull_policy),
            device=cast(Device, os.environ.get("DISAGG_DEVICE", cls.device)),
        )


def router_template(name: str, spec: Spec, defaults: Defaults) -> Json:
    settings = router_settings(spec, host="", port=ROUTER_PORT, worker_service=f"{name}-workers")
    # It is ready without workers: a Service with no ready pod would refuse clients, and not say why.
    container = _container("router", defaults.image, defaults, settings, ready="/live")
    container["resources"] = {"requests": {"cpu": "100m", "memory": "256Mi"}}
    container["lifecycle"] = {"preStop": {"sleep": {"seconds": _UNPUBLISH_SECONDS}}}
    return {"spec": _pod(spec, container, [])}


def worker_template(role: Role, spec: Spec, defaults: Defaults) -> Json:
    device, model = spec.device or defaults.device, spec.model
    settings = worker_settings(
        spec, role, host="", port=WORKER_PORT, device=device, last_words="/dev/termination-log"
    )
    container = _container("worker", spec.image or defaults.worker_image, defaults, settings, ready="/ready")
    container["resources"] = {"limits": {"nvidia.com/gpu": 1}} if device == "cuda" else {}
    container["volumeMounts"].append({"name": "models", "mountPath": "/models"})
    container["env"].append({"name": "HF_HUB_CACHE", "value": "/models"})
    if model.token_secret_ref:
        container["env"].append(
            {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": model.token_secret_ref.model_dump()}}
        )
    source = (
        {"persistentVolumeClaim": {"claimName": model.claim_name}} if model.claim_name else {"emptyDir": {}}
    )
    return {
        "metadata": {"annotations": {labels.RETRY: str(spec.retry)}},
        "spec": _pod(spec, container, [{"name": "models", **source}]),
    }


def _container(name: str, image: str, defaults: Defaults, settings: Settings, ready: str) -> Json:
    def probe(path: str, period: int, failures: int) -> Json:
        timing = {"periodSeconds": period, "timeoutSeconds": _PROBE_SECONDS, "failureThreshold": failures}
        return {"httpGet": {"path": path, "port": "http"}, **timing}

    liveness = probe("/live", _PROBE_SECONDS, math.ceil(settings.stall_timeout / _PROBE_SECONDS))
    return {
        "name": name,
        "image": image,
        "imagePullPolicy": defaults.pull_policy,
        "command": ["python", "-m", f"disagg_{name}"],
        "env": [{"name": key, "value": value} for key, value in settings.to_environment().items()],
        "ports": [{"name": "http", "containerPort": settings.port}],
        # A front answers before its model has loaded, so a slow download trips nothing.
        "startupProbe": probe("/live", 1, 300),
        "livenessProbe": liveness | {"terminationGracePeriodSeconds": GRACE_SECONDS},
        "readinessProbe": probe(ready, 1, 3),
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [{"name": "tmp", "mountPath": "/tmp"}],
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
        },
    }


def _pod(spec: Spec, container: Json, volumes: list[Json]) -> Json:
    return {
        "containers": [container],
        "volumes": [{"name": "tmp", "emptyDir": {}}, *volumes],
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": math.ceil(spec.recovery.drain_seconds) + 2 * _UNPUBLISH_SECONDS,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _USER,
            "runAsGroup": _USER,
            "fsGroup": _USER,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
