"""The Triton kernels under Triton's interpreter, which multiplies bfloat16 wrongly."""

import pytest
import torch

pytest.importorskip("triton")


from disagg_worker.kernels.interface import DeltaShape
from disagg_worker.kernels.triton.backend import TritonBackend
from tests.support.kernels import (
    CODINGS,
    check_attention,
    check_delta_rule,
    check_float8_cache,
    check_latent_attention,
    check_pointwise,
    check_quantized,
)

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
BACKEND = TritonBackend(processors=24)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, on lines that are not stored


@DTYPES
@pytest.mark.parametrize("width", [48, 576, 1536])
def test_norm_and_activation_match_torch(dtype, width):
    check_pointwise(BACKEND, "cpu", dtype, width)


@DTYPES
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "block_size", "normed"),
    [(3, 1, 64, 16, False), (4, 2, 128, 16, True), (2, 2, 24, 5, True), (2, 1, 256, 64, False)],
)
def test_mixed_batch_matches_torch(dtype, heads, kv_heads, size, block_size, normed):
    spans = [(0, 1), (15, 1), (16, 1), (200, 1), (0, 17), (70, 3), (64, 2)]
    check_attention(BACKEND, "cpu", dtype, spans, heads, kv_heads, size, block_size, normed)


@pytest.mark.parametrize("span", [(0, 64), (0, 129), (63, 130)])
def test_prefill_across_tile_edges_matches_torch(span):
    check_attention(BACKEND, "cpu", torch.float16, [span], 2, 1, 32)


@pytest.mark.parametrize("processors", [1, 3, 132])
def test_decode_matches_torch_however_it_is_split(processors):
    check_attention(TritonBackend(processors), "cpu", torch.float32, [(700, 1), (63, 1)], 20, 1, 16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_drafts_and_prompts_on_long_prefixes_match_torch_when_they_are_split(dtype):
    spans = [(3, 1), (600, 1), (510, 5), (1023, 2), (1030, 37)]
    check_attention(TritonBackend(132), "cpu", dtype, spans, 6, 2, 16)


def test_a_row_of_more_pieces_than_are_merged_at_once_matches_torch():
    check_attention(TritonBackend(132), "cpu", torch.float16, [(9000, 1)], 2, 1, 16)


def test_programs_that_take_several_pieces_each_match_torch():
    spans = [(20, 1)] * 12 + [(0, 17)] * 8
    check_attention(TritonBackend(1), "cpu", torch.float16, spans, 4, 2, 16)


@pytest.mark.parametrize(
    ("dtype", "window"), [(torch.float32, 5), (torch.float16, 2), (torch.float16, 600)], ids=str
)
def test_windows_and_sinks_match_torch(dtype, window):
    spans = [(0, 1), (900, 1), (700, 3), (61, 90)]
    check_attention(TritonBackend(4), "cpu", dtype, spans, 2, 1, 16, normed=True, window=window)


@pytest.mark.parametrize(
    ("dtype", "shape"), [(torch.float32, (3, 40, 6)), (torch.float16, (32, 64, 16))], ids=str
)
def test_latent_attention_matches_torch(dtype, shape):
    check_latent_attention(TritonBackend(2), "cpu", dtype, [(0, 1), (530, 1), (14, 5)], *shape)


@pytest.mark.parametrize(
    ("dtype", "shape"), [(torch.float32, (2, 2, 20, 12, 4)), (torch.float16, (1, 1, 16, 40, 3))], ids=str
)
def test_the_delta_rule_matches_torch(dtype, shape):
    check_delta_rule(BACKEND, "cpu", dtype, [(0, 1), (9, 1), (1, 2), (5, 18)], DeltaShape(*shape))


@pytest.mark.parametrize("name", CODINGS)
def test_quantised_products_match_torch(name):
    check_quantized(BACKEND, "cpu", torch.float32, name, 2, 99, 7)
    check_quantized(BACKEND, "cpu", torch.float16, name, 17, 256, 40)


@pytest.mark.parametrize(
    ("dtype", "size", "rank"), [(torch.float32, 24, None), (torch.float16, 46, 40)], ids=str
)
def test_a_cache_in_float8_matches_torch(dtype, size, rank):
    check_float8_cache(TritonBackend(1), "cpu", dtype, [(70, 1), (14, 20)], size, rank)
