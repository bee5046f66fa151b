"""What a model keeps for each token, and the memory that holds it."""

from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor

# A group's memory is [blocks, KV heads, layers, K or V, block size, head size]. So a block is one piece of
# memory, and so is any range of its heads: NIXL moves few large pieces faster than many small ones.
KV_LAYOUT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class KVGroup:
    """Layers that keep the same kind of state, and so share their blocks."""

    kind: Literal["full"] = "full"
    layers: tuple[int, ...]
    heads: range
    """The KV heads that this rank holds."""
    head_size: int
    dtype: torch.dtype

    @property
    def token_bytes(self) -> int:
        """The bytes that one head keeps for one token, over all the group's layers."""
        return len(self.layers) * 2 * self.head_size * self.dtype.itemsize


@dataclass(frozen=True)
class KVCache:
    """One group's blocks. Transfers and connectors use only `data`, and so know nothing of what is in it."""

    group: KVGroup
    data: Tensor
    """Its shape is [blocks, heads, bytes]."""

    @classmethod
    def allocate(cls, group: KVGroup, blocks: int, block_size: int, device: torch.device) -> Self:
        """The memory is uninitialised. No back end lets a place that was not written reach a result."""
        shape = (blocks, len(group.heads), block_size * group.token_bytes)
        return cls(group, torch.empty(shape, dtype=torch.uint8, device=device))

    def by_layer(self) -> dict[int, Tensor]:
        """Returns the views that kernels take, each [blocks, KV heads, K or V, block size, head size]."""
        group = self.group
        numbers = self.data.view(group.dtype).unflatten(2, (len(group.layers), 2, -1, group.head_size))
        return {layer: numbers[:, :, index] for index, layer in enumerate(group.layers)}
