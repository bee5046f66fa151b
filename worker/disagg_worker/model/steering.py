"""What moves a step's scores before the draw: biases, then penalties, then masks."""

import functools
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from disagg_worker.model.inputs import upload

LAST_RESORT = -1e30
"""A bias that keeps a token back for as long as any other is allowed."""


class Penalties(NamedTuple):
    row: int
    tokens: list[int]
    prompt_length: int
    repetition: float
    """For a token anywhere in `tokens`, as transformers has it. The other two count the output alone."""
    presence: float
    frequency: float


@dataclass
class Steering:
    biases: list[tuple[int, int, float]] = field(default_factory=list)
    """Row, token and bias."""
    penalties: list[Penalties] = field(default_factory=list)
    masks: dict[int, bytes] = field(default_factory=dict)
    """By row, a bit for each token, lowest first, that is set if it is allowed."""

    def __bool__(self) -> bool:
        return bool(self.biases or self.penalties or self.masks)

    def apply(self, scores: Tensor) -> Tensor:
        """Leaves its argument as it is."""
        scores = scores.clone()
        if self.biases:
            rows, tokens, biases = (_on(scores, column) for column in zip(*self.biases, strict=True))
            scores.index_put_((rows, tokens), biases.float(), accumulate=True)
        if self.penalties:
            _penalise(scores, self.penalties)
        if self.masks:
            packed = _on(scores, np.frombuffer(bytearray().join(self.masks.values()), np.uint8))
            unpacked = _bits(scores.device).index_select(0, packed.int()).view(len(self.masks), -1)
            scores.index_add_(0, _on(scores, list(self.masks)), unpacked[:, : scores.shape[1]])
        return scores


def _penalise(scores: Tensor, penalties: list[Penalties]) -> None:
    """Touches only the tokens that have occurred."""
    places, factors, amounts = [], [], []
    for each in penalties:
        seen, order = np.unique(each.tokens, return_inverse=True)
        counts = np.bincount(order[each.prompt_length :], minlength=len(seen))
        places.append(each.row * scores.shape[1] + seen)
        factors.append(np.full(len(seen), each.repetition))
        amounts.append(each.frequency * counts + each.presence * (counts > 0))
    place, factor, amount = (_on(scores, np.concatenate(column)) for column in (places, factors, amounts))
    old, factor = scores.view(-1)[place], factor.float()
    scores.view(-1)[place] = torch.where(old < 0, old * factor, old / factor) - amount.float()


@functools.cache
def _bits(device: torch.device) -> Tensor:
    """For each byte of a mask, what it adds to its eight scores."""
    allowed = torch.arange(256)[:, None] >> torch.arange(8) & 1
    return allowed.float().log().to(device)


def _on(scores: Tensor, values: ArrayLike) -> Tensor:
    return upload(values, scores.device)
