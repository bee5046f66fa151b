"""This module renders a StatefulSet for each worker of several pods. Its template never changes."""

import itertools
from collections.abc import Container, Iterator
from dataclasses import dataclass

from disagg_core.planning.forecast import Layout
from disagg_core.record import Json
from disagg_core.spec import DisaggDeployment, Role
from disagg_operator import labels
from disagg_operator.objects import digest
from disagg_operator.rendering.children import child, marked_template, replicas, roles
from disagg_operator.rendering.defaults import Defaults
from disagg_operator.rendering.merge import merge

GROUP_VARIABLE = "$(DISAGG_GROUP)"
"""In the labels and annotations of a `podTemplate`, this becomes the name of the pod's group."""
_NAME_CHARACTERS = 40  # a StatefulSet's name may have 52, since a label adds a hash to it


@dataclass(frozen=True)
class WantedGroups:
    manifest: DisaggDeployment
    role: Role
    count: int
    template: Json

    def new_names(self, salt: str = "", taken: Container[str] = ()) -> Iterator[str]:
        """A name is not used twice, so that no pod of an earlier group can delay a new one, or join it."""
        deployment = self.manifest.metadata.name
        for number in itertools.count():
            suffix = digest({"of": [deployment, salt, number]})[:6]
            if (name := f"{deployment[:_NAME_CHARACTERS]}-{self.role}-{suffix}") not in taken:
                yield name

    def stateful_set(self, name: str, resting: str | None = None) -> Json:
        """If `resting` gives a reason, the StatefulSet has no pods for now."""
        deployment = self.manifest.metadata.name
        selector = labels.of_component(deployment, self.role) | {labels.GROUP: name}
        pod_metadata = {
            kind: {key: str(value).replace(GROUP_VARIABLE, name) for key, value in values.items()}
            for kind, values in self.template["metadata"].items()
        }
        body = {
            "replicas": 0 if resting else self.manifest.spec.workers(self.role).nodes,
            "selector": {"matchLabels": selector},
            "serviceName": labels.workers_name(deployment),
            "podManagementPolicy": "Parallel",
            "updateStrategy": {"type": "OnDelete"},
            "template": merge(self.template, {"metadata": merge(pod_metadata, {"labels": selector})}),
        }
        stateful_set = child(self.manifest, "apps/v1", "StatefulSet", name, body, selector)
        # Volcano reads the size of a gang from the pods' owner.
        annotations = dict(pod_metadata["annotations"])
        if resting:
            annotations[labels.RESTING] = resting
        stateful_set["metadata"]["annotations"] = annotations
        return stateful_set


def wanted_groups(
    manifest: DisaggDeployment, defaults: Defaults, *, token: str = "", scaled: Layout | None = None
) -> dict[Role, WantedGroups]:
    spec = manifest.spec
    wanted = {}
    for role in roles(spec):
        if spec.workers(role).nodes > 1:
            count = replicas(spec, role, scaled)
            template = marked_template(manifest, role, defaults, token)
            wanted[role] = WantedGroups(manifest, role, 1 if count is None else count, template)
    return wanted


def first_groups(manifest: DisaggDeployment, defaults: Defaults) -> list[Json]:
    """This returns the StatefulSets that a new deployment would get, although their names would differ."""
    return [
        wanted.stateful_set(name)
        for wanted in wanted_groups(manifest, defaults).values()
        for name in itertools.islice(wanted.new_names(), wanted.count)
    ]
