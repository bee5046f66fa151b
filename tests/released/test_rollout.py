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
