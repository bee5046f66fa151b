"""GLM-4 MoE rotates half of each head. After its first layers it has routed experts and a shared one."""

import dataclasses
from typing import Any

from disagg_worker.kernels.interface import Routing
from disagg_worker.model.architecture import Architecture, Experts, read_dense
from disagg_worker.model.models.family import Family
from disagg_worker.model.models.llama import LlamaLayer


def read(config: Any, max_length: int) -> Architecture:
    routing = Routing(
        chosen=config.num_experts_per_tok,
        normalized=config.norm_topk_prob,
        sigmoid=True,
        scale=float(config.routed_scaling_factor),
        groups=config.n_group,
        chosen_groups=config.topk_group,
    )
    experts = Experts(
        count=config.n_routed_experts,
        intermediate_size=config.moe_intermediate_size,
        layers=tuple(range(config.first_k_dense_replace, config.num_hidden_layers)),
        routing=routing,
        corrected=True,
        shared_size=config.n_shared_experts * config.moe_intermediate_size,
    )
    return dataclasses.replace(
        read_dense(config, max_length, partial_rope=True),
        qkv_bias=config.attention_bias,
        head_norm=config.use_qk_norm,
        experts=experts,
    )


FAMILY = Family("Glm4MoeForCausalLM", read, LlamaLayer, has_draft_layers=True)
