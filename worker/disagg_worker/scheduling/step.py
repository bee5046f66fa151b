"""What the scheduler asks of the model, and what it gets back."""

from dataclasses import dataclass
from typing import NamedTuple

from disagg_core.wire import Sampling


class Row(NamedTuple):
    """Consecutive tokens of one sequence."""

    id: str
    tokens: list[int]
    start: int
    """The position of the first of `tokens`."""
    blocks: list[int]
    sampling: Sampling | None
    """Set when the row reaches the last known token of a generation."""


@dataclass(slots=True)
class StepPlan:
    rows: list[Row]
    """Rows of one token come first."""


@dataclass(slots=True)
class StepResult:
    """An entry for each row that samples, in the plan's order."""

    tokens: list[int]
    """Negative where the logits were not finite."""
    logprobs: list[float] | None = None
    top: list[list[tuple[int, float]]] | None = None
