"""The record of a connector's loads and saves, and of the blocks that they may still touch."""

from collections.abc import Iterator
from dataclasses import dataclass

from disagg_worker.scheduling.ledger import Ledger
from disagg_worker.scheduling.sequence import Sequence


@dataclass(slots=True)
class Copy:
    id: int
    owner: str
    saving: bool
    hashes: list[bytes]
    blocks: list[int]
    ranks: set[int]
    """Those on which it has yet to end."""
    filled: int
    """The fewest blocks that any rank has loaded."""
    abandoned: bool = False


class Tier:
    def __init__(self, ledger: Ledger, ids: Iterator[int], ranks: int, block_size: int, *, on: bool) -> None:
        self.on = on
        self.pending: dict[int, Copy] = {}
        self.started: list[Copy] = []
        """For the engine to take and act on."""
        self._ledger, self._ids, self._ranks, self._block_size = ledger, ids, ranks, block_size

    def load(self, sequence: Sequence, end: int) -> bool:
        """Asks for the blocks before `end` that the pool did not have. Says whether there are any."""
        first = sequence.saved = sequence.computed // self._block_size
        if wanted := self.on and first < end:
            self._start(sequence, slice(first, end), saving=False)
        return wanted

    def save(self, sequence: Sequence) -> None:
        """The blocks finished since the last call. A save outlives a request that ends well."""
        finished = sequence.computed // self._block_size
        if self.on and finished > sequence.saved:
            self._ledger.hold(self._start(sequence, slice(sequence.saved, finished), saving=True).blocks)
            sequence.saved = finished

    def end(self, copy_id: int, rank: int, filled: int) -> Copy | None:
        """Returns a load that is still wanted, once it has ended on every rank."""
        copy = self.pending[copy_id]
        copy.ranks.remove(rank)
        copy.filled = min(copy.filled, filled)
        if copy.ranks:
            return None
        del self.pending[copy_id]
        if copy.saving:
            self._ledger.release(copy.blocks)
        elif copy.abandoned:
            self._ledger.lift(copy.blocks)
        return None if copy.saving or copy.abandoned else copy

    def abandon(self, owner: str) -> list[int]:
        return self._abandon([copy for copy in self.pending.values() if copy.owner == owner])

    def abandon_saves(self, but_for: dict[str, Sequence]) -> list[int]:
        return self._abandon([c for c in self.pending.values() if c.saving and c.owner not in but_for])

    def _abandon(self, copies: list[Copy]) -> list[int]:
        copies = [copy for copy in copies if not copy.abandoned]
        for copy in copies:
            copy.abandoned = True
            if not copy.saving:
                self._ledger.quarantine(copy.blocks)
        return [copy.id for copy in copies]

    def _start(self, sequence: Sequence, part: slice, *, saving: bool) -> Copy:
        hashes, blocks = sequence.block_hashes(self._block_size)[part], sequence.blocks[part]
        copy = Copy(
            next(self._ids), sequence.id, saving, hashes, blocks, set(range(self._ranks)), len(blocks)
        )
        self.pending[copy.id] = copy
        self.started.append(copy)
        return copy
