"""Linear layers, split between ranks by their outputs, their inputs or the vocabulary."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from disagg_worker.model.layers.context import Context
from disagg_worker.model.weights import Weights


class Split(NamedTuple):
    """A dimension's whole size, and this rank's part of it."""

    total: int
    own: slice
    picks: Tensor | None = None
    """Only these indices within that part are used, in this order."""

    @classmethod
    def of(cls, count: int, own: range, size: int = 1) -> "Split":
        """Splits `count` items, such as heads, that are each `size` numbers wide."""
        return cls(count * size, slice(own.start * size, own.stop * size))

    @classmethod
    def whole(cls, total: int) -> "Split":
        """Every rank has all of it."""
        return cls(total, slice(0, total))

    @property
    def size(self) -> int:
        return self.own.stop - self.own.start if self.picks is None else len(self.picks)

    def in_each(self, size: int, picks: Tensor) -> "Split":
        """Picks the same numbers from each item of this size."""
        indices = torch.arange(self.size) if self.picks is None else self.picks
        return self._replace(picks=indices.view(-1, size)[:, picks].flatten())

    def within(self, total: int, offset: int) -> "Split":
        """Places it in a larger dimension, that of a tensor with several projections."""
        return self._replace(total=total, own=slice(self.own.start + offset, self.own.stop + offset))

    def take(self, weights: Weights, name: str, *rest: int, dtype: torch.dtype | None = None) -> Tensor:
        """Returns this part of a stored tensor's first dimension. `rest` has its other dimensions."""
        rows = weights.take(name, self.total, *rest, part=(self.own,), dtype=dtype)
        return rows if self.picks is None else rows[self.picks]


Projection = tuple[str, Split]
"""A stored linear layer's name, and the outputs of it that a rank computes."""


class ColumnParallelLinear:
    """A rank computes some of the outputs. Projections of the same input are fused into one product."""

    def __init__(
        self, context: Context, inputs: int, outputs: Sequence[Projection], *, bias: bool = False
    ) -> None:
        def fused(kind: str, *width: int) -> Tensor:
            return torch.cat(
                [split.take(context.weights, f"{name}.{kind}", *width) for name, split in outputs]
            )

        self._backend = context.backend
        self._weight = context.backend.pack_matrix(fused("weight", inputs), fused("bias") if bias else None)

    def __call__(self, x: Tensor) -> Tensor:
        return self._backend.linear(x, self._weight)


class RowParallelLinear:
    """A rank has some of the inputs, and the ranks' results are summed, here or by the caller."""

    def __init__(
        self,
        context: Context,
        name: str,
        inputs: Split,
        outputs: int,
        *,
        bias: bool = False,
        sums_ranks: bool = True,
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
        """Returns those of this rank's tokens."""
        return self._backend.linear(hidden, self._table)
