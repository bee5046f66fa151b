"""Too much of anything gets a quick refusal, and holds up no one."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.client import Call, at_once, greedy
from tests.support.models import prompt_of
from tests.support.rig import Rig


@pytest.fixture(scope="module")
def _small(tiny):
    gen = {"maxBatchSize": 16, "kvCache": {"maxTokens": 640}}
    with Rig(tiny, ctx={"kvCache": {"maxTokens": 320}}, gen=gen, router={"maxQueuedRequests": 4}) as rig:
        yield rig


@pytest.fixture
def small(_small, reference):
    """16 places and a queue of 4, with pools of 320 and 640 tokens."""
    yield _small
    _small.assert_clean(reference)
    assert _small.metric("disagg_retries_total") == 0


@pytest.mark.parametrize(("prompt", "output", "role"), [(400, 1, "ctx"), (700, 1, "gen"), (100, 600, "gen")])
def test_a_request_that_can_never_fit_gets_a_400_and_the_queue_moves(small, prompt, output, role):
    calls = [small.start(greedy(prompt_of(prompt), output)), small.start(greedy(prompt_of(20)))]
    refused, behind = map(Call.finish, calls)
    assert (refused.status, refused.code, behind.finish) == (400, "context_length_exceeded", "length")
    assert f"spec.{role}.kvCache.maxTokens" in refused.error["message"]


def test_sixteen_long_outputs_in_a_tiny_pool_are_exact_by_preemption(small, reference):
    prompts = [prompt_of(30, seed) for seed in range(16)]
    for prompt, answer in zip(prompts, at_once(lambda p: small.ask(greedy(p, 300)), prompts), strict=True):
        reference.assert_exact(prompt, answer.tokens, 300)
    assert small.gen.status()["preemptions"] > 0


def test_a_full_queue_answers_429_without_waiting_and_a_queued_client_may_leave(small):
    with small.gen.engine_frozen():
        calls = [small.start(greedy([5, 6], 4)) for _ in range(16)]
        small.wait(lambda: small.gen.status()["requests"] == 16)
        queued = [small.start(greedy([5, 6], 4), label=f"queued{index}") for index in range(4)]
        small.wait(lambda: small.status()["queued"] == 4)
        refused = small.ask(greedy([5, 6]))
        assert (refused.status, refused.code, refused.headers["Retry-After"]) == (429, "overloaded", "1")
        queued[0].close()
        small.cancel("queued1")
        assert queued[1].finish().finish == "cancelled"
        small.wait(lambda: small.status()["queued"] == 2)
    assert {call.finish().finish for call in calls + queued[2:]} == {"length"}


def test_ten_times_the_capacity_ejects_no_worker_and_fails_no_probe(small, repeats):
    end = time.monotonic() + repeats(5, 120)

    def client(seed):
        statuses = set()
        while time.monotonic() < end:
            statuses.add(status := small.ask(greedy(prompt_of(30, seed), 20)).status)
            if status == 429:
                time.sleep(1)  # as Retry-After asks
        return statuses

    with ThreadPoolExecutor(200) as threads:
        results = threads.map(client, range(200))
        while time.monotonic() < end:
            for member in (small.router, *small.members):
                probe = Call(member.url, "GET", "/live", timeout=repeats(5, 1))
                assert probe.response.status == 200
                probe.close()
            assert [worker["state"] for worker in small.workers()] == ["Serving"] * 2
            time.sleep(0.2)
        assert set().union(*results) == {200, 429}


def test_a_chat_of_megabytes_that_cannot_fit_is_refused(rig):
    for messages in (["every request ends " * 7000], ["word " * 700] * 2000):
        body = {"messages": [{"role": "user", "content": text} for text in messages]}
        assert rig.ask(body).code == "context_length_exceeded"


def test_a_client_that_does_not_read_is_cut_off_and_holds_up_no_one(rig, reference):
    slow = rig.start(greedy([5], 16000, stream=True, n=32, logprobs=5))
    assert slow.response.status == 200  # so GEN has it before the wait below
    reference.assert_exact(prompt_of(30), rig.ask(greedy(prompt_of(30))).tokens, 12)
    rig.wait(lambda: not rig.gen.status()["requests"], 120)
    answer = slow.finish()
    assert answer.code == "client_too_slow" and len(answer.tokens) < 32 * 16000 / 4
