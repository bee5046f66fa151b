"""The gated MLP."""

from torch import Tensor

from disagg_worker.model.layers.context import Context
from disagg_worker.model.layers.linear import ColumnParallelLinear, Projection, RowParallelLinear, Split


class GatedMLP:
    def __init__(self, context: Context, name: str, size: int, *, sums_ranks: bool = True) -> None:
        config = context.config
        inner = Split.of(size, context.shard.part(size))
        self._backend = context.backend
        self._activation = config.activation
        self._gate_up = ColumnParallelLinear(
            context, config.hidden_size, self.projections(name, inner), bias=config.mlp_bias
        )
        self._down = RowParallelLinear(
            context,
            f"{name}.down_proj",
            inner,
            config.hidden_size,
            bias=config.mlp_bias,
            sums_ranks=sums_ranks,
        )

    @staticmethod
    def projections(name: str, inner: Split) -> list[Projection]:
        """Says where a checkpoint keeps the gate and the up projection."""
        return [(f"{name}.gate_proj", inner), (f"{name}.up_proj", inner)]

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._backend.activate(self._gate_up(x), self._activation))
