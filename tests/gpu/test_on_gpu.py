"""What only a GPU can show. `make gpu-check` runs these."""

import pytest
import torch

from disagg_worker.kernels.triton.backend import TritonBackend
from disagg_worker.model.executor import CudaGraphs
from tests.support.client import at_once, greedy
from tests.support.engine import Stepper, load
from tests.support.kernels import check_attention, check_pointwise
from tests.support.models import prompt_of
from tests.support.up import Up, manifest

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
        for prompt, output in zip(
            PROMPTS, Stepper(model, capture=capture).generate(PROMPTS, 24), strict=True
        ):
            reference.assert_exact(prompt, output, 24)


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
