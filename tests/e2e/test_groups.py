"""Workers of several pods, on different nodes."""

import json

import pytest

from tests.support.client import at_once, greedy
from tests.support.cluster import items, kubectl, nodes
from tests.support.load import names, under_load, wait_settled
from tests.support.manifests import AGGREGATED
from tests.support.models import Reference, prompt_of
from tests.support.processes import wait_until

PAIR = {"nodes": 2, "tensorParallel": 2}
pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def exact(experts):
    return Reference(experts)


@pytest.fixture(scope="module")
def served(deploy):
    with deploy(model={"name": "/models/experts"}, gen=PAIR, recovery={"maxRestarts": 100}) as deployment:
        yield deployment


def group_of(pod):
    return pod["metadata"]["labels"].get("disagg.dev/group")


def test_a_mixture_of_experts_is_exact_from_one_pod_to_two_on_different_nodes(served, exact):
    prompts = [prompt_of(length) for length in (2, 17, 150)]
    exact.assert_all_exact(prompts, [each.tokens for each in at_once(served.ask, map(greedy, prompts))], 12)
    served.wait(lambda: served.workers("gen")[0]["kvTokensRead"] >= 150)
    first, second = served.pods("gen")
    assert first["spec"]["nodeName"] != second["spec"]["nodeName"]
    assert served.row()["GEN"] == "1/1"
    slices = items("endpointslices", f"--selector=kubernetes.io/service-name={served.name}-workers")
    listed = {endpoint["targetRef"]["name"] for each in slices for endpoint in each["endpoints"]}
    assert listed == names([first, *served.pods("ctx")])
    starts = {start["role"]: start for start in served.current()["lastStarts"]}
    assert starts["gen"]["worker"] == first["metadata"]["name"]
    assert "Loading weights" in [stage["name"] for stage in starts["gen"]["stages"]]


@pytest.mark.parametrize(("signal", "reason"), [("KILL", "Crashed"), ("STOP", "WorkerStalled")])
def test_a_failed_follower_is_named_and_its_group_is_replaced_once(served, exact, signal, reason):
    before = served.current()["restarts"]
    old = served.pods("gen")
    follower = old[1]["metadata"]["name"]
    stream = served.start(greedy(prompt_of(40), 600, stream=True))
    stream.next_chunk()
    kubectl("exec", follower, "--", "sh", "-c", f"kill -{signal} -1", check=False)
    exact.assert_exact(prompt_of(40), stream.finish().tokens, 600)
    wait_settled(served, 4)
    status = served.current()
    assert status["restarts"] == before + 1
    assert (status["lastFault"]["reason"], status["lastFault"]["worker"]) == (reason, follower)
    assert not names(old) & names(served.pods("gen"))


@pytest.mark.long
def test_a_deleted_follower_drains_its_group_and_spends_no_restart(served, exact):
    before = served.current()["restarts"], served.metric("disagg_retries_total")
    old = served.pods("gen")
    stream = served.start(greedy(prompt_of(40), 600, stream=True))
    stream.next_chunk()
    kubectl("delete", "pod", old[1]["metadata"]["name"], "--wait=false")
    exact.assert_exact(prompt_of(40), stream.finish().tokens, 600)
    wait_until(lambda: not names(old) & names(served.pods("gen")))
    wait_settled(served, 4)
    assert (served.current()["restarts"], served.metric("disagg_retries_total")) == before


@pytest.mark.long
def test_rollouts_replace_whole_groups_and_fail_no_request_even_to_one_pod_and_back(served, exact):
    def has_rolled(count):
        pods = served.pods("gen")
        revisions = {(group_of(pod), pod["metadata"]["annotations"]["disagg.dev/revision"]) for pod in pods}
        assert len(revisions) == len({group for group, _ in revisions})
        assert served.resource()["status"]["gen"]["ready"] >= 1
        return len(pods) == count and not old & names(pods) and served.condition().get("reason") == "Serving"

    changes = [({"maxBatchSize": 7}, 2), ({"nodes": 1, "tensorParallel": 1}, 1), (PAIR, 2)]
    with under_load(served, [exact]):
        for change, count in changes:
            old = names(served.pods("gen"))
            served.patch({"gen": change})
            wait_until(lambda count=count: has_rolled(count), 240, served.current, pause=1)
    assert len(served.children("statefulsets")) == 1
    assert len(served.children("deployments")) == 2


def test_a_half_scheduled_group_says_so_and_lets_its_node_go_until_there_is_room(deploy):
    def add_device(node):
        status = json.dumps({"status": {"capacity": device}})
        kubectl("patch", "node", node, "--subresource=status", "--type=merge", "--patch", status)

    def placed():
        return [pod for pod in half.pods("gen") if pod["spec"].get("nodeName")]

    device = {"example.com/half": "1"}
    add_device(nodes()[0])
    gen = PAIR | {"resources": {"limits": device}}
    spec = {"gen": gen, "router": {"replicas": 0}, "recovery": {"schedulingTimeoutSeconds": 15}}
    with deploy(ready=False, **spec, **AGGREGATED) as half:
        waiting = half.wait_reason("Unschedulable", "half scheduled")
        assert "example.com/half" in waiting["message"]
        [holder] = names(placed())
        wait_until(lambda: any("has let them go" in message for _, message in half.events()))
        wait_until(lambda: holder not in names(half.pods("gen")))
        add_device(nodes()[1])
        wait_until(lambda: len(placed()) == 2, 90)
        assert half.current()["restarts"] == 0


@pytest.mark.long
def test_a_group_whose_pods_are_refused_says_why(deploy):
    gen = PAIR | {"podTemplate": {"spec": {"hostPID": True, "shareProcessNamespace": None}}}
    with deploy(ready=False, gen=gen, router={"replicas": 0}, **AGGREGATED) as refused:
        refused.wait_reason("PodNotStarted", "violates PodSecurity")


@pytest.mark.long
def test_a_group_whose_pods_a_node_turns_away_spends_the_budget(deploy):
    pod = {"nodeName": nodes()[0], "nodeSelector": {"example.com/none": "1"}}
    spec = {"gen": PAIR | {"podTemplate": {"spec": pod}}, "recovery": {"releaseWorkers": True}}
    with deploy(ready=False, router={"replicas": 0}, **spec, **AGGREGATED) as refused:
        assert "NodeAffinity" in refused.wait_reason("RestartBudgetSpent")["message"]


@pytest.mark.long
def test_a_follower_that_cannot_find_its_front_says_so_and_gives_its_node_back(deploy):
    no_dns = {"dnsPolicy": "None", "dnsConfig": {"nameservers": ["127.0.0.1"]}}
    recovery = {"schedulingTimeoutSeconds": 3, "maxRestarts": 0, "releaseWorkers": True}
    spec = {"gen": PAIR | {"podTemplate": {"spec": no_dns}}, "recovery": recovery}
    with deploy(ready=False, router={"replicas": 0}, **spec, **AGGREGATED) as apart:
        assert "It could not reach http://" in apart.wait_reason("RestartBudgetSpent")["message"]
        wait_until(lambda: not apart.pods("gen"))
