"""A worker of several pods, as `disagg up` runs it."""

import signal

import psutil
import pytest

from tests.support.client import at_once, greedy
from tests.support.manifests import manifest
from tests.support.models import Reference, prompt_of, write_family
from tests.support.processes import is_gone, send, wait_until
from tests.support.up import Up


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("experts"), "qwen3 moe")


@pytest.fixture(scope="module")
def exact(experts):
    return Reference(experts)


@pytest.fixture(scope="module")
def up(experts):
    gen = {"nodes": 2, "tensorParallel": 2}
    recovery = {"maxRestarts": 1000, "stallTimeoutSeconds": 8}
    with Up(manifest(experts, gen=gen, recovery=recovery), cold=True) as running:
        yield running


def follower(up):
    """Returns the processes of the second pod's agent, and of its rank."""
    children = psutil.Process(up.process.pid).children()
    [agent] = [each for each in children if '"tiny-gen-0-1"' in each.environ().get("DISAGG_SETTINGS", "")]
    return agent.pid, up.worker("gen")["enginePids"][1]


def faults(up):
    return [message for reason, message in up.events() if reason in ("Crashed", "WorkerStalled")]


def restarts(up):
    return sum(reason == "Restarting" for reason, _ in up.events())


def test_a_mixture_of_experts_is_exact_from_one_pod_to_two(up, exact):
    prompts = [prompt_of(length) for length in (2, 16, 17, 150)]
    exact.assert_all_exact(prompts, [answer.tokens for answer in at_once(up.ask, map(greedy, prompts))], 12)
    gen = up.worker("gen")
    assert (gen["name"], gen["nodes"], gen["ranks"]) == ("tiny-gen-0-0", 2, 2)
    assert gen["kvTokensRead"] >= 150
    assert {"Starting", "Loading weights", "Warming up"} <= {
        stage["name"] for stage in gen["start"]["stages"]
    }


@pytest.mark.parametrize(
    ("number", "victims", "words"),
    [
        (signal.SIGKILL, slice(1, 2), "The engine of rank 1 was killed by SIGKILL."),
        (signal.SIGKILL, slice(0, 1), "The process was killed by SIGKILL."),
        (signal.SIGSTOP, slice(0, 2), "It was silent for 5 s"),
        (signal.SIGSTOP, slice(1, 2), "The engine of rank 1 made no progress"),
    ],
    ids=["killed rank", "killed pod", "frozen pod", "frozen rank"],
)
def test_a_follower_that_fails_is_named_and_restarts_its_group_once(up, exact, number, victims, words):
    up.wait_serving(2)
    before = restarts(up)
    gen = up.worker("gen")
    pod = follower(up)
    call = up.start(greedy(prompt_of(40), 300, stream=True))
    call.next_chunk()
    send(number, *pod[victims])
    exact.assert_exact(prompt_of(40), call.finish().tokens, 300)
    wait_until(lambda: all(map(is_gone, [gen["pid"], *gen["enginePids"], *pod])))
    assert faults(up)[-1].startswith(f"tiny-gen-0-1: {words}")
    assert restarts(up) == before + 1
    up.assert_clean(exact)


def test_a_follower_that_is_told_to_go_drains_its_group_and_spends_no_restart(up, exact):
    up.wait_serving(2)
    before = restarts(up), up.metric("disagg_retries_total")
    incarnation = up.worker("gen")["incarnation"]
    call = up.start(greedy(prompt_of(40), 300, stream=True))
    call.next_chunk()
    send(signal.SIGTERM, follower(up)[0])
    exact.assert_exact(prompt_of(40), call.finish().tokens, 300)
    up.wait(
        lambda: [gen["reached"] for gen in up.workers("gen") if gen["incarnation"] != incarnation] == [True]
    )
    assert (restarts(up), up.metric("disagg_retries_total")) == before


@pytest.mark.long
def test_groups_of_unequal_shapes_are_exact(experts, exact):
    ctx = {"nodes": 2, "tensorParallel": 4}
    with Up(manifest(experts, ctx=ctx, gen={"nodes": 2, "tensorParallel": 2})) as both:
        exact.assert_exact(prompt_of(150), both.ask(greedy(prompt_of(150))).tokens, 12)
        assert both.worker("gen")["kvTokensRead"] >= 149
