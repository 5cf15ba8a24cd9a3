"""An approval that another process is waiting for.

A pause would end that process, so the step stays open while the request is in ``pending``. The
answer serves this one asking: nothing that runs later can pick it up.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable

import anyio

from noetic_otel.conventions import attrs, names
from noetic_otel.runtime import requests
from noetic_otel.runtime.frame import Frame
from noetic_otel.store.records import Decision, Request

_POLL_SECONDS = 0.1
_SUBJECT = "live "


async def await_approval(
    frame: Frame, question: str, seconds: float, gone: Callable[[], bool]
) -> Decision:
    """Ask about the frame's call. It is withdrawn once ``gone()``, or if the attempt must stop."""
    attempt = frame.attempt
    request: Request = await frame.off_loop(_file, frame, question, seconds)
    closing = Decision("withdrawn", "the asker", 0)
    try:
        with frame.idle(), anyio.move_on_after(seconds) as timer:
            while not gone() and (attempt.stopped is None or attempt.is_pausing):
                stored = await frame.off_loop(attempt.store.get_request, request.id)
                if stored is not None and stored.decision is not None:
                    break
                await anyio.sleep(_POLL_SECONDS)
        if timer.cancelled_caught:
            closing = Decision("expired", "expiry", 0)
    finally:
        await frame.off_loop(_close, frame, request, closing)
    assert request.decision is not None
    return request.decision


def _file(frame: Frame, question: str, seconds: float) -> Request:
    attempt, call, now = frame.attempt, frame.call, time.time()
    assert call is not None
    subject = _SUBJECT + frame.span.record.span_id
    request = Request(
        id=attempt.unique(subject)[:12],
        run_id=attempt.run.run_id,
        kind="approval",
        path=frame.node.path,
        step_id=call.step.id,
        cause="approval",
        question=question,
        arguments=call.arguments.json.decode(),
        created_at=now,
        expires_at=now + seconds if math.isfinite(seconds) else None,
        subject=subject,
    )
    with attempt.journal.lock:
        attempt.requests.add(request)
        attempt.journal.pending.requests.append(request)
        frame.span.record.attributes[attrs.REQUEST_ID] = request.id
        frame.span.event(
            names.PAUSED, {"request": request.id, "kind": request.kind, "cause": request.cause}
        )
        attempt.journal.checkpoint(frame.span)
    return request


def _close(frame: Frame, request: Request, unless_answered: Decision) -> None:
    closing = Decision(unless_answered.answer, unless_answered.by, time.time())
    requests.settle(frame, request, closing)
    with frame.attempt.journal.lock:
        requests.apply(frame, requests.Ruling([request]))


def withdraw_stale(frame: Frame) -> None:
    """Close what a killed attempt left open under this step. Whoever asked has died with it."""
    for request in frame.attempt.requests.unanswered():
        if request.subject.startswith(_SUBJECT) and request.path.startswith(f"{frame.node.path}/"):
            requests.settle(frame, request, Decision("withdrawn", "the asker", time.time()))
