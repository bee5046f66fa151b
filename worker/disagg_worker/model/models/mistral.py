"""Mistral is Llama with no biases, and in some releases a sliding window."""

import dataclasses
from typing import Any

from disagg_worker.model.architecture import Architecture
from disagg_worker.model.models.family import Family
from disagg_worker.model.models.llama import LlamaLayer
from disagg_worker.model.models.reading import read_dense, read_window


def read(config: Any, max_length: int) -> Architecture:
    return dataclasses.replace(read_dense(config, max_length), window=read_window(config, max_length))


FAMILY = Family("MistralForCausalLM", read, LlamaLayer)
