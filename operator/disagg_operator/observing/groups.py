"""A worker of several pods as it is: a StatefulSet, and the pods that it has made."""

from dataclasses import dataclass
from datetime import datetime

from disagg_core.record import Json
from disagg_operator import labels
from disagg_operator.objects import component_of, is_leaving, name_of, revision, true_since
from disagg_operator.observing.lost_nodes import is_unclaimed


@dataclass(frozen=True)
class Group:
    stateful_set: Json
    pods: dict[str, Json]
    """By name."""

    @property
    def name(self) -> str:
        return name_of(self.stateful_set)

    @property
    def role(self) -> str:
        return component_of(self.stateful_set)

    @property
    def revision(self) -> str:
        return revision(self.stateful_set["spec"]["template"])

    @property
    def pod_names(self) -> list[str]:
        """The names of all the pods that it should have. Even a resting group has a first."""
        return [f"{self.name}-{node}" for node in range(max(1, self.stateful_set["spec"]["replicas"]))]

    @property
    def resting(self) -> str | None:
        """Why it has no pods for now."""
        cause: str | None = self.stateful_set["metadata"].get("annotations", {}).get(labels.RESTING)
        return cause

    def is_broken_up(self, now: datetime) -> bool:
        """Says whether one of its pods has been deleted or evicted, or given to a node that is dead."""
        return is_leaving(self.stateful_set) or any(
            is_leaving(pod) or pod["status"].get("phase") in ("Failed", "Succeeded") or is_unclaimed(pod, now)
            for pod in self.pods.values()
        )

    @property
    def ready_since(self) -> datetime | None:
        first = self.pods.get(self.pod_names[0])
        return true_since(first, "Ready") if first else None

    @property
    def placed(self) -> list[Json]:
        """The pods that have a node."""
        return [pod for pod in self.pods.values() if pod["spec"].get("nodeName")]

    @property
    def half_placed_since(self) -> datetime | None:
        """The time since which some pods hold their nodes, while others have none."""
        if not 0 < len(self.placed) < len(self.pod_names):
            return None
        return min(filter(None, (true_since(pod, "PodScheduled") for pod in self.placed)), default=None)


def find_groups(stateful_sets: list[Json], pods: list[Json]) -> list[Group]:
    by_group: dict[str | None, dict[str, Json]] = {}
    for pod in pods:
        by_group.setdefault(pod["metadata"]["labels"].get(labels.GROUP), {})[name_of(pod)] = pod
    return [Group(each, by_group.get(name_of(each), {})) for each in stateful_sets]
