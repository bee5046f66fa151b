"""One sequence's blocks in the bounded group."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from disagg_worker.scheduling.block_pool import BlockPool
from disagg_worker.scheduling.limits import Limits
from disagg_worker.scheduling.sequence import Sequence

MOST_CHECKPOINTS = 3
"""They are at the branch from the pool's cache, at the branch from a connector's, and near the end."""

_RETRACTED_TOKENS = 3  # a chat template may open a thought in the prompt, and leave it out of the history


class Checkpoint(NamedTuple):
    hashes: list[bytes]
    blocks: list[int]


class Holding(ABC):
    """Positions are counted in main blocks, unless their names say tokens."""

    def __init__(
        self,
        sequence: Sequence,
        pool: BlockPool,
        limits: Limits,
        *,
        resumed: int,
        shared: int,
        receives: bool,
    ) -> None:
        """The cache has `shared` main blocks of the sequence, and this group can go on from `resumed`."""
        self.resumed = resumed
        self.receives = receives
        """Whether its prefill is not done here: a CTX fills its blocks, or a fill gate skips it."""
        self.last_checkpoint = max(0, sequence.reusable_tokens - _RETRACTED_TOKENS) // limits.block_size
        """A connector keeps nothing beyond this, so that what it has of a prompt ends at a checkpoint."""
        self._sequence = sequence
        self._pool = pool
        self._limits = limits
        self._checkpoints: set[int] = set()  # that it has yet to reach
        self._add_checkpoint(self.last_checkpoint)
        self.branch_at(shared)

    @property
    @abstractmethod
    def blocks(self) -> list[int]: ...

    @abstractmethod
    def fresh_blocks(self) -> int:
        """Returns how many unwritten blocks it must be admitted with, so that its prefill needs no more."""

    @abstractmethod
    def occupy(self, cached: list[int], fresh: list[int]) -> None:
        """Takes the blocks from which it resumes, and the unwritten ones."""

    @abstractmethod
    def count_at(self, tokens: int) -> int:
        """Returns how many blocks it takes to go on after this many tokens."""

    @abstractmethod
    def targets(self, tokens: int) -> list[int]:
        """Returns where a read or a load is to put the last of those, which are the ones that it lacks."""

    @abstractmethod
    def start(self) -> None:
        """The sequence is about to run. If it is now past where it resumed, its targets have been filled."""

    @abstractmethod
    def map_row(self, end_token: int, samples: bool) -> list[tuple[int, int]]:
        """A row has been planned. This returns the changes to the slot's table, each an index and a block."""

    @abstractmethod
    def advance(self) -> None:
        """Publishes what the landed rows have finished, and gives back what no later row will read."""

    @abstractmethod
    def newest(self) -> list[int]:
        """Returns the blocks from which a sequence with no row in flight goes on."""

    @abstractmethod
    def _blocks_at(self, checkpoint: int) -> list[int]: ...

    def row_limit(self, start_token: int) -> int:
        """Returns the most tokens that a row from this position may have."""
        return self._limits.longest_row

    def extend(self, count: int) -> bool:
        """Makes room for as many tokens as this many more main blocks hold, and says whether it could."""
        return True

    def trim(self) -> None:  # noqa: B027
        """The sequence has given back main blocks at its end."""

    def sit_out(self, start_token: int, end_token: int) -> int:
        """A row's sample counts for nothing. This returns the token from which it is to be run again."""
        return end_token - 1

    def branch_at(self, position: int) -> None:
        """Another prompt began like this one up to here, and left nothing from which to resume."""
        if (position - self.resumed) * self._limits.block_size >= self._limits.least_shared_tokens:
            self._add_checkpoint(min(position, self.last_checkpoint))

    def take_checkpoints(self) -> list[Checkpoint]:
        """Returns those that the landed rows have reached. Their blocks are held until `advance`."""
        sequence = self._sequence
        size = self._limits.block_size
        reached = sorted(each for each in self._checkpoints if each * size <= sequence.computed_tokens)
        self._checkpoints.difference_update(reached)
        found = [(position, self._blocks_at(position)) for position in reached]
        return [Checkpoint(sequence.block_hashes(size)[end - len(own) : end], own) for end, own in found]

    def _add_checkpoint(self, position: int) -> None:
        limits = self._limits
        if position > self.resumed and not self.receives and (limits.prefix_caching or limits.connector):
            self._checkpoints.add(position)

    def _skip_passed_checkpoints(self) -> None:
        finished = self._sequence.computed_tokens // self._limits.block_size
        self._checkpoints = {position for position in self._checkpoints if position > finished}
