"""What only a GPU can show. `make gpu-check` runs these."""

import pytest
import torch

from disagg_core.wire import Sampling
from disagg_worker.kernels.reference.backend import ReferenceBackend
from disagg_worker.kernels.triton.backend import TritonBackend
from disagg_worker.model.graphs import CudaGraphs
from tests.support.client import at_once, greedy
from tests.support.engine import Stepper, load
from tests.support.kernels import check_attention, check_pointwise
from tests.support.manifests import manifest
from tests.support.models import prompt_of
from tests.support.up import Up

BACKEND = TritonBackend(torch.cuda.get_device_properties().multi_processor_count)
PROMPTS = [prompt_of(length) for length in (1, 9, 16, 17, 33, 64, 300)]


@pytest.mark.parametrize("width", [576, 4096, 14336])
def test_norm_and_activation_match_torch_in_bfloat16(width):
    check_pointwise(BACKEND, "cuda", torch.bfloat16, width)


@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "size", "normed"),
    [
        (torch.bfloat16, 9, 3, 64, False),
        (torch.bfloat16, 32, 8, 128, False),
        (torch.bfloat16, 8, 4, 256, False),
        (torch.float16, 16, 8, 128, True),
    ],
)
def test_attention_matches_torch(dtype, heads, kv_heads, size, normed):
    spans = [(0, 1), (15, 1), (16, 1), (4000, 1), (0, 17), (70, 3), (63, 130), (0, 1025)]
    check_attention(BACKEND, "cuda", dtype, spans, heads, kv_heads, size, normed=normed)


def test_graphs_and_eager_steps_are_both_exact(tiny, reference):
    model = load(tiny, BACKEND, device="cuda")
    for capture in (None, CudaGraphs()):
        reference.assert_all_exact(PROMPTS, Stepper(model, capture=capture).generate(PROMPTS, 24), 24)


def test_biases_penalties_and_drafts_give_the_same_tokens_as_on_the_cpu(tiny):
    few = dict.fromkeys((7, 8, 9), 30.0)
    sampling = Sampling(logit_bias=few, frequency_penalty=0.1, repetition_penalty=1.1)
    on_gpu = Stepper(load(tiny, BACKEND, device="cuda"), capture=CudaGraphs(), drafts=5)
    expected = Stepper(load(tiny, ReferenceBackend())).generate(PROMPTS, 40, sampling=sampling)
    assert on_gpu.generate(PROMPTS, 40, sampling=sampling) == expected
    assert on_gpu.scheduler.counters.accepted_draft_tokens > 0


def test_the_whole_model_in_bfloat16_stays_near_float32(tiny, reference):
    stepper = Stepper(load(tiny, BACKEND, torch.bfloat16, "cuda"), capture=CudaGraphs())
    for prompt, output in zip(PROMPTS, stepper.generate(PROMPTS, 24), strict=True):
        assert reference.is_exact(prompt, output, margin=0.5)


def test_a_connector_restores_gpu_memory_and_a_grammar_binds(tiny, reference):
    gen = {"maxBatchSize": 8, "kvCache": {"maxTokens": 512, "connector": {"name": "memory"}}}
    with Up(manifest(tiny, device="cuda", ctx={"replicas": 0}, gen=gen)) as up:
        for seed in (0, 1, 2, 0):  # the two between push the first out of the pool
            answer = up.ask(greedy(prompt := prompt_of(401, seed)))
            reference.assert_exact(prompt, answer.tokens, 12)
            up.wait_idle()
        assert answer.cached_tokens == 400
        chosen = up.ask({"prompt": "a", "structured_outputs": {"choice": ["yes", "no"]}})
        assert chosen.choices[0]["text"] in ("yes", "no")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs a GPU for each rank")
def test_two_ranks_are_exact_over_nccl(tiny, reference):
    gen = {"tensorParallel": 2, "maxBatchSize": 8, "kvCache": {"maxTokens": 8192}}
    with Up(manifest(tiny, device="cuda", ctx={"replicas": 0}, gen=gen)) as up:
        for prompt, answer in zip(PROMPTS, at_once(lambda p: up.ask(greedy(p)), PROMPTS), strict=True):
            reference.assert_exact(prompt, answer.tokens, 12)


def test_kv_moves_between_two_workers_gpu_memory(tiny, reference):
    role = {"maxBatchSize": 8, "kvCache": {"maxTokens": 8192}}
    with Up(manifest(tiny, device="cuda", ctx=role, gen=role)) as up:
        for prompt, answer in zip(PROMPTS, at_once(lambda p: up.ask(greedy(p)), PROMPTS), strict=True):
            reference.assert_exact(prompt, answer.tokens, 12)
        sampled = greedy(PROMPTS[3], temperature=1, top_p=0.9, seed=3, logprobs=2)
        assert up.ask(sampled).tokens == up.ask(sampled).tokens != []
        assert {(w["backend"], w["model"]["device"][:4]) for w in up.workers()} == {("triton", "cuda")}
        assert up.worker("gen")["kvBytesRead"] > 0
        up.assert_clean(reference)
