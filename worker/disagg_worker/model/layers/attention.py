"""Grouped-query attention with RoPE, over the paged cache."""

from torch import Tensor

from disagg_worker.kernels.interface import Batch, HeadNorm
from disagg_worker.model.layers.context import Context
from disagg_worker.model.layers.linear import ColumnParallelLinear, RowParallelLinear, Split
from disagg_worker.model.layers.norm import RMSNorm
from disagg_worker.model.layers.rope import head_order


class Attention:
    def __init__(self, context: Context, name: str, rope: Tensor) -> None:
        config = context.config
        query = Split.of(config.heads, context.shard.part(config.heads), config.head_size)
        kv = Split.of(config.kv_heads, context.shard.kv_heads(config.kv_heads), config.head_size)
        order = head_order(config)
        projections = {
            f"{name}.q_proj": query._replace(order=order),
            f"{name}.k_proj": kv._replace(order=order),
            f"{name}.v_proj": kv,
        }
        self._backend = context.backend
        self._head_size = config.head_size
        self._scale = config.head_size**-0.5 if config.attention_scale is None else config.attention_scale
        self._rope = rope
        self._qkv = ColumnParallelLinear(context, config.hidden_size, projections, bias=config.qkv_bias)
        self._norm = None
        if config.head_norm:
            norms = [
                RMSNorm(context, f"{name}.{part}", config.head_size).weight for part in ("q_norm", "k_norm")
            ]
            query_norm, key_norm = (weight if order is None else weight[order] for weight in norms)
            self._norm = HeadNorm(query_norm, key_norm, config.norm_eps)
        self._out = RowParallelLinear(
            context, f"{name}.o_proj", query, config.hidden_size, bias=config.out_bias
        )

    def __call__(self, x: Tensor, batch: Batch, cache: Tensor) -> Tensor:
        qkv = self._qkv(x).view(len(x), -1, self._head_size)
        query = self._backend.rope_and_write(qkv, cache, batch, self._rope, self._norm)
        return self._out(self._backend.attention(query, cache, batch, self._scale).flatten(1))
