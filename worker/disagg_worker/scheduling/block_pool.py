"""The one record of what each KV block is used for."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from disagg_core.worker_status import Blocks


class BlockPool:
    """A block is free, cached (unheld, but findable by its hash) or held.

    Only finished blocks are published or saved, and only those gain a second holder, so a block that is
    being written has exactly one.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        # Handed out in rising order, so that a prompt's blocks tend to be one run in memory.
        self._free = list(reversed(range(total)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._holders = [0] * total
        self._leases: dict[int, int] = {}
        self._quarantined: set[int] = set()
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached)

    def __contains__(self, block_hash: bytes) -> bool:
        return block_hash in self._by_hash

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """Returns the blocks of the longest published prefix."""
        blocks = []
        for block_hash in hashes:
            if (block := self._by_hash.get(block_hash)) is None:
                break
            blocks.append(block)
        return blocks

    def has_room(self, count: int, prefix: Sequence[int], spare: int) -> bool:
        revived = sum(block in self._cached for block in prefix)
        return count - len(prefix) <= self.available - revived - spare

    def reserve(self, count: int, prefix: Sequence[int] = (), spare: int = 0) -> list[int] | None:
        """Returns `count` blocks that start with a prefix just found, if that leaves at least `spare`."""
        if not self.has_room(count, prefix, spare):
            return None
        for block in prefix:
            self._cached.pop(block, None)
        blocks = [*prefix, *(self._take() for _ in range(count - len(prefix)))]
        self.hold(blocks)
        return blocks

    def hold(self, blocks: Sequence[int]) -> None:
        """Keeps the blocks until one more `release`."""
        for block in blocks:
            self._holders[block] += 1

    def publish(self, block: int, block_hash: bytes) -> None:
        if block_hash not in self._by_hash:
            self._by_hash[block_hash] = block
            self._hashes[block] = block_hash

    def release(self, blocks: Sequence[int], *, evict_first: bool = False) -> None:
        # Last block first, so that a prefix is evicted from its end.
        for block in reversed(blocks):
            assert self._holders[block] > 0, f"block {block} came back twice"
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._hashes:
                self._cached[block] = None
                self._cached.move_to_end(block, last=not evict_first)
            else:
                self._free.append(block)

    def lease(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._leases[block] = self._leases.get(block, 0) + 1

    def end_lease(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if remaining := self._leases.pop(block) - 1:
                self._leases[block] = remaining

    def quarantine(self, blocks: Sequence[int]) -> None:
        """Keeps held blocks out of use, whatever their holder does, until `lift`."""
        self._quarantined.update(blocks)
        self.hold(blocks)

    def lift(self, blocks: Sequence[int]) -> None:
        self._quarantined.difference_update(blocks)
        self.release(blocks)

    def counts(self) -> Blocks:
        leased, quarantined = len(self._leases), len(self._quarantined)
        return Blocks(
            total=self.total,
            free=len(self._free),
            cached=len(self._cached),
            active=self.total - self.available - leased - quarantined,
            leased=leased,
            quarantined=quarantined,
        )

    def _take(self) -> int:
        if self._free:
            return self._free.pop()
        block, _ = self._cached.popitem(last=False)
        del self._by_hash[self._hashes.pop(block)]
        return block
