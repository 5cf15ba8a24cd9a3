"""A runtime's way out: who samples its runs, whose resource they carry, and where spans go.

Neither the SDK nor a network library is imported until something needs it.
"""

from __future__ import annotations

import logging
import math
import os
import sys
import uuid
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import msgspec
from opentelemetry import trace
from opentelemetry.context import Context

from noetic_otel.conventions import attrs
from noetic_otel.conventions.span import MAX_ITEMS, Attributes, Span
from noetic_otel.errors import UsageError
from noetic_otel.store import Store
from noetic_otel.store.records import Run
from noetic_otel.telemetry.endpoint import Endpoint, find_endpoint, sdk_disabled

if TYPE_CHECKING:
    from noetic_otel.telemetry.bridge import Bridge
    from noetic_otel.telemetry.shipper import Shipper

log = logging.getLogger("noetic_otel.export")

LEGACY_NAMES = {
    attrs.PROVIDER: "gen_ai.system",
    attrs.COST: "gen_ai.cost",
    attrs.CACHE_READ_TOKENS: "gen_ai.usage.cached_input_tokens",
    attrs.CACHE_WRITE_TOKENS: "gen_ai.usage.cache_write_tokens",
    "gen_ai.tool.name": "tool.name",
    "noetic.tool.needs_approval": "tool.needs_approval",
}
_REPEAT_AFTER_KILL = 1024
"""How many of a dead attempt's spans an application's provider gets again: half its queue."""


class Export:
    def __init__(
        self,
        store: Store,
        *,
        endpoint: str | None = None,
        legacy_attributes: bool = False,
        enabled: bool = True,
    ) -> None:
        self._store = store
        self._prepare = _with_legacy_names if legacy_attributes else _as_it_is
        self._given = None if endpoint is None else find_endpoint(endpoint)
        self._disabled = sdk_disabled() or not enabled
        self._provider: object = None
        self._bridge: Bridge | None = None
        self._shipper: Shipper | None = None
        self._shipping_to: Endpoint | None = None
        self._handed: dict[str, int] = {}
        self._closed = False
        self._follow_provider()

    @property
    def resource(self) -> Attributes:
        bridge = self._follow_provider()
        return default_resource() if bridge is None else dict(bridge.provider.resource.attributes)

    def sample(self, trace_id: str, name: str, parent: trace.SpanContext | None) -> bool:
        """Whether a new run is to be exported. It is recorded in the store either way."""
        bridge = self._follow_provider()
        if self._disabled:
            return False
        if parent is not None and not parent.is_valid:
            parent = None
        if bridge is None and not os.environ.get("OTEL_TRACES_SAMPLER"):
            return parent is None or parent.trace_flags.sampled
        context = Context()
        if parent is not None:
            context = trace.set_span_in_context(trace.NonRecordingSpan(parent), context)
        try:
            sampler = environment_sampler() if bridge is None else bridge.provider.sampler
            result = sampler.should_sample(
                context, int(trace_id, 16), name, trace.SpanKind.INTERNAL, {}, ()
            )
            return bool(result.decision.is_sampled())
        except Exception:
            log.exception("The sampler failed, so the run is exported.")
            return True

    def committed(self, run: Run, spans: Sequence[Span]) -> None:
        """These spans are in the store now. This never raises."""
        if not spans or not run.sampled or self._disabled:
            return
        # Asking for the provider reads the environment, and without the SDK it cannot matter.
        bridge = self._follow_provider() if "opentelemetry.sdk.trace" in sys.modules else None
        if self._shipper is not None:
            self._shipper.notice(run.run_id)
        if bridge is not None and not bridge.ours:
            try:
                self._hand_over(bridge, run.run_id, spans)
            except Exception:
                log.exception("Spans could not be handed to the application's provider.")

    def close(self, patience: float = 30.0, *, limit: float = math.inf) -> None:
        """Ship the backlog. Call it before the store closes.

        It gives up, saying so, at once if nothing listens, after ``patience`` seconds with no
        progress, or after ``limit`` seconds in all.
        """
        self._closed = True
        if self._shipper is not None:
            self._shipper.close(patience, limit)

    def _follow_provider(self) -> Bridge | None:
        """The global provider may be set at any time, also after the runtime was made."""
        provider = trace.get_tracer_provider()
        if provider is self._provider:
            return self._bridge
        self._provider, self._bridge = provider, None
        if "opentelemetry.sdk.trace" in sys.modules:
            from noetic_otel.telemetry.bridge import bridge_to

            self._bridge = bridge_to(provider)
        endpoint = self._choose_endpoint()
        if endpoint != self._shipping_to:
            if self._shipper is not None:
                self._shipper.stop()
            self._shipper, self._shipping_to = None, endpoint
            if endpoint is not None:
                from noetic_otel.telemetry.shipper import Shipper

                self._shipper = Shipper(self._store, endpoint, self._prepare)
        return self._bridge

    def _choose_endpoint(self) -> Endpoint | None:
        if self._disabled or self._closed:
            return None
        if self._given is not None:
            return self._given
        if self._bridge is not None:
            return self._bridge.endpoint
        try:
            return find_endpoint()
        except UsageError as error:
            log.warning("Spans are stored but not sent. %s %s", error.message, error.hint)
            return None

    def _hand_over(self, bridge: Bridge, run_id: str, spans: Sequence[Span]) -> None:
        bridge.hand_over([self._prepare(span) for span in spans])
        if self._shipper is not None:
            return
        handed = self._handed[run_id] = self._handed.get(run_id, 0) + len(spans)
        if not any(attrs.ATTEMPT_SPANS in span.attributes for span in spans):
            return
        # The attempt is over. Any earlier span that is not marked sent was recovered by a command,
        # or may have died in the queue of a killed process's exporter.
        del self._handed[run_id]
        outbox = self._store.outbox
        earlier = outbox.skip(run_id, keep=handed + _REPEAT_AFTER_KILL) - handed
        if earlier > 0:
            for parcel in outbox.take([run_id], earlier, sys.maxsize):
                if parcel.taken:
                    outbox.settle({run_id: parcel.end})
                    bridge.hand_over([self._prepare(span) for span in parcel.spans])
        outbox.skip(run_id)


