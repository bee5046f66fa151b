"""The GPU back end: our kernels, and torch's matrix products."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from disagg_worker.kernels.interface import Attention, Batch, HeadNorm, Linear
from disagg_worker.kernels.triton import attention, pointwise
from disagg_worker.kernels.triton.launch import Launch
from disagg_worker.kernels.triton.rope import rope_and_write


class TritonBackend:
    name = "triton"

    def __init__(self, processors: int, run: Callable[[Launch], None] = Launch.run) -> None:
        self._processors = processors
        self._run = run

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return functools.partial(F.linear, weight=weight, bias=bias)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = torch.empty_like(x)
        self._run(pointwise.add_rms_norm(x, residual, weight, out, eps))
        return out

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
        self._run(pointwise.silu_mul(gate_up, out))
        return out

    def attention(self, batch: Batch, cache: Tensor, rope: Tensor, heads: int) -> Attention:
        kv_heads, size = cache.shape[1], cache.shape[-1]
        # Enough splits for two programs on each multiprocessor, however small the batch.
        splits = min(attention.MAX_SPLITS, -(-2 * self._processors // (max(1, batch.decodes) * kv_heads)))
        partial = cache.new_empty(batch.decodes, heads, splits, size, dtype=torch.float32)
        log_totals = partial.new_empty(partial.shape[:-1])

        def attend(layer: int, qkv: Tensor, norm: HeadNorm | None) -> Tensor:
            layer_cache = cache[:, :, layer]
            query = qkv.new_empty(len(qkv), heads, size)
            out = torch.empty_like(query)
            self._run(rope_and_write(qkv, query, layer_cache, rope, batch, norm))
            if batch.decodes:
                self._run(attention.decode(query, partial, log_totals, layer_cache, batch))
                self._run(attention.merge(partial, log_totals, out))
            if batch.decodes < len(batch.counts):
                self._run(attention.prefill(query, out, layer_cache, batch))
            return out.flatten(1)

        return attend
