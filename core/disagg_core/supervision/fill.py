"""This module combines the fill gates of all GEN workers into one status."""

from disagg_core.supervision.observation import Observation
from disagg_core.supervision.status import Fill
from disagg_core.worker_status import GateResult, GateStatus, StepTimes


def overall_fill(seen: Observation, before: Fill | None) -> Fill | None:
    gates = [status.fill_gate for status in seen.statuses if status.fill_gate]
    if len(gates) < max(1, seen.wanted.get("gen", 0)):  # the status keeps showing the last fill
        return before
    fill = Fill(
        target=sum(gate.target for gate in gates),
        clamped_from=sum(gate.clamped_from or 0 for gate in gates) or None,
        arrived=sum(gate.arrived for gate in gates),
        ready=sum(gate.ready for gate in gates),
    )
    states = {gate.state for gate in gates}
    if "Failed" in states:
        fill.state = "Failed"
    elif len(states) == 1:
        fill.state = states.pop()
    else:
        fill.state = "Filling"
    fill.summary = f"{fill.ready}/{fill.target}"
    fill.result = combined_result(gates)
    return fill


def combined_result(gates: list[GateStatus]) -> GateResult | None:
    """Returns None until every gate has a result. Sizes and rates add up, and times are the longest."""
    results = [gate.result for gate in gates if gate.result]
    if not results or len(results) < len(gates):
        return None
    times = [result.step_milliseconds.model_dump() for result in results]
    return GateResult(
        time=max(result.time for result in results),
        batch_size=sum(result.batch_size for result in results),
        fill_seconds=max(result.fill_seconds for result in results),
        steps=min(result.steps for result in results),
        decode_tokens_per_second=round(sum(result.decode_tokens_per_second for result in results), 1),
        step_milliseconds=StepTimes(**{name: max(each[name] for each in times) for name in times[0]}),
    )
