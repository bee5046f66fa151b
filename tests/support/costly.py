"""Requests that cost far more to serve than to send, a model that tempts them, and the router's memory."""

import json
import re
import shutil
from pathlib import Path

from tests.support.models import smol_folder

LENGTH = 131_072
MEBIBYTE = 2**20
AMBIGUOUS_GRAMMAR = r"root ::= root root | [^\n]"


def write_long_model(folder):
    """It has a real tokenizer and a long context, and hardly any weights. Serve it with `randomWeights`."""
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smol_folder() / name, folder)
    config = json.loads((smol_folder() / "config.json").read_text()) | {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "max_position_embeddings": LENGTH,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def long_tokens(folder):
    """Returns a `logit_bias` that favours the longest words."""
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    words = sorted((word for word in vocabulary if word.isascii() and word.isalpha()), key=len)
    return {vocabulary[word]: 100 for word in words[-50:]}


def chat_of(size):
    """Returns a chat of about so many bytes."""
    return {
        "messages": [{"role": "user", "content": "many words " * (size // 11_000)}] * 1000,
        "max_tokens": 1,
    }


def long_name_over_many_branches():
    return {"properties": {"a" * 100_000: {"anyOf": [{}] * 20_000}}}


def wide_schema(seed, properties=5000):
    return {
        "type": "object",
        "properties": {f"p{seed}_{index}": {"type": "string"} for index in range(properties)},
    }


class MemoryWatch:
    """It tells how far a process's memory has risen, at its peak, since the watch began."""

    def __init__(self, pid):
        self._process = Path(f"/proc/{pid}")
        (self._process / "clear_refs").write_text("5")  # which resets the peak
        self._before = self.mebibytes("VmRSS")

    def mebibytes(self, field):
        return int(re.search(rf"{field}:\s*(\d+)", (self._process / "status").read_text())[1]) / 1024

    @property
    def growth(self):
        return self.mebibytes("VmHWM") - self._before
