"""The one path that every kind of step takes: admit it, run its body, record how it ended.

``admission`` and ``completion`` hold the decisions, in plain functions. This module drives them,
once for ``async def`` and once for ``def``, and runs the body's tries between them.
"""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import itertools
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from types import CoroutineType
from typing import Any, TypeVar

import anyio
from opentelemetry import context, trace

from noetic_otel.conventions import attrs, names
from noetic_otel.conventions.span import Attributes
from noetic_otel.errors import RunFailure, UsageError
from noetic_otel.runtime import marker
from noetic_otel.runtime.admission import Served, admit, open_scope
from noetic_otel.runtime.completion import complete, fail, leave_scope
from noetic_otel.runtime.concurrency import (
    Shield,
    being_cancelled,
    check_thread_cancelled,
    current_task,
    on_event_loop,
)
from noetic_otel.runtime.definition import Call, Step
from noetic_otel.runtime.frame import CURRENT, Frame, Try
from noetic_otel.runtime.grace import POLL_SECONDS, Grace

T = TypeVar("T")


class Inside:
    """Makes a frame current, for our own calls and for OpenTelemetry's."""

    __slots__ = ("_frame", "_ours", "_theirs")

    def __init__(self, frame: Frame) -> None:
        self._frame = frame

    def __enter__(self) -> None:
        self._ours = CURRENT.set(self._frame)
        self._theirs = context.attach(trace.set_span_in_context(self._frame.span))

    def __exit__(self, *_: object) -> None:
        # The collector closes an abandoned coroutine in whatever context it happens to run in.
        try:
            CURRENT.reset(self._ours)
        except ValueError:
            return
        context.detach(self._theirs)


async def dispatch(parent: Frame, call: Call, body: Callable[[Frame], Awaitable[T]]) -> T:
    task, grace, shield = current_task(), Grace(), Shield()
    remote = parent.attempt.store.remote
    if not call.step.idempotent and parent.attempt.stopped is None:
        # Once it is shielded, nothing would tell it that its branch was cancelled beforehand.
        await anyio.lowlevel.checkpoint_if_cancelled()
    try:
        while True:
            if remote:
                frame = await shield.in_thread(admit, parent, call, task, grace)
            else:
                frame = admit(parent, call, task, grace)
            if frame is not None:
                break
            shield.release()
            with parent.idle():
                await anyio.sleep(POLL_SECONDS)
        if isinstance(frame, Served):
            return frame.value  # type: ignore[no-any-return]
        try:
            if call.step.idempotent:
                shield.release()
                with Inside(frame):
                    plain = call.step.retry is None and call.step.timeout is None
                    value = await (body(frame) if plain else _tries(frame, call, body))
                if parent.attempt.stopped and call.step.kind == "code" and being_cancelled():
                    # It may have caught the cancellation, and given only part of its result.
                    raise frame.halt()
            else:
                value = await shield.run(lambda: _guarded(frame, call, body))
        except BaseException as error:
            if remote and not isinstance(error, GeneratorExit):
                await shield.in_thread(fail, frame, error)
            else:
                fail(frame, error)
            raise
        if remote:
            await shield.in_thread(complete, frame, value)
        else:
            complete(frame, value)
        return value
    finally:
        shield.release()


def dispatch_sync(parent: Frame, call: Call, body: Callable[[Frame], T]) -> T:
    # Waiting on the event loop's thread would stop the very steps that are waited for.
    task, grace = current_task(), Grace(allowed=parent.branched and not on_event_loop())
    if task is not parent.attempt.thread and isinstance(task, threading.Thread):
        _heed_cancellation(parent)
    while (frame := admit(parent, call, task, grace)) is None:
        with parent.idle():
            time.sleep(POLL_SECONDS)
    if isinstance(frame, Served):
        return frame.value  # type: ignore[no-any-return]
    try:
        if frame.marker is not None:
            marker.confirm(frame)
        with Inside(frame):
            value = body(frame) if call.step.retry is None else _tries_sync(frame, body)
        if isinstance(value, CoroutineType):
            value.close()
            raise UsageError(
                "STEP_RETURNED_COROUTINE",
                f"Step {call.step.id!r} is a def that returned a coroutine, so its work would"
                " happen after the step had ended.",
                "Make it an async def, as well as any decorator between it and @step.",
            )
    except BaseException as error:
        fail(frame, error)
        raise
    complete(frame, value)
    return value


def _heed_cancellation(parent: Frame) -> None:
    """A thread cannot be stopped, but it can be refused its next step."""
    if parent.attempt.stopped is not None:
        return
    if parent.shooed:
        raise asyncio.CancelledError
    if parent.guard is None:
        check_thread_cancelled()


