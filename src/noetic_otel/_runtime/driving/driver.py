"""Takes a run through one attempt: open it, call the root step, drain, close."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple

import anyio

from noetic_otel._channels.port import port_of
from noetic_otel._core.attempt import Attempt
from noetic_otel._core.interface import CURRENT
from noetic_otel._core.wait_book import Service, Suspended
from noetic_otel._runtime.driving import signals
from noetic_otel._runtime.driving.attempts import close_attempt, end_strays, open_attempt
from noetic_otel._runtime.driving.completed import replay_result
from noetic_otel._runtime.driving.lookout import Lookout
from noetic_otel._runtime.driving.propagation import baggage_of
from noetic_otel._runtime.engine import Engine, frame_engine, root_arguments
from noetic_otel._runtime.launch import spawn_of
from noetic_otel._runtime.targets import is_same_module, located, module_of
from noetic_otel._steps.concurrency import Shield, current_task, loop_caller, on_event_loop
from noetic_otel._steps.definition import Step, definition_of, is_async, is_step
from noetic_otel._steps.policy import Budget
from noetic_otel._steps.signature import earlier_forms
from noetic_otel._store.records import Run
from noetic_otel._store.removals import past_of
from noetic_otel._store.sql import SqlStore
from noetic_otel.errors import UsageError

_POLL_SECONDS = 0.005
# A command that is closing a dead attempt's spans holds the run for a moment.
_PATIENCE_SECONDS = 0.5


class _Result(NamedTuple):
    """The run had completed, so there is nothing to run."""

    value: Any


async def drive(
    engine: Engine,
    step: Step,
    args: tuple[Any, ...],
    run: Run,
    budget: Budget | None = None,
    *,
    unwanted: Callable[[], bool] = lambda: False,
    service: Service | None = None,
) -> Any:
    """``unwanted`` is asked once the attempt is live, for an interrupt that came as it opened.

    With a ``service`` that wakes it, the run may give up its place, and this raises ``Suspended``.
    """
    with signals.listening(engine) as listener, closing(Lookout()) as lookout:
        try:
            return await _attempt(engine, step, args, run, budget, unwanted, lookout, service)
        except GeneratorExit:
            listener.interruption = None
            raise
        finally:
            if (interruption := listener.interruption) is not None:
                # To unwind now would cancel the side effects of this loop's other runs.
                await Shield().run(lambda: _until_set(interruption.settled))
                interruption.deliver()


async def _attempt(
    engine: Engine,
    step: Step,
    args: tuple[Any, ...],
    run: Run,
    budget: Budget | None,
    unwanted: Callable[[], bool],
    lookout: Lookout,
    service: Service | None,
) -> Any:
    shield, deadline = Shield(engine.store.remote), time.monotonic() + _PATIENCE_SECONDS
    call = shield.call
    while (attempt := await call(_begin, engine, step, args, run, budget, deadline)) is None:
        shield.release()
        await anyio.sleep(_POLL_SECONDS * 10)
    if isinstance(attempt, _Result):
        shield.release()
        return attempt.value
    attempt.waits.service = service
    value, error, shutdown = None, None, False
    token, task = CURRENT.set(attempt.top), current_task()
    try:
        shield.release()
        if unwanted():
            attempt.interrupt()
        with anyio.CancelScope() as cancellable:
            soon = loop_caller()
            attempt.cancel_root = lambda: soon(cancellable.cancel)
            attempt.top.task, attempt.thread = task, threading.current_thread()
            await call(port_of(attempt).open, attempt)
            with baggage_of(attempt.run):
                value = await attempt.top.invoke(step, *args)
        if cancellable.cancelled_caught:
            attempt.top.halted = True
    except BaseException as raised:
        if isinstance(raised, GeneratorExit) or current_task() is not task:
            # Its loop has stopped, and the collector is closing it.
            _end(attempt, None, raised, True)
            raise
        error, shutdown = raised, lookout.blames_shutdown(raised)
    CURRENT.reset(token)
    try:
        if end_strays(attempt, error):
            await shield.run(lambda: _drain(attempt, error))
    finally:
        error = await call(_end, attempt, value, error, shutdown)
    shield.release()
    if error is not None:
        raise error
    return value


def drive_sync(
    engine: Engine,
    step: Step,
    args: tuple[Any, ...],
    run: Run,
    budget: Budget | None = None,
    service: Service | None = None,
) -> Any:
    """A ``def`` root runs in the calling thread, with no event loop."""
    if is_async(step):
        if on_event_loop():
            raise UsageError(
                "RUN_SYNC_IN_EVENT_LOOP",
                "run_sync was called from inside an event loop.",
                "Write `await runtime.run(...)` here.",
            )
        return anyio.run(lambda: drive(engine, step, args, run, budget, service=service))
    with signals.listening(engine) as listener:
        try:
            return _attempt_sync(engine, step, args, run, budget, service)
        finally:
            if (interruption := listener.interruption) is not None:
                interruption.settled.wait()
                interruption.deliver()


def _attempt_sync(
    engine: Engine,
    step: Step,
    args: tuple[Any, ...],
    run: Run,
    budget: Budget | None,
    service: Service | None,
) -> Any:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while (attempt := _begin(engine, step, args, run, budget, deadline)) is None:
        time.sleep(_POLL_SECONDS * 10)
    if isinstance(attempt, _Result):
        return attempt.value
    attempt.waits.service = service
    value, error = None, None
    token = CURRENT.set(attempt.top)
    try:
        attempt.top.task, attempt.thread = current_task(), threading.current_thread()
        port_of(attempt).open(attempt)
        with baggage_of(attempt.run):
            value = step(*args)
    except BaseException as raised:
        error = raised
    CURRENT.reset(token)
    try:
        while end_strays(attempt, error):
            time.sleep(_POLL_SECONDS)
    finally:
        error = _end(attempt, value, error)
    if error is not None:
        raise error
    return value


async def _until_set(event: threading.Event) -> None:
    while not event.is_set():
        await anyio.sleep(_POLL_SECONDS)


async def _drain(attempt: Attempt, error: BaseException | None) -> None:
    while end_strays(attempt, error):
        await anyio.sleep(_POLL_SECONDS)


def _begin(
    engine: Engine,
    step: Step,
    args: tuple[Any, ...],
    run: Run,
    budget: Budget | None,
    deadline: float,
) -> Attempt | _Result | None:
    """``None`` if the run is in use, and may soon not be."""
    stored = enrol(engine, run, step, args)
    is_bare = stored.status != "completed" and is_step(step)
    if is_bare and (spawn_id := spawn_of(engine.store, stored)) is not None:
        raise UsageError(
            "RUN_ARGUMENTS_CHANGED",
            f"Run {run.run_id!r} was started by the spawn {spawn_id!r}, and this call would"
            " run it without that spawn's layers or process.",
            "Resume it by its id, or choose a new run_id.",
        )
    # Whoever wrapped a detached child's step has located it.
    call = located(stored, step) if is_bare else run
    try:
        attempt = open_attempt(engine, run.run_id, budget, call=call)
    except UsageError as error:
        brief = error.code == "RUN_IN_USE" and run.run_id not in engine.live
        if brief and time.monotonic() < deadline:
            return None
        raise
    if attempt.run.status == "completed":
        return _Result(replay_result(attempt, definition_of(step) if is_step(step) else None))
    engine.live[run.run_id] = attempt
    engine.interrupted = False
    if engine.closed or signals.is_interrupting(engine):
        engine.interrupt()
    engine.on_live()
    return attempt


def enrol(engine: Engine, run: Run, step: Step | None = None, args: tuple[Any, ...] = ()) -> Run:
    """Store the run if it is new, and refuse its id if that belongs to another call."""
    if not isinstance(engine.store, SqlStore):
        # Ours do this as they insert the run.
        run = past_of(engine.store, run.run_id).given_to(run)
    stored = engine.store.create_run(run)
    hint = "Make the same call to resume it, or choose a new run_id."
    if stored.name != run.name:
        other = f"the step {stored.name!r}"
    elif not is_same_module(module_of(stored), module_of(run)):
        other = f"the {stored.name!r} of {module_of(stored)}, not that of {module_of(run)}"
        hint = (
            "Choose a new run_id. If that code has moved, say so once:"
            f" noetic-otel resume {run.run_id} --step MODULE:STEP"
        )
    elif not has_same_arguments(engine, stored, run, step, args):
        other = "other arguments"
    else:
        return stored
    raise UsageError("RUN_ARGUMENTS_CHANGED", f"Run {run.run_id!r} was started with {other}.", hint)


def has_same_arguments(
    engine: Engine, stored: Run, run: Run, step: Step | None, args: tuple[Any, ...]
) -> bool:
    if stored.arguments_digest == run.arguments_digest:
        return True
    if stored.status == "completed" and run.arguments and stored.arguments == run.arguments:
        # A parameter's name or default has changed, which is nothing to a run that will not run.
        return True
    forms = earlier_forms(root_arguments(definition_of(step), args)) if is_step(step) else ()
    return stored.arguments_digest in map(engine.digest, forms)


def _end(
    attempt: Attempt, value: Any, error: BaseException | None, shutdown: bool = False
) -> BaseException | None:
    live, run_id = frame_engine(attempt.top).live, attempt.run.run_id
    try:
        error = close_attempt(attempt, value, error, shutdown=shutdown)
        if isinstance(error, Suspended) and attempt.waits.service is not None:
            attempt.waits.service.note_suspension(attempt.run)
        return error
    finally:
        # Only now, since a shutdown takes an attempt that is not listed for closed.
        if live.get(run_id) is attempt:
            live.pop(run_id, None)
        while attempt.on_end:
            attempt.on_end.pop()()
