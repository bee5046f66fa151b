"""What a `podTemplate` may not do. The pods pass admission like any others, which decides the rest."""

from collections.abc import Iterator
from typing import Any

from disagg_core.spec import COMPONENTS, Spec
from disagg_operator import labels
from disagg_operator.defaults import Defaults
from disagg_operator.render import pod_template
from disagg_operator.slips import slips


def refusal(spec: Spec, namespace: str | None, defaults: Defaults) -> str | None:
    for component in COMPONENTS:
        for problem in _problems(spec.pods(component).pod_template, namespace, defaults):
            return f"spec.{component}.podTemplate.{problem}"
        for problem in slips(spec.pods(component), component, pod_template("any", component, spec, defaults)):
            return f"spec.{component}.{problem}"
    return None


def _problems(template: dict[str, Any], namespace: str | None, defaults: Defaults) -> Iterator[str]:
    for key, value in template.items():
        if key not in ("metadata", "spec") or not isinstance(value, dict | None):
            yield f"{key}: a pod template has two mappings, metadata and spec."
    for key, marks in _section(template, "metadata").items():
        if marks is not None and not (key in ("labels", "annotations") and isinstance(marks, dict)):
            yield f"metadata.{key}: only labels and annotations may be set, each as a mapping."
        elif ours := [name for name in marks or () if str(name).startswith(labels.PREFIX)]:
            yield f"metadata.{key}: {ours[0]} is the operator's own, which decides who may reach a worker."
    for key in ("serviceAccountName", "serviceAccount"):
        if (namespace, _section(template, "spec").get(key)) == defaults.own_account:
            yield f"spec.{key}: that is the operator's own account, which acts in other namespaces."


def _section(template: dict[str, Any], key: str) -> dict[str, Any]:
    return section if isinstance(section := template.get(key), dict) else {}
