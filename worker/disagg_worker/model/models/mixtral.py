"""Mixtral is Mistral with experts in place of the MLP."""

import dataclasses
from typing import Any

from disagg_worker.model.architecture import Architecture, experts_in_every_layer
from disagg_worker.model.layers.context import Context
from disagg_worker.model.layers.experts import MixtureOfExperts, Separate
from disagg_worker.model.models import mistral
from disagg_worker.model.models.family import Family
from disagg_worker.model.models.llama import LlamaLayer


class MixtralLayer(LlamaLayer):
    @staticmethod
    def experts(context: Context, name: str) -> MixtureOfExperts:
        return MixtureOfExperts(context, f"{name}.block_sparse_moe", Separate(gate="w1", up="w3", down="w2"))


def read(config: Any, max_length: int) -> Architecture:
    return dataclasses.replace(mistral.read(config, max_length), experts=experts_in_every_layer(config))


FAMILY = Family("MixtralForCausalLM", read, MixtralLayer)
