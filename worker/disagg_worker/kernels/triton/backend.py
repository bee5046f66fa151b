"""The GPU back end: our kernels, and the reference's products, embedding and sampling."""

from collections.abc import Callable

import torch
from torch import Tensor

from disagg_worker.kernels.interface import Batch, HeadNorm
from disagg_worker.kernels.reference.backend import ReferenceBackend
from disagg_worker.kernels.triton import attention, pointwise
from disagg_worker.kernels.triton.launch import Launch
from disagg_worker.kernels.triton.rope import rope_and_write


class TritonBackend(ReferenceBackend):
    name = "triton"

    def __init__(self, processors: int, run: Callable[[Launch], None] = Launch.run) -> None:
        self._processors = processors
        self._run = run

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, update: Tensor | None = None) -> Tensor:
        out = torch.empty_like(x)
        self._run(pointwise.rms_norm(x, update, weight, out, eps))
        return out

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
        self._run(pointwise.silu_mul(gate_up, out))
        return out

    def rope_and_write(
        self, qkv: Tensor, cache: Tensor, batch: Batch, rope: Tensor, norm: HeadNorm | None
    ) -> Tensor:
        tokens, all_heads, head_size = qkv.shape
        query = qkv.new_empty(tokens, all_heads - 2 * cache.shape[1], head_size)
        self._run(rope_and_write(qkv, query, cache, rope, batch, norm))
        return query

    def attention(self, query: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        out = torch.empty_like(query)
        if batch.decodes:
            # There are enough splits for two programs on each multiprocessor, however small the batch.
            splits = min(attention.MAX_SPLITS, -(-2 * self._processors // (batch.decodes * cache.shape[1])))
            _, heads, head_size = query.shape
            partial = query.new_empty(batch.decodes, heads, splits, head_size, dtype=torch.float32)
            log_totals = partial.new_empty(partial.shape[:-1])
            self._run(attention.decode(query, partial, log_totals, cache, batch))
            self._run(attention.merge(partial, log_totals, out))
        if batch.decodes < len(batch.slots):
            self._run(attention.prefill(query, out, cache, batch))
        return out
