"""This module exports spans over OTLP through OpenTelemetry's SDK, which reads its own variables."""

import os
import threading
from collections.abc import Mapping

from opentelemetry import propagate, trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from disagg_core.spans import Attributes, Span, Tracer

# W3C asks that this much of a tracestate be passed on. A worker would refuse a very long header.
_LONGEST_HEADER = 512
_FLUSH_SECONDS = 1  # a receiver that is down must not hold up a process's exit


class OtlpSpan(Span):
    def __init__(self, tracer: trace.Tracer, span: trace.Span) -> None:
        self._tracer = tracer
        self._span = span
        self._context = trace.set_span_in_context(span, Context())

    def child(self, name: str, attributes: Attributes | None = None) -> Span:
        return OtlpSpan(self._tracer, self._tracer.start_span(name, self._context, attributes=attributes))

    def record(self, name: str, start: float, end: float) -> None:
        self._tracer.start_span(name, self._context, start_time=int(start * 1e9)).end(int(end * 1e9))

    def end(self, attributes: Attributes | None = None, *, error: str | None = None) -> None:
        self._span.set_attributes(attributes or {})
        if error:
            self._span.set_attribute("error.type", error)
            self._span.set_status(trace.StatusCode.ERROR)
        self._span.end()

    def headers(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        propagate.inject(headers, self._context)
        return {name: value for name, value in headers.items() if len(value) <= _LONGEST_HEADER}


class OtlpTracer(Tracer):
    def __init__(self, component: str, instance: str) -> None:
        defaults = {"service.name": f"disagg-{component}", "service.instance.id": instance}
        resource = Resource.create(defaults).merge(OTELResourceDetector().detect())
        # This is not the global provider, with which FastAPI would add spans of its own for every probe.
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter()))
        self._tracer = self._provider.get_tracer("disagg")

    def start(self, name: str, headers: Mapping[str, str]) -> Span:
        parent = propagate.extract(headers, Context())
        return OtlpSpan(self._tracer, self._tracer.start_span(name, parent, trace.SpanKind.SERVER))

    def close(self) -> None:
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_SECONDS)


def _exporter() -> SpanExporter:
    general = os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    if (os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or general) == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

        return grpc.OTLPSpanExporter()
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

    return http.OTLPSpanExporter()
