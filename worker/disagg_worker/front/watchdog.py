"""Whether the engine has stalled, and on which rank."""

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
        """The others stop with it, in a collective. It has no heartbeat, or it has entered the fewest."""
        if not any(loop.expired(now) for loop in self._loops):
            return None

        def innocence(rank: int) -> tuple[bool, int, float]:
            heard, collectives = self._heartbeats[rank]
            return now - heard < self._timeout / 2, collectives, -self._loops[rank].silence(now)

        return min(range(len(self._loops)), key=innocence)
