"""Takes the generators of ``lifecycle`` to their end, in a thread or in a task."""

from __future__ import annotations

import asyncio
import functools
import operator
import threading
import time
from collections.abc import Callable
from types import CoroutineType
from typing import Any

import anyio
from opentelemetry import context, trace

from noetic_otel._core import cuts, doubt, marker, requests, threads
from noetic_otel._core.attempt import OpenFrame
from noetic_otel._core.cancellation import CutOff, StepShield
from noetic_otel._core.gate import POLL_SECONDS
from noetic_otel._core.interface import CURRENT, Call, Frame
from noetic_otel._core.lifecycle import Body, Driver, Steps, run_step
from noetic_otel._core.turns import Moment, Turns
from noetic_otel._steps.concurrency import (
    Signal,
    being_cancelled,
    check_thread_cancelled,
    current_task,
    interruptible,
    on_event_loop,
)
from noetic_otel.errors import RunFailure, UsageError


class Inside:
    """Makes a frame current, for our own calls and for OpenTelemetry's."""

    __slots__ = ("_frame", "_ours", "_theirs")

    def __init__(self, frame: Frame) -> None:
        self._frame = frame

    def __enter__(self) -> Frame:
        self._ours = CURRENT.set(self._frame)
        self._theirs = context.attach(trace.set_span_in_context(self._frame.span))
        return self._frame

    def __exit__(self, *_: object) -> None:
        # The collector closes an abandoned coroutine in whatever context it happens to run in.
        try:
            CURRENT.reset(self._ours)
        except ValueError:
            return
        context.detach(self._theirs)


def dispatch_sync(parent: OpenFrame, call: Call, body: Body) -> Any:
    driver = SyncDriver(parent)
    steps = run_step(parent, call, body, driver)
    resume, outcome = steps.send, None
    try:
        while True:
            function, *args = resume(outcome)
            try:
                resume, outcome = steps.send, function(*args)
            except BaseException as error:
                resume, outcome = steps.throw, driver.remember(error)
    except StopIteration as end:
        return end.value
    except BaseException as raised:
        # Only a bare raise leaves its context alone.
        if (outcome := driver.original(raised)) is raised:
            raise
        raise outcome from outcome.__cause__
    finally:
        # An error's traceback holds this frame, which must not hold the error in turn.
        driver.thrown, outcome, args = None, None, []


class SyncDriver(Driver):
    commit: Callable[..., Any] = operator.call

    def __init__(self, parent: OpenFrame) -> None:
        self.task = task = current_task()
        if turns := parent.attempt.waits.turns:
            self.commit = turns.use_store
            # Threads have an order even if their steps are too quick to overlap.
            in_thread = isinstance(task, threading.Thread)
            turns.is_needed |= in_thread and (parent.branched or task is not parent.task)
        if not isinstance(task, threading.Thread):
            # To wait on an event loop's thread would stop the very steps that are waited for.
            self.can_wait = False
        elif task is parent.attempt.thread:
            self.can_wait = not on_event_loop()
        else:
            self.can_wait, self.job = not on_event_loop(), threads.current_job()
            # A thread cannot be stopped, but it can be refused its next step.
            if parent.attempt.stopped is None and parent.is_stray:
                raise asyncio.CancelledError
            if parent.attempt.stopped is None and parent.guard is None:
                check_thread_cancelled()

    def run_body(self, frame: OpenFrame, body: Body, timeout: float | None) -> Any:
        with Inside(frame):
            value = body(frame)
        if isinstance(value, CoroutineType):
            value.close()
            raise UsageError(
                "STEP_RETURNED_COROUTINE",
                f"Step {frame.step_id!r} is a def that returned a coroutine, so its work would"
                " happen after the step had ended.",
                "Make it an async def, as well as any decorator between it and @step.",
            )
        return value

    def run_side_effect(self, frame: OpenFrame, body: Body, timeout: float | None) -> Any:
        marker.confirm(frame)
        return self.run_body(frame, body, timeout)

    @interruptible
    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def wait(self, frame: OpenFrame) -> None:
        event = threading.Event()
        self.on_wake = event.set
        try:
            if not self.is_held:
                time.sleep(POLL_SECONDS)
            elif not self.woken:
                event.wait()
        finally:
            frame.attempt.gate.leave(self)

    wait_for_turn = wait

    def take_turn(self, turns: Turns, moment: Moment, branched: bool) -> None:
        turns.take_in_thread(moment)


