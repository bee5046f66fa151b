"""What moves a step's scores before the draw: biases, then penalties, then masks."""

import functools
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from disagg_worker.model.inputs import upload

LAST_RESORT = -1e30
"""A bias that keeps a token back for as long as any other is allowed."""


class Penalties(NamedTuple):
    row: int
    tokens: NDArray[np.int64]
    counts: NDArray[np.int64]
    """How often each of `tokens` is in the output."""
    repetition: float
    """For each of `tokens`, the prompt's too, as transformers has it. The other two go by `counts`."""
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
    rows, tokens, counts, *amounts = zip(*penalties, strict=True)
    sizes = [len(each) for each in tokens]
    token, count = (_on(scores, np.concatenate(column, dtype=np.int32)) for column in (tokens, counts))
    owner = torch.repeat_interleave(_on(scores, sizes), output_size=len(token))
    repetition, presence, frequency = (row[owner] for row in _on(scores, np.array(amounts, np.float32)))
    place = _on(scores, rows)[owner] * scores.shape[1] + token
    old = scores.view(-1)[place]
    repeated = torch.where(old < 0, old * repetition, old / repetition)
    scores.view(-1)[place] = repeated - frequency * count - presence * (count > 0)


@functools.cache
def _bits(device: torch.device) -> Tensor:
    """For each byte of a mask, what it adds to its eight scores."""
    allowed = torch.arange(256)[:, None] >> torch.arange(8) & 1
    return allowed.float().log().to(device)


def _on(scores: Tensor, values: ArrayLike) -> Tensor:
    return upload(values, scores.device)
