"""Linear layers, split between ranks by their outputs, their inputs or the vocabulary."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from disagg_worker.kernels.interface import Backend, Weight
from disagg_worker.kernels.quantized import Matrix, unpacked
from disagg_worker.model.layers.context import Context
from disagg_worker.model.quantization.matrices import fused, rows_of
from disagg_worker.model.weights import Wanted, Weights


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

    def matrix(self, context: Context, layer: str, inputs: int) -> Matrix:
        """Returns these outputs of a linear layer."""
        rows = context.matrix(Wanted(f"{layer}.weight", (self.total, inputs)), self.own)
        return rows if self.picks is None else rows_of(rows, self.picks)


Projection = tuple[str, Split]
"""A stored linear layer's name, and the outputs of it that a rank computes."""


def plain(context: Context, layer: str, rows: Split, inputs: int, dtype: torch.dtype | None = None) -> Tensor:
    """Returns a matrix that few checkpoints quantise, and that no kernel takes packed."""
    if context.weights.is_quantized(f"{layer}.weight"):
        return unpacked(rows.matrix(context, layer, inputs)).to(dtype or context.weights.dtype)
    return rows.take(context.weights, f"{layer}.weight", inputs, dtype=dtype)


class FusedWeights:
    """Matrices with one input are one product, unless they are quantised in different ways."""

    def __init__(self, backend: Backend, matrices: Sequence[Matrix], biases: Sequence[Tensor]) -> None:
        """There is a bias for each matrix, or none."""
        self._backend = backend
        whole = fused(matrices)
        if whole is None:
            self._weights = list(
                itertools.starmap(backend.pack_matrix, itertools.zip_longest(matrices, biases))
            )
        else:
            self._weights = [backend.pack_matrix(whole, torch.cat(list(biases), dim=-1) if biases else None)]

    def outputs(self, product: Callable[[Weight], Tensor]) -> Tensor:
        parts = list(map(product, self._weights))
        return parts[0] if len(parts) == 1 else self._backend.side_by_side(parts)


class ColumnParallelLinear:
    """A rank computes some of the outputs, of one projection or of several with the same input."""

    def __init__(
        self, context: Context, inputs: int, outputs: Sequence[Projection], *, bias: bool = False
    ) -> None:
        matrices = [split.matrix(context, name, inputs) for name, split in outputs]
        biases = [split.take(context.weights, f"{name}.bias") for name, split in outputs if bias]
        self._backend = context.backend
        self._fused = FusedWeights(context.backend, matrices, biases)

    def __call__(self, x: Tensor) -> Tensor:
        return self._fused.outputs(functools.partial(self._backend.linear, x))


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
        matrix = context.matrix(Wanted(f"{name}.weight", (outputs, inputs.total), columns=inputs.own))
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

    def __init__(self, context: Context, name: str, *, embeds: bool) -> None:
        config = context.config
        self._backend = context.backend
        self._shard = context.shard
        self._own = context.shard.part(config.vocab_size)
        rows = Split.of(config.vocab_size, self._own)
        table = (
            plain(context, name, rows, config.hidden_size)
            if embeds
            else rows.matrix(context, name, config.hidden_size)
        )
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
