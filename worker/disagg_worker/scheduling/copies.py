"""The record of a connector's loads and saves, and of the blocks that they may still touch."""

from collections.abc import Container, Iterator
from dataclasses import dataclass

from disagg_worker.scheduling.block_pool import BlockPool
from disagg_worker.scheduling.limits import Limits
from disagg_worker.scheduling.sequence import Sequence


@dataclass(slots=True)
class Copy:
    id: int
    owner: str
    saving: bool
    hashes: list[bytes]
    blocks: list[int]
    ranks: set[int]
    """The ranks on which it has yet to end."""
    filled: int
    """The fewest blocks that any rank has loaded."""
    abandoned: bool = False


class Copies:
    def __init__(self, pool: BlockPool, ids: Iterator[int], limits: Limits) -> None:
        self.on = limits.connector
        self.pending: dict[int, Copy] = {}
        self._pool = pool
        self._ids = ids
        self._limits = limits

    def load(self, sequence: Sequence) -> Copy | None:
        """Starts to load the reusable blocks that the pool did not have, if there are any."""
        first = sequence.computed_tokens // self._limits.block_size
        end = sequence.reusable_tokens // self._limits.block_size
        sequence.saved_blocks = first
        return self._start(sequence, slice(first, end), saving=False) if self.on and first < end else None

    def save(self, sequence: Sequence) -> Copy | None:
        """Starts to save the newly finished blocks. A save outlives a request that ends well."""
        finished = sequence.computed_tokens // self._limits.block_size
        if not self.on or finished <= sequence.saved_blocks:
            return None
        copy = self._start(sequence, slice(sequence.saved_blocks, finished), saving=True)
        self._pool.hold(copy.blocks)
        sequence.saved_blocks = finished
        return copy

    def end(self, copy_id: int, rank: int, filled: int) -> Copy | None:
        """Returns a load that is still wanted, once it has ended on every rank."""
        copy = self.pending[copy_id]
        copy.ranks.remove(rank)
        copy.filled = min(copy.filled, filled)
        if copy.ranks:
            return None
        del self.pending[copy_id]
        if copy.saving:
            self._pool.release(copy.blocks)
        elif copy.abandoned:
            self._pool.lift(copy.blocks)
        return None if copy.saving or copy.abandoned else copy

    def will_free_blocks(self) -> bool:
        """Says whether an abandoned copy has yet to end, as it soon will whatever its connector does."""
        return any(copy.abandoned for copy in self.pending.values())

    def abandon(self, owner: str) -> list[int]:
        return self._abandon([copy for copy in self.pending.values() if copy.owner == owner])

    def abandon_saves(self, but_for: Container[str]) -> list[int]:
        return self._abandon([c for c in self.pending.values() if c.saving and c.owner not in but_for])

    def _abandon(self, copies: list[Copy]) -> list[int]:
        copies = [copy for copy in copies if not copy.abandoned]
        for copy in copies:
            copy.abandoned = True
            if not copy.saving:
                self._pool.quarantine(copy.blocks)
        return [copy.id for copy in copies]

    def _start(self, sequence: Sequence, part: slice, *, saving: bool) -> Copy:
        hashes = sequence.block_hashes(self._limits.block_size)[part]
        blocks = sequence.blocks[part]
        ranks = set(range(self._limits.ranks))
        copy = Copy(next(self._ids), sequence.id, saving, hashes, blocks, ranks, filled=len(blocks))
        self.pending[copy.id] = copy
        return copy
