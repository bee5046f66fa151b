"""However a request ends, its blocks come back. The fixtures check that all is clean afterwards."""

import contextlib
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.client import at_once, greedy
from tests.support.models import prompt_of
from tests.support.rig import held_up_read


@contextlib.contextmanager
def bystander(rig, reference):
    """A stream that is read throughout, and must be neither cut off nor changed."""
    prompt = prompt_of(30)
    call = rig.start(greedy(prompt, 16000, stream=True), label="bystander")
    call.next_chunk()
    with ThreadPoolExecutor(1) as threads:
        reading = threads.submit(call.finish)
        try:
            yield
        finally:
            rig.cancel("bystander")
    answer = reading.result()
    assert answer.error is None
    assert answer.finish in ("cancelled", "length")
    reference.assert_exact(prompt, answer.tokens[:3000])


@pytest.mark.parametrize("state", ["queued on CTX", "prefilling", "leased", "reading", "first", "last"])
def test_a_client_may_leave_in_any_state(rig, reference, state, fresh):
    body = greedy(prompt_of(6000 if state == "prefilling" else 100, fresh), 20, stream=True)
    with bystander(rig, reference), contextlib.ExitStack() as hold:
        if state == "queued on CTX":
            hold.enter_context(rig.ctx.engine_frozen())
        elif state in ("prefilling", "leased"):
            hold.enter_context(rig.ctx.proxy.holding("/subscribe"))
        if state == "reading":
            call = hold.enter_context(held_up_read(rig, lambda: rig.start(body)))
        else:
            call = rig.start(body)
        if state == "queued on CTX":
            rig.wait(lambda: rig.ctx.status()["requests"] and rig.gen.status()["requests"] == 2)
        elif state in ("prefilling", "leased"):
            rig.wait(lambda: rig.ctx.blocks("leased"))
        for _ in range({"first": 1, "last": 19}.get(state, 0)):
            call.next_chunk()
        call.close()
        rig.wait(lambda: rig.gen.status()["requests"] <= 1)


def test_clients_may_leave_at_random(rig, reference, repeats):
    def leave(seed):
        chance = random.Random(seed)
        for index in range(repeats(25, 125)):
            prompt = prompt_of(chance.randint(1, 200), (seed, index))
            call = rig.start(greedy(prompt, chance.randint(1, 40), stream=chance.random() < 0.5))
            time.sleep(chance.expovariate(30))  # the moment of leaving is what varies
            call.close()

    with bystander(rig, reference):
        at_once(leave, range(8))


def test_closing_a_request_that_is_not_streamed_stops_the_steps(rig):
    before = rig.gen.status()
    call = rig.start(greedy([5, 6], 16000))
    rig.wait(lambda: rig.gen.status()["steps"] > before["steps"])
    call.close()
    rig.wait_idle()
    after = rig.gen.status()
    assert after["aborts"] == before["aborts"] + 1 and after["steps"] < before["steps"] + 16000


def test_a_lease_ends_by_release_when_gen_refuses_after_ctx_has_finished(rig, repeats):
    for index in range(repeats(20, 100)):
        attempt, ours, theirs = f"refused-{index}", prompt_of(33, index), prompt_of(33, -1 - index)
        with rig.ctx.proxy.holding("/subscribe"):
            prefill = rig.ctx.open_leg("/prefill", theirs, attempt)
            generate = rig.gen.open_leg("/generate", ours, attempt, max_tokens=4, source=rig.ctx.as_source())
            rig.wait(lambda: rig.ctx.blocks("leased") == 2)
        [failure] = generate.events()
        assert (failure["code"], "another prompt" in failure["message"]) == ("transfer_failed", True)
        assert prefill.events() == [{"type": "done"}]
        rig.wait(lambda: not rig.ctx.blocks("leased"), 20)


def test_dropping_300_long_prompts_leaves_nothing(rig):
    with rig.ctx.engine_frozen():  # so that they pile up, however fast the machine
        calls = [rig.start(greedy(prompt_of(2000, i), 100, stream=i % 2 == 0)) for i in range(300)]
        rig.wait(lambda: rig.status()["queued"] == 300 - 256 and rig.gen.status()["requests"] == 256)
    rig.wait(lambda: rig.ctx.blocks("active"))
    for call in calls:
        call.close()


@pytest.mark.parametrize("fate", ["killed", "frozen"])
def test_a_lost_gens_lease_is_freed_while_another_keeps_its_own(trio, reference, fate, fresh):
    ctx, keeper, victim = trio.members
    prompts, legs = [prompt_of(33, fresh), prompt_of(65, fresh)], []
    with contextlib.ExitStack() as stack:
        with ctx.engine_frozen():
            for gen, other, prompt in zip((keeper, victim), (victim, keeper), prompts, strict=True):
                with trio.hiding(other):
                    legs.append(trio.start(greedy(prompt), label=gen.name))
                    trio.wait(lambda gen=gen: gen.blocks("active"))
            trio.wait(lambda: ctx.proxy.open_calls("/subscribe") == 2)
            stack.enter_context(keeper.engine_frozen())
            stack.enter_context(victim.engine_frozen())
        trio.wait(lambda: ctx.blocks("leased") == 2 + 4)
        if fate == "killed":
            with trio.hiding(keeper):  # so that the victim's request is not retried there yet
                victim.kill()
                trio.wait(lambda: ctx.blocks("leased") == 2, 10)
        else:
            stack.enter_context(victim.frozen())
            trio.wait(lambda: ctx.blocks("leased") == 2, 10)
    for prompt, call in zip(prompts, legs, strict=True):
        reference.assert_exact(prompt, call.finish().tokens, 12)
    if fate == "killed":
        trio.relaunch(victim)
