"""Every operation in its plainest form."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from disagg_worker.kernels.interface import (
    AttentionShape,
    Batch,
    Forward,
    HeadNorm,
    Partitioner,
    Routes,
    Routing,
    Weight,
)
from disagg_worker.kernels.reference import experts, logits_processors, sampling
from disagg_worker.plan import LogitsProcessors


class ReferenceBackend:
    name = "torch"

    def pack_matrix(self, matrix: Tensor, bias: Tensor | None = None) -> Weight:
        return Weight(data=matrix.contiguous(), bias=bias, outputs=matrix.shape[-2], inputs=matrix.shape[-1])

    def pack_vector(self, vector: Tensor) -> Tensor:
        return vector

    def embed(self, tokens: Tensor, table: Weight, own: range | None = None) -> Tensor:
        if own is None:
            return table.data.index_select(0, tokens)
        rows = tokens - own.start
        nearest = rows.clamp(0, len(own) - 1)
        return table.data.index_select(0, nearest).mul_((rows == nearest)[:, None])

    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        return F.linear(x.to(weight.data.dtype), weight.data, weight.bias)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, update: Tensor | None = None) -> Tensor:
        if update is not None:
            x.add_(update)
        return F.rms_norm(x, weight.shape, weight, eps)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return F.silu(gate).mul_(up)

    def scale(self, x: Tensor, factor: float) -> None:
        x.mul_(factor)

    def route(self, logits: Tensor, routing: Routing, correction: Tensor | None, held: range) -> Routes:
        return experts.route(logits, routing, correction, held)

    def grouped_linear(self, x: Tensor, weight: Weight, routes: Routes, by_token: bool) -> Tensor:
        return experts.grouped_linear(x, weight, routes, by_token)

    def combine(self, outputs: Tensor, routes: Routes, shared: Tensor | None) -> Tensor:
        return experts.combine(outputs, routes, shared)

    def rope_and_write(
        self, qkv: Tensor, cache: Tensor, batch: Batch, rope: Tensor, norm: HeadNorm | None
    ) -> Tensor:
        _, kv_heads, _, block_size, _ = cache.shape
        query, key, value = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
        if norm:
            query = self.rms_norm(query, norm.query, norm.eps)
            key = self.rms_norm(key, norm.key, norm.eps)
        cos, sin = rope[batch.positions, None].to(qkv.dtype).unbind(2)
        blocks = batch.cache_indices // block_size
        offsets = batch.cache_indices % block_size
        cache[blocks, :, :, offsets] = torch.stack([_rotate(key, cos, sin), value], dim=2)
        return _rotate(query, cos, sin)

    def partitioner(self, shape: AttentionShape) -> Partitioner | None:
        return None

    def attention(self, query: Tensor, cache: Tensor, batch: Batch, scale: float) -> Tensor:
        out = torch.empty_like(query)
        starts = batch.starts.tolist()
        for row, (slot, length) in enumerate(zip(batch.slots.tolist(), batch.lengths.tolist(), strict=True)):
            tokens = slice(starts[row], starts[row + 1])
            table = batch.tables[slot, : -(-length // cache.shape[3])]
            key, value = cache[table].permute(2, 1, 0, 3, 4).flatten(2, 3)[:, None, :, :length]
            visible = torch.arange(length, device=query.device) <= batch.positions[tokens, None]
            by_head = query[None, tokens].transpose(1, 2)
            attended = F.scaled_dot_product_attention(
                by_head, key, value, visible, scale=scale, enable_gqa=True
            )
            out[tokens] = attended[0].transpose(0, 1)
        return out

    def sample(
        self,
        logits: Tensor,
        settings: NDArray[np.float32],
        keys: NDArray[np.int32],
        processors: LogitsProcessors,
    ) -> Tensor:
        return sampling.sample(logits_processors.apply(processors, logits), settings, keys)

    def logprobs(self, logits: Tensor, tokens: Tensor, alternatives: int) -> tuple[Tensor, Tensor]:
        return sampling.logprobs(logits.float(), tokens, alternatives)

    def in_order(self, action: Callable[[Tensor], None], x: Tensor) -> None:
        action(x)

    def replayable(self, forward: Forward) -> Forward:
        return forward


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = heads.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
