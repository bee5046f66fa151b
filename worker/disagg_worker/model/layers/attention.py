"""Grouped-query attention with RoPE, over the paged cache."""

import torch
from torch import Tensor

from disagg_worker.kernels.interface import AttentionSpec, Batch, HeadNorm, WideNorm
from disagg_worker.model.architecture import Architecture
from disagg_worker.model.layers.context import Context
from disagg_worker.model.layers.linear import ColumnParallelLinear, Projection, RowParallelLinear, Split
from disagg_worker.model.layers.norm import norm_weight
from disagg_worker.model.layers.rope import head_order


class Attention:
    def __init__(self, context: Context, name: str, rope: Tensor) -> None:
        config = context.config
        heads = context.shard.part(config.heads)
        query = Split.of(config.heads, heads, config.head_size)
        kv = Split.of(config.kv_heads, context.shard.kv_heads(config.kv_heads), config.head_size)
        *rotated, values = self.projections(config, name, query, kv)
        rotated = [(stored, _in_head_order(config, split)) for stored, split in rotated]
        self._backend = context.backend
        self._shard = context.shard
        self._head_size = config.head_size
        self._rope = rope
        self._qkv = ColumnParallelLinear(
            context, config.hidden_size, [*rotated, values], bias=config.qkv_bias
        )
        self._head_norm = _head_norm(context, name) if config.head_norm else None
        self._wide_norm = _wide_norm(context, name, query, kv) if config.wide_norm else None
        sinks = None
        if config.sinks:
            sinks = Split.of(config.heads, heads).take(context.weights, f"{name}.sinks", dtype=torch.float32)
        self._spec = AttentionSpec(
            scale=config.head_size**-0.5 if config.attention_scale is None else config.attention_scale,
            window=config.window.size if config.window else None,
            sinks=sinks,
            kv_scales=context.kv_scales(name),
        )
        self._out = RowParallelLinear(
            context, f"{name}.o_proj", query, config.hidden_size, bias=config.out_bias
        )

    @staticmethod
    def projections(config: Architecture, name: str, query: Split, kv: Split) -> list[Projection]:
        """Says where a checkpoint keeps the queries, the keys and the values."""
        values = "k_proj" if config.keys_as_values and not config.window else "v_proj"
        return [(f"{name}.q_proj", query), (f"{name}.k_proj", kv), (f"{name}.{values}", kv)]

    def __call__(self, x: Tensor, batch: Batch, cache: Tensor) -> Tensor:
        return self._out(self._attend(x, batch, cache))

    def _attend(self, x: Tensor, batch: Batch, cache: Tensor) -> Tensor:
        backend = self._backend
        qkv = self._qkv(x)
        if self._wide_norm:
            square_sums = backend.square_sums(qkv, self._wide_norm)
            if self._shard.ranks > 1:
                backend.in_order(self._shard.sum, square_sums)
            backend.wide_norm(qkv, square_sums, self._wide_norm)
        by_head = qkv.view(len(x), -1, self._head_size)
        query = backend.rope_and_write(
            by_head, cache, batch, self._rope, self._head_norm, self._spec.kv_scales
        )
        return backend.attention(query, cache, batch, self._spec).flatten(1)


class GatedAttention(Attention):
    """Each head's query is stored with a gate after it, whose sigmoid multiplies that head's output."""

    def __init__(self, context: Context, name: str, rope: Tensor) -> None:
        super().__init__(context, name, rope)
        config = context.config
        query = Split.of(config.heads, context.shard.part(config.heads), config.head_size)
        gates = (f"{name}.q_proj", _half_of_each(query, config.head_size, 1))
        self._gates = ColumnParallelLinear(context, config.hidden_size, [gates], bias=config.qkv_bias)

    @staticmethod
    def projections(config: Architecture, name: str, query: Split, kv: Split) -> list[Projection]:
        return Attention.projections(config, name, _half_of_each(query, config.head_size, 0), kv)

    def __call__(self, x: Tensor, batch: Batch, cache: Tensor) -> Tensor:
        attended = self._attend(x, batch, cache)
        self._backend.gate(attended, self._gates(x), silu=False)
        return self._out(attended)


def _half_of_each(heads: Split, size: int, half: int) -> Split:
    """Returns the first or the second half of each head, in a tensor whose heads are twice as wide."""
    doubled = Split(2 * heads.total, slice(2 * heads.own.start, 2 * heads.own.stop))
    return doubled.in_each(2 * size, half * size + torch.arange(size))


def _in_head_order(config: Architecture, heads: Split) -> Split:
    order = head_order(config)
    return heads if order is None else heads.in_each(config.head_size, order)


def _head_norm(context: Context, name: str) -> HeadNorm:
    config = context.config
    order = head_order(config)
    weights = [norm_weight(context, f"{name}.{part}", config.head_size) for part in ("q_norm", "k_norm")]
    query, key = (context.backend.pack_vector(each if order is None else each[order]) for each in weights)
    return HeadNorm(query, key, config.norm_eps, config.value_norm)


def _wide_norm(context: Context, name: str, query: Split, kv: Split) -> WideNorm:
    """Where ranks hold the same KV head, all heads are counted equally often, and so the mean is right."""
    config = context.config
    parts = [
        _in_head_order(config, heads).take(context.weights, f"{name}.{part}.weight")
        for part, heads in (("q_norm", query), ("k_norm", kv))
    ]
    weight = context.backend.pack_vector(torch.cat(parts))
    return WideNorm(weight, query.size, kv.size, context.shard.ranks, float(config.norm_eps))