def default_resource() -> Attributes:
    """What the SDK's ``Resource.create()`` would give, without the cost of importing it."""
    if os.environ.get("OTEL_EXPERIMENTAL_RESOURCE_DETECTORS"):
        from opentelemetry.sdk.resources import Resource

        return dict(Resource.create().attributes)
    resource: Attributes = {
        "telemetry.sdk.language": "python",
        "telemetry.sdk.name": "noetic-otel",
        "service.instance.id": _instance_id(os.getpid()),
    }
    for pair in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", "").split(","):
        key, equals, value = pair.partition("=")
        if equals and key.strip():
            resource[key.strip()] = unquote(value.strip())
    service = os.environ.get("OTEL_SERVICE_NAME") or resource.get("service.name")
    resource["service.name"] = service or "unknown_service"
    return resource


def environment_sampler() -> Any:
    """The SDK's reading of ``OTEL_TRACES_SAMPLER`` and its argument."""
    return _sampler(*map(os.environ.get, ("OTEL_TRACES_SAMPLER", "OTEL_TRACES_SAMPLER_ARG")))


@cache
def _sampler(name: str | None, argument: str | None) -> Any:
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider

    return TracerProvider(resource=Resource.get_empty(), shutdown_on_exit=False).sampler


@cache
def _instance_id(pid: int) -> str:
    return str(uuid.uuid4())


def _as_it_is(span: Span) -> Span:
    return span


def _with_legacy_names(span: Span) -> Span:
    attributes = span.attributes
    legacy = {old: attributes[new] for new, old in LEGACY_NAMES.items() if new in attributes}
    if not legacy or len(attributes) + len(legacy) > MAX_ITEMS:
        return span
    return msgspec.structs.replace(span, attributes=legacy | attributes)
