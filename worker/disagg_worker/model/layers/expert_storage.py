"""The ways in which checkpoints store a layer's experts."""

import re
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from disagg_worker.model.layers.context import Context


class Held(NamedTuple):
    """What a rank holds of a layer's experts."""

    experts: slice
    columns: slice
    """This is its part of each one's intermediate size."""


class Stacks(NamedTuple):
    """Each is stacked by expert, and the gates are above the up projections."""

    gate_up: Tensor
    down: Tensor
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None


class Storage(Protocol):
    def take(self, context: Context, name: str, held: Held) -> Stacks: ...


class Separate(NamedTuple):
    """Each expert has three matrices of its own, under these names."""

    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"

    def take(self, context: Context, name: str, held: Held) -> Stacks:
        weights = context.weights
        hidden = context.config.hidden_size
        inner = context.experts.intermediate_size
        experts = range(context.experts.count)[held.experts]

        def stacked(matrix: str, *shape: int, part: tuple[slice, ...]) -> Tensor:
            names = [f"{name}.experts.{expert}.{matrix}.weight" for expert in experts]
            return torch.stack([weights.take(each, *shape, part=part) for each in names])

        halves = [stacked(matrix, inner, hidden, part=(held.columns,)) for matrix in (self.gate, self.up)]
        down = stacked(self.down, hidden, inner, part=(slice(None), held.columns))
        weights.leave(rf"{re.escape(name)}\.experts\.\d+\.({'|'.join(self)})\.weight")  # for the other ranks
        return Stacks(torch.cat(halves, dim=1), down)


class Fused(NamedTuple):
    """All experts are in two tensors, under these names."""

    gate_up: str = "experts.gate_up_proj"
    down: str = "experts.down_proj"
    transposed: bool = False
    """Whether each matrix is [inputs, outputs]."""
    interleaved: bool = False
    """Whether each gate is followed by its own up projection."""

    def take(self, context: Context, name: str, held: Held) -> Stacks:
        config = context.experts
        hidden = context.config.hidden_size
        inner = config.intermediate_size

        def stack(tensor: str, *shape: int) -> Tensor:
            stored = shape[::-1] if self.transposed else shape
            taken = context.weights.take(f"{name}.{tensor}", config.count, *stored, part=(held.experts,))
            return taken.transpose(1, -1) if self.transposed else taken

        def own_halves(gate_up: Tensor) -> Tensor:
            halves = torch.unflatten(gate_up, 1, (inner, 2) if self.interleaved else (2, inner))
            halves = halves.transpose(1, 2) if self.interleaved else halves
            return halves[:, :, held.columns].flatten(1, 2).contiguous()

        gate_up = own_halves(stack(self.gate_up, 2 * inner, hidden))
        down = stack(self.down, hidden, inner)[:, :, held.columns].contiguous()
        if not config.bias:
            return Stacks(gate_up, down)
        gate_up_bias = own_halves(stack(f"{self.gate_up}_bias", 2 * inner))
        return Stacks(gate_up, down, gate_up_bias, stack(f"{self.down}_bias", hidden))


def as_stored(context: Context, name: str) -> Storage:
    """Qwen's and Gemma's checkpoints come in several layouts, which transformers tells apart in this way."""
    config = context.experts
    hidden = context.config.hidden_size
    shape = context.weights.shape(f"{name}.{Fused().down}")
    if shape is None:
        return Separate()
    return Fused(
        transposed=shape[1:] == (config.intermediate_size, hidden) != (hidden, config.intermediate_size)
    )
