"""Phi-3 and Phi-4 are Llama with their projections stored fused, and in some releases a sliding window."""

import dataclasses
from typing import Any

from torch import Tensor

from disagg_worker.model.architecture import Architecture
from disagg_worker.model.layers.attention import Attention
from disagg_worker.model.layers.context import Context
from disagg_worker.model.layers.linear import Projection, Split
from disagg_worker.model.layers.mlp import GatedMLP
from disagg_worker.model.models.family import Family, Mixer
from disagg_worker.model.models.llama import LlamaLayer
from disagg_worker.model.models.reading import read_dense, read_window


def _end_to_end(name: str, *parts: Split) -> list[Projection]:
    sizes = [part.total for part in parts]
    return [(name, part.within(sum(sizes), sum(sizes[:index]))) for index, part in enumerate(parts)]


class FusedAttention(Attention):
    @staticmethod
    def projections(config: Architecture, name: str, query: Split, kv: Split) -> list[Projection]:
        return _end_to_end(f"{name}.qkv_proj", query, kv, kv)


class FusedMLP(GatedMLP):
    @staticmethod
    def projections(name: str, inner: Split) -> list[Projection]:
        return _end_to_end(f"{name}.gate_up_proj", inner, inner)


class PhiLayer(LlamaLayer):
    @staticmethod
    def attention(context: Context, name: str, rope: Tensor) -> Mixer:
        return FusedAttention(context, f"{name}.self_attn", rope)

    @staticmethod
    def mlp(context: Context, name: str) -> GatedMLP:
        return FusedMLP(context, f"{name}.mlp", context.config.intermediate_size)


def read(config: Any, max_length: int) -> Architecture:
    return dataclasses.replace(
        read_dense(config, max_length, partial_rope=True),
        window=read_window(config, max_length, every_layer=True),
    )


FAMILY = Family("Phi3ForCausalLM", read, PhiLayer)
