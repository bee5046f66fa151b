"""A mixture of experts: a router picks a few gated MLPs for each token, and their outputs are added up.

If the ranks divide the experts, each holds some of them whole. Otherwise each holds a slice of every one.
Either way every rank routes every token, and one sum over the ranks ends the layer.
"""

import torch
from torch import Tensor

from disagg_worker.kernels.interface import RouterTerms, Routes
from disagg_worker.model.layers.context import Context
from disagg_worker.model.layers.expert_storage import Held, Storage, as_stored
from disagg_worker.model.layers.linear import ColumnParallelLinear, FusedWeights, Split, plain
from disagg_worker.model.layers.mlp import GatedMLP


class Router:
    def __init__(self, context: Context, name: str, *, correction: str = "", gains: str = "") -> None:
        """`correction` and `gains` name those of its `RouterTerms` that it has."""
        config = context.experts
        weights = context.weights
        # As in transformers, a sigmoid router works in float32, since its scores lie close together.
        dtype = torch.float32 if config.routing.sigmoid else None
        matrix = plain(context, name, Split.whole(config.count), context.config.hidden_size, dtype)
        bias = weights.take(f"{name}.bias", config.count, dtype=dtype) if config.bias else None
        terms = (
            weights.take(each, config.count, dtype=torch.float32) if each else None
            for each in (correction, gains)
        )
        self._backend = context.backend
        self._routing = config.routing
        self._held = range(config.count)[_held(context).experts]
        self._weight = context.backend.pack_matrix(matrix, bias)
        self._terms = RouterTerms(*terms)

    def __call__(self, x: Tensor) -> Routes:
        return self._backend.route(
            self._backend.linear(x, self._weight), self._routing, self._terms, self._held
        )


class MixtureOfExperts:
    def __init__(
        self, context: Context, name: str, storage: Storage | None = None, router: Router | None = None
    ) -> None:
        config = context.experts
        backend = context.backend
        held = _held(context)
        stacks = (storage or as_stored(context, name)).take(context, name, held)
        correction = f"{name}.gate.e_score_correction_bias" if config.corrected else ""
        # Of the ranks that share an expert, only the first adds its bias.
        adds_bias = config.bias and not held.columns.start
        self._backend = backend
        self._shard = context.shard
        self._activation = context.config.activation
        self._router = router or Router(context, f"{name}.gate", correction=correction)
        self._gate_up = FusedWeights(backend, [stacks.gate, stacks.up], stacks.biases[:2])
        self._down = backend.pack_matrix(stacks.down, stacks.biases[2] if adds_bias else None)
        self._shared = _SharedExpert(context, name) if config.shared_size else None

    def __call__(self, x: Tensor, routed_by: Tensor | None = None) -> Tensor:
        """The router sees `x` too, unless it is given another input."""
        backend = self._backend
        routes = self._router(x if routed_by is None else routed_by)
        gate_up = self._gate_up.outputs(
            lambda weight: backend.grouped_linear(x, weight, routes, by_token=True)
        )
        inner = backend.activate(gate_up, self._activation)
        outputs = backend.grouped_linear(inner, self._down, routes, by_token=False)
        out = backend.combine(outputs, routes, self._shared(x) if self._shared else None)
        if self._shard.ranks > 1:
            backend.in_order(self._shard.sum, out)
        return out


class _SharedExpert:
    """Its result is one rank's term of the layer's sum."""

    def __init__(self, context: Context, name: str) -> None:
        config = context.experts
        self._backend = context.backend
        stored = f"{name}.{config.shared_name}"
        self._mlp = GatedMLP(context, stored, config.shared_size, sums_ranks=False)
        self._gate = None
        if config.shared_gate:
            gate = (f"{stored}_gate", Split.whole(1))
            self._gate = ColumnParallelLinear(context, context.config.hidden_size, [gate])

    def __call__(self, x: Tensor) -> Tensor:
        out = self._mlp(x)
        if self._gate:
            self._backend.gate(out, self._gate(x), silu=False)
        return out


def _held(context: Context) -> Held:
    config = context.experts
    shard = context.shard
    if config.count % shard.ranks == 0:
        return Held(Split.of(config.count, shard.part(config.count)).own, slice(None))
    return Held(slice(None), Split.of(config.intermediate_size, shard.part(config.intermediate_size)).own)
