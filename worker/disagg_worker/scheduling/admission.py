"""From WAITING to a slot and blocks, and the deadlines of those that get none."""

from disagg_core.deadline import ProgressDeadline
from disagg_core.errors import Code
from disagg_core.wire import Subscribe
from disagg_worker.scheduling.sequence import ADMITTED, Generation, Prefill, Sequence, State
from disagg_worker.scheduling.table import SequenceTable


class Admission:
    def __init__(self, table: SequenceTable) -> None:
        self.full = False
        """Whether a sequence waits because there is no room for it."""
        self._table = table
        self._starved = ProgressDeadline(table.limits.stall_timeout)

    def admit(self, now: float) -> None:
        self.full = self._table.waiting > 0 and not self._admit_in_order(now)
        if self.full:
            self._table.abandon_idle_saves()
            self._expire(now)
        else:
            self._starved.stop()

    def loaded(self, sequence: Sequence, blocks: int, now: float) -> None:
        """A connector has filled this many blocks. The rest is read from CTX, or computed."""
        table = self._table
        tokens = blocks * table.limits.block_size
        sequence.computed_tokens += tokens
        sequence.saved_blocks += blocks
        table.counters.loaded_tokens += tokens
        table.publish(sequence)
        self._begin(sequence, now)

    def _admit_in_order(self, now: float) -> bool:
        """Says whether all had room. Nobody passes one that has none, or short prompts would starve it."""
        table = self._table
        size = table.limits.block_size
        # A block is kept free for each sequence that will grow, so that a newcomer forces nobody out.
        headroom = sum(each.may_outgrow(len(each.blocks) * size) for each in table.in_states(*ADMITTED))
        for sequence in table.in_states(State.WAITING):
            if sequence.awaited_hash in table.pending_prefixes:
                continue
            if not table.slots.free:
                return False
            hashes = sequence.block_hashes(size)[: sequence.reusable_tokens // size]
            prefix = table.pool.find(hashes)
            if not table.hooks.holds_steps:  # or else the producer might never run
                sequence.awaited_hash = table.pending_prefixes.worth_awaiting(hashes[len(prefix) :])
                if sequence.awaited_hash:
                    continue
            count = table.limits.blocks_for(len(sequence.tokens))
            headroom += sequence.may_outgrow(count * size)
            blocks = table.pool.reserve(count, prefix, spare=headroom if table.admitted else 0)
            if blocks is None:
                return False
            self._occupy(sequence, blocks, len(prefix), now)
        return True

    def _occupy(self, sequence: Sequence, blocks: list[int], cached_blocks: int, now: float) -> None:
        table = self._table
        sequence.blocks = blocks
        sequence.published_blocks = cached_blocks
        sequence.deadline = None
        sequence.computed_tokens = cached_blocks * table.limits.block_size
        table.slots.occupy(sequence)
        table.pending_prefixes.add(sequence)
        if sequence.prefilled:
            table.counters.prompt_tokens += len(sequence.tokens)
            table.counters.cached_tokens += sequence.computed_tokens
            sequence.prefilled.queue += sequence.lap(now)
        if load := table.copies.load(sequence):
            sequence.state = State.LOADING
            table.output.copies.append(load)
        else:
            self._begin(sequence, now)

    def _begin(self, sequence: Sequence, now: float) -> None:
        """A sequence that has its blocks, and all that this worker has cached, waits for CTX or runs."""
        table = self._table
        if sequence.prefilled:
            sequence.prefilled.cached_tokens = sequence.computed_tokens
        table.hooks.on_admission(sequence)
        if isinstance(sequence, Generation):
            lacking = len(sequence.tokens) - sequence.computed_tokens
            if sequence.source and lacking > max(1, sequence.local_tokens):
                sequence.state = State.RECEIVING
                sequence.offered_blocks = sequence.computed_tokens // table.limits.block_size
                table.tell(sequence.id, Subscribe(sequence.id, sequence.offered_blocks))
                return
            sequence.source = None
        table.run(sequence)
        if isinstance(sequence, Prefill):
            table.offer(sequence, now)

    def _expire(self, now: float) -> None:
        table = self._table
        waiting = table.in_states(State.WAITING)
        # With nothing admitted, only quarantined blocks can keep the queue from moving.
        if table.admitted:
            self._starved.stop()
        elif not self._starved.expired(now):
            self._starved.start(now)
        elif peers := ", ".join(entry.peer for entry in table.reads.quarantine(now)):
            problem = f"the KV blocks that this request needs wait on unfinished reads from {peers}."
            table.fail(waiting[0].id, Code.TRANSFER_FAILED, problem)
        for sequence in waiting:
            if sequence.deadline is not None and now >= sequence.deadline:
                problem = (
                    "no room came free for the request within spec.router.queueTimeoutSeconds. "
                    "Raise that, spec.gen.kvCache.maxTokens or spec.gen.replicas."
                )
                table.fail(sequence.id, Code.OVERLOADED, problem)
