"""Spans, through the OpenTelemetry SDK.

A parent is always named, never taken from the surroundings: one transaction serves many traces.
No global provider is set, or FastAPI would record the API's queries, which hold keys.
"""

import threading
from collections.abc import Collection, Mapping
from hashlib import sha256
from importlib.metadata import version

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.trace import Link, Span, SpanContext, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from gateway.model.effect import Effect
from gateway.model.errors import GatewayError

Facts = Mapping[str, str | int | None]

_NAME = "effect-gateway"
_FLUSH_SECONDS = 3  # a collector that is away must not hold up a restart
_W3C = TraceContextTextMapPropagator()


class _Ids(RandomIdGenerator):
    chosen: int | None = None

    def generate_span_id(self) -> int:
        return self.chosen or super().generate_span_id()


class Tracer:
    def __init__(self, exporters: Collection[str]) -> None:
        self._ids, release = _Ids(), version(_NAME)
        ours = Resource.create({"service.name": _NAME, "service.version": release})
        try:
            self._provider = TracerProvider(
                resource=ours.merge(OTELResourceDetector().detect()),
                id_generator=self._ids,
                shutdown_on_exit=False,
            )
            for name in exporters:
                exporter = OTLPSpanExporter() if name == "otlp" else ConsoleSpanExporter()
                self._provider.add_span_processor(BatchSpanProcessor(exporter))
        except (ValueError, OSError) as error:
            raise GatewayError(f"An OTEL_* variable is wrong: {error}") from None
        self._tracer = self._provider.get_tracer(_NAME, release)

    def close(self) -> None:
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_SECONDS)

    def serve(self, name: str, traceparent: str | None, tracestate: str | None) -> Span:
        given = {"traceparent": traceparent or "", "tracestate": tracestate or ""}
        return self._tracer.start_span(name, _W3C.extract(given, Context()), SpanKind.SERVER)

    def start(
        self,
        name: str,
        parent: Span | None,
        *,
        outward: bool = False,
        began: int | None = None,
        accepts: Effect | None = None,
        follows: Effect | None = None,
    ) -> Span:
        """A span that `follows` an effect is linked to the one that `accepts` it."""
        if parent is not None and not parent.get_span_context().trace_flags.sampled:
            return parent  # it records nothing, and carries the context as well as a child would
        links = []
        if follows is not None and follows.trace_id is not None:
            links = [Link(SpanContext(int(follows.trace_id, 16), _anchor(follows), True))]
        self._ids.chosen = _anchor(accepts) if accepts else None
        try:
            return self._tracer.start_span(
                name,
                set_span_in_context(parent, Context()) if parent else Context(),
                SpanKind.CLIENT if outward else SpanKind.INTERNAL,
                links=links,
                start_time=began,
            )
        finally:
            self._ids.chosen = None

    def end(
        self, span: Span, facts: Facts, fault: str | None = None, at: int | None = None
    ) -> None:
        if not span.is_recording():
            return
        span.set_attributes(
            {
                name if "." in name else f"effect_gateway.{name}": (
                    str(value) if isinstance(value, str) else value  # an enum's own text
                )
                for name, value in facts.items()
                if value is not None
            }
        )
        if fault is not None:
            span.set_attribute("error.type", str(fault))
            span.set_status(StatusCode.ERROR)
        span.end(at)

    def context(self, span: Span) -> dict[str, str]:
        carrier: dict[str, str] = {}
        _W3C.inject(carrier, set_span_in_context(span, Context()))
        return carrier


def _anchor(effect: Effect) -> int:
    """The id of the span that accepted an effect's request. Any replica works it out from the row,
    so recovery links to it with nothing stored but the trace's id."""
    return int.from_bytes(sha256(f"{effect.id} {effect.request_revision}".encode()).digest()[:8])
