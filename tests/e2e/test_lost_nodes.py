"""Nodes that vanish and links that are cut, under load. Run with -s, each test prints its times."""

import contextlib
import time

import pytest

from tests.support.client import greedy
from tests.support.cluster import kubectl, nodes
from tests.support.load import names, under_load, wait_settled
from tests.support.models import prompt_of
from tests.support.nodes import cluster_sh, link_fault, needs_own_cluster, operator_node, stopped
from tests.support.processes import wait_until

pytestmark = [pytest.mark.long, needs_own_cluster, pytest.mark.timeout(900)]


def on(*hosts):
    term = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": hosts}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    return {"podTemplate": {"spec": {"affinity": {"nodeAffinity": required}}}}


@pytest.fixture(scope="module")
def home():
    """The node of the operator, the router and the load, which these tests spare."""
    return operator_node()


@pytest.fixture(scope="module")
def served(deploy, home):
    """CTX shares its node with one of the two GENs."""
    away = on(*(node for node in nodes() if node != home))
    small = {"kvCache": {"maxTokens": 8192}}
    with deploy(ctx=small | away, gen=small | away | {"replicas": 2}, router=on(home)) as deployment:
        yield deployment


@contextlib.contextmanager
def surviving(served, reference, home):
    """No request fails or is wrong, no restart is spent, and afterwards no worker holds a block."""

    def is_idle():
        workers = served.workers()
        held = [each["blocks"][kind] for each in workers for kind in ("active", "leased", "quarantined")]
        return len(workers) == 3 and not any(held) and not any(each["requests"] for each in workers)

    with under_load(served, [reference], node=home) as wait_for_more:
        yield wait_for_more
        wait_settled(served, 4)
    served.wait(is_idle)


def node_of(pod):
    return pod["spec"]["nodeName"]


def address_of(pod):
    return pod["status"]["podIP"]


def busy_gen(served):
    name = served.wait(lambda: next((gen["name"] for gen in served.workers("gen") if gen["requests"]), None))
    return next(pod for pod in served.pods("gen") if pod["metadata"]["name"] == name)


def test_replicas_spread_over_the_nodes(served):
    assert len(set(map(node_of, served.pods("gen")))) == 2


def test_a_cut_between_one_gen_and_ctx_is_reported_and_avoided(served, reference, home):
    def advisories():
        return [
            each["message"] for each in served.current().get("advisories", ()) if each["reason"] == "LinkDown"
        ]

    [ctx] = served.pods("ctx")
    with surviving(served, reference, home) as wait_for_more:
        gen = busy_gen(served)
        with link_fault("cut", address_of(gen), address_of(ctx)):
            [advisory] = wait_until(advisories)
            assert f"{gen['metadata']['name']} cannot reach {ctx['metadata']['name']}" in advisory
            wait_for_more()
            retries = served.metric("disagg_retries_total")
            wait_for_more()
            assert served.metric("disagg_retries_total") == retries
        wait_until(lambda: not advisories())


def test_a_read_that_a_cut_strands_gives_its_blocks_back_while_the_cut_lasts(served, reference, home):
    """A slow link holds a long prompt's read open, so that the cut falls within it."""

    def quarantined():
        return sum(gen["blocks"]["quarantined"] for gen in served.workers("gen"))

    [ctx] = served.pods("ctx")
    [far] = [gen for gen in served.pods("gen") if node_of(gen) != node_of(ctx)]
    prompts = [prompt_of(3000, seed) for seed in range(2)]
    with link_fault("slow", node_of(far), "2mbit"):
        calls = [served.start(greedy(prompt, 4)) for prompt in prompts]
        served.wait(lambda: any(each["reads"] for each in served.workers() if each["name"] in names([far])))
        cluster_sh("cut", address_of(far), address_of(ctx))
        began = time.monotonic()
        served.wait(quarantined)
        served.wait(lambda: not quarantined(), 25)
        print(f"The blocks were back after {time.monotonic() - began:.0f} s.")
        reference.assert_all_exact(prompts, [call.finish().tokens for call in calls], 4)
    assert served.current()["restarts"] == 0
    served.wait(lambda: not any(gen["unreachable"] for gen in served.workers("gen")))


@pytest.mark.parametrize("role", ["gen", "ctx"])
def test_a_cut_between_the_router_and_one_worker(served, reference, home, role):
    [router] = served.pods("router")
    with surviving(served, reference, home) as wait_for_more:
        worker = busy_gen(served) if role == "gen" else served.pods("ctx")[0]
        with link_fault("cut", address_of(router), address_of(worker)):
            served.wait(lambda: len(served.workers()) == 2)
            wait_for_more()
        served.wait(lambda: len(served.workers()) == 3)


@pytest.mark.parametrize("fault", ["stop", "cut"])
def test_the_workers_of_a_lost_node_are_replaced_and_its_return_does_no_harm(served, reference, home, fault):
    first, second = served.pods("gen")
    if node_of(first) == node_of(second):  # as they are after an earlier loss
        kubectl("delete", "pod", first["metadata"]["name"])
        served.wait(
            lambda: sum(gen["reached"] for gen in served.workers("gen") if gen["state"] == "Serving") == 2
        )
    assert len(set(map(node_of, served.pods("gen")))) == 2
    with surviving(served, reference, home) as wait_for_more:
        node = node_of(served.pods("ctx")[0])
        lost = names(pod for pod in served.pods() if node_of(pod) == node)
        with stopped(node) if fault == "stop" else link_fault("cut", node):
            began = time.monotonic()
            wait_for_more()
            wait_until(lambda: not lost & names(served.pods()), 120, served.current)
            print(f"{len(lost)} workers were gone after {time.monotonic() - began:.0f} s.")
            wait_settled(served, 4)
            print(f"It was whole after {time.monotonic() - began:.0f} s.")
            assert f"Its node {node} has stopped answering" in served.current()["lastFault"]["message"]
        replacements = names(served.pods())
        wait_for_more()
        assert names(served.pods()) == replacements


def test_a_group_that_loses_a_node_is_replaced_once(deploy, reference, home):
    pair = {"nodes": 2, "tensorParallel": 2}
    with deploy(ctx={"replicas": 0}, gen=pair, router=on(home)) as grouped:
        victim = next(pod for pod in reversed(grouped.pods("gen")) if node_of(pod) != home)
        with under_load(grouped, [reference], restarts=1, node=home), stopped(node_of(victim)):
            began = time.monotonic()
            wait_until(lambda: grouped.current().get("lastFault"))
            assert grouped.current()["lastFault"]["worker"] == victim["metadata"]["name"]
            grouped.wait_phase("Ready")
            print(f"It served again after {time.monotonic() - began:.0f} s.")
            wait_settled(grouped, 3)


def test_the_operator_moves_off_a_lost_node(deploy):
    idle = {component: {"replicas": 0} for component in ("ctx", "gen", "router")}
    with stopped(operator_node()):
        began = time.monotonic()
        with deploy(ready=False, **idle) as new:
            wait_until(new.current, 120)
            print(f"It acted again after {time.monotonic() - began:.0f} s.")
    kubectl("wait", "nodes", "--all", "--for=condition=Ready")
