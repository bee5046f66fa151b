"""Each Triton kernel beside the torch back end. The interpreter and a GPU run the same checks."""

import random

import torch

from disagg_worker.kernels.interface import HeadNorm, new_cache
from disagg_worker.kernels.torch_backend import TorchBackend
from disagg_worker.model.inputs import Inputs
from disagg_worker.scheduling.step import Row

TOLERANCE = {torch.float32: 2e-5, torch.float16: 6e-3, torch.bfloat16: 5e-2}
_LAYERS = 2


def _close(ours, theirs, dtype):
    torch.testing.assert_close(
        ours.float().cpu(), theirs, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype], equal_nan=True
    )


def _exact_copy(tensor):
    return tensor.to("cpu", torch.float32, copy=True)


def check_pointwise(backend, device, dtype, width):
    torch.manual_seed(width)
    x, residual, gate_up = (torch.randn(3, n).to(device, dtype) for n in (width, width, 2 * width))
    weight = (1 + 0.2 * torch.randn(width)).to(device, dtype)
    their_residual = _exact_copy(residual)
    theirs = TorchBackend().add_rms_norm(_exact_copy(x), their_residual, _exact_copy(weight), 1e-5)
    _close(backend.add_rms_norm(x, residual, weight, 1e-5), theirs, dtype)
    _close(residual, their_residual, dtype)
    _close(backend.silu_mul(gate_up), TorchBackend().silu_mul(_exact_copy(gate_up)), dtype)


def scattered_rows(spans, block_size):
    """A row for each (tokens in the cache, new tokens), on blocks in no order."""
    counts = [-(-(old + new) // block_size) for old, new in spans]
    free = random.Random(0).sample(range(sum(counts)), sum(counts))
    return [
        Row("", [0] * new, old, [free.pop() for _ in range(n)])
        for (old, new), n in zip(spans, counts, strict=True)
    ]


def batch_of(rows, block_size, device):
    tokens, widest = sum(len(row.tokens) for row in rows), max(len(row.blocks) for row in rows)
    return Inputs(len(rows), tokens, widest, block_size, torch.device(device)).build(rows)


def check_attention(backend, device, dtype, spans, heads, kv_heads, size, block_size=16, normed=False):
    """RoPE, the KV write and attention, over a cache whose unwritten places hold NaN."""
    torch.manual_seed(0)
    rows = scattered_rows(spans, block_size)
    blocks = sum(len(row.blocks) for row in rows)
    cache = new_cache(blocks, kv_heads, _LAYERS, block_size, size, torch.empty(0)).normal_()
    for row in rows:
        for index, block in enumerate(row.blocks):
            cache[block, :, :, :, max(0, row.start - index * block_size) :] = torch.nan
    angles = torch.rand(max(map(sum, spans)), size // 2) * 7
    rope = torch.stack([angles.cos(), angles.sin()], 1)
    qkv = torch.randn(sum(new for _, new in spans), heads + 2 * kv_heads, size).to(device, dtype)
    scales = (1 + 0.2 * torch.randn(2, size)).to(device, dtype)
    cache = cache.to(device, dtype)

    their_cache, their_norm = _exact_copy(cache), HeadNorm(*_exact_copy(scales), 1e-6) if normed else None
    theirs = TorchBackend().attention(batch_of(rows, block_size, "cpu"), their_cache, rope, heads)
    expected = theirs(1, _exact_copy(qkv), their_norm)
    batch = batch_of(rows, block_size, device)
    ours = backend.attention(batch, cache, rope.to(device), heads)
    result = ours(1, qkv, HeadNorm(*(scale.clone() for scale in scales), 1e-6) if normed else None)
    assert result.isfinite().all()
    _close(result, expected, dtype)
    _close(cache, their_cache, dtype)
