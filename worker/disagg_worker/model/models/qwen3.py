"""Qwen3 is Llama with an RMSNorm on each query and key head. So is Qwen3-VL's language model."""

import dataclasses
from typing import Any

from disagg_worker.model.architecture import Architecture
from disagg_worker.model.models.family import Family
from disagg_worker.model.models.llama import LlamaLayer
from disagg_worker.model.models.reading import read_dense, read_window


def read(config: Any, max_length: int) -> Architecture:
    return dataclasses.replace(
        read_dense(config, max_length),
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        head_norm=True,
        window=read_window(config, max_length),
    )


FAMILY = Family("Qwen3ForCausalLM", read, LlamaLayer)
