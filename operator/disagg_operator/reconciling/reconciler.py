"""The task that looks after one deployment. It keeps no history: that is in the status."""

import asyncio
import contextlib
import dataclasses
import logging
import math
import time
from datetime import UTC, datetime

import aiohttp

from disagg_core.manifest import ManifestError, parse
from disagg_core.record import Json
from disagg_core.spec import KIND, Role
from disagg_core.supervision.observation import Observation, Replica
from disagg_core.supervision.policy import GRACE_SECONDS, Decision, decide, refuse, releases
from disagg_core.supervision.status import Status
from disagg_core.worker_status import Fault
from disagg_operator.api import CALL_FAILED, Api, ApiError
from disagg_operator.objects import name_of
from disagg_operator.observing.lost_nodes import is_stranded
from disagg_operator.observing.observation import Reports, observe
from disagg_operator.observing.polling import ask_routers, poll
from disagg_operator.reconciling.children import KINDS, Children
from disagg_operator.reconciling.events import kubernetes_event
from disagg_operator.reconciling.regroup import Regrouper
from disagg_operator.reconciling.token import Token
from disagg_operator.rendering.children import children, service_url
from disagg_operator.rendering.defaults import Defaults
from disagg_operator.rendering.scaled import as_scaled
from disagg_operator.rendering.stateful_sets import WantedGroups, wanted_groups
from disagg_operator.rendering.validation import refusal

log = logging.getLogger(__name__)

_TURN_SECONDS = 1  # how often workers are asked, and the least time between two writes of the status
_LONGEST_RETRY_SECONDS = 15
_EVERY_KIND = KINDS | {"Secret"}


