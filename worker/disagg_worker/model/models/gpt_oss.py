"""gpt-oss has a window in every other layer, attention sinks, and experts with biases and a clamped gate."""

import dataclasses
from typing import Any

from disagg_worker.kernels.interface import Activation
from disagg_worker.model.architecture import Architecture
from disagg_worker.model.layers.context import Context
from disagg_worker.model.layers.expert_storage import Fused
from disagg_worker.model.layers.experts import MixtureOfExperts, Router
from disagg_worker.model.models.family import Family
from disagg_worker.model.models.llama import LlamaLayer
from disagg_worker.model.models.reading import experts_in_every_layer, read_dense, read_window

_USUAL_SLOPE = 1.702


class GptOssLayer(LlamaLayer):
    @staticmethod
    def experts(context: Context, name: str) -> MixtureOfExperts:
        storage = Fused(transposed=True, interleaved=True)
        return MixtureOfExperts(context, f"{name}.mlp", storage, Router(context, f"{name}.mlp.router"))


def read(config: Any, max_length: int) -> Architecture:
    slope = float(getattr(config, "swiglu_alpha", _USUAL_SLOPE))
    return dataclasses.replace(
        read_dense(config, max_length),
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        sinks=True,
        window=read_window(config, max_length),
        activation=Activation(slope=slope, offset=1.0, limit=float(config.swiglu_limit)),
        experts=dataclasses.replace(experts_in_every_layer(config), bias=True),
    )


FAMILY = Family("GptOssForCausalLM", read, GptOssLayer)
