"""What the operator and the router make of a node that has gone, or of a link that is cut."""

import dataclasses

import pytest

from disagg_core.errors import Code, RequestError
from disagg_core.manifest import parse
from disagg_core.wire import Failure
from disagg_operator.observing.lost_nodes import is_stranded, lost_node
from disagg_operator.rendering.children import pod_template
from disagg_operator.rendering.defaults import Defaults
from disagg_router.workers.need import Pair
from disagg_router.workers.remote import Remote
from disagg_router.workers.retries import Retries
from tests.support.manifests import manifest
from tests.support.supervisor import START, Supervisor, replica

UNREACHABLE = "node.kubernetes.io/unreachable"


def pod(gates=(), deleted=None, **conditions):
    return {
        "metadata": {"deletionTimestamp": deleted} if deleted else {},
        "spec": {"nodeName": "node2", "readinessGates": [{"conditionType": gate} for gate in gates]},
        "status": {
            "conditions": [{"type": kind, "status": str(status)} for kind, status in conditions.items()]
        },
    }


def test_only_the_node_controllers_mark_means_a_lost_node():
    assert "node2" in lost_node(pod(Ready=False, ContainersReady=True)).message
    assert not lost_node(pod(Ready=False, ContainersReady=False))
    assert not lost_node(pod(gates=["Registered"], Ready=False, ContainersReady=True))


def test_a_pod_is_removed_by_force_only_if_it_is_deleted_and_has_no_kubelet():
    past = "2020-01-01T00:00:00Z"
    assert is_stranded(pod(deleted=past, Ready=False, ContainersReady=True), START)
    assert not is_stranded(pod(Ready=False, ContainersReady=True), START)
    assert not is_stranded(pod(deleted=past, Ready=False, ContainersReady=False), START)


def test_a_worker_on_a_lost_node_is_replaced_only_if_it_is_silent_and_spends_no_restart():
    supervisor = Supervisor()
    lost = lost_node(pod(Ready=False, ContainersReady=True))
    assert supervisor.turn(0, gen=dataclasses.replace(replica("gen"), lost_node=lost)) == []
    assert supervisor.turn(1, gen=dataclasses.replace(replica("gen", state=None), lost_node=lost)) == [
        "gen-0"
    ]
    assert (supervisor.status.restarts, supervisor.status.last_fault.worker) == (0, "gen-0")


@pytest.mark.parametrize(
    ("theirs", "seconds"),
    [
        ([{"key": "gpu", "operator": "Exists"}], [60]),
        ([{"key": UNREACHABLE, "operator": "Exists", "tolerationSeconds": 900}], [900]),
        ([{"operator": "Exists"}], []),
    ],
)
def test_the_users_tolerations_stay_and_decide(theirs, seconds):
    spec = parse(manifest("m", gen={"podTemplate": {"spec": {"tolerations": theirs}}})).spec
    tolerations = pod_template("tiny", "gen", spec, Defaults())["spec"]["tolerations"]
    assert tolerations[0] == theirs[0]
    assert [each["tolerationSeconds"] for each in tolerations if each.get("key") == UNREACHABLE] == seconds


def test_a_request_whose_two_workers_shared_a_lost_node_is_not_taken_for_their_killer():
    gen, ctx, other = (Remote(replica(role).status, reachable=False) for role in ("gen", "ctx", "gen"))
    retries = Retries(2)
    retries.note(Failure(Code.GEN_FAILED, "It was silent."), Pair(gen, ctx), {gen, ctx})
    retries.check_not_deadly()
    retries.note(Failure(Code.GEN_FAILED, "It was silent."), Pair(other, None), {other})
    with pytest.raises(RequestError, match="not tried again"):
        retries.check_not_deadly()
