"""Taking a finished step's KV and tokens into its sequences."""

from disagg_core.errors import Code
from disagg_core.wire import Scores, Token
from disagg_worker.plan import Logprobs, StepResult
from disagg_worker.scheduling.sequence import Generation, Prefill
from disagg_worker.scheduling.step import Step
from disagg_worker.scheduling.table import SequenceTable


class Landing:
    def __init__(self, table: SequenceTable, result: StepResult, now: float) -> None:
        self._table = table
        self._result = result
        self._now = now

    def land(self, step: Step) -> None:
        table = self._table
        size = table.limits.block_size
        next_sample = next_score = 0
        for row in step.rows:
            sequence = row.sequence
            if sequence not in step.dropped:
                sits_out = sequence in step.unmasked
                sequence.computed_tokens = row.end - 1 if sits_out else row.end
                if sequence.computed_tokens // size > sequence.published_blocks:
                    table.publish(sequence)
                if type(sequence) is Generation:
                    if row.scored:
                        self._report_scores(sequence, range(next_score, next_score + row.scored))
                    if sits_out:
                        self._sit_out(sequence)
                    elif row.drafts:
                        self._verify_drafts(sequence, row.drafts, next_sample)
                    elif row.samples:
                        self._append(sequence, next_sample)
                elif isinstance(sequence, Prefill):
                    table.offer(sequence, self._now)
            next_sample += row.samples
            next_score += row.scored
        for blocks in step.releases:
            table.pool.release(blocks)

    def _append(self, sequence: Generation, sample: int) -> bool:
        """Takes one sample of the step, and says whether the sequence goes on."""
        table = self._table
        token = Token(self._result.tokens[sample])
        if matcher := sequence.matcher:
            sequence.masks = None
            if token.id >= 0 and matcher.accept(token.id):
                token.finish = "stop"
            if matcher.error:
                table.fail(sequence.id, Code.GRAMMAR_FAILED, f"the grammar failed: {matcher.error}")
                return False
        if token.id < 0:
            problem = "the model's logits for this request are not finite. Try a wider spec.model.dtype."
            table.fail(sequence.id, Code.GEN_FAILED, problem)
            return False
        if sequence.prefilled:
            table.tell(sequence.id, sequence.end_prefill(self._now))
        if self._result.logprobs:
            _add_logprobs(token, self._result.logprobs, sample, sequence.sampling.logprobs)
        sequence.tokens.append(token.id)
        if token.id in sequence.stop_tokens:
            token.finish = "stop"
        elif len(sequence.tokens) == sequence.max_length:
            token.finish = token.finish or "length"
        table.output.events.append((sequence.id, token))
        if token.finish:
            table.remove(sequence.id, finished=True)
        return not token.finish

    def _verify_drafts(self, sequence: Generation, drafts: tuple[int, ...], first: int) -> None:
        """A sample counts if every draft before it was sampled too. The KV of the others is written over."""
        accepted = 0
        while self._append(sequence, first + accepted):
            if accepted == len(drafts) or drafts[accepted] != self._result.tokens[first + accepted]:
                sequence.resume_from(sequence.computed_tokens)
                self._return_draft_blocks(sequence)
                break
            accepted += 1
            sequence.computed_tokens += 1
            self._table.publish(sequence)
        assert sequence.drafter
        sequence.drafter.learn(len(drafts), accepted)
        self._table.counters.draft_tokens += len(drafts)
        self._table.counters.accepted_draft_tokens += accepted

    def _sit_out(self, sequence: Generation) -> None:
        sequence.scheduled_tokens = sequence.computed_tokens
        sequence.planned_length = sequence.computed_tokens
        self._table.awaiting_masks.append(sequence)
        self._return_draft_blocks(sequence)

    def _return_draft_blocks(self, sequence: Generation) -> None:
        needed = self._table.limits.blocks_for(len(sequence.tokens))
        self._table.pool.release(sequence.blocks[needed:])
        del sequence.blocks[needed:]
        sequence.mapped_blocks = len(sequence.blocks)

    def _report_scores(self, sequence: Generation, lines: range) -> None:
        scores = self._result.scores
        assert scores
        tokens = [Token(scores.ids[line][0]) for line in lines]
        for token, line in zip(tokens, lines, strict=True):
            _add_logprobs(token, scores, line, sequence.sampling.logprobs)
        sequence.unscored -= len(tokens)
        self._table.tell(sequence.id, Scores(tokens))


def _add_logprobs(token: Token, logprobs: Logprobs, line: int, alternatives: int | None) -> None:
    """A step has logprobs for all its samples if any request asks. Each gets only what it asked for."""
    if alternatives is not None:
        token.logprob = logprobs.values[line][0]
        token.top = list(zip(logprobs.ids[line], logprobs.values[line], strict=True))[1 : 1 + alternatives]
