"""The compiled kernels beside the reference. `make gpu-check` runs these."""

import pytest
import torch

from disagg_worker.kernels.triton.backend import TritonBackend
from tests.support.kernels import ROUTINGS, check_attention, check_experts, check_pointwise, check_sampling

BACKEND = TritonBackend(torch.cuda.get_device_properties().multi_processor_count)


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
    decodes = [(0, 1), (15, 1), (16, 1), (4000, 1), (12000, 1)]
    for spans in (decodes, [*decodes, (0, 17), (70, 3), (3000, 5), (63, 130), (5000, 40), (0, 1025)]):
        check_attention(BACKEND, "cuda", dtype, spans, heads, kv_heads, size, normed=normed)


@pytest.mark.parametrize(("dtype", "vocabulary"), [(torch.bfloat16, 151936), (torch.float16, 5003)], ids=str)
def test_the_sampler_draws_what_the_reference_draws(dtype, vocabulary):
    check_sampling(BACKEND, vocabulary, "cuda", dtype)


@pytest.mark.parametrize(
    ("name", "tokens"), [(name, tokens) for name in list(ROUTINGS)[::3] for tokens in (3, 1100)]
)
def test_experts_match_torch_in_bfloat16(name, tokens):
    check_experts(BACKEND, "cuda", torch.bfloat16, name, tokens, 512, 200)
