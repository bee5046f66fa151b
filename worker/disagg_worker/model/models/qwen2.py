"""Qwen2 and Qwen2.5 are Llama with a bias on the queries, keys and values."""

import dataclasses
from typing import Any

from disagg_worker.model.architecture import Architecture
from disagg_worker.model.models.family import Family
from disagg_worker.model.models.llama import LlamaLayer
from disagg_worker.model.models.reading import read_dense, read_window


def read(config: Any, max_length: int) -> Architecture:
    return dataclasses.replace(
        read_dense(config, max_length), qkv_bias=True, window=read_window(config, max_length)
    )


FAMILY = Family("Qwen2ForCausalLM", read, LlamaLayer)
