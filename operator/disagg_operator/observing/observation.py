"""From pods and Deployments to what the policy takes. Faults are put in their own words."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

from pydantic import ValidationError

from disagg_core import process
from disagg_core.errors import Reason
from disagg_core.record import Json
from disagg_core.spec import Role
from disagg_core.supervision.groups import as_one
from disagg_core.supervision.observation import Ending, Observation, Replica
from disagg_core.worker_status import Fault, WorkerStatus
from disagg_operator import labels
from disagg_operator.objects import component_of, condition, digest, has_front, is_rolling, name_of, revision
from disagg_operator.observing.groups import Group
from disagg_operator.observing.lost_nodes import lost_node
from disagg_operator.observing.lost_pods import lost_pod
from disagg_operator.observing.pod_setup import setup_fault
from disagg_operator.rendering.stateful_sets import WantedGroups

_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_BACK_OFF = re.compile(r'^Back-off pulling image "[^"]*"(: ErrImagePull: )?')
_PULL_REMEDY = "Check spec.image, or the chart's registry and imagePullSecrets."
_START_FAILURES = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")
_NO_SECRET = re.compile(r'secret "([-.a-z0-9]+)" not found')
_NO_KEY = re.compile(r"couldn't find key \S+ in Secret ")


@dataclass
class Reports:
    """What the operator has learnt beyond the pods' own status, by container id unless it says otherwise."""

    statuses: Mapping[str, WorkerStatus | None] = field(default_factory=dict)
    incarnations: Mapping[str, str] = field(default_factory=dict)
    failed_liveness: Mapping[str, bool] = field(default_factory=dict)
    setup_events: Mapping[str, list[Json]] = field(default_factory=dict)
    """Of pods that are being set up, and of groups that lack some, by name."""
    setup_events_time: float = -math.inf
    outlived: Mapping[str, list[str]] = field(default_factory=dict)
    """For each group, by name, the runs that had ended when it was last seen to serve."""


def observe(
    generation: int,
    url: str,
    wanted: list[Json],
    deployments: list[Json],
    pods: list[Json],
    reports: Reports,
    fault: Fault | None,
    groups: Sequence[Group] = (),
    wanted_groups: Iterable[WantedGroups] = (),
) -> Observation:
    """A pod's revision is held to the `wanted` children, since a Deployment may not have been applied yet."""
    counts: dict[Any, int] = Counter(group.role for group in groups)
    counts = {**counts, **{component_of(each): each["spec"]["replicas"] for each in deployments}}
    revisions = {
        component_of(child): revision(child["spec"]["template"])
        for child in wanted
        if child["kind"] == "Deployment"
    }
    for each in wanted_groups:
        counts[each.role] = each.count
        revisions[each.role] = revision(each.template)
    lost = [lost_pod(pod) for pod in pods if revision(pod) == revisions.get(component_of(pod))]
    pods = [pod for pod in pods if not _is_remnant(pod)]
    outdated = {pod["metadata"]["name"] for pod in pods if revision(pod) != revisions.get(component_of(pod))}
    by_name = {name_of(pod): _replica(pod, name_of(pod) not in outdated, reports) for pod in pods}
    whole = [_group(group, by_name, group.revision == revisions.get(group.role), reports) for group in groups]
    in_groups = {name for group in groups for name in group.pod_names}
    replicas = [_alone(pod, by_name[name_of(pod)]) for pod in pods if name_of(pod) not in in_groups]
    return Observation(
        generation=generation,
        url=url,
        wanted=counts,
        replicas=sorted(replicas + whole, key=lambda replica: replica.name),
        lost=list(filter(None, lost)),
        rolling=bool(outdated) or any(map(is_rolling, deployments)),
        fault=fault or next(filter(None, map(_cannot_create_pods, deployments)), None),
    )


def container(pod: Json) -> Json:
    name = labels.container_name(component_of(pod))
    return next((each for each in pod["status"].get("containerStatuses", ()) if each["name"] == name), {})


def running(pod: Json) -> str | None:
    """The id of our container, if it runs."""
    ours = container(pod)
    return ours.get("containerID") if "running" in ours.get("state", ()) else None


def is_being_set_up(pod: Json) -> bool:
    """It has a node, and no container yet. Its status says no more, even if this goes on for good."""
    reason = container(pod).get("state", {}).get("waiting", {}).get("reason")
    return reason in ("ContainerCreating", "PodInitializing") and not pod["status"].get("podIP")


def last_exit(pod: Json) -> Json:
    """Empty unless our container's last run ended badly."""
    ours = container(pod)
    ended: Json = ours.get("state", {}).get("terminated") or ours.get("lastState", {}).get("terminated") or {}
    return ended if ended.get("exitCode") and ended.get("containerID") else {}


def _is_remnant(pod: Json) -> bool:
    """Such as an evicted pod, which Kubernetes has replaced and may keep for days."""
    return (
        pod["status"].get("phase") in ("Failed", "Succeeded") and "deletionTimestamp" not in pod["metadata"]
    )


