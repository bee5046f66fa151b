"""The native back end and its fallback, through real workers."""

from tests.support.client import at_once, greedy
from tests.support.manifests import manifest
from tests.support.models import prompt_of, write_tiny_model
from tests.support.rig import Rig
from tests.support.up import Up

OPTIONS = {"temperature": 1.2, "seed": 3, "logprobs": 5, "logit_bias": dict.fromkeys("789", 30)}


def logprobs(server, prompt):
    [choice] = server.ask(greedy(prompt, 40, **OPTIONS)).choices
    return choice["token_ids"], choice["logprobs"]


def test_bfloat16_logprobs_are_identical_alone_batched_chunked_cached_split_and_with_drafts(tiny):
    prompts = [prompt_of(length) for length in (1, 17, 64, 150, 333)]
    variants = {
        0: {"ctx": {"maxBatchTokens": 23}},
        1: {"gen": {"speculativeTokens": 4}},
        2: {"gen": {"kvCache": {"prefixCaching": False}}},
    }
    spec = {"model": {"dtype": "bfloat16"}, "recovery": {"peerTimeoutSeconds": 100}}
    with Rig(
        tiny, ("ctx", "gen", "gen"), variants, environments={2: {"OMP_NUM_THREADS": "3"}}, **spec
    ) as rig:
        ctx, drafting, plain = rig.members
        with rig.hiding(ctx), rig.hiding(drafting):
            alone = [logprobs(rig, prompt) for prompt in prompts]
        assert plain.status()["kvBytesRead"] == 0
        with rig.hiding(plain):
            for _ in ("cold", "cached"):
                assert at_once(lambda prompt: logprobs(rig, prompt), prompts) == alone
        status = drafting.status()
        assert min(status["kvBytesRead"], status["cachedTokens"], status["acceptedDraftTokens"]) > 0
        assert (status["backend"], status["model"]["identity"]["dtype"]) == ("native", "bfloat16")


def test_logprobs_over_three_ranks_do_not_depend_on_the_batch(tmp_path):
    folder = write_tiny_model(tmp_path, hidden_size=48, num_attention_heads=3, num_key_value_heads=3)
    gen, prompts = (
        {"tensorParallel": 3, "kvCache": {"prefixCaching": False}},
        [prompt_of(n) for n in (3, 40, 90)],
    )
    with Up(manifest(folder, model={"dtype": "bfloat16"}, ctx={"replicas": 0}, gen=gen)) as up:
        alone = [logprobs(up, prompt) for prompt in prompts]
        assert at_once(lambda prompt: logprobs(up, prompt), prompts) == alone


def test_with_no_compiler_torch_serves_and_the_log_and_the_status_say_why(tiny, reference):
    with Up(manifest(tiny), CC="no-such-compiler") as up:
        reference.assert_exact(prompt_of(40), up.ask(greedy(prompt_of(40))).tokens, 12)
        gen = up.worker("gen")
        assert (gen["backend"], gen["kvBytesRead"] > 0) == ("torch", True)
        assert "no-such-compiler did not run" in gen["backendNote"]
        up.wait_for("on the torch back end .the C compiler no-such-compiler did not run")
        up.wait_for("SlowBackend: .*Install gcc or clang")
