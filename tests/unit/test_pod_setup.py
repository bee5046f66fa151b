import pytest

from disagg_operator.observing.pod_setup import setup_fault

MISSING = {"reason": "FailedMount", "message": 'configmap "late" not found'}
SLOW = {"reason": "FailedMount", "message": "failed to sync configmap cache: timed out"}
UNSEEN = {
    "reason": "FailedMount",
    "message": "forbidden: no relationship found between node 'a' and this object",
}
NO_ADDRESS = {"reason": "FailedCreatePodSandBox", "message": "no IP addresses available"}
PULLING = {"type": "Normal", "reason": "Pulling", "message": "Pulling image"}


def in_turn(events):
    return [
        {"type": "Warning", "count": 1, "metadata": {"creationTimestamp": f"2026-01-01T00:00:0{n}Z"}} | event
        for n, event in enumerate(events)
    ]


@pytest.mark.parametrize(
    ("events", "cause"),
    [
        ([SLOW, MISSING], MISSING),
        ([MISSING, SLOW], MISSING),
        ([SLOW | {"count": 5}], SLOW),
        ([UNSEEN | {"count": 5}], UNSEEN),
        ([MISSING, NO_ADDRESS], NO_ADDRESS),
    ],
)
def test_the_fault_is_what_holds_the_pod_up(events, cause):
    for listed in (in_turn(events), in_turn(events)[::-1]):
        assert f"{cause['reason']}: {cause['message']}" in setup_fault(listed).message


@pytest.mark.parametrize(
    "events",
    [
        [SLOW],
        [UNSEEN],
        [SLOW | {"count": 4, "message": "failed to sync secret cache: timed out"}],
        [MISSING, PULLING],
        [{"reason": "FailedScheduling", "message": "0/1 nodes are available"}],
    ],
)
def test_what_passes_or_has_passed_is_no_fault(events):
    assert setup_fault(in_turn(events)) is None
