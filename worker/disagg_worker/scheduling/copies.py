"""The record of a connector's loads and saves, and of the blocks that they may still touch."""

from collections.abc import Container, Iterator
from dataclasses import dataclass

from disagg_worker.plan import BOUNDED, MAIN
from disagg_worker.scheduling.block_pool import BlockPool
from disagg_worker.scheduling.bounded.holding import Checkpoint
from disagg_worker.scheduling.limits import Limits
from disagg_worker.scheduling.sequence import Sequence


@dataclass(slots=True)
class Copy:
    id: int
    owner: str
    group: int
    saving: bool
    hashes: list[bytes]
    blocks: list[int]
    ranks: set[int]
    """The ranks on which it has yet to end."""
    filled: int
    """The fewest blocks that any rank has loaded."""
    abandoned: bool = False


class Copies:
    def __init__(self, pools: list[BlockPool], ids: Iterator[int], limits: Limits) -> None:
        self.on = limits.connector
        self.pending: dict[int, Copy] = {}
        self._pools = pools
        self._ids = ids
        self._limits = limits

    def load(self, sequence: Sequence, end: int) -> Copy | None:
        """Starts to load the main blocks before `end` that the pool did not have, if there are any."""
        first = sequence.computed_tokens // self._limits.block_size
        sequence.saved_blocks = first
        return (
            self._start_main(sequence, slice(first, end), saving=False) if self.on and first < end else None
        )

    def save(self, sequence: Sequence, end: int) -> Copy | None:
        """Starts to save the new main blocks before `end`. A save outlives a request that ends well."""
        if not self.on or end <= sequence.saved_blocks:
            return None
        copy = self._start_main(sequence, slice(sequence.saved_blocks, end), saving=True)
        sequence.saved_blocks = end
        return copy

    def start_bounded(self, sequence: Sequence, checkpoint: Checkpoint, *, saving: bool) -> Copy:
        return self._start(sequence, BOUNDED, *checkpoint, saving=saving)

    def end(self, copy_id: int, rank: int, filled: int) -> Copy | None:
        """Returns a load that is still wanted, once it has ended on every rank."""
        copy = self.pending[copy_id]
        copy.ranks.remove(rank)
        copy.filled = min(copy.filled, filled)
        if copy.ranks:
            return None
        del self.pending[copy_id]
        if copy.saving:
            self._pools[copy.group].release(copy.blocks)
        elif copy.abandoned:
            self._pools[copy.group].lift(copy.blocks)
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
                self._pools[copy.group].quarantine(copy.blocks)
        return [copy.id for copy in copies]

    def _start_main(self, sequence: Sequence, part: slice, *, saving: bool) -> Copy:
        hashes = sequence.block_hashes(self._limits.block_size)[part]
        return self._start(sequence, MAIN, hashes, sequence.blocks[part], saving=saving)

    def _start(
        self, sequence: Sequence, group: int, hashes: list[bytes], blocks: list[int], *, saving: bool
    ) -> Copy:
        if saving:
            self._pools[group].hold(blocks)
        ranks = set(range(self._limits.ranks))
        copy = Copy(next(self._ids), sequence.id, group, saving, hashes, blocks, ranks, filled=len(blocks))
        self.pending[copy.id] = copy
        return copy
