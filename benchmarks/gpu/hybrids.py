"""The kernels of windows, wide heads, latents and recurrent state, at the sizes of real models."""

import torch

from benchmarks.gpu import card
from benchmarks.gpu.card import BLOCK, DEVICE, DTYPE, Measure
from disagg_worker.kernels.interface import AttentionShape, AttentionSpec, Backend, DeltaShape
from tests.support.kernels import batch_of, empty_cache, random_rule, scattered, state_spans

ATTENTION = {
    "Gemma 4's window": AttentionShape(32, 16, 256, DTYPE, window=1024),
    "Gemma 4's heads of 512": AttentionShape(32, 4, 512, DTYPE),
    "DeepSeek's latent on one of 8 ranks": AttentionShape(16, 1, 576, DTYPE, latent=512),
}
QWEN_27B = DeltaShape(key_heads=16, group=3, key_size=128, value_size=128, taps=4)
_ROWS, _LENGTH = 64, 4096


def attention(backend: Backend, shape: AttentionShape, kv_dtype: torch.dtype = DTYPE) -> Measure:
    spans = scattered([(_LENGTH - 1, 1)] * _ROWS, BLOCK)
    kind = "latent" if shape.latent else "full"
    cache = empty_cache(
        _ROWS * _LENGTH // BLOCK, shape.kv_heads, shape.head_size, BLOCK, kv_dtype, DEVICE, 1, kind
    )
    [layer] = cache.by_layer().values()
    layer.copy_(card.noise(*layer.shape[1:]))
    batch = batch_of(spans, BLOCK, DEVICE, backend.partitioner(shape))
    query = card.noise(_ROWS, shape.heads, shape.head_size)
    spec = AttentionSpec(shape.head_size**-0.5, shape.window, latent=shape.latent)
    gigabytes = layer.nbytes * (shape.window or _LENGTH) / _LENGTH / 1e9
    return card.speed(gigabytes, card.replayed(lambda: backend.attention(query, layer, batch, spec)))


def delta_decodes(backend: Backend, rows: int) -> Measure:
    read_and_written = 2 * rows * QWEN_27B.key_heads * QWEN_27B.state_size * torch.float32.itemsize
    return _delta_rule(read_and_written / 1e9, backend, [(100, 1)] * rows)


def delta_prefill(backend: Backend, tokens: int) -> Measure:
    """Each number of a memory is shrunk, recalled, written and read for each token."""
    return _delta_rule(7 * tokens * QWEN_27B.key_heads * QWEN_27B.memory_size / 1e12, backend, [(0, tokens)])


def _delta_rule(amount: float, backend: Backend, rows: list[tuple[int, int]]) -> Measure:
    batch = batch_of(state_spans(rows), 2**16, DEVICE, backend.partitioner(QWEN_27B))
    rule = random_rule(QWEN_27B, DEVICE)
    states = torch.zeros(2 * len(rows), QWEN_27B.key_heads, QWEN_27B.state_size, device=DEVICE)
    x = card.noise(len(batch.tokens), QWEN_27B.key_heads * QWEN_27B.channels)
    gates = card.noise(len(batch.tokens), 2 * len(rule.rates))
    return card.speed(amount, card.replayed(lambda: backend.delta_rule(x, gates, rule, states, batch)))
