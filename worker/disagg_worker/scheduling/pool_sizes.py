"""Dividing a rank's spare memory between the pools of its KV groups."""

import bisect
import dataclasses
from typing import NamedTuple

from disagg_core.errors import Reason, WorkerError
from disagg_worker.scheduling.bounded.group import ample_blocks, least_blocks
from disagg_worker.scheduling.limits import Limits

_CPU_POOL_BYTES = 2 * 2**30  # a laptop has other uses for its memory
_MOST_BLOCKS = 2**31


class Memory(NamedTuple):
    spare_bytes: int
    device: str
    is_gpu: bool


def pool_sizes(
    limits: Limits, block_bytes: list[int], memory: Memory, asked: int | None, role: str
) -> list[int]:
    """Returns each group's number of blocks. `asked` is the spec's `maxTokens`, which sizes the main pool.

    Unless it is set, a bounded group gets up to half of the memory, and more if one sequence needs that.
    """
    field = f"spec.{role}.kvCache.maxTokens"
    size = limits.block_size
    if asked and asked < size:
        raise WorkerError(Reason.INSUFFICIENT_KV_CACHE, f"{field} is {asked}, less than a block of {size}.")
    pools = _Pools(limits, *block_bytes)
    fitting = pools.most_blocks(memory.spare_bytes)
    if fitting < (asked or size) // size:
        problem = (
            f"After the model, {memory.device} has memory for {fitting * size} tokens of KV. "
            f"Lower {field} or maxBatchTokens, or give the worker more memory."
        )
        raise WorkerError(Reason.INSUFFICIENT_KV_CACHE, problem)
    spare = memory.spare_bytes
    usual = spare if memory.is_gpu else min(spare, _CPU_POOL_BYTES)  # the most that a pool takes unasked
    if asked:
        blocks = asked // size
        # Windows count as tokens of KV, so they may have as much as that many tokens take.
        usual = max(usual, blocks * pools.bounded_bytes if limits.window else 0)
    else:
        longest = limits.blocks_for(limits.max_length)
        set_aside = min(usual, spare // 2, pools.ample_bytes())
        wanted = min(max(longest, pools.blocks_in(usual)), limits.max_batch_size * longest)
        blocks = max(1, min(wanted, fitting, pools.blocks_in(spare - set_aside)))
    left = min(usual, spare - blocks * pools.main_bytes)
    return [blocks, pools.bounded_blocks(blocks, left)][: len(block_bytes)]


class _Pools(NamedTuple):
    limits: Limits
    main_bytes: int
    bounded_bytes: int = 0

    def most_blocks(self, budget: int) -> int:
        """Returns the largest main pool that leaves the bounded one enough for a sequence."""

        def total_bytes(blocks: int) -> int:
            return blocks * self.main_bytes + least_blocks(self._with(blocks)) * self.bounded_bytes

        return bisect.bisect_right(range(1, _MOST_BLOCKS), budget, key=total_bytes)

    def blocks_in(self, budget: int) -> int:
        return budget // self.main_bytes if self.main_bytes else _MOST_BLOCKS

    def ample_bytes(self) -> int:
        return ample_blocks(self._with(_MOST_BLOCKS)) * self.bounded_bytes

    def bounded_blocks(self, main_blocks: int, budget: int) -> int:
        limits = self._with(main_blocks)
        return max(least_blocks(limits), min(budget // max(1, self.bounded_bytes), ample_blocks(limits)))

    def _with(self, blocks: int) -> Limits:
        return dataclasses.replace(self.limits, blocks=blocks)