def _replica(pod: Json, up_to_date: bool, reports: Reports) -> Replica:
    run, ended, leaving = running(pod), last_exit(pod), "deletionTimestamp" in pod["metadata"]
    return Replica(
        name=pod["metadata"]["name"],
        component=component_of(pod),  # type: ignore[arg-type]
        run=run,
        ready=not leaving and condition(pod, "Ready").get("status") == "True",
        current=up_to_date and not leaving,
        status=reports.statuses.get(run or ""),
        incarnation=reports.incarnations.get(run or ""),
        waiting=_cannot_start(pod) or setup_fault(reports.setup_events.get(pod["metadata"]["name"], [])),
        ended=Ending(ended["containerID"], _cause(ended, component_of(pod), reports)) if ended else None,
        lost_node=lost_node(pod),
    )


def _alone(pod: Json, replica: Replica) -> Replica:
    """A pod that has outlived its group is on its way out. A follower goes when its front does."""
    if labels.GROUP not in pod["metadata"]["labels"]:
        return replica
    return replace(replica, current=False, ready=False, run=replica.run if has_front(pod) else None)


def _group(group: Group, by_name: Mapping[str, Replica], up_to_date: bool, reports: Reports) -> Replica:
    refusal = setup_fault(reports.setup_events.get(group.name, []))
    if group.resting:
        refusal = Fault(reason=Reason.UNSCHEDULABLE, message=group.resting)
    role = cast(Role, group.role)
    outlived = reports.outlived.get(group.name, [])
    pods = [
        by_name.get(name) or Replica(name=name, component=role, current=up_to_date, waiting=refusal)
        for name in group.pod_names
    ]
    first, *followers = (
        replace(pod, ended=None) if pod.ended and pod.ended.run in outlived else pod for pod in pods
    )
    replica = as_one(f"{group.name}/{digest({'after': outlived})}", first, followers)
    if (waiting := replica.waiting) and group.half_placed_since:
        problem = (
            f"{waiting.message} Its worker is half scheduled, with nodes for {len(group.placed)} of "
            f"{len(group.pod_names)} pods, which it lets go after spec.recovery.schedulingTimeoutSeconds."
        )
        replica = replace(replica, waiting=Fault(reason=waiting.reason, message=problem))
    return replica


def _cause(ended: Json, component: str, reports: Reports) -> Fault:
    code, words = ended["exitCode"], ended.get("message", "").strip()
    if ended.get("reason") == "OOMKilled":
        problem = f"It was killed for want of memory. Raise spec.{component}.resources.limits.memory."
        return Fault(reason=Reason.OUT_OF_MEMORY, message=problem)
    try:
        return Fault.model_validate_json(words)  # a worker's last words
    except ValidationError:
        pass
    if reports.failed_liveness.get(ended["containerID"]):
        problem = "It failed its liveness probe for spec.recovery.stallTimeoutSeconds, and was killed."
        return Fault(reason=Reason.WORKER_STALLED, message=problem)
    if 128 < code < 160:  # a signal, of which the log's last line knows nothing
        return Fault(reason=Reason.CRASHED, message=f"The container {process.describe_exit(128 - code)}.")
    last_line = f" Its last line was: {words.splitlines()[-1][:300]}" if words else ""
    return Fault(reason=Reason.CRASHED, message=f"The container {process.describe_exit(code)}.{last_line}")


def _cannot_start(pod: Json) -> Fault | None:
    scheduled, status = condition(pod, "PodScheduled"), pod["status"]
    if scheduled.get("reason") == "Unschedulable":
        cause = scheduled.get("message", "No node fits").rstrip(".")
        remedy = f"Make room for it, or lower what spec.{component_of(pod)} asks for."
        if "persistentvolumeclaim" in cause.lower():
            remedy = "Check the claim that spec.model.claimName or the podTemplate names."
        return Fault(reason=Reason.UNSCHEDULABLE, message=f"{cause}. {remedy}")
    if scheduled.get("reason") == "SchedulingGated":
        gates = ", ".join(gate["name"] for gate in pod["spec"].get("schedulingGates", ()))
        problem = f"SchedulingGated: it waits for the controller that owns {gates} to let it be scheduled."
        return Fault(reason=Reason.UNSCHEDULABLE, message=problem)
    for each in [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]:
        waiting = each.get("state", {}).get("waiting", {})
        reason, message = waiting.get("reason"), waiting.get("message", "")[:500]
        if reason in _PULL_FAILURES:
            cause = _BACK_OFF.sub("", message)
            problem = f"Cannot pull {each['image']}{': ' if cause else ''}{cause}. {_PULL_REMEDY}"
            return Fault(reason=Reason.IMAGE_PULL_FAILED, message=problem)
        if reason in _START_FAILURES or (reason == "CrashLoopBackOff" and each is not container(pod)):
            problem = f"The container {each['name']}: {message}{_secret_remedy(message)}"
            return Fault(reason=Reason.POD_NOT_STARTED, message=problem)
    return None


def _secret_remedy(message: str) -> str:
    if missing := _NO_SECRET.fullmatch(message):
        command = f"kubectl create secret generic {missing[1]} --from-literal=KEY=VALUE"
        return f". Create it in this namespace, with the key that the spec names: `{command}`."
    return ". Add that key to it, or correct the key in the spec." if _NO_KEY.match(message) else ""


def _cannot_create_pods(deployment: Json) -> Fault | None:
    """Such as for a quota, or a pod security policy."""
    failure = condition(deployment, "ReplicaFailure")
    if failure.get("status") != "True":
        return None
    return Fault(
        reason=Reason.POD_NOT_STARTED, message=f"{deployment['metadata']['name']}: {failure.get('message')}"
    )
