"""GEN's record of the reads in flight, and of the blocks that they may still write."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from disagg_core.deadline import ProgressDeadline
from disagg_core.wire import Peer, Pool
from disagg_core.worker_status import Quarantine
from disagg_worker.plan import MAIN
from disagg_worker.scheduling.block_pool import BlockPool
from disagg_worker.scheduling.limits import Limits


class Blocks(NamedTuple):
    """Each of CTX's blocks is read into the one at the same index here."""

    remote: list[int]
    local: list[int]


@dataclass(slots=True)
class Read:
    id: int
    group: int
    peer: Peer
    pools: list[Pool]
    remote: list[int]
    local: list[int]
    owner: str | None
    """The sequence that waits for it, or None once it is abandoned."""
    ranks: set[int]
    """The ranks on which it has yet to end."""
    deadline: ProgressDeadline
    """It runs from the posting. The end of an older read from that peer restarts it, since reads queue."""


class Reads:
    def __init__(self, block_pools: list[BlockPool], ids: Iterator[int], limits: Limits) -> None:
        self.silent_ranks: set[int] = set()
        """These ranks of this worker have fallen silent. What they hold up is no peer's fault."""
        self._block_pools = block_pools
        self._ids = ids
        self._limits = limits
        self._pending: dict[int, Read] = {}  # oldest first
        self._by_owner: dict[str, set[int]] = {}

    def __len__(self) -> int:
        return len(self._pending)

    def start(
        self, owner: str, group: int, peer: Peer, pools: list[Pool], blocks: Blocks, now: float
    ) -> list[Read]:
        """Cuts a transfer into reads short enough that a slow link still shows progress."""
        limits = self._limits
        remote, local = blocks
        longest = limits.blocks_per_read if group == MAIN else limits.bounded_blocks_per_read
        reads = []
        for first in range(0, len(local), longest):
            part = slice(first, first + longest)
            deadline = ProgressDeadline(limits.peer_timeout, now)
            ranks = set(range(limits.ranks))
            read = Read(
                next(self._ids), group, peer, pools, remote[part], local[part], owner, ranks, deadline
            )
            self._pending[read.id] = read
            self._by_owner.setdefault(owner, set()).add(read.id)
            reads.append(read)
        return reads

    def end(self, read_id: int, rank: int, now: float) -> Read:
        """One rank's transport says that this read will write no more there."""
        read = self._pending[read_id]
        for other in self._pending.values():
            if other.id >= read_id and other.peer.incarnation == read.peer.incarnation:
                other.deadline.progress(now)
        read.ranks.remove(rank)
        if read.ranks:
            return read
        del self._pending[read_id]
        if read.owner is None:
            self._block_pools[read.group].lift(read.local)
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
        """Returns the rank with the most reads in flight."""
        counts = Counter(rank for read in self._pending.values() for rank in read.ranks)
        return max(range(self._limits.ranks), key=lambda rank: (rank in self.silent_ranks, counts[rank]))

    def abandon(self, owner: str) -> list[int]:
        abandoned = sorted(self._by_owner.pop(owner, ()))
        for read_id in abandoned:
            read = self._pending[read_id]
            read.owner = None
            # Releasing a NIXL handle does not stop the read, so these blocks may still be written.
            self._block_pools[read.group].quarantine(read.local)
        return abandoned

    def overdue(self, now: float) -> dict[str, Peer]:
        """Returns the sequences that have a read past its deadline, each with the peer that it reads from."""
        return {r.owner: r.peer for r in self._pending.values() if r.owner and r.deadline.expired(now)}

    def will_free_blocks(self, now: float) -> bool:
        """Says whether an abandoned read can still be expected to end."""
        return any(read.owner is None and not read.deadline.expired(now) for read in self._pending.values())

    def quarantine(self, now: float) -> list[Quarantine]:
        by_peer: dict[str, Quarantine] = {}
        for read in self._pending.values():
            if read.owner is None and not read.ranks <= self.silent_ranks:
                peer = read.peer
                # A peer's oldest read is also the one that has been silent for longest.
                silence = read.deadline.silence(now)
                first = Quarantine(
                    peer=peer.name, incarnation=peer.incarnation, blocks=0, silent_seconds=silence
                )
                by_peer.setdefault(peer.incarnation, first).blocks += len(read.local)
        return list(by_peer.values())
