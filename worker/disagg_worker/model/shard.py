"""One rank's share of a model, and the collectives that join the shares."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from disagg_core.errors import Reason, WorkerError
from disagg_worker.model.config import Architecture


class RankLost(Exception):
    """A collective failed, most likely for another rank's fault."""


@dataclass
class Shard:
    rank: int = 0
    ranks: int = 1
    collectives: int = 0
    """How many this rank has entered, which tells who is behind in a stall."""

    def check(self, shape: Architecture, field: str) -> None:
        heads, kv_heads = shape.heads, shape.kv_heads
        sizes = [
            n for n in range(1, heads + 1) if heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0)
        ]
        if self.ranks not in sizes:
            problem = (
                f"{field} is {self.ranks}, which does not divide the model's {heads} attention heads and "
                f"{kv_heads} KV heads. These sizes do: {', '.join(map(str, sizes))}."
            )
            raise WorkerError(Reason.INVALID_SPEC, problem)

    def part(self, total: int) -> range:
        """Where the ranks do not divide the total, the last has less."""
        size = -(-total // self.ranks)
        return range(total)[self.rank * size :][:size]

    def kv_heads(self, total: int) -> range:
        """With fewer than there are ranks, neighbours hold the same one."""
        first = self.rank * total // self.ranks
        return range(first, first + max(1, total // self.ranks))

    def sum(self, x: Tensor) -> Tensor:
        if self.ranks > 1:
            with self._collective():
                dist.all_reduce(x)
        return x

    def least(self, number: int, device: torch.device) -> int:
        value = torch.tensor(number, device=device)
        if self.ranks > 1:
            with self._collective():
                dist.all_reduce(value, dist.ReduceOp.MIN)
        return int(value)

    def join(self, columns: Tensor, total: int) -> Tensor:
        """Each rank's `part` of the columns, side by side. Only rank 0 gets them."""
        if self.ranks == 1:
            return columns
        padded = F.pad(columns, (0, -(-total // self.ranks) - columns.shape[1]))
        parts = [torch.empty_like(padded) for _ in range(self.ranks)] if self.rank == 0 else None
        with self._collective():
            dist.gather(padded, parts)
        return torch.cat(parts, 1)[:, :total] if parts else columns

    @contextlib.contextmanager
    def _collective(self) -> Iterator[None]:
        self.collectives += 1
        try:
            yield
        except RuntimeError as error:
            raise RankLost(str(error)) from error
