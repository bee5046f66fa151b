"""What every layer is built from."""

from dataclasses import dataclass

from disagg_worker.kernels.interface import Backend
from disagg_worker.model.architecture import Architecture, Experts
from disagg_worker.model.shard import Shard
from disagg_worker.model.weights import Weights


@dataclass(frozen=True)
class Context:
    config: Architecture
    weights: Weights
    backend: Backend
    shard: Shard

    @property
    def experts(self) -> Experts:
        assert self.config.experts
        return self.config.experts
