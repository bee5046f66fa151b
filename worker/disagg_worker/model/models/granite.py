"""Granite is Llama with four constant multipliers. Granite MoE has experts in place of the MLP."""

import dataclasses
from typing import Any

from disagg_worker.model.architecture import Architecture
from disagg_worker.model.layers.context import Context
from disagg_worker.model.layers.expert_storage import Fused
from disagg_worker.model.layers.experts import MixtureOfExperts, Router
from disagg_worker.model.models.family import Family
from disagg_worker.model.models.llama import LlamaLayer
from disagg_worker.model.models.reading import experts_in_every_layer, read_dense


class GraniteMoeLayer(LlamaLayer):
    @staticmethod
    def experts(context: Context, name: str) -> MixtureOfExperts:
        storage = Fused(gate_up="input_linear.weight", down="output_linear.weight")
        block = f"{name}.block_sparse_moe"
        return MixtureOfExperts(context, block, storage, Router(context, f"{block}.router.layer"))


def read(config: Any, max_length: int) -> Architecture:
    return dataclasses.replace(_read_shared(config, max_length), mlp_bias=config.mlp_bias)


def read_moe(config: Any, max_length: int) -> Architecture:
    return dataclasses.replace(_read_shared(config, max_length), experts=experts_in_every_layer(config))


def _read_shared(config: Any, max_length: int) -> Architecture:
    return dataclasses.replace(
        read_dense(config, max_length),
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        attention_scale=float(config.attention_multiplier),
        embedding_scale=float(config.embedding_multiplier),
        update_scale=float(config.residual_multiplier),
        logits_scale=1 / config.logits_scaling,
    )


FAMILY = Family("GraniteForCausalLM", read, LlamaLayer)
MOE_FAMILY = Family("GraniteMoeForCausalLM", read_moe, GraniteMoeLayer)
