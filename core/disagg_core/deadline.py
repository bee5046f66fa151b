"""A deadline on the lack of progress, never on elapsed time."""

from dataclasses import dataclass


@dataclass
class ProgressDeadline:
    timeout: float
    """Zero means no bound."""
    last_progress: float | None = None
    """None while the clock is not running."""

    def progress(self, now: float) -> None:
        self.last_progress = now

    def start(self, now: float) -> None:
        """Starts the clock, unless it is running."""
        if self.last_progress is None:
            self.last_progress = now

    def stop(self) -> None:
        self.last_progress = None

    def silence(self, now: float) -> float:
        return 0.0 if self.last_progress is None else now - self.last_progress

    def expired(self, now: float) -> bool:
        return 0 < self.timeout <= self.silence(now)


def ping_interval(peer_timeout: float) -> float:
    """aiohttp pings after this much silence, and gives up after half as much again."""
    return peer_timeout * 2 / 3
