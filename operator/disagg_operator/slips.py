"""Common slips in `resources` and `podTemplate`, which the API server would name by a child's fields."""

from collections.abc import Iterator

from disagg_core.record import Json
from disagg_core.spec import Component, Pods
from disagg_operator import labels, resources
from disagg_operator.merge import containers_of


def slips(pods: Pods, component: Component, rendered: Json) -> Iterator[str]:
    """`rendered` is the pod template that these would give."""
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
