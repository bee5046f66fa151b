"""Attention and the sampler alone."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.gpu import card
from benchmarks.gpu.card import BLOCK, DEVICE, DTYPE, TOKEN_BYTES, Measure, Rows
from benchmarks.pairs import compare
from disagg_worker.kernels.interface import AttentionShape, Backend
from disagg_worker.kernels.reference.backend import ReferenceBackend
from disagg_worker.kernels.triton.backend import TritonBackend
from disagg_worker.plan import LogitsProcessors
from tests.support.kernels import Span, batch_of, empty_cache
from tests.support.shapes import QWEN_8B

SHAPE = AttentionShape(QWEN_8B.heads, QWEN_8B.kv_heads, QWEN_8B.head_size, DTYPE)
PROMPT = 4096
_SHORT = [(499, 1)] * 64

# A row is (tokens in the cache, new tokens).
DECODES = {
    "64 x 4,096": [(4095, 1)] * 64,
    "256 uneven": [(length, 1) for length in card.uneven_lengths(256)],
    "1 x 32,768": [(32767, 1)],
    "1 x 32,768 among 64 x 500": [(32767, 1), *_SHORT],
    "256 uneven, with 4 drafts each": [(length, 5) for length in card.uneven_lengths(256)],
}
LONG_PREFIX = [*_SHORT, (16000, 190)]


class FullCache:
    """The pool fills the card, a row's blocks lie anywhere in it, and each layer's attention runs once."""

    def __init__(self) -> None:
        self._blocks = card.blocks_that_fill_the_card()
        cache = empty_cache(
            self._blocks, SHAPE.kv_heads, SHAPE.head_size, BLOCK, DTYPE, DEVICE, QWEN_8B.layers
        )
        self._layers = list(cache.by_layer().values())
        for layer in self._layers:
            layer.copy_(torch.randn_like(layer[0]))

    def bandwidth(self, backend: Backend, rows: list[tuple[int, int]]) -> Measure:
        return self._speed(sum(map(sum, rows)) * TOKEN_BYTES / 1e9, backend, rows)

    def arithmetic(self, backend: Backend, rows: list[tuple[int, int]]) -> Measure:
        return self._speed(QWEN_8B.layers * _teraflops(rows), backend, rows)

    def _speed(self, amount: float, backend: Backend, rows: list[tuple[int, int]]) -> Measure:
        # On a small card the rows share blocks, which are still too far apart in time for its cache.
        order = random.Random(0).sample(range(self._blocks), self._blocks)
        spans, used = [], 0
        for old, new in rows:
            count = -(-(old + new) // BLOCK)
            spans.append(Span(old, new, [order[(used + index) % len(order)] for index in range(count)]))
            used += count
        batch = batch_of(spans, BLOCK, DEVICE, backend.partitioner(SHAPE))
        query = card.noise(len(batch.tokens), SHAPE.heads, SHAPE.head_size)

        def attend() -> None:
            for layer in self._layers:
                backend.attention(query, layer, batch, SHAPE.head_size**-0.5)

        return card.speed(amount, card.replayed(attend), 3)


def sampling(backend: Backend, rows: int, top_k: int = 0) -> Measure:
    logits = card.noise(rows, QWEN_8B.vocab_size) * 3
    settings = np.tile(np.array([0.8, 0, 0.95, top_k], np.float32), (rows, 1))
    keys = np.arange(2 * rows, dtype=np.int32).reshape(rows, 2)
    return card.speed(1, lambda: backend.sample(logits, settings, keys, LogitsProcessors()))


def rows() -> Rows:
    backend = TritonBackend(card.processors())
    for count, top_k in ((256, 0), (256, 20), (1, 0)):
        ours, theirs = (sampling(each, count, top_k) for each in (backend, ReferenceBackend()))
        filters = "top_k and top_p" if top_k else "top_p"
        yield f"sampling {count} with {filters}", _row("steps/s", ours, "torch, with a sort", theirs)
    cache = FullCache()
    for name, batch in DECODES.items():
        ours = cache.bandwidth(backend, batch)
        yield f"decode attention, {name}", _row("GB/s", ours, "a copy", card.copy_bandwidth())
    ours = cache.arithmetic(backend, LONG_PREFIX)
    yield (
        "attention, 190 on 16,000 among 64 x 500",
        _row("TFLOP/s", ours, "a square product", card.matrix_rate()),
    )
    ours = cache.arithmetic(backend, [(0, PROMPT)])
    yield "prefill attention, 4,096", _row("TFLOP/s", ours, "torch's flash attention", _flash_attention())


def _row(*sides):
    return lambda work: compare(work, *sides)


def _teraflops(rows: list[tuple[int, int]]) -> float:
    return sum(4 * new * (old + new / 2) for old, new in rows) * SHAPE.heads * SHAPE.head_size / 1e12


def _flash_attention() -> Measure:
    query = card.noise(1, SHAPE.heads, PROMPT, SHAPE.head_size)
    key, value = card.noise(2, 1, SHAPE.kv_heads, PROMPT, SHAPE.head_size)

    def attend() -> None:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)

    return card.speed(_teraflops([(0, PROMPT)]), attend)
