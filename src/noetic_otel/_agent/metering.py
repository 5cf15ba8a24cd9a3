"""A model call's figures: on its span, and in the conventions' client metrics."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace
from opentelemetry import context, metrics

from noetic_otel._conventions import attrs, genai, names
from noetic_otel._conventions.span import Attributes
from noetic_otel._core import usage_attributes
from noetic_otel._models import events as ev
from noetic_otel._models.protocol import Model, ModelRequest
from noetic_otel._store.records import Usage

_meter = metrics.get_meter(names.SCOPE)


def _seconds(name: str) -> metrics.Histogram:
    bounds = [0.01 * 2**power for power in range(14)]
    return _meter.create_histogram(name, "s", explicit_bucket_boundaries_advisory=bounds)


_duration = _seconds(genai.OPERATION_DURATION)
_first_chunk = _seconds(genai.TIME_TO_FIRST_CHUNK)
_per_chunk = _seconds(genai.TIME_PER_CHUNK)
_tokens = _meter.create_histogram(
    genai.TOKEN_USAGE, "{token}", explicit_bucket_boundaries_advisory=[4**n for n in range(14)]
)


def model_attributes(model: Model) -> Attributes:
    found = {attrs.OPERATION: genai.CHAT, attrs.PROVIDER: model.provider, attrs.MODEL: model.name}
    if model.server:
        return {**found, genai.SERVER_ADDRESS: model.server[0], genai.SERVER_PORT: model.server[1]}
    return found


def _present(attributes: Attributes) -> Attributes:
    return {key: value for key, value in attributes.items() if value is not None}


def request_attributes(request: ModelRequest) -> Attributes:
    return _present(
        {
            genai.STREAM: True,
            genai.MAX_TOKENS: request.max_tokens,
            genai.TEMPERATURE: None if request.temperature is None else float(request.temperature),
            genai.TOP_P: None if request.top_p is None else float(request.top_p),
            genai.OUTPUT_TYPE: "json" if request.output_schema else None,
        }
    )


class Meter:
    """Watches one model call."""

    def __init__(self, model: Model, attributes: Attributes) -> None:
        self._model = model
        self._attributes = attributes
        operation = attributes.get(attrs.OPERATION, genai.CHAT)
        self._labels = model_attributes(model) | {attrs.OPERATION: operation}
        self._began = self._asked = time.perf_counter()
        self._last_chunk: float | None = None
        self._counts = ev.TokenUsage()
        self.has_output = False
        self.stop: ev.Stop | None = None

    def start_try(self) -> None:
        self._asked = time.perf_counter()

    def observe(self, event: ev.ModelEvent) -> None:
        now = time.perf_counter()
        if not self.has_output:
            self.has_output = True
            self._attributes[genai.FIRST_CHUNK] = now - self._asked
            _first_chunk.record(now - self._asked, self._labels)
        if isinstance(event, ev.TextDelta | ev.Thinking | ev.ToolCallInputDelta):
            if self._last_chunk is not None:
                _per_chunk.record(now - self._last_chunk, self._labels)
            self._last_chunk = now
        elif isinstance(event, ev.TokenUsage):
            self._counts = event
            # A kill may follow, and the input is paid for however little comes of it.
            cost = self._cost_so_far() if event.output_tokens is None else None
            self._attributes |= usage_attributes(_usage(event, cost))
            self._attributes |= _present({genai.REASONING_TOKENS: event.reasoning})
        elif isinstance(event, ev.Stop):
            self.stop = event

    def _cost_so_far(self) -> float | None:
        counts = self._counts
        return self._model.cost(replace(counts, output_tokens=counts.output_tokens or 0))

    def finish(self, error_type: str | None) -> Usage:
        """Call this however the stream ended: a cut one is paid for too."""
        counts, stop, labels = self._counts, self.stop, self._labels
        if stop:
            self._attributes[genai.FINISH_REASONS] = [stop.reason]
            self._attributes |= _present(
                {genai.RESPONSE_ID: stop.response_id, genai.RESPONSE_MODEL: stop.response_model}
            )
            labels = _present({**labels, genai.RESPONSE_MODEL: stop.response_model})
        cost = self._model.cost(counts, stop.response_model) if stop else self._cost_so_far()
        self._attributes.pop(attrs.COST, None)
        if cost is not None:
            self._attributes[attrs.COST] = cost
        for direction, count in (("input", counts.input_tokens), ("output", counts.output_tokens)):
            if count is not None:
                _tokens.record(count, {**labels, genai.TOKEN_TYPE: direction})
        if error_type:
            labels = {**labels, attrs.ERROR_TYPE: error_type}
        _duration.record(time.perf_counter() - self._began, labels)
        return _usage(counts, cost)


def _usage(of: ev.TokenUsage, cost: float | None = None) -> Usage:
    return Usage(of.input_tokens, of.output_tokens, of.cache_read, of.cache_write, cost)


@contextmanager
def sole_instrumentation() -> Iterator[None]:
    """Tell instrumentations built on ``opentelemetry-util-genai`` that this call has its span."""
    util = sys.modules.get("opentelemetry.util.genai.invocation")
    key = getattr(util, "CLIENT_INFERENCE_CONTEXT_KEY", None)
    if util is None or key is None:
        yield
        return
    token = context.attach(context.set_value(key, util.InferenceData()))
    try:
        yield
    finally:
        context.detach(token)
