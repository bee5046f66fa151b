"""Attention, the experts and the sampler alone."""

import itertools
import random
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.gpu import card, hybrids, quantized
from benchmarks.gpu.card import BLOCK, DEVICE, DTYPE, TOKEN_BYTES, Measure, Rows
from benchmarks.pairs import compare
from disagg_worker.kernels.interface import SILU, AttentionShape, AttentionSpec, Backend, RouterTerms
from disagg_worker.kernels.reference.backend import ReferenceBackend
from disagg_worker.kernels.triton.backend import TritonBackend
from disagg_worker.plan import LogitsProcessors
from tests.support.kernels import Span, batch_of, empty_cache
from tests.support.shapes import QWEN_8B, QWEN_30B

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
                backend.attention(query, layer, batch, AttentionSpec(SHAPE.head_size**-0.5))

        return card.speed(amount, card.replayed(attend), 3)


def sampling(backend: Backend, rows: int, top_k: int = 0) -> Measure:
    logits = card.noise(rows, QWEN_8B.vocab_size) * 3
    settings = np.tile(np.array([0.8, 0, 0.95, top_k], np.float32), (rows, 1))
    keys = np.arange(2 * rows, dtype=np.int32).reshape(rows, 2)
    return card.speed(1, lambda: backend.sample(logits, settings, keys, LogitsProcessors()))


class Experts:
    """One layer of Qwen3-30B-A3B's, with every expert equally likely."""

    def __init__(self) -> None:
        self._config = QWEN_30B.experts
        inner = self._config.intermediate_size
        self._gate_up = card.noise(self._config.count, 2 * inner, QWEN_30B.hidden_size)
        self._down = card.noise(self._config.count, QWEN_30B.hidden_size, inner)

    def bandwidth(self, backend: Backend, tokens: int) -> Measure:
        unchosen = (1 - self._config.routing.chosen / self._config.count) ** tokens
        return self._speed((1 - unchosen) * (self._gate_up.nbytes + self._down.nbytes) / 1e9, backend, tokens)

    def arithmetic(self, backend: Backend, tokens: int) -> Measure:
        one_expert = 2 * (self._gate_up[0].numel() + self._down[0].numel())
        return self._speed(tokens * self._config.routing.chosen * one_expert / 1e12, backend, tokens)

    def _speed(self, amount: float, backend: Backend, tokens: int) -> Measure:
        config = self._config
        x = card.noise(tokens, QWEN_30B.hidden_size)
        layers = card.noise(16, tokens, config.count)  # each chooses anew, so that the L2 cache does not help
        gate_up, down = map(backend.pack_matrix, (self._gate_up, self._down))

        def mix() -> None:
            for logits in layers:
                routes = backend.route(logits, config.routing, RouterTerms(), range(config.count))
                middle = backend.activate(backend.grouped_linear(x, gate_up, routes, by_token=True), SILU)
                backend.combine(backend.grouped_linear(middle, down, routes, by_token=False), routes, None)

        return card.speed(len(layers) * amount, card.replayed(mix), 3)


def rows() -> Rows:
    backend = TritonBackend(card.processors())
    copy = ("a copy", card.copy_bandwidth)
    product = ("a square product", card.matrix_rate)
    for count, top_k in ((256, 0), (256, 20), (1, 0)):
        ours, theirs = (partial(sampling, each, count, top_k) for each in (backend, ReferenceBackend()))
        filters = "top_k and top_p" if top_k else "top_p"
        yield _row(f"sampling {count} with {filters}", "steps/s", ours, "torch, with a sort", theirs)
    experts = Experts()
    for tokens in (1, 256):
        yield _row(f"experts, {tokens}", "GB/s", partial(experts.bandwidth, backend, tokens), *copy)
    yield _row("experts, 4,096", "TFLOP/s", partial(experts.arithmetic, backend, PROMPT), *product)
    for name, shape in hybrids.ATTENTION.items():
        yield _row(
            f"decode attention, {name}, 64 x 4,096", "GB/s", partial(hybrids.attention, backend, shape), *copy
        )
    yield _row("delta rule, 64 decodes", "GB/s", partial(hybrids.delta_decodes, backend, 64), *copy)
    yield _row("delta rule, 4,096", "TFLOP/s", partial(hybrids.delta_prefill, backend, PROMPT), *product)
    for coding, tokens in itertools.product(quantized.CODINGS, (1, 64, PROMPT)):
        ours, theirs = (partial(quantized.products, backend, each, tokens) for each in (coding, None))
        yield _row(f"{coding}, {tokens:,}", "products/s", ours, "cuBLAS in bfloat16", theirs)
    yield _row(
        "decode attention, float8, 64 x 4,096",
        "GB/s",
        partial(hybrids.attention, backend, SHAPE, torch.float8_e4m3fn),
        *copy,
    )
    cache = FullCache()
    for name, batch in DECODES.items():
        yield _row(f"decode attention, {name}", "GB/s", partial(cache.bandwidth, backend, batch), *copy)
    ours = partial(cache.arithmetic, backend, LONG_PREFIX)
    yield _row("attention, 190 on 16,000 among 64 x 500", "TFLOP/s", ours, *product)
    ours = partial(cache.arithmetic, backend, [(0, PROMPT)])
    yield _row("prefill attention, 4,096", "TFLOP/s", ours, "torch's flash attention", _flash_attention)


def _row(name: str, unit: str, ours: Callable[[], Measure], against: str, theirs: Callable[[], Measure]):
    """Both sides are set up only when the row runs, so that a failure there is the row's alone."""
    return name, lambda work: compare(work, unit, ours(), against, theirs())


def _teraflops(rows: list[tuple[int, int]]) -> float:
    return sum(4 * new * (old + new / 2) for old, new in rows) * SHAPE.heads * SHAPE.head_size / 1e12


def _flash_attention() -> Measure:
    query = card.noise(1, SHAPE.heads, PROMPT, SHAPE.head_size)
    key, value = card.noise(2, 1, SHAPE.kv_heads, PROMPT, SHAPE.head_size)

    def attend() -> None:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)

    return card.speed(_teraflops([(0, PROMPT)]), attend)
