"""Qwen3 is Llama with an RMSNorm on each query and key head."""

import dataclasses
from typing import Any

from disagg_worker.model.architecture import Architecture, read_dense, refuse_window
from disagg_worker.model.models.family import Family
from disagg_worker.model.models.llama import LlamaLayer


def read(config: Any, max_length: int) -> Architecture:
    refuse_window(config, max_length)
    return dataclasses.replace(
        read_dense(config, max_length),
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        head_norm=True,
    )


FAMILY = Family("Qwen3ForCausalLM", read, LlamaLayer)
