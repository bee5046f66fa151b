"""Mistral is Llama with no biases, and in some releases a sliding window."""

from typing import Any

from disagg_worker.model.architecture import Architecture, read_dense, refuse_window
from disagg_worker.model.models.family import Family
from disagg_worker.model.models.llama import LlamaLayer


def read(config: Any, max_length: int) -> Architecture:
    refuse_window(config, max_length)
    return read_dense(config, max_length)


FAMILY = Family("MistralForCausalLM", read, LlamaLayer)