class Reconciler:
    def __init__(self, api: Api, session: aiohttp.ClientSession, defaults: Defaults, name: str) -> None:
        self._api, self._session, self._defaults, self._name = api, session, defaults, name
        self.status: Status | None = None
        self.errors = 0
        self._children, self._token = Children(api, name), Token(api, name)
        self._stale_kinds: set[str] = set()
        self._reports = Reports()
        self._resource: Json = {}
        self._stale = asyncio.Event()
        self._written = 0.0
        self.wake()

    def wake(self, *kinds: str) -> None:
        """These kinds, or any, have changed in the API server or may have."""
        self._stale_kinds.update(kinds or _EVERY_KIND)
        self._stale.set()

    def notice(self, thing: Json, *, deleted: bool) -> None:
        """A watch tells of our own writes too."""
        if thing["kind"] == "Pod":
            self._children.remember_if_lost(thing)
        version = self._resource.get("metadata", {}).get("resourceVersion")
        known = (
            version == thing["metadata"]["resourceVersion"]
            if thing["kind"] == KIND
            else self._children.has_seen(thing)
        )
        if deleted or not known:
            self.wake(thing["kind"])

    async def run(self) -> None:
        """Until the deployment is gone."""
        failures = 0
        while True:
            try:
                if self._stale.is_set() and not await self._read() and not self._stale.is_set():
                    return
                if self._resource:
                    await self._turn()
                failures = 0
            except Exception as error:  # no fault may end the supervision
                self.wake()
                if not (isinstance(error, ApiError) and error.status == 409):
                    expected = isinstance(error, CALL_FAILED)
                    log.warning("%s: %r. Trying again.", self._title, error, exc_info=not expected)
                    await asyncio.sleep(min(2**failures, _LONGEST_RETRY_SECONDS))
                    failures, self.errors = failures + 1, self.errors + 1
            await asyncio.sleep(max(0.2, self._written + _TURN_SECONDS - time.monotonic()))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stale.wait(), _TURN_SECONDS / 2 if self._has_workloads else None)

    @property
    def _has_workloads(self) -> bool:
        return bool(self._children.pods or self._children.groups)

    @property
    def _title(self) -> str:
        return f"{self._api.namespace}/{self._name}"

    async def _read(self) -> bool:
        self._stale.clear()
        kinds, self._stale_kinds, earlier = self._stale_kinds, set(), self._resource
        resource = await self._api.get(KIND, self._name)
        # Once it is being deleted, a child that we repaired would only be collected again.
        self._resource = resource if resource and "deletionTimestamp" not in resource["metadata"] else {}
        if self._resource:
            if not earlier or earlier["metadata"]["uid"] != self._resource["metadata"]["uid"]:
                kinds |= _EVERY_KIND
                self._token = Token(self._api, self._name)  # so that no pod of an earlier one is up to date
            self._token.checked &= "Secret" not in kinds
            await self._children.read(kinds)
        return bool(self._resource)

    async def _turn(self) -> None:
        resource = self._resource
        before = Status.model_validate(resource.get("status", {}))
        generation = resource["metadata"]["generation"]
        try:
            manifest = parse(resource | {"metadata": {"name": self._name}})
            if problem := refusal(manifest.spec, self._api.namespace, self._defaults):
                raise ManifestError(problem)
        except ManifestError as error:
            seen = await self._observe(self._children.deployments, {}, None)
            await self._record(refuse(seen, before, datetime.now(UTC), str(error)), before)
            return
        released = releases(manifest.spec, before, generation)
        owner = {"apiVersion": manifest.api_version, "kind": KIND, "name": self._name, "controller": True}
        owner |= {"uid": resource["metadata"]["uid"], "blockOwnerDeletion": True}
        fault = await self._token.ensure(owner)
        rendered, scaled = as_scaled(manifest, before, generation)
        actual = self._children
        token = self._token.value
        wanted = children(
            rendered,
            self._defaults,
            token=token,
            released=released,
            scaled=scaled,
            pods=actual.pods,
        )
        groups = {} if released else wanted_groups(rendered, self._defaults, token=token, scaled=scaled)
        salt = repr([resource["metadata"]["resourceVersion"], *sorted(map(name_of, actual.pods))])
        regrouper = Regrouper(manifest.spec, actual.groups, actual.deployments, datetime.now(UTC), salt)
        fault = fault or await actual.converge(owner, generation, wanted, regrouper.decide(groups, wanted))
        seen = await self._observe(wanted, groups, fault)
        if manifest.spec.autoscale:
            seen = dataclasses.replace(seen, traffic=await ask_routers(self._session, self._children.pods))
        decision = decide(manifest.spec, seen, before, datetime.now(UTC))
        await self._record(decision, before)
        blamed = [attribution.replica for attribution in decision.restarts if attribution.replica.run]
        await self._end(_unresponsive_workers(seen) if released else blamed)

    async def _end(self, replicas: list[Replica]) -> None:
        """A group goes after its pods, since the kubelet keeps to the first grace period that it hears."""
        names = {name for replica in replicas for name in (replica.name, *replica.followers)}
        for pod in self._children.pods:
            is_stuck = is_stranded(pod, datetime.now(UTC))
            grace = 0 if is_stuck else GRACE_SECONDS
            given = pod["metadata"].get("deletionGracePeriodSeconds", math.inf)
            if (is_stuck or name_of(pod) in names) and grace < given:
                self.wake("Pod")
                await self._api.delete(pod, gracePeriodSeconds=grace)
        for group in self._children.groups:
            if group.pod_names[0] in names:
                self.wake("StatefulSet")
                await self._children.remove(group.stateful_set, self._resource["metadata"]["uid"])

    async def _observe(
        self, wanted: list[Json], groups: dict[Role, WantedGroups], fault: Fault | None
    ) -> Observation:
        actual = self._children
        generation = self._resource["metadata"]["generation"]
        self._reports = await poll(self._api, self._session, actual.pods, actual.groups, self._reports)
        url = service_url(self._name, str(self._api.namespace))
        found = actual.deployments, actual.pods + actual.lost_pods, self._reports
        return observe(generation, url, wanted, *found, fault, actual.groups, groups.values())

    async def _record(self, decision: Decision, before: Status) -> None:
        self.status = decision.status
        if decision.status != before:
            status = decision.status.model_dump(mode="json", exclude_none=True)
            self._resource = await self._api.replace_status(self._resource | {"status": status})
            self._written = time.monotonic()
            for event in decision.events:
                log.info("%s: %s: %s", self._title, event.reason, event.message)
                await self._api.create(kubernetes_event(self._resource, event, time.time_ns()))


def _unresponsive_workers(seen: Observation) -> list[Replica]:
    """Once released, a frozen one would hold its GPUs for a whole drain."""
    return [r for r in seen.replicas if r.run and not (r.ready or r.status or r.component == "router")]
