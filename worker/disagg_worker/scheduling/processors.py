"""Working out a step's logits processors, once the tokens of the step before are known."""

from collections.abc import Iterator
from concurrent.futures import Future

from disagg_worker.plan import LAST_RESORT, LogitsProcessors, Penalties
from disagg_worker.scheduling.sequence import Generation
from disagg_worker.scheduling.step import Row, Step
from disagg_worker.scheduling.token_counts import TokenCounts


class Processing:
    """Making this starts the step's masks, which are computed while its forward pass runs."""

    def __init__(self, step: Step) -> None:
        self.masks: list[Future[list[bytes]]] = []
        self._step = step
        self._rows = list(_processed_rows(step))
        for _, row, sequence in self._rows:
            if sequence.matcher:
                sequence.masks = sequence.masks or sequence.matcher.start_masks(list(row.drafts))
                self.masks.append(sequence.masks)

    def finish(self) -> LogitsProcessors:
        """A row whose masks are not done by now sits this step out."""
        processors = LogitsProcessors()
        for first, row, sequence in self._rows:
            if sequence.masks and not sequence.masks.done():
                self._step.unmasked.add(sequence)
                sequence.planned_length = sequence.scheduled_tokens  # no later row may use that sample
                continue
            if sequence.masks:
                processors.masks.update(enumerate(sequence.masks.result()[: row.samples], first))
            for drafted in range(row.samples):
                _add_sample(processors, first + drafted, sequence, list(row.drafts[:drafted]))
        return processors


def _processed_rows(step: Step) -> Iterator[tuple[int, Row, Generation]]:
    """Yields each with the index of its first sample."""
    dropped = step.dropped
    first = 0
    for row in step.rows:
        sequence = row.sequence
        if (
            type(sequence) is Generation
            and sequence.has_processors
            and row.samples
            and sequence not in dropped
        ):
            yield first, row, sequence
        first += row.samples


def _add_sample(processors: LogitsProcessors, sample: int, sequence: Generation, drafts: list[int]) -> None:
    """`drafts` are those that come before this sample."""
    sampling = sequence.sampling
    processors.biases += [(sample, *entry) for entry in sampling.logit_bias.items()]
    if len(sequence.tokens) + len(drafts) < sequence.min_length:
        processors.biases += [(sample, token, LAST_RESORT) for token in sequence.stop_tokens]
    if amounts := sequence.penalties:
        known = sequence.token_counts or TokenCounts.of(
            sequence.tokens, sequence.prompt_length, with_prompt=sampling.repetition_penalty != 1
        )
        sequence.token_counts = known.after(sequence.tokens[known.length :])
        counted = sequence.token_counts.after(drafts) if drafts else sequence.token_counts
        processors.penalties.append(Penalties(sample, counted.tokens, counted.counts, *amounts))
