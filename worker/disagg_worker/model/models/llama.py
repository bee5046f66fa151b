"""Llama 2 and 3, and the many models with their layout."""

import dataclasses
from typing import Any

from torch import Tensor

from disagg_worker.kernels.interface import Batch
from disagg_worker.model.architecture import Architecture, read_dense
from disagg_worker.model.layers.attention import Attention
from disagg_worker.model.layers.context import Context
from disagg_worker.model.layers.mlp import GatedMLP
from disagg_worker.model.layers.norm import RMSNorm
from disagg_worker.model.models.family import Family


class LlamaLayer:
    def __init__(self, context: Context, name: str, rope: Tensor) -> None:
        hidden_size = context.config.hidden_size
        self._attention_norm = RMSNorm(context, f"{name}.input_layernorm", hidden_size)
        self._attention = Attention(context, f"{name}.self_attn", rope)
        self._mlp_norm = RMSNorm(context, f"{name}.post_attention_layernorm", hidden_size)
        self._mlp = GatedMLP(context, f"{name}.mlp")

    def __call__(self, residual: Tensor, update: Tensor | None, batch: Batch, cache: Tensor) -> Tensor:
        update = self._attention(self._attention_norm(residual, update), batch, cache)
        return self._mlp(self._mlp_norm(residual, update))


def read(config: Any, max_length: int) -> Architecture:
    return dataclasses.replace(
        read_dense(config),
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
    )


FAMILY = Family("LlamaForCausalLM", read, LlamaLayer)
