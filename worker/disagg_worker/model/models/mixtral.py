"""Mixtral is Mistral with experts in place of the MLP."""

import dataclasses
from typing import Any

from disagg_worker.model.architecture import Architecture
from disagg_worker.model.layers.context import Context
from disagg_worker.model.layers.expert_storage import Separate
from disagg_worker.model.layers.experts import MixtureOfExperts
from disagg_worker.model.models.family import Family
from disagg_worker.model.models.llama import LlamaLayer
from disagg_worker.model.models.reading import experts_in_every_layer, read_dense, read_window

STORAGE = Separate(gate="w1", up="w3", down="w2")


class MixtralLayer(LlamaLayer):
    @staticmethod
    def experts(context: Context, name: str) -> MixtureOfExperts:
        return MixtureOfExperts(context, f"{name}.block_sparse_moe", STORAGE)


def read(config: Any, max_length: int) -> Architecture:
    return dataclasses.replace(
        read_dense(config, max_length),
        window=read_window(config, max_length, every_layer=True),
        experts=experts_in_every_layer(config),
    )


FAMILY = Family("MixtralForCausalLM", read, MixtralLayer)
