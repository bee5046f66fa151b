"""The scheduler's record of a step in flight, and the plan that the model gets for it."""

from dataclasses import dataclass, field

import numpy as np

from disagg_worker.plan import LAST_SAMPLE, Ints, Plan, SamplerSettings
from disagg_worker.scheduling.sequence import Generation, Sequence


@dataclass(slots=True)
class Row:
    """A run of one sequence's tokens."""

    sequence: Sequence
    start: int
    end: int
    """The position after its last token, not counting drafts."""
    samples: int
    """It samples once if it reaches the end of a generation, and once more for each draft."""
    drafts: tuple[int, ...] = ()
    scored: int = 0
    """How many prompt tokens it gives logprobs for."""

    @property
    def is_decode(self) -> bool:
        return self.samples > 0 and self.end - self.start == 1


@dataclass(slots=True)
class Step:
    rows: list[Row]
    dropped: set[Sequence] = field(default_factory=set)
    """These have ended or been preempted since the launch, so their rows count for nothing."""
    unmasked: set[Sequence] = field(default_factory=set)
    """These had no mask in time, so their samples count for nothing."""
    releases: list[list[int]] = field(default_factory=list)
    """The blocks that dropped sequences have given up, and that this step may still write."""


def schedule(rows: list[Row]) -> Plan:
    """Takes a snapshot of the rows, and moves their sequences' marks as if the step had run."""
    slots, starts, counts, samples = list[int](), list[int](), list[int](), list[int]()
    tokens: list[int] = []
    joined: list[tuple[int, SamplerSettings]] = []
    new_blocks: list[tuple[int, int, int]] = []
    scored: list[tuple[int, int]] = []
    for row in rows:
        sequence = row.sequence
        if sequence.mapped_blocks < len(sequence.blocks):
            _map_blocks(sequence, joined, new_blocks)
        if type(sequence) is Generation:
            if sequence.unscored:
                scored += _scored_tokens(row, sequence, len(tokens))
            if row.samples and row.end + 1 < sequence.max_length:
                sequence.planned_length = row.end + 1
        sequence.scheduled_tokens = row.end
        slots.append(sequence.slot)
        starts.append(row.start)
        counts.append(row.end - row.start + len(row.drafts))
        samples.append(row.samples)
        tokens += sequence.tokens[row.start : row.end] or (LAST_SAMPLE,)
        tokens += row.drafts
    return Plan(
        slots=_array(slots),
        starts=_array(starts),
        counts=_array(counts),
        samples=_array(samples),
        tokens=_array(tokens),
        joined=joined,
        new_blocks=np.array(new_blocks, np.int32).reshape(-1, 3),
        scored=np.array(scored, np.int32).reshape(-1, 2),
    )


def _array(values: list[int]) -> Ints:
    return np.fromiter(values, np.int32, len(values))


def _map_blocks(
    sequence: Sequence, joined: list[tuple[int, SamplerSettings]], new_blocks: list[tuple[int, int, int]]
) -> None:
    first = sequence.mapped_blocks
    if first == 0 and isinstance(sequence, Generation):
        joined.append((sequence.slot, sequence.sampler_settings))
    new_blocks += [(sequence.slot, *entry) for entry in enumerate(sequence.blocks[first:], first)]
    sequence.mapped_blocks = len(sequence.blocks)


def _scored_tokens(row: Row, sequence: Generation, offset: int) -> list[tuple[int, int]]:
    """`offset` is where the row begins in the step. A token's logits score the token after it."""
    first = max(row.start + 1, len(sequence.tokens) - sequence.unscored)
    positions = range(first, min(row.end + 1, len(sequence.tokens)))
    row.scored = len(positions)
    return [(offset + position - 1 - row.start, sequence.tokens[position]) for position in positions]
