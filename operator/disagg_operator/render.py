"""A deployment's children, as a function of its manifest."""

import hashlib
import json

from disagg_core.settings import ROUTER_PORT, WORKER_PORT
from disagg_core.spec import Component, DisaggDeployment
from disagg_operator import labels
from disagg_operator.merge import merge
from disagg_operator.pod_template import Defaults, Json, router_template, worker_template


def children(manifest: DisaggDeployment, defaults: Defaults, *, released: bool = False) -> list[Json]:
    """A skipped or released role has no Deployment, so that no autoscaler can revive it."""
    name = manifest.metadata.name
    front = {
        "selector": {labels.DEPLOYMENT: name, labels.COMPONENT: "router"},
        "ports": [{"name": "http", "port": ROUTER_PORT, "targetPort": "http"}],
    }
    workers = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,  # a worker turns ready only once a router has reached it
        "selector": {labels.DEPLOYMENT: name, labels.WORKER: "true"},
        "ports": [{"name": "http", "port": WORKER_PORT}],
    }
    roles: list[Component] = ["gen", "ctx"] if manifest.spec.initial_replicas("ctx") else ["gen"]
    return [
        _child(manifest, "v1", "Service", name, front),
        _child(manifest, "v1", "Service", f"{name}-workers", workers),
        _deployment(manifest, "router", defaults),
        *(_deployment(manifest, role, defaults) for role in roles if not released),
    ]


def service_url(name: str, namespace: str) -> str:
    return f"http://{name}.{namespace}.svc:{ROUTER_PORT}"


def digest(value: Json) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _deployment(manifest: DisaggDeployment, component: Component, defaults: Defaults) -> Json:
    name, spec = manifest.metadata.name, manifest.spec
    pods, selector = spec.pods(component), {labels.DEPLOYMENT: name, labels.COMPONENT: component}
    marks = _common_labels(name) | selector
    if component == "router":
        template = router_template(name, spec, defaults)
    else:
        template, marks = worker_template(component, spec, defaults), marks | {labels.WORKER: "true"}
    [container] = template["spec"]["containers"]
    container["resources"] = _resources(container["resources"], pods.resources)
    template = merge(merge(template, pods.pod_template), {"metadata": {"labels": marks}})
    template = merge(template, {"metadata": {"annotations": {labels.REVISION: digest(template)}}})
    body: Json = {
        "selector": {"matchLabels": selector},
        "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": "25%", "maxUnavailable": 0}},
        "revisionHistoryLimit": 2,
        "template": template,
    }
    if pods.replicas is not None:  # otherwise the field is an autoscaler's to own
        body["replicas"] = pods.replicas
    return _child(manifest, "apps/v1", "Deployment", f"{name}-{component}", body, selector)


def _resources(ours: Json, theirs: Json) -> Json:
    """Our requests are only defaults, and one of them could exceed the user's limit."""
    merged: Json = merge({key: value for key, value in ours.items() if key == "limits" or not theirs}, theirs)
    return merged


def _child(
    manifest: DisaggDeployment, api_version: str, kind: str, name: str, spec: Json, marks: Json | None = None
) -> Json:
    metadata = {"name": name, "labels": _common_labels(manifest.metadata.name) | (marks or {})}
    if manifest.metadata.namespace:
        metadata["namespace"] = manifest.metadata.namespace
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}


def _common_labels(name: str) -> Json:
    return {
        "app.kubernetes.io/name": "disagg",
        "app.kubernetes.io/managed-by": "disagg",
        labels.DEPLOYMENT: name,
    }
