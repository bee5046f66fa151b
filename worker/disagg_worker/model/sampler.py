"""From logits to tokens. A draw depends on its seed, choice and position, and on nothing else."""

from typing import NamedTuple, Self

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


class Draws(NamedTuple):
    """A snapshot of what decides each of a step's samples, besides its logits."""

    settings: NDArray[np.float32]
    keys: NDArray[np.int32]
    alternatives: int | None

    @classmethod
    def of(cls, state: Slots, slots: Ints, positions: Ints) -> Self:
        """`positions` are those of the new tokens."""
        return cls(state.settings[slots], _keys(state.seeds[slots], positions), state.alternatives(slots))


class Samples(NamedTuple):
    tokens: Tensor
    logprobs: TopLogprobs | None


def sample(backend: Backend, logits: Tensor, draws: Draws, processors: LogitsProcessors) -> Samples:
    """Logprobs are the model's own, before any processor, temperature or filter."""
    scores = logits_processors.apply(processors, logits) if processors else logits
    tokens = backend.sample(scores, draws.settings, draws.keys)
    if draws.alternatives is None:
        return Samples(tokens, None)
    return Samples(tokens, score(backend, logits, tokens, draws.alternatives))


def score(backend: Backend, logits: Tensor, tokens: Tensor, alternatives: int) -> TopLogprobs:
    return backend.logprobs(logits, tokens.to(torch.int64), min(alternatives, logits.shape[1]))


def _keys(seeds: NDArray[np.int64], positions: Ints) -> NDArray[np.int32]:
    """Mixes each seed, choice and position into two words."""
    state = np.zeros(len(positions), np.uint64)
    for part in (*seeds.T, positions):
        state += part.astype(np.uint64) + _GOLDEN_RATIO
        for shift, factor in _SPLITMIX64:
            state = (state ^ (state >> shift)) * factor
    return state.view(np.int32).reshape(-1, 2)
