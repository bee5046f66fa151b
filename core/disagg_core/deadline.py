"""A progress deadline bounds the time without progress, and never the total time."""

from dataclasses import dataclass


@dataclass
class ProgressDeadline:
    timeout: float
    """A timeout of zero never expires."""
    last_progress: float | None = None
    """The time of the last progress is None while the clock is stopped."""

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
    """Returns aiohttp's `heartbeat`: it pings after that much silence, and waits half as long again."""
    return peer_timeout * 2 / 3
