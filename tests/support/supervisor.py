"""The supervision policy, with observations and a clock that a test makes up."""

from collections import Counter
from datetime import UTC, datetime, timedelta

from disagg_core.spec import Spec
from disagg_core.supervision.observation import Ending, Observation, Replica
from disagg_core.supervision.policy import decide
from disagg_core.supervision.status import Status
from disagg_core.worker_status import (
    Fault,
    WorkerStatus,
)

START = datetime(2030, 1, 1, tzinfo=UTC)


def replica(component, run="1", state="Serving", **fields):
    name, incarnation = f"{component}-0", f"{component}/{run}"
    status = None
    if component != "router" and state:
        identity = {"name": name, "role": component, "url": "", "pid": 1, "incarnation": incarnation}
        status = WorkerStatus(state=state, max_batch_size=8, **identity, **fields)
    ready = state == "Serving"
    return Replica(
        name=name, component=component, run=incarnation, ready=ready, status=status, incarnation=incarnation
    )


def crashed(component, run):
    fault = Fault(reason="Crashed", message="It exited.")
    return Replica(name=f"{component}-0", component=component, ended=Ending(f"{component}/{run}", fault))


class Supervisor:
    """Keeps only the status between turns, and that as JSON, as an operator that restarts each time would."""

    def __init__(self, **spec):
        self.spec = Spec.model_validate({"model": {"name": "m"}} | spec)
        self.status = Status()
        self.generation = 1

    def turn(self, seconds, rolling=False, **changed):
        replicas = {name: replica(name) for name in ("ctx", "gen", "router")} | changed
        seen = Observation(
            generation=self.generation,
            wanted=Counter(each.component for each in replicas.values()),
            replicas=list(replicas.values()),
            rolling=rolling,
        )
        decision = decide(self.spec, seen, self.status, START + timedelta(seconds=seconds))
        self.status = Status.model_validate_json(decision.status.model_dump_json())
        assert [condition.status for condition in self.status.conditions].count("True") == 1
        self.events = [event.reason for event in decision.events]
        return [charge.replica.name for charge in decision.restarts]

    @property
    def verdict(self):
        return self.status.phase, self.status.condition.type, self.status.condition.reason
