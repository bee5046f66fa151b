"""This module validates `podTemplate` and `resources`. Admission judges the rest, as for any pod."""

from collections.abc import Iterator
from typing import Any

from disagg_core.record import Json
from disagg_core.spec import COMPONENTS, Component, Pods, Spec
from disagg_operator import labels
from disagg_operator.rendering import resources
from disagg_operator.rendering.children import pod_template
from disagg_operator.rendering.defaults import Defaults
from disagg_operator.rendering.merge import containers_of


def refusal(spec: Spec, namespace: str | None, defaults: Defaults) -> str | None:
    for component in COMPONENTS:
        pods = spec.pods(component)
        for problem in _template_problems(pods.pod_template, namespace, defaults):
            return f"spec.{component}.podTemplate.{problem}"
        rendered = pod_template("any", component, spec, defaults)
        for problem in _container_problems(pods, component, rendered):
            return f"spec.{component}.{problem}"
    return None


def _template_problems(template: dict[str, Any], namespace: str | None, defaults: Defaults) -> Iterator[str]:
    for key, value in template.items():
        if key not in ("metadata", "spec") or not isinstance(value, dict | None):
            yield f"{key}: a pod template has two mappings, metadata and spec."
    for key, entries in _section(template, "metadata").items():
        if entries is not None and not (key in ("labels", "annotations") and isinstance(entries, dict)):
            yield f"metadata.{key}: only labels and annotations may be set, each as a mapping."
        elif ours := [name for name in entries or () if str(name).startswith(labels.PREFIX)]:
            yield f"metadata.{key}: {ours[0]} is the operator's own, which decides who may reach a worker."
    for key in ("serviceAccountName", "serviceAccount"):
        if (namespace, _section(template, "spec").get(key)) == defaults.own_account:
            yield f"spec.{key}: that is the operator's own account, which acts in other namespaces."


def _container_problems(pods: Pods, component: Component, rendered: Json) -> Iterator[str]:
    """These problems are reported by the user's own fields, where the API server would name a child's.

    `rendered` is the pod template that results from `pods`.
    """
    ours = labels.container_name(component)
    yield from resources.misspellings(pods.resources, "resources")
    paths = {ours: "resources"}
    for index, container in enumerate(containers_of(pods.pod_template)):
        if "$patch" not in container:
            path = f"podTemplate.spec.containers[{index}]"
            if container.get("name") != ours and not container.get("image"):
                yield f"{path}: to change our container, name it {ours}. Another one needs an image."
            yield from resources.misspellings(container.get("resources"), f"{path}.resources")
            if container.get("resources"):
                paths[str(container.get("name"))] = f"{path}.resources"
    for container in containers_of(rendered):
        if place := paths.get(str(container.get("name"))):
            yield from resources.contradictions(container.get("resources"), place)


def _section(template: dict[str, Any], key: str) -> dict[str, Any]:
    section = template.get(key)
    return section if isinstance(section, dict) else {}
