"""From logits to tokens. A draw depends on its seed, choice and position, and on nothing else."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from disagg_worker.kernels.interface import Backend
from disagg_worker.model import logits_processors
from disagg_worker.model.slots import Slots
from disagg_worker.plan import Ints, LogitsProcessors

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
_SPLITMIX64 = [
    (np.uint64(shift), np.uint64(factor))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
]

TopLogprobs = tuple[Tensor, Tensor]


class Samples(NamedTuple):
    tokens: Tensor
    logprobs: TopLogprobs | None


class Sampler:
    def __init__(self, backend: Backend, slots: Slots) -> None:
        self._backend = backend
        self._slots = slots

    def sample(self, logits: Tensor, slots: Ints, positions: Ints, processors: LogitsProcessors) -> Samples:
        """`positions` are those of the new tokens. Logprobs are the model's own, before any processing."""
        scores = logits_processors.apply(processors, logits) if processors else logits
        keys = _keys(self._slots.seeds[slots], positions)
        tokens = self._backend.sample(scores, self._slots.settings[slots], keys)
        alternatives = self._slots.alternatives(slots)
        return Samples(tokens, None if alternatives is None else self.score(logits, tokens, alternatives))

    def score(self, logits: Tensor, tokens: Tensor, alternatives: int) -> TopLogprobs:
        return self._backend.logprobs(logits, tokens.to(torch.int64), min(alternatives, logits.shape[1]))


def _keys(seeds: NDArray[np.int64], positions: Ints) -> NDArray[np.int32]:
    """Mixes each seed, choice and position into two words."""
    state = np.zeros(len(positions), np.uint64)
    for part in (*seeds.T, positions):
        state += part.astype(np.uint64) + _GOLDEN_RATIO
        for shift, factor in _SPLITMIX64:
            state = (state ^ (state >> shift)) * factor
    return state.view(np.int32).reshape(-1, 2)