async def _guarded(frame: Frame, call: Call, body: Callable[[Frame], Awaitable[T]]) -> T:
    frame.task = current_task()
    await marker.confirm_async(frame)
    with Inside(frame):
        return await _tries(frame, call, body)


async def _tries(frame: Frame, call: Call, body: Callable[[Frame], Awaitable[T]]) -> T:
    limit = call.step.timeout
    for tries in itertools.count(1):
        try:
            with Try(frame), anyio.move_on_after(limit):
                return await body(frame)
            message = f"It took more than {limit} s."
            raise RunFailure("step_timeout", message, step_id=call.step.id, limit=limit)
        except Exception as error:
            delay = await frame.off_loop(_delay_before_next, frame, tries, error)
            if delay is None:
                raise
        with frame.idle():
            await anyio.sleep(delay)
        await outlast_strays(frame)
        start_afresh(frame)
    raise AssertionError("unreachable")


def _tries_sync(frame: Frame, body: Callable[[Frame], T]) -> T:
    for tries in itertools.count(1):
        try:
            with Try(frame):
                return body(frame)
        except Exception as error:
            delay = _delay_before_next(frame, tries, error)
            if delay is None:
                raise
        with frame.idle():
            time.sleep(delay)
        while _has_strays(frame):
            if on_event_loop():
                raise UsageError(
                    "STEP_STILL_OPEN",
                    f"A try of {frame.node.path} failed while a step that it called still runs.",
                    "Make it an async def, which can wait for that step before it tries again.",
                )
            time.sleep(POLL_SECONDS)
        start_afresh(frame)
    raise AssertionError("unreachable")


def _delay_before_next(frame: Frame, tries: int, error: Exception) -> float | None:
    retry = frame.call.step.retry if frame.call else None
    if retry is None or tries >= retry.max_attempts or not may_handle(frame, error):
        return None
    delay = retry.delay(tries)
    note_retry(frame, tries, type(error).__qualname__, delay)
    return delay


def note_retry(frame: Frame, tries: int, error_type: str, delay: float) -> None:
    frame.span.event(names.RETRY, {"try": tries, attrs.ERROR_TYPE: error_type, "delay": delay})
    frame.attempt.journal.checkpoint(frame.span)


def may_handle(frame: Frame, error: Exception) -> bool:
    """Retries, ``on_error`` and ``settle`` leave misuse and a stopping attempt alone."""
    if isinstance(error, ExceptionGroup):
        return not frame.halted and error.subgroup(UsageError) is None
    return not frame.halted and not isinstance(error, UsageError)


async def outlast_strays(frame: Frame) -> None:
    """Wait out what a failed try left running, as ``gather`` does. A new try would repeat it."""
    while _has_strays(frame):
        await anyio.sleep(POLL_SECONDS)


def _has_strays(frame: Frame) -> bool:
    return bool(frame.open_below) and frame.attempt.shoo_below(frame.node, frame.guard)


def start_afresh(frame: Frame, only: int | None = None) -> None:
    """Begin a new try of the frame's children, or of one of its scopes.

    It must have had ``keeps_children`` set, and have no step open below it.
    """
    if not frame.attempt.lets_finish(frame):
        frame.check_halt()
    with frame.attempt.journal.lock:
        frame.attempt.ledger.tree.release(frame.node, only)


@contextlib.asynccontextmanager
async def scope(
    owner: Frame, index: int, name: str, attributes: Attributes
) -> AsyncIterator[Frame]:
    """A numbered part of a combinator, with its own span and its own place for children."""
    shield, remote = Shield(), owner.attempt.store.remote
    opening = (owner, index, name, attributes, current_task())
    frame = await shield.in_thread(open_scope, *opening) if remote else open_scope(*opening)
    error: BaseException | None = None
    try:
        shield.release()
        with Inside(frame):
            yield frame
    except BaseException as raised:
        error = raised
        raise
    finally:
        if remote and not isinstance(error, GeneratorExit):
            await shield.in_thread(leave_scope, frame, error)
        else:
            leave_scope(frame, error)
        shield.release()


def is_async(step: Step) -> bool:
    return inspect.iscoroutinefunction(step) or inspect.iscoroutinefunction(type(step).__call__)


async def invoke(frame: Frame, step: Step, *args: Any) -> Any:
    """Call a combinator's child from the frame's own task. A ``def`` child runs in a thread."""
    if is_async(step):
        return await step(*args)

    def in_thread() -> Any:
        task, frame.task = frame.task, current_task()
        try:
            return step(*args)
        finally:
            frame.task = task

    return await anyio.to_thread.run_sync(in_thread)


async def resolve(value: Any) -> Any:
    """The result of a callback that may be ``def`` or ``async def``."""
    return await value if inspect.isawaitable(value) else value
