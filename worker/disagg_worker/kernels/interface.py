"""What the model needs of a back end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# A cache is [blocks, KV heads, layers, K or V, block size, head size]. So a block is one piece of
# memory, and so is any range of its heads: NIXL moves few large pieces faster than many small ones.
KV_LAYOUT_VERSION = 1

Linear = Callable[[Tensor], Tensor]


@dataclass(slots=True)
class Batch:
    """The rows of a step, laid end to end. The first `decodes` rows have one token each."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    """For each token, its block times the block size, plus its place in the block."""
    tables: Tensor
    """[rows, at least the most blocks of any row]"""
    lengths: Tensor
    """For each row, its tokens in the cache after this step."""
    starts: Tensor
    """Where each row begins in `tokens`, and where the last one ends."""
    decodes: int
    counts: NDArray[np.int32]
    """How many tokens each row has, on the host."""


class HeadNorm(NamedTuple):
    """Qwen3's RMSNorm of each query and key head, before RoPE."""

    query: Tensor
    key: Tensor
    eps: float


class Attention(Protocol):
    def __call__(self, layer: int, qkv: Tensor, norm: HeadNorm | None) -> Tensor:
        """Rotates, writes K and V to the cache, and attends. `qkv` is [tokens, all heads, head size]."""


class Backend(Protocol):
    name: str

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear: ...

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Adds `x` to `residual` in place, and returns the norm of the sum."""

    def silu_mul(self, gate_up: Tensor) -> Tensor: ...

    def attention(self, batch: Batch, cache: Tensor, rope: Tensor, heads: int) -> Attention:
        """Prepares what all layers of a step share. `rope` is [positions, cos or sin, head size / 2]."""


def new_cache(
    blocks: int, kv_heads: int, layers: int, block_size: int, head_size: int, like: Tensor
) -> Tensor:
    """Uninitialised: no back end lets a slot that was not written reach a result."""
    shape = (blocks, kv_heads, layers, 2, block_size, head_size)
    return torch.empty(shape, dtype=like.dtype, device=like.device)
