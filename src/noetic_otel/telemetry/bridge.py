"""The runtime's side of an SDK provider: the application's own, or the one ``configure`` made."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence

from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan, TracerProvider
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from noetic_otel.conventions import attrs
from noetic_otel.conventions.span import ERROR, Span
from noetic_otel.telemetry.endpoint import Endpoint
from noetic_otel.telemetry.foreign import PROCESSOR

_SAMPLED = trace.TraceFlags(trace.TraceFlags.SAMPLED)
_watched: weakref.WeakSet[TracerProvider] = weakref.WeakSet()
_lock = threading.Lock()


class ConfiguredProvider(TracerProvider):
    """It leaves a run's spans to the shipper, which sends them to ``endpoint``."""

    endpoint: Endpoint | None = None


class Bridge:
    def __init__(self, provider: TracerProvider) -> None:
        self.provider = provider
        self.ours = isinstance(provider, ConfiguredProvider)
        self.endpoint = provider.endpoint if isinstance(provider, ConfiguredProvider) else None

    def hand_over(self, spans: Sequence[Span]) -> None:
        """Give the runtime's spans to the processors, which have had other libraries' already."""
        # The SDK has no public way to end a span whose ids were chosen elsewhere.
        processor = self.provider._active_span_processor
        for span in spans:
            if attrs.SPAN_SEQ in span.attributes:
                own = self.provider.resource
                processor.on_end(_readable(span, Resource(span.resource) if span.resource else own))


def bridge_to(provider: object) -> Bridge | None:
    """``None`` unless it is an SDK provider, or a proxy that holds one as ``provider``."""
    provider = getattr(provider, "provider", provider)
    if not isinstance(provider, TracerProvider):
        return None
    with _lock:
        if provider not in _watched and not isinstance(provider, ConfiguredProvider):
            _watched.add(provider)
            provider.add_span_processor(PROCESSOR)
    return Bridge(provider)


def _readable(span: Span, resource: Resource) -> ReadableSpan:
    description = span.status_message if span.status == ERROR else None
    return ReadableSpan(
        span.name,
        _context(span.trace_id, span.span_id),
        _context(span.trace_id, span.parent_id) if span.parent_id else None,
        resource,
        dict(span.attributes),
        [Event(event.name, event.attributes, event.time_ns) for event in span.events],
        [trace.Link(_context(link.trace_id, link.span_id), link.attributes) for link in span.links],
        trace.SpanKind(span.kind - 1),
        status=trace.Status(trace.StatusCode(span.status), description or None),
        start_time=span.start_ns,
        end_time=span.end_ns,
        instrumentation_scope=InstrumentationScope(span.scope),
    )


def _context(trace_id: str, span_id: str) -> trace.SpanContext:
    return trace.SpanContext(int(trace_id, 16), int(span_id, 16), False, _SAMPLED)
