"""One deployment's children as they are, and making them what they should be."""

from disagg_core.errors import Reason
from disagg_core.record import Json
from disagg_core.spec import KIND
from disagg_core.worker_status import Fault
from disagg_operator import labels
from disagg_operator.api import MANAGER, Api, ApiError
from disagg_operator.objects import digest, is_leaving, name_of
from disagg_operator.observing.groups import Group, find_groups
from disagg_operator.observing.lost_pods import lost_pod
from disagg_operator.reconciling.pausing import paused_until_safe
from disagg_operator.reconciling.regroup import Regrouping

KINDS = frozenset({"Deployment", "NetworkPolicy", "Pod", "PodDisruptionBudget", "Service", "StatefulSet"})
_CONTROLLERS = {"Deployment", "StatefulSet"}
_MOST_LOST_PODS = 64
_Key = tuple[str, str]
# An unknown field, or a value that its type cannot hold, comes back as a 500.
_UNREADABLE = ("failed to create typed patch object", "failed to convert new object")
# From OwnerReferencesPermissionEnforcement, where that is on. It learns of new kinds every 30 s.
_CRD_TOO_NEW = "cannot find RESTMapping"


class Children:
    def __init__(self, api: Api, name: str) -> None:
        self._api, self._name = api, name
        self._children: dict[_Key, Json] = {}
        self._applied: dict[_Key, tuple[str, str]] = {}
        self._refused: dict[_Key, tuple[str, Fault]] = {}
        self.pods: list[Json] = []
        self._lost_pods: dict[str, Json] = {}  # by uid, the oldest first

    @property
    def lost_pods(self) -> list[Json]:
        """Pods of groups that were evicted or turned away. Unlike a ReplicaSet, a StatefulSet keeps none."""
        return list(self._lost_pods.values())

    def remember_if_lost(self, pod: Json) -> None:
        metadata = pod["metadata"]
        if labels.GROUP in metadata["labels"] and lost_pod(pod):
            remnant = {key: value for key, value in metadata.items() if key != "deletionTimestamp"}
            self._lost_pods[metadata["uid"]] = pod | {"metadata": remnant}
            if len(self._lost_pods) > _MOST_LOST_PODS:
                del self._lost_pods[next(iter(self._lost_pods))]

    @property
    def deployments(self) -> list[Json]:
        return [child for child in self._children.values() if child["kind"] == "Deployment"]

    @property
    def groups(self) -> list[Group]:
        stateful_sets = [child for child in self._children.values() if child["kind"] == "StatefulSet"]
        return find_groups(stateful_sets, self.pods)

    def has_seen(self, thing: Json) -> bool:
        known = self._children.get(_key(thing))
        return (
            known is not None and known["metadata"]["resourceVersion"] == thing["metadata"]["resourceVersion"]
        )

    async def read(self, kinds: set[str]) -> None:
        selector = f"{labels.DEPLOYMENT}={self._name}"
        of_components = f"{selector},{labels.COMPONENT} in (ctx,gen,router)"
        for kind in kinds & KINDS - {"Pod"}:
            found = await self._api.list(
                kind, labelSelector=of_components if kind in _CONTROLLERS else selector
            )
            others = {key: child for key, child in self._children.items() if child["kind"] != kind}
            self._children = others | {_key(child): child for child in found}
        # After the Deployments: a rollout that they call finished then has no pod that is not listed.
        if kinds & {"Pod", *_CONTROLLERS}:
            self.pods = await self._api.list("Pod", labelSelector=of_components)

    async def converge(
        self, owner: Json, generation: int, wanted: list[Json], regrouping: Regrouping
    ) -> Fault | None:
        """Writes only what has changed, on either side. Stops at the first child that is refused."""
        wanted = wanted + regrouping.applied
        for key in self._children.keys() - set(map(_key, wanted + regrouping.kept)):
            await self.remove(self._children[key], owner["uid"])
        self._refused = {key: self._refused[key] for key in map(_key, wanted) if key in self._refused}
        for child in wanted:
            child["metadata"]["ownerReferences"] = [owner]
            attempt = f"{generation}/{digest(child)}"
            tried, fault = self._refused.get(_key(child), (None, None))
            if tried != attempt:
                fault = await self._apply(child, owner["uid"])
                if fault and fault.reason.incurable:
                    self._refused[_key(child)] = attempt, fault
            if fault:
                return fault
        for child in regrouping.retired:
            await self.remove(child, owner["uid"])
        for child, replicas in regrouping.shrunk:
            self._children[_key(child)] = await self._hold_replicas(child, replicas)
        return None

    async def remove(self, child: Json, owner: str) -> None:
        if _owned(child, owner) and not is_leaving(child):
            await self._api.delete(child)
        self._children.pop(_key(child), None)
        self._applied.pop(_key(child), None)

    async def _hold_replicas(self, deployment: Json, replicas: int) -> Json:
        """Sets this one field, under another manager than the rest has."""
        held = {"metadata": {"name": name_of(deployment)}, "spec": {"replicas": replicas}}
        return await self._api.apply(
            {"apiVersion": "apps/v1", "kind": "Deployment"} | held, "disagg-handover"
        )

    async def _apply(self, child: Json, owner: str) -> Fault | None:
        key = kind, name = _key(child)
        if (actual := self._children.get(key)) and left_behind(actual, owner):
            problem = "The children of an earlier deployment of this name are still being deleted."
            return Fault(reason=Reason.POD_NOT_STARTED, message=problem)
        if actual and kind == "Deployment":
            child = paused_until_safe(child, actual)
        if actual and self._applied.get(key) == (digest(child), _version(actual)):
            return None
        if not actual and (other := await self._api.get(kind, name)) and not _owned(other, owner):
            return name_taken(kind, name)
        try:
            if actual and "replicas" not in child["spec"] and _we_set_replicas(actual):
                # A field that its last owner lets go of is reset, which would scale a loaded role to 1.
                await self._hold_replicas(actual, actual["spec"]["replicas"])
            actual = self._children[key] = await self._api.apply(child)
        except ApiError as error:
            return refused(kind, name, error)
        self._applied[key] = digest(child), _version(actual)
        return None


