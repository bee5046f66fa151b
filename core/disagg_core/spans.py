"""These base classes for spans and tracers do nothing. `otlp` has the subclasses that export."""

from collections.abc import Mapping

Attributes = Mapping[str, str | int | float]
"""Attributes never hold a prompt, an answer or an error's message, which may quote either."""


class Span:
    def child(self, name: str, attributes: Attributes | None = None) -> "Span":
        return self

    def record(self, name: str, start: float, end: float) -> None:
        """Adds a child that has already ended. The times are those of `time.time`."""

    def end(self, attributes: Attributes | None = None, *, error: str | None = None) -> None:
        pass

    def headers(self) -> dict[str, str]:
        """Returns the headers with which another process continues the trace."""
        return {}


NO_SPAN = Span()


class Tracer:
    def start(self, name: str, headers: Mapping[str, str]) -> Span:
        """Starts the span of a request that has come with these headers."""
        return NO_SPAN
