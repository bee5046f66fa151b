"""This module decides which groups a role keeps, gains and loses in a turn. It does no I/O.

The operator does for groups what a Deployment does for pods. A group is never changed, only replaced: for a
new revision, when it has lost a pod, or when it has been half scheduled for too long. A role that goes from
one node to several, or back, has a Deployment and groups side by side, and the same pace holds between them.
"""

import zlib
from dataclasses import dataclass, field
from datetime import datetime

from disagg_core.record import Json
from disagg_core.spec import ROLES, Role, Spec
from disagg_operator.objects import component_of, condition, name_of, revision
from disagg_operator.observing.groups import Group
from disagg_operator.reconciling.pace import Unit, next_step
from disagg_operator.rendering.children import settling_seconds
from disagg_operator.rendering.stateful_sets import WantedGroups


@dataclass
class Regrouping:
    applied: list[Json] = field(default_factory=list)
    """These StatefulSets are of the current revision, and are to exist."""
    kept: list[Json] = field(default_factory=list)
    """These children are not deleted merely for being unwanted, but only if `retired` lists them."""
    retired: list[Json] = field(default_factory=list)
    shrunk: list[tuple[Json, int]] = field(default_factory=list)
    """Each is a Deployment that gives way to groups, with its new number of replicas."""


@dataclass(frozen=True)
class Regrouper:
    spec: Spec
    groups: list[Group]
    deployments: list[Json]
    now: datetime
    salt: str
    """This makes new names differ from those of groups that are gone."""

    def decide(self, wanted: dict[Role, WantedGroups], children: list[Json]) -> Regrouping:
        """`children` are the wanted children other than groups.

        If a role has neither wanted groups nor a wanted Deployment, none of its groups is kept.
        """
        result = Regrouping()
        for role, groups in wanted.items():
            self._towards_groups(role, groups, result)
        for role in ROLES:
            for child in children:
                if child["kind"] == "Deployment" and component_of(child) == role:
                    self._towards_deployment(role, child, result)
        return result

    def _towards_groups(self, role: Role, wanted: WantedGroups, result: Regrouping) -> None:
        current = revision(wanted.template)
        groups = self._usable(role, result, current)
        deployment = self._deployment(role)
        pods = _units_of(deployment, current=False) if deployment else []
        units = [self._unit(group, group.revision == current) for group in groups]
        step = next_step(units + pods, wanted.count, surges=self._surges(role))
        for group in groups:
            if group.name in step.retired:
                result.retired.append(group.stateful_set)
            elif group.revision == current:
                result.applied.append(wanted.stateful_set(group.name, self._still_resting(group)))
        names = wanted.new_names(self.salt, {group.name for group in self.groups})
        causes = [
            _reason_to_rest(group) for group in self._groups_of(role) if self._has_waited_too_long(group)
        ]
        for _ in range(step.added):
            resting = causes.pop() if causes else None
            result.applied.append(wanted.stateful_set(next(names), resting))
        if deployment:
            result.kept.append(deployment)
            left = sum(pod.name not in step.retired for pod in pods)
            if not left:
                result.retired.append(deployment)
            elif left < len(pods):
                result.shrunk.append((deployment, left))

    def _towards_deployment(self, role: Role, wanted: Json, result: Regrouping) -> None:
        groups = self._usable(role, result)
        deployment = self._deployment(role)
        pods = _units_of(deployment, current=True) if deployment else []
        count = wanted["spec"].get("replicas", len(pods) or 1)
        units = [self._unit(group, current=False) for group in groups]
        step = next_step(units + pods, count, surges=self._surges(role))
        result.retired += [group.stateful_set for group in groups if group.name in step.retired]

    def _usable(self, role: Role, result: Regrouping, current: str | None = None) -> list[Group]:
        """This retires the groups that are to be recreated, and returns the others, the newest first.

        A group of an earlier revision cannot be recreated, so Kubernetes repairs it while it is needed.
        """
        usable = []
        for group in self._groups_of(role):
            result.kept.append(group.stateful_set)
            is_broken = group.revision == current and group.is_broken_up(self.now)
            if is_broken or self._has_waited_too_long(group):
                result.retired.append(group.stateful_set)
            else:
                usable.append(group)
        return sorted(usable, key=lambda group: (self._age(group), group.name))

    def _unit(self, group: Group, current: bool) -> Unit:
        if not (since := group.ready_since) or group.is_broken_up(self.now):
            return Unit(group.name, current)
        available = (self.now - since).total_seconds() >= settling_seconds(self.spec)
        return Unit(group.name, current, ready=True, available=available)

    def _has_waited_too_long(self, group: Group) -> bool:
        since = group.half_placed_since
        timeout = self.spec.recovery.scheduling_timeout_seconds
        return since is not None and (self.now - since).total_seconds() >= timeout

    def _still_resting(self, group: Group) -> str | None:
        """This returns why a group rests, or None once its rest is over.

        Groups rest for different times, so that if two held each other's nodes, one of them gets them all.
        """
        share = 0.1 + 0.2 * zlib.crc32(group.name.encode()) / 2**32
        rest_seconds = share * self.spec.recovery.scheduling_timeout_seconds
        return group.resting if self._age(group) < rest_seconds else None

    def _age(self, group: Group) -> float:
        created = datetime.fromisoformat(group.stateful_set["metadata"]["creationTimestamp"])
        return (self.now - created).total_seconds()

    def _groups_of(self, role: Role) -> list[Group]:
        return [group for group in self.groups if group.role == role]

    def _deployment(self, role: Role) -> Json | None:
        return next((each for each in self.deployments if component_of(each) == role), None)

    def _surges(self, role: Role) -> bool:
        return self.spec.workers(role).rollout == "Surge"


def _units_of(deployment: Json, *, current: bool) -> list[Unit]:
    status = deployment.get("status", {})
    return [
        Unit(
            f"{name_of(deployment)}/{number}",
            current,
            ready=number < status.get("readyReplicas", 0),
            available=number < status.get("availableReplicas", 0),
        )
        for number in range(deployment["spec"]["replicas"])
    ]


def _reason_to_rest(group: Group) -> str:
    messages = (condition(pod, "PodScheduled").get("message", "") for pod in group.pods.values())
    return (
        f"Only {len(group.placed)} of its {len(group.pod_names)} pods got a node within "
        f"spec.recovery.schedulingTimeoutSeconds, so it has let them go, and will try again. "
        f"{max(messages, key=len)[:500]}"
    ).strip()