def refused(kind: str, name: str, error: ApiError) -> Fault:
    """Raises the error again if it says nothing of this child. A webhook that is down gives a 500."""
    if error.status not in (400, 403, 422, 500):
        raise error
    if _CRD_TOO_NEW in error.message:
        problem = "The API server has yet to notice the CRD, which is new. This passes within a minute."
        return Fault(reason=Reason.POD_NOT_STARTED, message=problem)
    invalid = error.status in (400, 422) or error.message.startswith(_UNREADABLE)
    problem = f"The API server refused the {kind} {name}: {error.message[:1000]}"
    return Fault(reason=Reason.INVALID_SPEC if invalid else Reason.POD_NOT_STARTED, message=problem)


def name_taken(kind: str, name: str) -> Fault:
    problem = f"Another {kind} is named {name}. Use another name, or delete it and raise spec.retry."
    return Fault(reason=Reason.INVALID_SPEC, message=problem)


def left_behind(child: Json, owner: str) -> bool:
    """By an earlier deployment of the same name, for Kubernetes to collect."""
    references = child["metadata"].get("ownerReferences", ())
    return any(reference["kind"] == KIND and reference["uid"] != owner for reference in references)


def _key(child: Json) -> _Key:
    return child["kind"], child["metadata"]["name"]


def _version(child: Json) -> str:
    """Changes with all that we apply, and not with a status."""
    metadata = child["metadata"]
    return digest(
        {"spec": child["spec"]} | {key: metadata.get(key) for key in ("uid", "labels", "ownerReferences")}
    )


def _owned(child: Json, owner: str) -> bool:
    return any(reference["uid"] == owner for reference in child["metadata"].get("ownerReferences", ()))


def _we_set_replicas(child: Json) -> bool:
    ours = [entry for entry in child["metadata"].get("managedFields", ()) if entry["manager"] == MANAGER]
    return any("f:replicas" in entry["fieldsV1"].get("f:spec", ()) for entry in ours)
