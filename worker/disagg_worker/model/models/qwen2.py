"""Qwen2 and Qwen2.5 are Llama with a bias on the queries, keys and values."""

import dataclasses
from typing import Any

from disagg_worker.model.architecture import Architecture, read_dense, refuse_window
from disagg_worker.model.models.family import Family
from disagg_worker.model.models.llama import LlamaLayer


def read(config: Any, max_length: int) -> Architecture:
    refuse_window(config, max_length)
    return dataclasses.replace(read_dense(config, max_length), qkv_bias=True)


FAMILY = Family("Qwen2ForCausalLM", read, LlamaLayer)
