"""Qwen3-MoE is Qwen3 with experts in place of the MLP, in all its layers or in some."""

import dataclasses
from typing import Any

from disagg_worker.kernels.interface import Routing
from disagg_worker.model.architecture import Architecture, Experts
from disagg_worker.model.models import qwen3
from disagg_worker.model.models.family import Family
from disagg_worker.model.models.llama import LlamaLayer
from disagg_worker.model.models.reading import read_window


def read_experts(config: Any, *, normalized: bool) -> Experts:
    step = config.decoder_sparse_step
    sparse = range(step - 1, config.num_hidden_layers if config.num_experts else 0, step)
    return Experts(
        count=config.num_experts,
        intermediate_size=config.moe_intermediate_size,
        layers=tuple(index for index in sparse if index not in config.mlp_only_layers),
        routing=Routing(chosen=config.num_experts_per_tok, normalized=normalized),
    )


def read(config: Any, max_length: int) -> Architecture:
    return dataclasses.replace(
        qwen3.read(config, max_length),
        window=read_window(config, max_length, every_layer=True),
        experts=read_experts(config, normalized=config.norm_topk_prob),
    )


def read_vl(config: Any, max_length: int) -> Architecture:
    return dataclasses.replace(qwen3.read(config, max_length), experts=read_experts(config, normalized=True))


VL_FAMILY = Family("Qwen3VLMoeForCausalLM", read_vl, LlamaLayer)
FAMILY = Family("Qwen3MoeForCausalLM", read, LlamaLayer)
