"""The watchdog decides whether the engine has stalled, and which rank is to blame."""

from disagg_core.deadline import ProgressDeadline


class Watchdog:
    def __init__(self, ranks: int, timeout: float) -> None:
        self._timeout = timeout
        self._loops = [ProgressDeadline(timeout) for _ in range(ranks)]
        self._heartbeats = [(0.0, 0)] * ranks

    def turned(self, rank: int, step_seconds: float, now: float) -> None:
        """A loop goes on turning while its step hangs, so its last progress is when that step began."""
        self._loops[rank].progress(now - step_seconds)

    def heard(self, rank: int, collectives: int, now: float) -> None:
        self._heartbeats[rank] = now, collectives

    def stalled_rank(self, now: float) -> int | None:
        """Returns the rank to blame for a stall, or None if there is no stall.

        All ranks wait in a collective for the stuck one, which has no heartbeat or has entered the fewest.
        """
        if not any(loop.expired(now) for loop in self._loops):
            return None

        def health(rank: int) -> tuple[bool, int, float]:
            heard, collectives = self._heartbeats[rank]
            has_heartbeat = now - heard < self._timeout / 2
            return has_heartbeat, collectives, -self._loops[rank].silence(now)

        return min(range(len(self._loops)), key=health)
