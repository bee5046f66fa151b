"""GEN's record of the reads in flight, and of the blocks that they may still write."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from disagg_core.deadline import ProgressDeadline
from disagg_core.wire import Peer
from disagg_core.worker_status import Quarantine
from disagg_worker.scheduling.ledger import Ledger


@dataclass(slots=True)
class Read:
    id: int
    peer: Peer
    remote: list[int]
    local: list[int]
    owner: str | None
    """The sequence that waits for it, or None once it is abandoned."""
    ranks: set[int]
    """Those on which it has yet to end."""


class Reads:
    def __init__(
        self, ledger: Ledger, ids: Iterator[int], ranks: int, blocks_per_read: int, timeout: float
    ) -> None:
        self.silent_ranks: set[int] = set()
        """Of this worker. What they hold up is no peer's fault."""
        self._ranks = ranks
        self._ledger = ledger
        self._blocks_per_read = blocks_per_read
        self._timeout = timeout
        self._ids = ids
        self._pending: dict[int, Read] = {}
        self._by_owner: dict[str, set[int]] = {}
        # Reads from one peer queue behind each other, so the end of any is progress for all.
        self._clocks: dict[str, ProgressDeadline] = {}
        self._per_peer: Counter[str] = Counter()

    def __len__(self) -> int:
        return len(self._pending)

    def start(self, owner: str, peer: Peer, remote: list[int], local: list[int], now: float) -> list[Read]:
        """Cuts a transfer into reads short enough that a slow link still shows progress."""
        reads = []
        for first in range(0, len(local), self._blocks_per_read):
            part = slice(first, first + self._blocks_per_read)
            read = Read(next(self._ids), peer, remote[part], local[part], owner, set(range(self._ranks)))
            self._pending[read.id] = read
            self._by_owner.setdefault(owner, set()).add(read.id)
            self._per_peer[peer.incarnation] += 1
            self._clocks.setdefault(peer.incarnation, ProgressDeadline(self._timeout, now))
            reads.append(read)
        return reads

    def end(self, read_id: int, rank: int, now: float) -> Read:
        """One rank's transport says that this read will write no more there."""
        read = self._pending[read_id]
        peer = read.peer.incarnation
        self._clocks[peer].progress(now)
        read.ranks.remove(rank)
        if read.ranks:
            return read
        del self._pending[read_id]
        self._per_peer[peer] -= 1
        if not self._per_peer[peer]:
            del self._per_peer[peer], self._clocks[peer]
        if read.owner is None:
            self._ledger.lift(read.local)
        else:
            self._by_owner[read.owner].remove(read_id)
            if not self._by_owner[read.owner]:
                del self._by_owner[read.owner]
        return read

    def pending_for(self, owner: str) -> bool:
        return owner in self._by_owner

    def oldest_peer(self) -> Peer | None:
        return next((read.peer for read in self._pending.values()), None)

    def rank_behind(self) -> int:
        """The one with the most reads in flight."""
        counts = Counter(rank for read in self._pending.values() for rank in read.ranks)
        return max(range(self._ranks), key=lambda rank: (rank in self.silent_ranks, counts[rank]))

    def abandon(self, owner: str) -> list[int]:
        abandoned = sorted(self._by_owner.pop(owner, ()))
        for read_id in abandoned:
            read = self._pending[read_id]
            read.owner = None
            # Releasing a NIXL handle does not stop the read, so these blocks may still be written.
            self._ledger.quarantine(read.local)
        return abandoned

    def stuck(self, now: float) -> dict[str, Peer]:
        """The sequences whose peer has finished no read within the timeout."""
        silent = {peer for peer, clock in self._clocks.items() if clock.expired(now)}
        if not silent:
            return {}
        return {r.owner: r.peer for r in self._pending.values() if r.owner and r.peer.incarnation in silent}

    def quarantine(self, now: float) -> list[Quarantine]:
        blocks: Counter[tuple[str, str]] = Counter()
        for read in self._pending.values():
            if read.owner is None and not read.ranks <= self.silent_ranks:
                blocks[read.peer.name, read.peer.incarnation] += len(read.local)
        return [
            Quarantine(peer=name, incarnation=peer, blocks=n, silent_seconds=self._clocks[peer].silence(now))
            for (name, peer), n in blocks.items()
        ]