async def dispatch(parent: OpenFrame, call: Call, body: Body) -> Any:
    attempt, driver = parent.attempt, AsyncDriver(parent)
    shield = driver.shield
    if not call.step.idempotent and attempt.stopped is None:
        await shield.begin()
    try:
        value = await driver.drive(run_step(parent, call, body, driver))
        cancelled = shield.may_be_cancelled(side_effect=not call.step.idempotent)
        if cancelled and not (attempt.stopped or parent.is_cancelled_by_us):
            shield.postpone(functools.partial(doubt.unwind, attempt, driver.node))
        return value
    finally:
        if driver.is_held:
            attempt.gate.leave(driver)
        shield.release()


class AsyncDriver(Driver):
    def __init__(self, parent: OpenFrame) -> None:
        self.task = current_task()
        self.shield = StepShield(self.task, parent.attempt.store.remote)
        # A local store's commits are made on the spot, and so need no coroutine.
        self.commit = operator.call
        if self.shield.offloads:
            self.commit = functools.partial(parent.attempt.waits.use_store, self.shield.call)
        if threads.running:
            self.job = threads.current_job()

    async def drive(self, steps: Steps) -> Any:
        resume, outcome = steps.send, None
        try:
            while True:
                function, *args = resume(outcome)
                try:
                    resume, outcome = steps.send, function(*args)
                    if function is not operator.call:
                        outcome = await outcome
                except BaseException as error:
                    # Once the coroutine is being closed, it cannot wait for a thread.
                    self.shield.offloads &= not isinstance(error, GeneratorExit)
                    resume, outcome = steps.throw, self.remember(error)
        except StopIteration as end:
            return end.value
        except BaseException as raised:
            self.original(raised)
            raise
        finally:
            self.thrown, outcome, args = None, None, []

    async def run_body(self, frame: OpenFrame, body: Body, timeout: float | None) -> Any:
        self.shield.release()
        with Inside(frame):
            value = await (body(frame) if timeout is None else _limited(frame, body, timeout))
        is_code = frame.attempt.stopped and frame.call and frame.call.step.kind == "code"
        if is_code and being_cancelled():
            # It may have caught the cancellation, and given only part of its result.
            raise frame.halt()
        return value

    async def run_side_effect(self, frame: OpenFrame, body: Body, timeout: float | None) -> Any:
        async def run() -> Any:
            frame.task = current_task()
            await marker.confirm_async(frame)
            with Inside(frame):
                return await (body(frame) if timeout is None else _limited(frame, body, timeout))

        def may_cut() -> bool:
            stopped = frame.attempt.stopped
            if stopped is not None and not frame.attempt.is_pausing:
                # A shutdown has a limit of its own.
                return stopped.outcome == "cancelled"
            return not frame.is_cancelled_by_us

        try:
            return await self.shield.outlast(run, may_cut)
        except CutOff:
            await frame.offload(requests.pause_in_doubt, frame)
            raise frame.halt() from None

    async def sleep(self, seconds: float) -> None:
        self.shield.release()
        await anyio.sleep(seconds)

    async def wait(self, frame: OpenFrame) -> None:
        self.shield.release()
        await self._at_gate(frame)

    async def wait_for_turn(self, frame: OpenFrame) -> None:
        await self.shield.run(lambda: self._at_gate(frame))

    async def linger(self, frame: OpenFrame, began: float, seconds: float) -> None:
        await cuts.linger(frame, began, seconds)

    async def take_turn(self, turns: Turns, moment: Moment, branched: bool) -> None:
        # On trio a shielded wait would hide the cancellation from the side effect that it unwinds.
        if isinstance(self.task, asyncio.Task) or not being_cancelled():
            await self.shield.run(lambda: turns.take(moment, branched, self.task))

    async def _at_gate(self, frame: OpenFrame) -> None:
        signal = Signal()
        self.on_wake = signal.set
        try:
            if not self.is_held:
                await anyio.sleep(POLL_SECONDS)
            elif not self.woken:
                with frame.waiting(signal):
                    await signal.wait()
        finally:
            frame.attempt.gate.leave(self)


async def _limited(frame: OpenFrame, body: Body, timeout: float) -> Any:
    stood = None
    try:
        with anyio.move_on_after(timeout):
            try:
                return await body(frame)
            except BaseException as cancelled:
                stood = cancelled.__traceback__
                raise
        if not frame.is_cancelled_by_us:
            await frame.offload(doubt.unwind, frame.attempt, frame.node)
        message = f"It took more than {timeout} s."
        # The frames of the cancellation say what the step was waiting for.
        raise RunFailure(
            "step_timeout", message, step_id=frame.step_id, limit=timeout
        ).with_traceback(stood)
    finally:
        # It holds this frame, which must not hold it in turn.
        del stood
