"""The bounded group's pool, and each admitted sequence's holding in it."""

from disagg_worker.scheduling.block_pool import BlockPool
from disagg_worker.scheduling.bounded.holding import MOST_CHECKPOINTS, Holding
from disagg_worker.scheduling.bounded.state import RecurrentState
from disagg_worker.scheduling.bounded.window import Window
from disagg_worker.scheduling.limits import Limits
from disagg_worker.scheduling.sequence import Generation, Sequence
from disagg_worker.scheduling.step import Step


class BoundedGroup:
    def __init__(self, limits: Limits) -> None:
        self.pool = BlockPool(limits.bounded_blocks)
        self.holdings: dict[Sequence, Holding] = {}
        self._limits = limits
        self._kind = Window if limits.window else RecurrentState

    def resumable(self, hashes: list[bytes]) -> int:
        """Returns the length of the longest start of these blocks, after which a sequence can go on."""
        behind = self._limits.blocks_behind
        longest = unbroken = 0
        for length, block_hash in enumerate(hashes, 1):
            unbroken = unbroken + 1 if block_hash in self.pool else 0
            if unbroken >= min(behind, length):
                longest = length
        return longest

    def reserve(self, sequence: Sequence, *, resumed: int, shared: int, receives: bool, growing: int) -> bool:
        """Says whether there was room. A window leaves a block for each sequence that is `growing`."""
        limits = self._limits
        holding = self._kind(sequence, self.pool, limits, resumed=resumed, shared=shared, receives=receives)
        cached = self.pool.find(sequence.hashes[max(0, resumed - limits.blocks_behind) : resumed])
        blocks = self.pool.reserve(
            len(cached) + holding.fresh_blocks(), cached, growing if limits.window else 0
        )
        if blocks is None:
            return False
        holding.occupy(cached, blocks[len(cached) :])
        self.holdings[sequence] = holding
        return True

    def need(self, sequence: Generation, receives: bool) -> int:
        """Returns the most blocks that a generation holds, if nothing of it is cached."""
        limits = self._limits
        holding = self._kind(sequence, self.pool, limits, resumed=0, shared=0, receives=receives)
        decoding = (
            min(limits.blocks_behind + 2, limits.blocks_for(sequence.max_length)) if limits.window else 0
        )
        return max(holding.fresh_blocks(), decoding)

    def map_rows(self, step: Step) -> list[int]:
        """Returns this group's part of the plan's `new_blocks`, end to end."""
        lines = list[int]()
        for sequence, end, samples in zip(
            step.sequences, step.ends.tolist(), step.samples.tolist(), strict=True
        ):
            for index, block in self.holdings[sequence].map_row(end, samples > 0):
                lines += sequence.slot, index, block
        return lines


def least_blocks(limits: Limits) -> int:
    """Returns how many blocks the pool must have, so that any one sequence can be admitted and finish."""
    behind = limits.blocks_behind
    if not limits.window:
        return behind + 2 + MOST_CHECKPOINTS
    saved = MOST_CHECKPOINTS * behind if limits.connector else 0
    peak = 2 * behind + 2 + limits.blocks_in_flight + saved
    return min(peak, limits.blocks, limits.blocks_for(limits.max_length))


def ample_blocks(limits: Limits) -> int:
    """Returns enough for every slot's sequence to decode, and for as many checkpoints in the cache."""
    if not limits.window:
        return least_blocks(limits) + 2 * limits.slots
    return min(limits.blocks, least_blocks(limits) + 2 * limits.slots * (limits.blocks_behind + 2))
