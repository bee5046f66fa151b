"""Laying rows of tokens out as a batch, in buffers that every step reuses."""

import itertools
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from disagg_worker.kernels.interface import Batch

_Part = slice | tuple[int, slice]
_SEPARATE_UPLOADS = 32  # a table is as wide as the longest context, and each copy costs a launch


class Row(Protocol):
    @property
    def tokens(self) -> list[int]: ...

    @property
    def start(self) -> int: ...

    @property
    def blocks(self) -> list[int]: ...


def upload(values: ArrayLike, device: torch.device) -> Tensor:
    """Through pinned memory, since a plain copy would wait for all that the GPU has yet to do."""
    tensor = torch.from_numpy(np.asarray(values))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class _Buffer:
    """Integers at a fixed address on the device, as a CUDA graph needs, filled from pinned memory."""

    def __init__(self, device: torch.device, *shape: int) -> None:
        self._staging = torch.zeros(shape, dtype=torch.int32, pin_memory=device.type == "cuda")
        # A copy on a CPU too, so that its tests see a missed upload.
        self.device = self._staging.to(device, copy=True)
        self.host = self._staging.numpy()

    def fill(self, values: ArrayLike, length: int) -> Tensor:
        self.host[:length] = values
        self.upload(slice(length))
        return self.device[:length]

    def upload(self, part: _Part) -> None:
        self.device[part].copy_(self._staging[part], non_blocking=True)


class Inputs:
    """A batch is valid until the next is built, which must wait until the device has finished with it."""

    def __init__(self, rows: int, tokens: int, blocks: int, block_size: int, device: torch.device) -> None:
        self._block_size = block_size
        self._tokens, self._positions, self._slots = (_Buffer(device, tokens) for _ in range(3))
        self._lengths, self._starts = (_Buffer(device, rows + 1) for _ in range(2))
        self._tables = _Buffer(device, rows, blocks)
        self._last_tables: list[list[int]] = [[] for _ in range(rows)]

    def build(self, rows: Sequence[Row]) -> Batch:
        """Rows of one token must come first."""
        counts = np.array([len(row.tokens) for row in rows], np.int32)
        firsts = np.array([row.start for row in rows], np.int32)
        starts = np.concatenate([[0], counts.cumsum()])
        total = int(starts[-1])
        changed: list[_Part] = []
        for index, row in enumerate(rows):
            # From one step to the next few tables change, and comparing is cheaper than converting.
            if row.blocks != self._last_tables[index]:
                self._last_tables[index] = row.blocks.copy()
                self._tables.host[index, : len(row.blocks)] = row.blocks
                changed.append((index, slice(len(row.blocks))))
        for part in changed if len(changed) <= _SEPARATE_UPLOADS else [slice(len(rows))]:
            self._tables.upload(part)
        owners = np.repeat(np.arange(len(rows)), counts)
        positions = np.arange(total) + (firsts - starts[:-1])[owners]
        blocks, places = np.divmod(positions, self._block_size)
        return Batch(
            tokens=self._tokens.fill(list(itertools.chain.from_iterable(row.tokens for row in rows)), total),
            positions=self._positions.fill(positions, total),
            slots=self._slots.fill(self._tables.host[owners, blocks] * self._block_size + places, total),
            tables=self._tables.device[: len(rows)],
            lengths=self._lengths.fill(firsts + counts, len(rows)),
            starts=self._starts.fill(starts, len(rows) + 1),
            decodes=int((counts == 1).sum()),
            counts=counts,
        )
