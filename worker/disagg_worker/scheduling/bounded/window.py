"""A sliding window's blocks: a run of the sequence's table, which moves on as the sequence does.

While a prefill has blocks to go, each one that falls behind is exchanged for a fresh one. That cannot fail,
because until then nobody else can hold it: it is published only as it leaves.
"""

from disagg_worker.scheduling.bounded.holding import MOST_CHECKPOINTS, Holding


class Window(Holding):
    @property
    def blocks(self) -> list[int]:
        return self._run

    def fresh_blocks(self) -> int:
        limits = self._limits
        peak = self._behind + 1
        if not self.receives:
            peak += limits.blocks_in_flight
            if limits.connector:  # a block that is being saved may find no other in exchange
                peak += self._behind * MOST_CHECKPOINTS
        return min(peak, limits.blocks_for(len(self._sequence.tokens)) - self.resumed)

    def occupy(self, cached: list[int], fresh: list[int]) -> None:
        self._run = cached + fresh
        self._first = self.resumed - len(cached)
        self._published = self.resumed
        self._mapped = 0  # the runner's table has the indices before this one
        self._kept = {self.resumed}  # the checkpoints so far, whose windows are the last to be evicted

    def count_at(self, tokens: int) -> int:
        return self._limits.blocks_for(tokens) - self._first_at(tokens)

    def targets(self, tokens: int) -> list[int]:
        lacking = min(self.count_at(tokens), self._limits.blocks_for(tokens) - self.resumed)
        return self._run[self.resumed - self._first :][:lacking]

    def start(self) -> None:
        first = self._first_at(self._sequence.computed_tokens)
        if first > self.resumed:
            cached = self.resumed - self._first
            self._pool.release(self._run[:cached])
            del self._run[:cached]
            self._first = self._published = first
            self.trim()
        self._kept.add(self._sequence.computed_tokens // self._limits.block_size)
        self._skip_passed_checkpoints()

    def map_row(self, end_token: int, samples: bool) -> list[tuple[int, int]]:
        first = max(self._first, self._mapped)
        self._mapped = self._end
        return list(enumerate(self._run[first - self._first :], first))

    def advance(self) -> None:
        sequence = self._sequence
        first = self._first_at(sequence.computed_tokens)
        has_all = self._end == len(sequence.blocks)
        self._publish(sequence.computed_tokens // self._limits.block_size if has_all else first)
        for index in range(self._first, first):
            is_kept = any(0 < position - index <= self._behind for position in self._kept)
            self._pool.release([self._run.pop(0)], evict_first=not is_kept)
            self._first += 1
            if self._end < len(sequence.blocks):
                self.extend(1)

    def newest(self) -> list[int]:
        return self._run[self._first_at(self._sequence.computed_tokens) - self._first :]

    def extend(self, count: int) -> bool:
        blocks = self._pool.reserve(count)
        self._run += blocks or []
        return blocks is not None

    def trim(self) -> None:
        needed = len(self._sequence.blocks) - self._first
        self._pool.release(self._run[needed:])
        del self._run[needed:]
        self._mapped = min(self._mapped, self._end)

    @property
    def _behind(self) -> int:
        return self._limits.blocks_behind

    @property
    def _end(self) -> int:
        return self._first + len(self._run)

    def _first_at(self, tokens: int) -> int:
        return max(0, tokens // self._limits.block_size - self._behind)

    def _blocks_at(self, checkpoint: int) -> list[int]:
        self._kept.add(checkpoint)
        return self._run[max(0, checkpoint - self._behind) - self._first : checkpoint - self._first]

    def _publish(self, end: int) -> None:
        if self._limits.prefix_caching and end > self._published:
            hashes = self._sequence.block_hashes(self._limits.block_size)
            for index in range(self._published, end):
                self._pool.publish(self._run[index - self._first], hashes[index])
            self._published = end
