"""What the scheduler asks of the model, and what it gets back."""

from dataclasses import dataclass, field

from disagg_core.wire import Token
from disagg_worker.scheduling.sequence import Generation


@dataclass(slots=True)
class Row:
    """Consecutive tokens of one sequence."""

    id: str
    tokens: list[int]
    start: int
    """The position of the first of `tokens`."""
    blocks: list[int]
    generation: Generation | None = None
    draws: int = 0
    """After how many of its last tokens one is drawn: after the last that is known, and after each draft."""

    @property
    def drafts(self) -> list[int]:
        return self.tokens[1:] if self.draws > 1 else []


@dataclass(slots=True)
class StepPlan:
    rows: list[Row]
    """Rows of one token come first."""


@dataclass(slots=True)
class StepResult:
    tokens: list[Token]
    """One for each draw, in the plan's order. The id is negative where the logits were not finite."""
    scores: dict[str, list[Token]] = field(default_factory=dict)
    """By sequence, its next unscored tokens."""
