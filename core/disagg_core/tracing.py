"""This module chooses a process's tracer. It imports OpenTelemetry only if traces are to be exported."""

import contextlib
import os
from collections.abc import Iterator

from disagg_core.spans import NO_SPAN, Span, Tracer

__all__ = ["NO_SPAN", "Span", "Tracer", "from_environment"]

_ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


@contextlib.contextmanager
def from_environment(component: str, instance: str) -> Iterator[Tracer]:
    """Yields the tracer that OpenTelemetry's standard variables ask for, and flushes it at the end."""
    has_endpoint = any(map(os.environ.get, _ENDPOINT_VARIABLES))
    exporters = os.environ.get("OTEL_TRACES_EXPORTER") or ("otlp" if has_endpoint else "none")
    if "otlp" not in exporters.lower():
        yield Tracer()
        return
    from disagg_core.otlp import OtlpTracer

    with contextlib.closing(OtlpTracer(component, instance)) as tracer:
        yield tracer
