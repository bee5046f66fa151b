"""Multi-head latent attention, in the form that never expands the latent.

A head's key is a matrix times the latent. So the query is multiplied by that matrix instead, and attends to
the latents themselves, as if all heads shared one wide key. Its matrix for values is applied afterwards.
"""

import torch
from torch import Tensor

from disagg_worker.kernels.interface import AttentionSpec, Batch, KVScales, LatentNorm
from disagg_worker.model.layers.context import Context
from disagg_worker.model.layers.linear import ColumnParallelLinear, RowParallelLinear, Split, plain
from disagg_worker.model.layers.norm import RMSNorm, norm_weight

_NORM_EPS = 1e-6  # whatever the config says, as in transformers


class LatentAttention:
    def __init__(self, context: Context, name: str, rope: Tensor) -> None:
        config = context.config
        latent = config.latent
        assert latent and config.attention_scale
        backend = context.backend
        heads = context.shard.part(config.heads)
        rotated = torch.arange(config.head_size)
        if latent.interleaved:
            rotated = rotated.view(-1, 2).T.flatten()

        def with_rotated_part(count: int, own: range, unrotated: int) -> Split:
            size = unrotated + config.head_size
            order = torch.cat([torch.arange(unrotated), unrotated + rotated])
            return Split.of(count, own, size).in_each(size, order)

        self._backend = backend
        self._rope = rope
        self._heads = len(heads)
        scale = context.kv_scales(name).key
        self._spec = AttentionSpec(
            config.attention_scale, latent=latent.rank, kv_scales=KVScales(scale, scale)
        )
        self._query = _Query(context, name, with_rotated_part(config.heads, heads, latent.key_size))
        key = (f"{name}.kv_a_proj_with_mqa", with_rotated_part(1, range(1), latent.rank))
        self._key = ColumnParallelLinear(context, config.hidden_size, [key], bias=config.qkv_bias)
        norm = norm_weight(context, f"{name}.kv_a_layernorm", latent.rank)
        self._norm = LatentNorm(backend.pack_vector(norm), _NORM_EPS)

        expansions = Split.of(config.heads, heads, latent.key_size + latent.value_size)
        matrices = plain(context, f"{name}.kv_b_proj", expansions, latent.rank)
        keys, values = matrices.reshape(len(heads), -1, latent.rank).tensor_split([latent.key_size], dim=1)
        unchanged = torch.eye(config.head_size).to(keys)  # passes a query's rotated part through
        self._absorb = backend.pack_matrix(
            torch.stack([torch.block_diag(each.T, unchanged) for each in keys])
        )
        self._expand = backend.pack_matrix(values.contiguous())
        outputs = Split.of(config.heads, heads, latent.value_size)
        self._out = RowParallelLinear(
            context, f"{name}.o_proj", outputs, config.hidden_size, bias=config.out_bias
        )

    def __call__(self, x: Tensor, batch: Batch, cache: Tensor) -> Tensor:
        backend = self._backend
        query = backend.linear_by_head(self._query(x).view(len(x), self._heads, -1), self._absorb)
        backend.write_latent(query, self._key(x), cache, batch, self._rope, self._norm, self._spec.kv_scales)
        attended = backend.attention(query, cache, batch, self._spec)
        return self._out(backend.linear_by_head(attended, self._expand).flatten(1))


class _Query:
    """In the larger models the queries come from a latent too, which is not cached."""

    def __init__(self, context: Context, name: str, heads: Split) -> None:
        config = context.config
        assert config.latent
        self._compress = None
        if not (rank := config.latent.query_rank):
            self._heads = ColumnParallelLinear(context, config.hidden_size, [(f"{name}.q_proj", heads)])
            return
        down = (f"{name}.q_a_proj", Split.whole(rank))
        self._compress = ColumnParallelLinear(context, config.hidden_size, [down], bias=config.qkv_bias)
        self._norm = RMSNorm(context, norm_weight(context, f"{name}.q_a_layernorm", rank), _NORM_EPS)
        self._heads = ColumnParallelLinear(context, rank, [(f"{name}.q_b_proj", heads)])

    def __call__(self, x: Tensor) -> Tensor:
        return self._heads(self._norm(self._compress(x)) if self._compress else x)
