"""When one leg fails or is cancelled, the other ends too, and the request is counted once."""

import contextlib

import pytest

from tests.support.client import Call, greedy
from tests.support.models import prompt_of
from tests.support.proxy import RESET, reply
from tests.support.rig import WITH_TOKEN

REFUSAL = reply(503, {"type": "failure", "code": "ctx_failed", "message": "ctx-0: it is still loading."})


@contextlib.contextmanager
def counted_once(rig, router, outcome, label):
    def counts():
        series = ("disagg_requests_total", f'disagg_requests_total{{outcome="{outcome}"}}')
        return [*map(router.metric, series), rig.log.count(f"{label!r} ended as")]

    before = counts()
    yield
    router.wait_idle()
    assert counts() == [count + 1 for count in before]


@contextlib.contextmanager
def waiting_for_kv(rig, router, body, label):
    """A request that GEN's engine holds blocks for, and that CTX has not begun. It must be aborted."""
    aborts = rig.gen.status()["aborts"]
    with rig.ctx.engine_frozen():
        call = router.start(body, label=label)
        rig.wait(lambda: rig.gen.blocks("active") and rig.ctx.status()["requests"])
        yield call
        rig.wait(lambda: rig.gen.status()["aborts"] == aborts + 1 and not rig.gen.blocks("active"), 20)


def test_a_ctx_error_aborts_gens_request(rig, stream, fresh):
    body = greedy(prompt_of(50, fresh), stream=stream)
    with (
        counted_once(rig, rig.strict, "ctx_failed", fresh),
        waiting_for_kv(rig, rig.strict, body, fresh) as call,
    ):
        rig.ctx.proxy.reset("/prefill")
        answer = call.finish()
        assert (answer.status, answer.code, answer.tokens) == (502, "ctx_failed", [])
        assert "ctx-0" in answer.error["message"]


def test_a_cancellation_from_ctx_aborts_gens_request_and_is_not_retried(rig, stream, fresh):
    body, retries = greedy(prompt_of(50, fresh), stream=stream), rig.metric("disagg_retries_total")
    with counted_once(rig, rig, "cancelled", fresh), waiting_for_kv(rig, rig, body, fresh) as call:
        assert Call(rig.ctx.url, "POST", "/cancel", {"id": fresh}, WITH_TOKEN).finish().body == {
            "cancelled": 1
        }
        answer = call.finish()
        assert (answer.status, answer.finish, answer.tokens) == (200, "cancelled", [])
    assert rig.metric("disagg_retries_total") == retries


def test_a_gen_error_does_not_wait_for_a_pending_ctx_and_cancels_its_work(rig, stream, fresh):
    body = greedy(prompt_of(50, fresh), stream=stream)
    with (
        counted_once(rig, rig.strict, "gen_failed", fresh),
        waiting_for_kv(rig, rig.strict, body, fresh) as call,
    ):
        rig.gen.proxy.reset("/generate")
        answer = call.finish()
        assert (answer.status, answer.code) == (502, "gen_failed")
        assert "gen-0" in answer.error["message"]


def test_what_gen_had_buffered_does_not_follow_ctxs_failure(rig, stream, fresh):
    steps = rig.gen.status()["steps"]
    with rig.gen.proxy.holding("/generate"), rig.ctx.proxy.holding("/prefill"):
        call = rig.strict.start(greedy(prompt_of(50, fresh), 5, stream=stream))
        rig.wait(lambda: rig.gen.status()["steps"] == steps + 5)
        rig.ctx.proxy.reset("/prefill")
        answer = call.finish()
    assert (answer.code, answer.tokens) == ("ctx_failed", [])


@pytest.mark.parametrize("answer", [REFUSAL, reply(500, "no"), RESET], ids=["refuses", "500", "resets"])
def test_a_ctx_that_takes_no_work_is_named_or_done_without(rig, reference, answer, stream, fresh):
    prompt, read = prompt_of(50, fresh), rig.gen.status()["kvBytesRead"]
    with rig.ctx.proxy.answering("/prefill", answer):
        failed = rig.strict.ask(greedy(prompt, stream=stream))
        with counted_once(rig, rig, "completed", fresh):
            retried = rig.ask(greedy(prompt, stream=stream), label=fresh)
    assert (failed.code, "ctx-0" in failed.error["message"]) == ("ctx_failed", True)
    reference.assert_exact(prompt, retried.tokens, 12)
    assert rig.gen.status()["kvBytesRead"] == read


def test_a_gen_that_resets_every_connection_is_named_after_the_retries(rig, stream, fresh):
    retries = rig.metric("disagg_retries_total")
    with rig.gen.proxy.answering("/generate", RESET):
        answer = rig.ask(greedy(prompt_of(50, fresh), stream=stream))
    assert (answer.code, "gen-0" in answer.error["message"]) == ("gen_failed", True)
    assert rig.metric("disagg_retries_total") == retries + 2


def test_any_router_can_cancel_by_label(rig, reference, stream, fresh):
    steps, label = rig.gen.status()["steps"], f"job/{stream}"
    with counted_once(rig, rig, "cancelled", label):
        call = rig.start(greedy(prompt_of(20, fresh), 16000, stream=stream), label=label)
        rig.wait(lambda: rig.gen.status()["steps"] > steps + 3)
        assert rig.strict.cancel(label).body == {"id": label, "cancelled": True}
        answer = call.finish()
    assert answer.finish == "cancelled"
    reference.assert_exact(prompt_of(20, fresh), answer.tokens[:50])


def test_any_router_can_cancel_by_response_id_and_every_choice_ends(rig):
    call = rig.start(greedy([5, 6], 16000, stream=True, n=3))
    assert rig.strict.cancel(call.next_chunk()["id"]).status == 200
    ends = sorted((c["index"], c["finish_reason"]) for c in call.finish().choices if c["finish_reason"])
    assert ends == [(index, "cancelled") for index in range(3)]


def test_a_router_that_falls_silent_loses_its_legs(trio):
    """The test is the router here, and sends no heartbeat."""
    [failure] = trio.ctx.open_leg("/prefill", prompt_of(40)).events()
    assert "heard nothing from the router" in failure["message"]
