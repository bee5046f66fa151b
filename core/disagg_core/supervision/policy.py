"""(spec, observation, history, now) -> (status, actions)."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from disagg_core.errors import Reason
from disagg_core.spec import COMPONENTS, RESTARTS_PER_REPLICA, Component, Spec
from disagg_core.supervision.advisories import advisories, small_pools, transfer_rate
from disagg_core.supervision.attribution import Attribution, attribute_faults
from disagg_core.supervision.fill import overall_fill
from disagg_core.supervision.health import Verdict, health, obstacle
from disagg_core.supervision.observation import Observation
from disagg_core.supervision.scaling import Scaler
from disagg_core.supervision.status import (
    OWN_CONDITIONS,
    Advisory,
    Condition,
    Counts,
    Incident,
    LastFault,
    LastStart,
    Status,
)
from disagg_core.worker_status import Fault

GRACE_SECONDS = 1
"""For a worker that is to blame, since it holds its GPUs."""
_LONGEST_BACK_OFF = 16
_REMEDY = "Change the spec, or raise spec.retry, to try again."
_STALLS = (Reason.WORKER_STALLED, Reason.FILL_GATE_STALLED)


class Event(NamedTuple):
    reason: str
    message: str
    warning: bool = False


@dataclass
class Decision:
    status: Status
    """To be stored before any action, so that a supervisor that dies in between forgets nothing."""
    restarts: list[Attribution] = field(default_factory=list)
    """Runs to end, if they have not, and to replace. Each is named again until it is gone."""
    events: list[Event] = field(default_factory=list)


def releases(spec: Spec, status: Status, generation: int) -> bool:
    """Whether the workers are to be gone."""
    return status.finished and status.observed_generation == generation and spec.releases_workers


def decide(spec: Spec, seen: Observation, before: Status, now: datetime) -> Decision:
    turn = _Turn(seen, before, now)
    if not turn.status.finished:
        turn.supervise(spec)
    return turn.decision


def refuse(seen: Observation, before: Status, now: datetime, problem: str) -> Decision:
    """For a spec that cannot even be read."""
    turn = _Turn(seen, before, now)
    if not turn.status.finished:
        turn.fail(turn.note(None, Fault(reason=Reason.INVALID_SPEC, message=problem)))
    return turn.decision


class _Turn:
    def __init__(self, seen: Observation, before: Status, now: datetime) -> None:
        self.seen, self.before, self.now = seen, before, now
        self.status = status = before.model_copy(deep=True)
        self.decision = Decision(status)
        if before.observed_generation != seen.generation:  # a new spec has a new budget
            status.phase, status.restarts, status.last_fault, status.fill_gate = "Pending", 0, None, None
            for incident in status.incidents:
                incident.counts = False
        status.observed_generation, status.url = seen.generation, seen.url
        status.ctx, status.gen, status.router = map(self._counts, COMPONENTS)

    def supervise(self, spec: Spec) -> None:
        status, gate = self.status, spec.fill_gate
        if gate:
            self._follow_fill()
        attributions = attribute_faults(spec, self.seen, self.now)
        self._age_incidents(spec, attributions)
        if gate and gate.once and status.fill_gate and (result := status.fill_gate.result):
            speed = f"{result.decode_tokens_per_second:g} tokens/s"
            message = f"A batch of {result.batch_size} decoded at {speed}. See status.fillGate.result."
            self._conclude(Verdict("Succeeded", "Ready", "Succeeded", message))
        elif failure := self._judge(spec, attributions):
            self.fail(failure)
        else:
            self.decision.restarts = [
                attribution for attribution in attributions if self._due(spec, attribution)
            ]
            self._report_obstacle()
            self._follow_starts()
            self._advise(spec, self._scale(spec))
            self._conclude(health(spec, self.seen, status, self.before))

    def note(self, worker: str | None, fault: Fault) -> Fault:
        message = fault.about(worker)
        self.status.last_fault = LastFault(reason=fault.reason, message=message, worker=worker, time=self.now)
        self._event(fault.reason, message, warning=True)
        return self.status.last_fault

    def fail(self, fault: Fault) -> None:
        self._conclude(Verdict("Failed", "Stalled", fault.reason, fault.message))

    def _judge(self, spec: Spec, attributions: list[Attribution]) -> Fault | None:
        """Counts what is new. Returns why the deployment has failed, if it has."""
        status = self.status
        is_new_spec = self.before.observed_generation != self.seen.generation
        if self.seen.fault and self.seen.fault.reason.incurable:
            return self.note(None, self.seen.fault)
        for replica, run, fault, counts in attributions:
            if fault.reason.incurable and run == replica.run:
                return self.note(replica.culprit(fault), fault)
            if any(incident.run == run for incident in status.incidents):
                continue
            fault, role = self.note(replica.culprit(fault), fault), replica.component
            # A pod that was lost under the last spec must not spend the new one's budget.
            counts &= not (is_new_spec and any(pod.uid == run for pod in self.seen.lost))
            incident = Incident(run=run, component=role, reason=fault.reason, time=self.now, counts=counts)
            status.incidents.append(incident)
            if not counts:
                continue
            if fault.reason.incurable or (spec.fill_gate and spec.fill_gate.once and fault.reason in _STALLS):
                return fault
            budget = self._budget(spec, role)
            if (spent := self._spent(role)) > budget:
                unset = "unset, which allows " if spec.recovery.max_restarts is None else ""
                problem = (
                    f"{role.upper()} has no restart left (spec.recovery.maxRestarts is {unset}{budget}). "
                    f"The last fault was {fault.reason}. {fault.message} {_REMEDY}"
                )
                return Fault(reason=Reason.RESTART_BUDGET_SPENT, message=problem)
            status.restarts += 1
            self._event("Restarting", f"Restarting {replica.name} after {fault.reason}: {spent} of {budget}.")
        return None

    def _age_incidents(self, spec: Spec, attributions: list[Attribution]) -> None:
        status = self.status
        visible = {attribution.run for attribution in attributions} | {r.run for r in self.seen.replicas}
        opened = status.fill_gate is not None and not status.fill_gate.closed
        for incident in status.incidents:
            if incident.reason is Reason.FILL_GATE_STALLED:  # these are slower than any window
                incident.counts &= not opened
            else:
                incident.counts &= (self.now - incident.time).total_seconds() < spec.recovery.window_seconds
        status.incidents = [i for i in status.incidents if i.counts or i.run in visible]

    def _budget(self, spec: Spec, component: Component) -> int:
        if spec.recovery.max_restarts is None:
            return RESTARTS_PER_REPLICA * max(1, self.seen.wanted.get(component, 1))
        return spec.recovery.max_restarts

    def _spent(self, component: Component) -> int:
        return sum(incident.counts and incident.component == component for incident in self.status.incidents)

    def _due(self, spec: Spec, attribution: Attribution) -> bool:
        """The back-off grows with the share of the budget that is gone."""
        if attribution.replica.run not in (None, attribution.run):
            return False
        incident = next(incident for incident in self.status.incidents if incident.run == attribution.run)
        share = max(0, self._spent(incident.component) - 1) / max(1, self._budget(spec, incident.component))
        return bool((self.now - incident.time).total_seconds() >= _LONGEST_BACK_OFF**share - 1)

    def _report_obstacle(self) -> None:
        if blocked := obstacle(self.seen):
            condition, last, fault = self.before.condition, self.status.last_fault, blocked[1]
            if not (last and condition and condition.reason == fault.reason) or _replaces(fault, last):
                self.note(*blocked)

    def _follow_starts(self) -> None:
        starts = self.status.last_starts + [
            LastStart(role=worker.role, worker=worker.name, **dict(worker.start))
            for worker in self.seen.statuses
            if worker.start
        ]
        latest = {start.role: start for start in sorted(starts, key=lambda start: start.time)}
        self.status.last_starts = [start for _, start in sorted(latest.items())]

    def _scale(self, spec: Spec) -> list[Advisory]:
        if not spec.autoscale:
            self.status.autoscale = None
            return []
        scaler = Scaler(spec, self.seen, self.status, self.now)
        scaler.turn()
        self.status.autoscale = scaler.scaling
        if scaler.changed:
            self._event("Scaled", scaler.scaling.message)
        return scaler.advisories

    def _advise(self, spec: Spec, of_scaling: list[Advisory]) -> None:
        """Each is said once and keeps its first words, so that figures which drift cause no writes."""
        status, workers = self.status, self.seen.statuses
        rate, shown = transfer_rate(workers), status.kv_bytes_per_second or 0
        if rate and abs(rate - shown) > shown / 4:
            status.kv_bytes_per_second = round(rate)
        known = {each.reason: each for each in status.advisories}
        found = {a.reason: a for a in (*advisories(workers), *small_pools(spec, workers), *of_scaling)}
        for reason in found.keys() - known.keys():
            self._event(reason, found[reason].message, warning=True)
        unheard = any(r.component != "router" and r.run and not r.status for r in self.seen.current)
        unheard |= not all(self.seen.traffic)
        status.advisories = [a for reason, a in (found | known).items() if reason in found or unheard]

    def _follow_fill(self) -> None:
        old = self.status.fill_gate
        fill = self.status.fill_gate = overall_fill(self.seen, old)
        if fill and fill.clamped_from and not (old and old.clamped_from):
            message = (
                f"spec.fillGate.target is {fill.clamped_from} in all, and a batch holds {fill.target}, "
                "so the gate opens at that. Raise spec.gen.maxBatchSize and maxBatchTokens for more."
            )
            self._event("FillGateClamped", message, warning=True)
        if fill and not fill.closed and (old is None or old.closed):
            self._event("FillGateOpened", f"The fill gate opened with {fill.target} requests.")

    def _conclude(self, verdict: Verdict) -> None:
        if verdict.reason not in ("Serving", "RollingOut", "Scaling") and self.seen.serves_outdated:
            verdict = verdict._replace(message=f"{verdict.message} The previous revision is still serving.")
        status, earlier = self.status, {condition.type: condition for condition in self.before.conditions}
        if verdict.phase in ("Failed", "Succeeded"):
            self._event(verdict.phase, verdict.message, warning=verdict.phase == "Failed")
        elif verdict.phase == "Ready" and self.before.phase not in ("Ready", "Filling"):
            self._event("Ready", verdict.message)
        status.phase, status.conditions = verdict.phase, []
        for kind in OWN_CONDITIONS:
            condition = Condition(
                type=kind,
                status="True" if kind == verdict.condition else "False",
                reason=verdict.reason,
                message=verdict.message,
                last_transition_time=self.now.replace(microsecond=0),
                observed_generation=self.seen.generation,
            )
            if kind in earlier and earlier[kind].status == condition.status:
                condition.last_transition_time = earlier[kind].last_transition_time
            status.conditions.append(condition)
        status.conditions += [each for each in self.before.conditions if each.type not in OWN_CONDITIONS]

    def _counts(self, component: Component) -> Counts:
        wanted, ready = self.seen.wanted.get(component, 0), self.seen.ready(component)
        return Counts(replicas=wanted, ready=ready, summary=f"{ready}/{wanted}")

    def _event(self, reason: str, message: str, *, warning: bool = False) -> None:
        self.decision.events.append(Event(reason, message, warning))


def _replaces(fault: Fault, last: LastFault) -> bool:
    """Whether the same reason has a new cause. Counts, ports and ids drift, and must cause no write."""
    now, before = (
        {word.strip(".:") for word in text.split() if not any(map(str.isdigit, word))}
        for text in (fault.about(last.worker), last.message)
    )
    # Between two pulls, an older kubelet leaves out why the last one failed.
    same = now <= before if fault.reason is Reason.IMAGE_PULL_FAILED else now == before
    return fault.reason == last.reason and not same
