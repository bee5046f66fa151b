"""Linear layers, split between ranks by their outputs, their inputs or the vocabulary."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from disagg_worker.model.layers.context import Context


class Split(NamedTuple):
    """A dimension's whole size, and this rank's part of it."""

    total: int
    own: slice
    order: Tensor | None = None
    """The numbers within each item are put in this order."""

    @classmethod
    def of(cls, count: int, own: range, size: int = 1) -> "Split":
        """Splits `count` items, such as heads, that are each `size` numbers wide."""
        return cls(count * size, slice(own.start * size, own.stop * size))

    def ordered(self, rows: Tensor) -> Tensor:
        if self.order is None:
            return rows
        return torch.unflatten(rows, 0, (-1, len(self.order)))[:, self.order].flatten(0, 1)


class ColumnParallelLinear:
    """A rank computes some of the outputs. Projections of the same input are fused into one product."""

    def __init__(self, context: Context, inputs: int, outputs: Mapping[str, Split], *, bias: bool) -> None:
        def fused(kind: str, *width: int) -> Tensor:
            parts = [
                split.ordered(context.weights.take(f"{name}.{kind}", split.total, *width, part=(split.own,)))
                for name, split in outputs.items()
            ]
            return torch.cat(parts)

        self._backend = context.backend
        self._weight = context.backend.pack_matrix(fused("weight", inputs), fused("bias") if bias else None)

    def __call__(self, x: Tensor) -> Tensor:
        return self._backend.linear(x, self._weight)


class RowParallelLinear:
    """A rank has some of the inputs, and the ranks' results are summed, here or by the caller."""

    def __init__(
        self, context: Context, name: str, inputs: Split, outputs: int, *, bias: bool, sums_ranks: bool = True
    ) -> None:
        matrix = context.weights.take(f"{name}.weight", outputs, inputs.total, part=(slice(None), inputs.own))
        offset = context.weights.take(f"{name}.bias", outputs) if bias else None
        self._backend = context.backend
        self._shard = context.shard
        self._sums_ranks = sums_ranks and context.shard.ranks > 1
        self._weight = context.backend.pack_matrix(matrix, offset if context.shard.rank == 0 else None)

    def __call__(self, x: Tensor) -> Tensor:
        out = self._backend.linear(x, self._weight)
        if self._sums_ranks:
            self._backend.in_order(self._shard.sum, out)
        return out


class VocabularyParallelEmbedding:
    """A rank has the rows of some tokens. The same table can embed tokens and give logits."""

    def __init__(self, context: Context, name: str) -> None:
        config = context.config
        self._backend = context.backend
        self._shard = context.shard
        self._vocab_size = config.vocab_size
        self._own = context.shard.part(config.vocab_size)
        rows = slice(self._own.start, self._own.stop)
        table = context.weights.take(f"{name}.weight", config.vocab_size, config.hidden_size, part=(rows,))
        self._table = context.backend.pack_matrix(table)

    def embed(self, tokens: Tensor) -> Tensor:
        if self._shard.ranks == 1:
            return self._backend.embed(tokens, self._table)
        out = self._backend.embed(tokens, self._table, self._own)
        self._backend.in_order(self._shard.sum, out)
        return out

    def logits(self, hidden: Tensor) -> Tensor:
        """Every rank must call this, and only rank 0 gets the whole vocabulary."""
        return self._shard.join(self._backend.linear(hidden, self._table), self._vocab_size)
