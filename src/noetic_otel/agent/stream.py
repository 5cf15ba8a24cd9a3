"""Reads one reply from a model, with the only layer of retry and the idle timeout."""

from __future__ import annotations

import itertools
from collections.abc import Awaitable, Callable

import anyio

from noetic_otel.agent.metering import Meter, request_attributes, sole_instrumentation
from noetic_otel.conventions import attrs, genai
from noetic_otel.errors import NoeticError, RunFailure
from noetic_otel.models.events import ModelEvent, Stop
from noetic_otel.models.failures import ModelError, classify
from noetic_otel.models.protocol import Model, ModelRequest, checked_event
from noetic_otel.runtime.dispatch import note_retry
from noetic_otel.runtime.frame import Frame

_RETRY_SECONDS = 0.25
_LONGEST_RETRY_AFTER = 300.0
_CLOSE_SECONDS = 5.0

Listener = Callable[[ModelEvent], Awaitable[None]]


async def ask(
    frame: Frame,
    model: Model,
    request: ModelRequest,
    listen: Listener,
    *,
    max_retries: int = 2,
    idle_timeout: float = 120.0,
) -> Stop:
    """Inside a ``chat`` step: pass each event but the stop to ``listen``, and give the stop.

    A model's error leaves as a ``RunFailure`` whose details hold its ``code``.
    """
    attributes = frame.span.record.attributes
    attributes |= request_attributes(request)
    # They are pieces of a prompt, and may come from a workflow document.
    stops = [
        frame.attempt.journal.content.scrub(genai.STOP_SEQUENCES, stop)
        for stop in request.stop_sequences
    ]
    if kept := [stop for stop in stops if stop]:
        attributes[genai.STOP_SEQUENCES] = kept
    meter, error_type = Meter(model, attributes), "cancelled"
    try:
        for tries in itertools.count(1):
            try:
                meter.ask()
                with sole_instrumentation():
                    stop = await _read(model, request, meter, listen, idle_timeout)
            except Exception as raised:
                if isinstance(raised, NoeticError) and not isinstance(raised, ModelError):
                    error_type = type(raised).__name__
                    raise
                error = classify(raised)
                # What has been heard may have been shown to somebody, so it is never asked twice.
                if meter.heard or not error.retryable or tries > max_retries:
                    error_type = attributes[attrs.ERROR_TYPE] = error.code
                    raise _failure(frame, error) from raised
            else:
                error_type = ""
                return stop
            delay = max(_RETRY_SECONDS * tries, min(error.retry_after or 0.0, _LONGEST_RETRY_AFTER))
            await frame.off_loop(note_retry, frame, tries, error.code, delay)
            with frame.idle():
                await anyio.sleep(delay)
            frame.check_halt()
        raise AssertionError("unreachable")
    finally:
        frame.add_usage(meter.finish(error_type))


async def _read(
    model: Model, request: ModelRequest, meter: Meter, listen: Listener, idle_timeout: float
) -> Stop:
    stream = model.stream(request)
    try:
        with anyio.move_on_after(idle_timeout) as idle:
            async for raw in stream:
                if meter.stop is not None:
                    raise ModelError("invalid_request", "The model went on after its stop.")
                event = checked_event(raw)
                meter.hear(event)
                if not isinstance(event, Stop):
                    await listen(event)
                # Moving a deadline for every token is dear, so it moves in small steps.
                deadline = anyio.current_time() + idle_timeout
                if deadline - idle.deadline > idle_timeout / 1000:
                    idle.deadline = deadline
    finally:
        if getattr(stream, "ag_frame", True) is not None and hasattr(stream, "aclose"):
            with anyio.move_on_after(_CLOSE_SECONDS, shield=True):
                await stream.aclose()
    if idle.cancelled_caught:
        raise ModelError("timeout", f"The model was silent for {idle_timeout:g} s.")
    if meter.stop is None:
        raise ModelError("invalid_request", "The model's stream ended with no stop.")
    return meter.stop


def _failure(frame: Frame, error: ModelError) -> RunFailure:
    return RunFailure(
        "model_rate_limit" if error.status == 429 and error.code == "rate_limit" else "step_failed",
        str(error),
        step_id=frame.ambient.get("agent", frame.step_id),
        code=error.code,
        status=error.status,
        retryable=error.retryable,
        retry_after=error.retry_after,
    )
