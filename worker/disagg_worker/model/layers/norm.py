"""RMSNorm, fused with the addition to the residual stream that comes before it, and constant multipliers."""

from torch import Tensor

from disagg_worker.model.layers.context import Context


class RMSNorm:
    def __init__(self, context: Context, name: str, size: int) -> None:
        self.weight = context.backend.pack_vector(context.weights.take(f"{name}.weight", size))
        self._backend = context.backend
        self._eps = context.config.norm_eps

    def __call__(self, residual: Tensor, update: Tensor | None) -> Tensor:
        """An `update` is first added to `residual`, in place."""
        return self._backend.rms_norm(residual, self.weight, self._eps, update)


class Scale:
    def __init__(self, context: Context, factor: float) -> None:
        self._backend = context.backend
        self._factor = factor

    def __call__(self, x: Tensor) -> Tensor:
        """Changes `x` in place, and returns it."""
        if self._factor != 1:
            self._backend.scale(x, self._factor)
        return x
