"""A mixture of experts: a router picks a few gated MLPs for each token, and their outputs are added up.

If the ranks divide the experts, each holds some of them whole. Otherwise each holds a slice of every one.
Either way every rank routes every token, and one sum over the ranks ends the layer.
"""

import re
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from disagg_worker.model.layers.context import Context
from disagg_worker.model.layers.mlp import GatedMLP


class Held(NamedTuple):
    """What a rank holds of a layer's experts."""

    experts: range
    columns: slice
    """This is its part of each one's intermediate size."""


class Storage(Protocol):
    """The way in which a checkpoint stores a layer's experts."""

    def take(self, context: Context, name: str, held: Held) -> tuple[Tensor, Tensor]:
        """Returns the gates above the up projections, and the down projections, each stacked by expert."""


class Separate(NamedTuple):
    """Each expert has three matrices of its own, under these names."""

    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"

    def take(self, context: Context, name: str, held: Held) -> tuple[Tensor, Tensor]:
        weights = context.weights
        hidden = context.config.hidden_size
        inner = context.experts.intermediate_size

        def stacked(matrix: str, *shape: int, part: tuple[slice, ...]) -> Tensor:
            names = [f"{name}.experts.{expert}.{matrix}.weight" for expert in held.experts]
            return torch.stack([weights.take(each, *shape, part=part) for each in names])

        halves = [stacked(matrix, inner, hidden, part=(held.columns,)) for matrix in (self.gate, self.up)]
        down = stacked(self.down, hidden, inner, part=(slice(None), held.columns))
        weights.leave(rf"{re.escape(name)}\.experts\.\d+\.({'|'.join(self)})\.weight")  # for the other ranks
        return torch.cat(halves, dim=1), down


class Fused(NamedTuple):
    """All experts are in two tensors, under these names."""

    gate_up: str
    down: str

    def take(self, context: Context, name: str, held: Held) -> tuple[Tensor, Tensor]:
        weights = context.weights
        hidden = context.config.hidden_size
        count = context.experts.count
        inner = context.experts.intermediate_size
        own = slice(held.experts.start, held.experts.stop)
        gate_up = weights.take(f"{name}.{self.gate_up}", count, 2 * inner, hidden, part=(own,))
        down = weights.take(
            f"{name}.{self.down}", count, hidden, inner, part=(own, slice(None), held.columns)
        )
        return gate_up.unflatten(1, (2, inner))[:, :, held.columns].flatten(1, 2), down


class MixtureOfExperts:
    def __init__(self, context: Context, name: str, storage: Storage, router: str = "gate") -> None:
        config = context.experts
        backend = context.backend
        self._backend = backend
        self._shard = context.shard
        self._routing = config.routing
        self._held = _held(context)
        # As in transformers, a sigmoid router works in float32, since its scores lie close together.
        dtype = torch.float32 if config.routing.sigmoid else None
        matrix = context.weights.take(
            f"{name}.{router}.weight", config.count, context.config.hidden_size, dtype=dtype
        )
        self._router = backend.pack_matrix(matrix)
        self._correction = None
        if config.corrected:
            correction = f"{name}.{router}.e_score_correction_bias"
            self._correction = context.weights.take(correction, config.count, dtype=torch.float32)
        self._gate_up, self._down = map(backend.pack_matrix, storage.take(context, name, self._held))
        self._shared = None
        if config.shared_size:
            self._shared = GatedMLP(context, f"{name}.shared_experts", config.shared_size, sums_ranks=False)

    def __call__(self, x: Tensor) -> Tensor:
        backend = self._backend
        routes = backend.route(
            backend.linear(x, self._router), self._routing, self._correction, self._held.experts
        )
        gate_up = backend.grouped_linear(x, self._gate_up, routes, by_token=True)
        outputs = backend.grouped_linear(backend.silu_mul(gate_up), self._down, routes, by_token=False)
        out = backend.combine(outputs, routes, self._shared(x) if self._shared else None)
        if self._shard.ranks > 1:
            backend.in_order(self._shard.sum, out)
        return out


def _held(context: Context) -> Held:
    config = context.experts
    shard = context.shard
    if config.count % shard.ranks == 0:
        return Held(shard.part(config.count), slice(None))
    columns = shard.part(config.intermediate_size)
    return Held(range(config.count), slice(columns.start, columns.stop))
