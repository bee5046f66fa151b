"""The bytes of requests' bodies that a router holds, and the most that it will."""

import contextlib
from collections.abc import Iterator

from disagg_core.errors import Code, RequestError

MAX_HELD_BYTES = 128 * 2**20
SMALL_BODY_BYTES = 256 * 1024
_RESERVED_BYTES = 64 * 2**20  # beyond the limit, for small bodies alone


class BodyBudget:
    def __init__(self) -> None:
        self.held_bytes = 0

    @contextlib.contextmanager
    def share(self) -> Iterator["Share"]:
        share = Share(self)
        try:
            yield share
        finally:
            share.give_back(share.held_bytes)


class Share:
    """One request's part. It is taken as the bytes arrive, so announcing them takes none."""

    def __init__(self, budget: BodyBudget) -> None:
        self.held_bytes = 0
        self._budget = budget

    def take(self, size: int) -> None:
        is_small = self.held_bytes + size <= SMALL_BODY_BYTES
        if self._budget.held_bytes + size > MAX_HELD_BYTES + (_RESERVED_BYTES if is_small else 0):
            problem = f"The router already holds {MAX_HELD_BYTES // 2**20} MiB of other requests' bodies."
            raise RequestError(Code.OVERLOADED, problem)
        self.held_bytes += size
        self._budget.held_bytes += size

    def give_back(self, size: int) -> None:
        size = min(size, self.held_bytes)
        self.held_bytes -= size
        self._budget.held_bytes -= size
