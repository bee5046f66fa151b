"""MiniMax M2 norms all queries as one vector, rotates half of each head, and routes by sigmoid."""

import dataclasses
from typing import Any

from disagg_worker.kernels.interface import Routing
from disagg_worker.model.architecture import Architecture
from disagg_worker.model.layers.context import Context
from disagg_worker.model.layers.experts import MixtureOfExperts, Router
from disagg_worker.model.models import mixtral
from disagg_worker.model.models.family import Family
from disagg_worker.model.models.llama import LlamaLayer
from disagg_worker.model.models.reading import experts_in_every_layer, read_dense


class MiniMaxLayer(LlamaLayer):
    @staticmethod
    def experts(context: Context, name: str) -> MixtureOfExperts:
        block = f"{name}.block_sparse_moe"
        router = Router(context, f"{block}.gate", correction=f"{block}.e_score_correction_bias")
        return MixtureOfExperts(context, block, mixtral.STORAGE, router)


def read(config: Any, max_length: int) -> Architecture:
    routing = Routing(chosen=config.num_experts_per_tok, sigmoid=True)
    return dataclasses.replace(
        read_dense(config, max_length, partial_rope=True),
        wide_norm=True,
        experts=dataclasses.replace(experts_in_every_layer(config), routing=routing, corrected=True),
    )


FAMILY = Family("MiniMaxM2ForCausalLM", read, MiniMaxLayer)
