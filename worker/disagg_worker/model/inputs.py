"""Laying a plan's rows out as a batch, in buffers that every step reuses."""

from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from disagg_worker.kernels.interface import Batch
from disagg_worker.kernels.upload import staged, upload
from disagg_worker.model.slots import Slots
from disagg_worker.plan import LAST_SAMPLE, Ints, Plan


class Layout(NamedTuple):
    """The rows of a step, and the slot and position of each of their tokens."""

    slots: Ints
    counts: Ints
    tokens: Ints
    token_slots: Ints
    positions: Ints

    @classmethod
    def of(cls, plan: Plan) -> Self:
        offsets = plan.counts.cumsum(dtype=np.int32) - plan.counts
        positions = np.arange(len(plan.tokens), dtype=np.int32) + (plan.starts - offsets).repeat(plan.counts)
        return cls(plan.slots, plan.counts, plan.tokens, plan.slots.repeat(plan.counts), positions)

    def as_decodes(self, size: int, padding_slot: int) -> "Layout":
        """Makes each token a row of its own, and pads the batch to `size` rows.

        That gives the same result, because each layer writes all of its KV before it attends.
        """
        padding = (0, size - len(self.tokens))
        slots = np.pad(self.token_slots, padding, constant_values=padding_slot)
        positions = np.pad(self.positions, padding)
        return Layout(slots, np.ones_like(slots), np.pad(self.tokens, padding), slots, positions)


class Inputs:
    """The buffers stay at fixed addresses, as a graph or a recording needs."""

    def __init__(self, slots: Slots, max_rows: int, max_tokens: int, block_size: int) -> None:
        def buffer(length: int) -> Tensor:
            return torch.zeros(length, dtype=torch.int32, device=self._device)

        self._slots = slots
        self._block_size = block_size
        self._device = slots.tables.device
        self._tokens = buffer(max_tokens)
        self._positions = buffer(max_tokens)
        self._cache_indices = buffer(max_tokens)
        self._row_slots = buffer(max_rows)
        self._lengths = buffer(max_rows)
        self._starts = buffer(max_rows + 1)

    def build(self, layout: Layout) -> Batch:
        """The batch is valid until the next is built."""
        starts = np.zeros(len(layout.counts) + 1, np.int32)
        layout.counts.cumsum(out=starts[1:])
        table_indices, offsets = np.divmod(layout.positions, self._block_size)
        blocks = self._slots.host_tables[layout.token_slots, table_indices]
        longer = np.flatnonzero(layout.counts > 1)
        return Batch(
            tokens=self._fill_tokens(layout),
            positions=self._fill(self._positions, layout.positions),
            cache_indices=self._fill(self._cache_indices, blocks * self._block_size + offsets),
            tables=self._slots.tables,
            slots=self._fill(self._row_slots, layout.slots),
            lengths=self._fill(self._lengths, layout.positions[starts[1:] - 1] + 1),
            starts=self._fill(self._starts, starts),
            decodes=int(longer[0]) if len(longer) else len(layout.counts),
            longest=int(layout.counts.max()),
        )

    def _fill_tokens(self, layout: Layout) -> Tensor:
        given = upload(layout.tokens, self._device)
        last_samples = self._slots.last_samples.index_select(0, upload(layout.token_slots, self._device))
        return torch.where(given == LAST_SAMPLE, last_samples, given, out=self._tokens[: len(layout.tokens)])

    def _fill(self, buffer: Tensor, values: ArrayLike) -> Tensor:
        source = staged(values, self._device)
        return buffer[: source.shape[0]].copy_(source, non_blocking=True)
