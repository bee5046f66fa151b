"""Choosing the rows of a step, and finding the blocks that they write to."""

from disagg_worker.scheduling.drafter import Drafter
from disagg_worker.scheduling.sequence import ADMITTED, Generation, Sequence, State
from disagg_worker.scheduling.step import Row
from disagg_worker.scheduling.table import SequenceTable


def next_rows(table: SequenceTable, now: float) -> list[Row]:
    """Rows of one token come first."""
    _resume_masked(table)
    size = table.limits.block_size
    running = State.RUNNING
    due = [
        sequence
        for sequence in table.sequences.values()
        if sequence.scheduled_tokens < sequence.planned_length and sequence.state is running
    ]
    ready = []
    for sequence in due:
        # Only the youngest are preempted, so none of those that are ready already can be.
        if sequence.planned_length <= len(sequence.blocks) * size or _grow(table, sequence, now):
            ready.append(sequence)
    rows = _spend_budget(ready, table.limits.max_batch_tokens)
    if table.limits.draft_tokens:
        _draft(table, rows)
    return rows


def _resume_masked(table: SequenceTable) -> None:
    """A sequence that sat a step out takes its last token again, once its mask is there."""
    late = table.awaiting_masks
    table.awaiting_masks = []
    for sequence in late:
        if sequence.masks and not sequence.masks.done():
            table.awaiting_masks.append(sequence)
        else:
            sequence.planned_length = max(sequence.planned_length, len(sequence.tokens))


def _grow(table: SequenceTable, sequence: Sequence, now: float) -> bool:
    """Gets a block for a sequence's newest token, at the cost of the youngest. Says whether it has one."""
    while sequence.state is State.RUNNING:
        if block := table.pool.reserve(1):
            sequence.blocks += block
            return True
        table.abandon_idle_saves()
        youngest = [each for each in table.in_states(*ADMITTED) if isinstance(each, Generation)][-1]
        # A sequence never throws away its own sample, since it might then do so every time.
        if _blocks_will_come_back(table, now) or (youngest is sequence and sequence.in_flight):
            break
        table.preempt(youngest)
    return False


def _blocks_will_come_back(table: SequenceTable, now: float) -> bool:
    in_steps = any(step.releases for step in table.steps)
    return in_steps or table.reads.will_free_blocks(now) or table.copies.will_free_blocks()


def _spend_budget(ready: list[Sequence], budget: int) -> list[Row]:
    """Goes by arrival, but takes the decodes first, so that no prompt holds up a running stream."""
    rows: list[Row] = []
    for sequence in sorted(ready, key=lambda each: each.planned_length - each.scheduled_tokens > 1):
        start = sequence.scheduled_tokens
        end = sequence.planned_length
        if end - start > budget:
            return [*rows, Row(sequence, start, start + budget, samples=0)] if budget else rows
        rows.append(Row(sequence, start, end, type(sequence) is Generation))
        budget -= end - start
    return rows


def _draft(table: SequenceTable, rows: list[Row]) -> None:
    """Drafts get the tokens and blocks that nothing else wants."""
    limits = table.limits
    budget = limits.max_batch_tokens - sum(row.end - row.start for row in rows)
    for row in rows:
        sequence = row.sequence
        # Masks that were made for a step that the sequence sat out know nothing of new drafts.
        if not isinstance(sequence, Generation) or not row.is_decode or sequence.masks:
            continue
        sequence.drafter = sequence.drafter or Drafter(limits.draft_tokens)
        drafts = sequence.drafter.propose(sequence.tokens, min(budget, sequence.max_length - row.end - 1))
        if (lacking := limits.blocks_for(row.end + len(drafts)) - len(sequence.blocks)) > 0:
            sequence.blocks += table.pool.reserve(lacking) or []
        row.drafts = tuple(drafts[: len(sequence.blocks) * limits.block_size - row.end])
        row.samples += len(row.drafts)
        budget -= len(row.drafts)
    rows.sort(key=lambda row: row.end - row.start + len(row.drafts) > 1)
