"""A group is a worker of several pods: one StatefulSet, and the pods that it has made."""

from dataclasses import dataclass
from datetime import datetime

from disagg_core.record import Json
from disagg_core.spec import Component
from disagg_operator import labels
from disagg_operator.objects import component_of, has_ended, is_leaving, name_of, revision, true_since
from disagg_operator.observing.lost_nodes import is_unclaimed


@dataclass(frozen=True)
class Group:
    stateful_set: Json
    pods: dict[str, Json]
    """The keys are the pods' names."""

    @property
    def name(self) -> str:
        return name_of(self.stateful_set)

    @property
    def role(self) -> Component:
        return component_of(self.stateful_set)

    @property
    def revision(self) -> str:
        return revision(self.stateful_set["spec"]["template"])

    @property
    def pod_names(self) -> list[str]:
        """These are all the pods that the group should have. Even a resting group has a first name."""
        return [f"{self.name}-{node}" for node in range(max(1, self.stateful_set["spec"]["replicas"]))]

    @property
    def resting(self) -> str | None:
        """This says why the group has no pods for now, and is None if it is not resting."""
        cause: str | None = self.stateful_set["metadata"].get("annotations", {}).get(labels.RESTING)
        return cause

    def is_broken_up(self, now: datetime) -> bool:
        """A group is broken up once it or a pod is deleted, or a pod has ended or is bound to a dead node."""
        return is_leaving(self.stateful_set) or any(
            is_leaving(pod) or has_ended(pod) or is_unclaimed(pod, now) for pod in self.pods.values()
        )

    @property
    def ready_since(self) -> datetime | None:
        first = self.pods.get(self.pod_names[0])
        return true_since(first, "Ready") if first else None

    @property
    def placed(self) -> list[Json]:
        """These pods have been scheduled to a node."""
        return [pod for pod in self.pods.values() if pod["spec"].get("nodeName")]

    @property
    def half_placed_since(self) -> datetime | None:
        """This is the time since which some pods have held nodes while others have none."""
        if not 0 < len(self.placed) < len(self.pod_names):
            return None
        return min(filter(None, (true_since(pod, "PodScheduled") for pod in self.placed)), default=None)


def find_groups(stateful_sets: list[Json], pods: list[Json]) -> list[Group]:
    by_group: dict[str | None, dict[str, Json]] = {}
    for pod in pods:
        by_group.setdefault(pod["metadata"]["labels"].get(labels.GROUP), {})[name_of(pod)] = pod
    return [Group(each, by_group.get(name_of(each), {})) for each in stateful_sets]
