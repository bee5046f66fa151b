"""What a supervisor sees, of pods or of local processes alike."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from disagg_core.planning.traffic import Traffic
from disagg_core.spec import Component
from disagg_core.worker_status import Fault, WorkerStatus


class Ending(NamedTuple):
    run: str
    fault: Fault


@dataclass(frozen=True, kw_only=True)
class Replica:
    name: str
    component: Component
    run: str | None = None
    """Names the container or process that runs now, if one does."""
    ready: bool = False
    current: bool = True
    """False for a pod of an earlier revision, or one that is being deleted. Its faults do not count."""
    status: WorkerStatus | None = None
    """None if the supervisor could not reach it, which proves nothing."""
    incarnation: str | None = None
    """The last that this run reported, which still names it once it is frozen."""
    waiting: Fault | None = None
    """Why it cannot start."""
    ended: Ending | None = None
    """Its last run that ended badly, or a run that has failed its liveness probe for too long."""
    lost_node: Fault | None = None
    """This is set if Kubernetes has stopped hearing from its node."""
    followers: tuple[str, ...] = ()
    """A worker of several pods has the name of its first, and these are the others."""

    def culprit(self, fault: Fault) -> str:
        """Returns the name of the pod that one of its faults is about."""
        return next(filter(fault.is_of_pod, self.followers), self.name)


@dataclass(frozen=True, kw_only=True)
class LostPod:
    """A pod of this revision that the kubelet evicted or turned away, and that Kubernetes replaces."""

    name: str
    component: Component
    uid: str
    created: datetime
    ended: datetime
    fault: Fault


@dataclass(frozen=True, kw_only=True)
class Observation:
    generation: int = 1
    url: str | None = None
    wanted: dict[Component, int] = field(default_factory=dict)
    replicas: list[Replica] = field(default_factory=list)
    lost: list[LostPod] = field(default_factory=list)
    traffic: list[Traffic | None] = field(default_factory=list)
    """With `spec.autoscale`, one for each router that runs. It is None for one that did not answer."""
    rolling: bool = False
    """Whether pods of an earlier revision remain, or a change has yet to be acted on."""
    fault: Fault | None = None
    """One that belongs to no replica, such as a child that the API server refuses."""

    @property
    def current(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.current]

    @property
    def statuses(self) -> list[WorkerStatus]:
        return [replica.status for replica in self.current if replica.status]

    def ready(self, component: Component, *, current: bool = False) -> int:
        replicas = self.current if current else self.replicas
        return sum(replica.ready and replica.component == component for replica in replicas)

    @property
    def serves_outdated(self) -> bool:
        """Whether a GEN of an earlier revision serves, and none of this one."""
        return bool(self.ready("router") and self.ready("gen") and not self.ready("gen", current=True))
