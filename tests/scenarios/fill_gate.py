"""What a fill gate promises. These run twice: under `disagg up`, and on real pods."""

import time

import openai
import pytest

from tests.support.client import Call, at_once, greedy
from tests.support.models import prompt_of
from tests.support.processes import wait_until


def reasons(deployment):
    return [reason for reason, _ in deployment.events()]


def gate_of(deployment):
    return [worker["fillGate"] or {} for worker in deployment.workers("gen")] or [{}]


def wait_replaced(deployment, worker):
    def replaced():
        others = deployment.workers(worker["role"])
        fresh = others and all(other["incarnation"] != worker["incarnation"] for other in others)
        return fresh and deployment.status()["phase"] == "Ready"

    deployment.wait(replaced, 180)


def stall(deployment):
    """Three requests where four are needed. Returns the GEN that gave up on them."""
    [gen] = deployment.workers("gen")
    for answer in at_once(lambda i: deployment.ask(greedy(prompt_of(20, i), stream=i > 0)), range(3)):
        assert (answer.status, answer.code) == (503, "fill_gate_stalled")
        assert answer.headers["x-should-retry"] == "false"
        for part in (f"{gen['name']} rank 0", "spec.fillGate.stallTimeoutSeconds", "(A) 3 of 4", "3 ready"):
            assert part in answer.error["message"]
    return gen


class TestFillGate:
    def test_a_batch_that_cannot_fit_fails_every_client_at_once(self, deploy):
        def through_the_sdk(index):
            with pytest.raises(openai.InternalServerError) as raised:
                sdk.completions.create(model="tiny", prompt=prompt_of(8), max_tokens=8, stream=index % 2 == 0)
            assert raised.value.response.request.headers["x-stainless-retry-count"] == "0"
            return raised.value.body

        def ask(index):
            if index >= 32:
                return through_the_sdk(index)
            error = gated.ask(greedy(prompt_of(8, index), 8, stream=index % 2 == 0)).error
            steps.extend(worker["steps"] for worker in gated.workers("gen"))  # while it is still there
            return error

        steps = []
        gate = {"target": 64, "stallTimeoutSeconds": 0}  # so that no answer can come of waiting
        with (
            deploy(gen={"kvCache": {"maxTokens": 128}}, fillGate=gate) as gated,
            openai.OpenAI(base_url=f"{gated.url}/v1", api_key="none") as sdk,
        ):
            assert sdk.completions and sdk.models.list()  # its imports are slow
            errors = at_once(ask, range(64))
            assert {error["code"] for error in errors} == {"insufficient_kv_cache"}
            assert all("Raise spec.gen.kvCache.maxTokens to 1024" in error["message"] for error in errors)
            assert set(steps) == {0}
            gated.wait_ended("Failed")
            assert reasons(gated)[-2:] == ["InsufficientKVCache", "Failed"]
            assert "Restarting" not in reasons(gated)

    def test_a_fill_that_stops_restarts_gen_until_the_budget_is_spent(self, deploy):
        with deploy(fillGate={"target": 4, "stallTimeoutSeconds": 3}, recovery={"maxRestarts": 1}) as gated:
            [ctx] = gated.workers("ctx")
            wait_replaced(gated, stall(gated))
            assert gated.workers("ctx")[0]["incarnation"] == ctx["incarnation"]
            stall(gated)
            assert gated.ask(greedy([5, 6])).code == "fill_gate_stalled"
            gated.wait_ended("Failed")
            faults = [reason for reason in reasons(gated) if reason != "Ready"]
            assert faults == ["FillGateStalled", "Restarting", "FillGateStalled", "Failed"]
            assert "spec.recovery.maxRestarts" in gated.events()[-1][1]
            self.after_the_budget_is_spent(gated)

    def after_the_budget_is_spent(self, gated):
        """`disagg up` has exited by now."""

    @pytest.mark.parametrize(("timeout", "size", "gap"), [(5, 16, 0.4), (0, 2, 4)], ids=["slow", "no bound"])
    def test_an_idle_gate_waits_and_a_slow_fill_opens(self, deploy, reference, timeout, size, gap):
        with deploy(fillGate={"target": size, "stallTimeoutSeconds": timeout}) as gated:
            time.sleep(1.2 * timeout)  # the idle spell, and below the slow arrivals, that are being tested
            assert gate_of(gated)[0]["state"] == "Waiting"
            prompts, calls = [prompt_of(20 + index) for index in range(size)], []
            for prompt in prompts:
                assert gated.workers("gen")[0]["steps"] == 0
                calls.append(gated.start(greedy(prompt)))
                time.sleep(gap)
            for prompt, answer in zip(prompts, map(Call.finish, calls), strict=True):
                reference.assert_exact(prompt, answer.tokens, 12)
            result = gated.wait(lambda: gated.status()["gateResult"])
            assert (result["batchSize"], result["steps"], gated.workers("gen")[0]["steps"]) == (size, 12, 12)
            assert result["fillSeconds"] > max(timeout, gap / 2)
            wait_until(lambda: reasons(gated) == ["Ready", "FillGateOpened"], 20, gated.events)
            reference.assert_exact(prompts[0], gated.ask(greedy(prompts[0])).tokens, 12)  # it stays open

    def test_a_frozen_ctx_is_restarted_and_the_gen_that_waited_for_it_is_not(self, deploy, reference):
        recovery = {"peerTimeoutSeconds": 30, "stallTimeoutSeconds": 120}  # so only GEN's word tells of it
        with deploy(fillGate={"target": 2, "stallTimeoutSeconds": 3}, recovery=recovery) as gated:
            [ctx], [gen], prompts = gated.workers("ctx"), gated.workers("gen"), [prompt_of(30), prompt_of(40)]
            gated.freeze(ctx)
            for answer in at_once(gated.ask, map(greedy, prompts)):
                assert answer.code == "fill_gate_stalled"
                assert f"{ctx['name']} owes KV" in answer.error["message"]
            wait_replaced(gated, ctx)
            for prompt, answer in zip(prompts, at_once(gated.ask, map(greedy, prompts)), strict=True):
                reference.assert_exact(prompt, answer.tokens, 12)
            assert gated.workers("gen")[0]["incarnation"] == gen["incarnation"]
            [restart] = [message for reason, message in gated.events() if reason == "Restarting"]
            assert ctx["name"] in restart

    def test_a_job_that_no_one_sends_to_fails_on_its_first_stall(self, deploy):
        gate = {"target": 4, "stallTimeoutSeconds": 4, "once": True, "skipContext": True}
        with deploy(fillGate=gate) as job:
            job.wait_ended("Failed")
            assert reasons(job) == ["Ready", "FillGateStalled", "Failed"]
            assert "0 of 4" in job.events()[-1][1]
