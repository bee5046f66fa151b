"""The first release's processes beside today's, as they meet in a rollout."""

import itertools

import pytest

from tests.support.client import greedy
from tests.support.manifests import AGGREGATED, manifest
from tests.support.models import prompt_of
from tests.support.released import has_history, released_environment
from tests.support.rig import Rig
from tests.support.up import Up

pytestmark = pytest.mark.skipif(not has_history(), reason="this checkout lacks git's history")


def test_old_and_new_routers_ctxs_and_gens_work_in_every_combination(tiny, reference):
    old, recovery = released_environment(), {"peerTimeoutSeconds": 100}
    roles = ("ctx", "ctx", "gen", "gen")
    with Rig(tiny, roles, environments={0: old, 2: old}, recovery=recovery) as rig:
        routers = [rig.router, rig.add_router(environment=old)]
        rig.wait_whole()
        assert [member.status()["backend"] for member in rig.members] == ["torch", "native"] * 2
        assert len({member.status()["fingerprint"] for member in rig.members}) == 1
        sampled = set()
        for ctx, gen in itertools.product((0, 1), (2, 3)):
            with rig.hiding(rig.members[1 - ctx]), rig.hiding(rig.members[5 - gen]):
                for router in routers:
                    prompt = prompt_of(161, (ctx, gen, router.port))
                    before = rig.members[gen].status()["kvTokensRead"]
                    reference.assert_exact(prompt, router.ask(greedy(prompt)).tokens, 12)
                    assert rig.members[gen].status()["kvTokensRead"] - before == 160
                    body = greedy(prompt_of(30), 20, temperature=1, top_p=0.9, seed=7, logprobs=2)
                    sampled.add(tuple(router.ask(body).tokens))
        assert [len(tokens) for tokens in sampled] == [20]
        rig.assert_clean(reference)


def segments(size):
    return {"UCX_TCP_TX_SEG_SIZE": size, "UCX_TCP_RX_SEG_SIZE": size}


def test_workers_whose_segment_sizes_differ_serve_without_a_transfer_under_either_router(tiny, reference):
    old = released_environment()
    environments = {0: old, 1: segments("1M"), 2: old, 3: segments("512k")}
    roles = ("ctx", "ctx", "gen", "gen")
    with Rig(tiny, roles, environments=environments, recovery={"peerTimeoutSeconds": 100}) as rig:
        old_router = rig.add_router(environment=old)
        rig.wait_whole()
        old_ctx, new_ctx, old_gen, new_gen = rig.members
        incarnations = [member.status()["incarnation"] for member in rig.members]
        assert new_ctx.status()["transport"] == {"txSegmentBytes": 2**20, "rxSegmentBytes": 2**20}
        # An old GEN cannot do without its source, so its router has to try again.
        for ctx, gen, retries in ((new_ctx, old_gen, 1), (old_ctx, new_gen, 0), (new_ctx, new_gen, 0)):
            other_ctx, other_gen = (member for member in rig.members if member not in (ctx, gen))
            with rig.hiding(other_ctx), rig.hiding(other_gen):
                [mismatch] = rig.status()["mismatches"]
                assert mismatch.startswith(f"{gen.name} cannot read KV from {ctx.name}: they differ in UCX_")
                for router, refusals in ((rig.router, 0), (old_router, retries)):
                    prompt = prompt_of(161, (ctx.name, gen.name, router.port))
                    before = router.metric("disagg_retries_total")
                    reference.assert_exact(prompt, router.ask(greedy(prompt)).tokens, 12)
                    assert router.metric("disagg_retries_total") - before == refusals
        # Only the old router had paired them, and the new CTX computed nothing for it.
        assert rig.log.count("gen-1 cannot read KV from") == 2
        assert new_ctx.status()["steps"] == 0
        assert [gen.status()["kvBytesRead"] for gen in (old_gen, new_gen)] == [0, 0]
        assert [member.status()["incarnation"] for member in rig.members] == incarnations
        assert [member.status()["state"] for member in rig.members] == ["Serving"] * 4
        rig.assert_clean(reference)


@pytest.mark.parametrize("dtype", ["auto", "bfloat16"])
def test_disk_entries_that_the_first_release_wrote_are_hits(tiny, reference, tmp_path, dtype):
    gen = {"kvCache": {"connector": {"name": "disk", "options": {"path": str(tmp_path)}}}}
    document, prompt = manifest(tiny, model={"dtype": dtype}, gen=gen, **AGGREGATED), prompt_of(161)
    with Up(document, **released_environment()) as up:
        assert (up.ask(greedy(prompt, 1)).cached_tokens, up.worker("gen")["backend"]) == (0, "torch")
        up.wait_idle()
    with Up(document) as up:
        answer, worker = up.ask(greedy(prompt)), up.worker("gen")
    assert (answer.cached_tokens, worker["backend"]) == (160, "native")
    margin = {"float32": 0.001, "bfloat16": 0.5}[worker["model"]["identity"]["dtype"]]
    assert reference.is_exact(prompt, answer.tokens, margin)
