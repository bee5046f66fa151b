"""The CPU back end: few, large torch operations over the whole batch."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from disagg_worker.kernels.interface import Attention, Batch, HeadNorm, Linear

_GROUP_TOKENS = 8192  # bounds the copy of K and V that decode rows attend to at once


def fast_bfloat16() -> bool:
    """Without these instructions, bfloat16 products are several times slower than float32's."""
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


class TorchBackend:
    name = "torch"

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        packable = weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and fast_bfloat16())
        if not (weight.is_cpu and packable and torch.backends.mkldnn.is_available()):
            return functools.partial(F.linear, weight=weight, bias=bias)
        # In oneDNN's own layout, a small batch's product takes about half the time.
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, 16)
        product = torch.ops.mkldnn._linear_pointwise.default
        return lambda x: product(x, packed, bias, "none", [], "")

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return _rms_norm(residual.add_(x), weight, eps)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return F.silu(gate).mul_(up)

    def attention(self, batch: Batch, cache: Tensor, rope: Tensor, heads: int) -> Attention:
        return _Attention(batch, cache, rope, heads)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)


class _Group(NamedTuple):
    """Rows that attend in one call: decodes of similar length, or one prefill."""

    tokens: Tensor | slice
    rows: int
    pages: Tensor
    """Where its K and V are in layer 0, as [K or V, rows, KV heads, blocks]."""
    unwritten: Tensor
    """The places in the gathered K and V that lie past their row's end."""
    mask: Tensor | None


class _Attention:
    def __init__(self, batch: Batch, cache: Tensor, rope: Tensor, heads: int) -> None:
        _, self.kv_heads, layers, _, self.block_size, self.head_size = cache.shape
        self.heads, self.batch, self.dtype = heads, batch, cache.dtype
        # A page is the K or the V of one block, head and layer.
        self.pages = cache.view(-1, self.block_size * self.head_size)
        self.block_pages = self.kv_heads * layers * 2
        arange = functools.partial(torch.arange, device=cache.device)
        self.page_offsets = arange(2)[:, None] + arange(self.kv_heads) * layers * 2

        slots = batch.slots.long()[:, None, None]
        pages = slots // self.block_size * self.block_pages + self.page_offsets
        self.writes = (pages * self.block_size + slots % self.block_size).flatten()

        cos, sin = rope[batch.positions.long(), None].to(cache.dtype).unbind(2)
        self.cos, self.sin = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
        self.decodes = list(self._decode_groups())
        self.prefills = [self._prefill_group(row) for row in range(batch.decodes, len(batch.counts))]

    def __call__(self, layer: int, qkv: Tensor, norm: HeadNorm | None) -> Tensor:
        heads, size = self.heads, self.head_size
        qk = qkv[:, : heads + self.kv_heads]
        if norm:
            qk[:, :heads] = _rms_norm(qk[:, :heads], norm.query, norm.eps)
            qk[:, heads:] = _rms_norm(qk[:, heads:], norm.key, norm.eps)
        swapped = qk.roll(size // 2, -1)
        qk.mul_(self.cos).addcmul_(swapped, self.sin)
        pages = self.pages[layer * 2 :]
        pages.view(-1, size).index_copy_(0, self.writes, qkv[:, heads:].reshape(-1, size))

        query = qkv[:, :heads]
        out = torch.empty_like(query, memory_format=torch.contiguous_format)
        for group in self.decodes:
            # The query heads that share a KV head stand in for a sequence of queries.
            q = query[group.tokens].view(group.rows, self.kv_heads, -1, size)
            key, value = self._gather(pages, group)
            out[group.tokens] = F.scaled_dot_product_attention(q, key, value, group.mask).flatten(1, 2)
        for group in self.prefills:
            q = query[group.tokens].transpose(0, 1)[None]
            key, value = self._gather(pages, group)
            attended = F.scaled_dot_product_attention(
                q, key, value, group.mask, is_causal=group.mask is None, enable_gqa=True
            )
            out[group.tokens] = attended[0].transpose(0, 1)
        return out.flatten(1)

    def _gather(self, pages: Tensor, group: _Group) -> tuple[Tensor, ...]:
        kv = pages.index_select(0, group.pages).view(-1, self.head_size)
        # A mask does not hide a NaN that an earlier request left behind.
        kv.index_fill_(0, group.unwritten, 0)
        return kv.view(2, group.rows, self.kv_heads, -1, self.head_size).unbind()

    def _decode_groups(self) -> Iterator[_Group]:
        """Longest first, and no row padded to much more than twice its length."""
        lengths, order = self.batch.lengths[: self.batch.decodes].sort(descending=True)
        sizes, first = lengths.tolist(), 0
        while first < len(sizes):
            limit = min(len(sizes), first + max(1, _GROUP_TOKENS // sizes[first]))
            end = next((i for i in range(first, limit) if 2 * sizes[i] + 64 < sizes[first]), limit)
            rows = order[first:end] if end - first < len(sizes) else slice(0, len(sizes))
            yield self._group(rows, rows, self.batch.lengths[rows, None] - 1, sizes[first])
            first = end

    def _prefill_group(self, row: int) -> _Group:
        start, end = self.batch.starts[row : row + 2].tolist()
        length = int(self.batch.lengths[row])
        positions = None if length == end - start else self.batch.positions[None, start:end]
        return self._group(slice(row, row + 1), slice(start, end), positions, length)

    def _group(
        self, rows: Tensor | slice, tokens: Tensor | slice, positions: Tensor | None, longest: int
    ) -> _Group:
        """`positions` is [rows, queries], or None where a plain causal mask will do."""
        table = self.batch.tables[rows, : -(-longest // self.block_size)].long()
        pages = table[None, :, None] * self.block_pages + self.page_offsets[:, None, :, None]
        places = torch.arange(table.shape[1] * self.block_size, device=table.device)
        past_end = places >= self.batch.lengths[rows, None, None]
        unwritten = past_end.expand(2, -1, self.kv_heads, -1).flatten().nonzero()[:, 0]
        mask = None
        if positions is not None:
            mask = torch.where(places > positions[:, None, :, None], -torch.inf, 0.0).to(self.dtype)
        return _Group(tokens, len(table), pages.flatten(), unwritten, mask)
