"""Qwen3-MoE is Qwen3 with experts in place of the MLP, in all its layers or in some."""

import dataclasses
from typing import Any

from disagg_worker.kernels.interface import Routing
from disagg_worker.model.architecture import Architecture, Experts
from disagg_worker.model.models import qwen3
from disagg_worker.model.models.family import Family
from disagg_worker.model.models.llama import LlamaLayer


def read(config: Any, max_length: int) -> Architecture:
    step = config.decoder_sparse_step
    sparse = range(step - 1, config.num_hidden_layers if config.num_experts else 0, step)
    experts = Experts(
        count=config.num_experts,
        intermediate_size=config.moe_intermediate_size,
        layers=tuple(index for index in sparse if index not in config.mlp_only_layers),
        routing=Routing(chosen=config.num_experts_per_tok, normalized=config.norm_topk_prob),
    )
    return dataclasses.replace(qwen3.read(config, max_length), experts=experts)


FAMILY = Family("Qwen3MoeForCausalLM", read, LlamaLayer)
