"""Recurrent state's blocks, each of which is the whole state at one position.

A row reads one block and writes another, or the same. So a snapshot takes no copy: a row is cut at the
checkpoint, and the next one writes elsewhere. A row that may have to be run again, because its grammar's
mask may come late, never writes the block that it reads.
"""

from disagg_worker.scheduling.bounded.holding import Holding
from disagg_worker.scheduling.sequence import Generation


class RecurrentState(Holding):
    @property
    def blocks(self) -> list[int]:
        return [*self._snapshots.values(), *self._writable]

    def fresh_blocks(self) -> int:
        may_load = self._limits.connector and bool(self._checkpoints)
        return self._live_blocks + len(self._checkpoints) + may_load

    def occupy(self, cached: list[int], fresh: list[int]) -> None:
        self._snapshots = {self.resumed: cached[0]} if cached else {}
        self._writable = fresh
        self._source = self._target = (cached + fresh)[0]  # of the last row that was planned
        self._is_mapped = False

    def count_at(self, tokens: int) -> int:
        return 1

    def targets(self, tokens: int) -> list[int]:
        return self._writable[:1]

    def start(self) -> None:
        position = self._sequence.computed_tokens // self._limits.block_size
        if self._sequence.computed_tokens > self.resumed * self._limits.block_size:
            self._target = self._writable[0]
            if self._checkpoints:  # then a connector has filled it, and not a CTX
                self._snapshots[position] = self._writable.pop(0)
        self._skip_passed_checkpoints()
        needed = self._live_blocks + len(self._checkpoints)
        self._pool.release(self._writable[needed:])
        del self._writable[needed:]

    def row_limit(self, start_token: int) -> int:
        ahead = [position * self._limits.block_size - start_token for position in self._checkpoints]
        return min((tokens for tokens in ahead if tokens > 0), default=self._limits.longest_row)

    def map_row(self, end_token: int, samples: bool) -> list[tuple[int, int]]:
        before = self._source, self._target
        if samples and self._target == self._writable[0]:
            self._writable.reverse()  # by now there are two with a grammar, and otherwise one
        self._source = self._target
        self._target = self._writable[0]
        position, rest = divmod(end_token, self._limits.block_size)
        if not rest and position in self._checkpoints:
            self._snapshots[position] = self._writable.pop(0)
        if self._is_mapped and before == (self._source, self._target):
            return []
        self._is_mapped = True
        return [(0, self._source), (1, self._target)]

    def sit_out(self, start_token: int, end_token: int) -> int:
        self._target = self._source
        self._is_mapped = False
        return start_token

    def advance(self) -> None:
        sequence = self._sequence
        size = self._limits.block_size
        for position, block in list(self._snapshots.items()):
            if self._limits.prefix_caching and position * size <= sequence.computed_tokens:
                self._pool.publish(block, sequence.block_hashes(size)[position - 1])
            if position * size < sequence.computed_tokens:
                self._pool.release([self._snapshots.pop(position)])

    def newest(self) -> list[int]:
        return [self._target]

    @property
    def _live_blocks(self) -> int:
        return 2 if isinstance(self._sequence, Generation) and self._sequence.matcher else 1

    def _blocks_at(self, checkpoint: int) -> list[int]:
        return [self._snapshots[checkpoint]]
