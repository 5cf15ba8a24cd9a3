"""Ends a stopped attempt whose code waits for what a halted worker will never do.

A stop unwinds only those who call a step. Whoever waits for them on a queue, an event or a flag of
the program's own is cancelled from here, or has ``Halt`` raised in its thread.
"""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import inspect
import logging
import queue
import sys
import threading
import time
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

from noetic_otel import _clock as clock
from noetic_otel._core import threads
from noetic_otel._core.attempt import Attempt, OpenFrame
from noetic_otel._runtime import stacks
from noetic_otel._runtime.activity import BLOCKED, WAITING, WORKING, Activity, Survey
from noetic_otel._runtime.driving import signals
from noetic_otel._telemetry.user_code import is_users
from noetic_otel.errors import Halt

SHORT_SECONDS = 3.0
"""For halted code to tidy up, and for somebody outside the run to free a step that is blocked."""
LONG_SECONDS = 15.0
"""For a step that does nothing but sleep or poll."""

_WAITS = ("threading:Condition.wait", "threading:Thread.join", "threading:Thread._wait_for")
_BOOKKEEPING = ("noetic_otel._store.", "noetic_otel._telemetry.", "noetic_otel._ledger.")


class _Clock:
    """How long an attempt has been found idle since a step last ended."""

    def __init__(self, open_steps: int) -> None:
        self.open_steps = open_steps
        self.blocked = self.idle = 0.0
        self._read_at = clock.monotonic()

    def add(self, activity: Activity) -> None:
        before, self._read_at = self._read_at, clock.monotonic()
        passed = self._read_at - before
        self.blocked = self.blocked + passed if activity is BLOCKED else 0.0
        self.idle += passed if activity < WORKING else 0.0


_clocks: WeakKeyDictionary[Attempt, _Clock] = WeakKeyDictionary()


def unwind_if_stuck(attempt: Attempt) -> None:
    """Called now and then. A shutdown has a deadline of its own."""
    if attempt.stopped is None or attempt.stopped.outcome == "interrupted":
        return
    frames, survey = list(attempt.open), Survey(attempt)
    if (clock := _clocks.get(attempt)) is None or clock.open_steps != len(frames):
        clock = _clocks[attempt] = _Clock(len(frames))
    clock.add(activity := survey.activity())
    if any(map(_is_in_side_effect, frames)):
        # Only what stands in its way is unwound.
        stuck = clock.blocked > LONG_SECONDS
    elif any(frame.guard or not frame.halted for frame in frames):
        stuck = clock.blocked > SHORT_SECONDS or clock.idle > LONG_SECONDS
    else:
        patience = SHORT_SECONDS if activity is WAITING else LONG_SECONDS
        stuck = activity is BLOCKED or clock.idle > patience
    if stuck and activity < WORKING:
        del _clocks[attempt]
        # With this lock held, no thread is in a commit, and none can open or close a step.
        with attempt.transaction:
            if list(attempt.open) == frames and not attempt.top.ended:
                _unwind(attempt, frames, survey)


def _is_in_side_effect(frame: OpenFrame) -> bool:
    return frame.guard is not None and not frame.guard.halted and not frame.guard.ended


def _unwind(attempt: Attempt, frames: list[OpenFrame], survey: Survey) -> None:
    spared = {above for frame in frames if _is_in_side_effect(frame) for above in frame.chain()}
    tasks = {frame.task for frame in frames if frame not in spared}
    tasks -= {frame.task for frame in spared}
    for frame in frames:
        if frame not in spared:
            frame.halt()
    idents = set()
    for ident, frame in survey.threads.items():
        plain = isinstance(threads.running.get(ident), threads.Loan)
        # A plain thread that is in no step holds nothing up, and may be a library's.
        if _is_in_side_effect(frame) or (plain and ident not in survey.in_steps):
            continue
        # Nor is it for us to end what a finished step left running.
        if frame.ended and not frame.halted:
            continue
        frame.halt()
        idents.add(ident)
        for task in () if spared else survey.own_loops.get(ident, ()):
            if isinstance(task, asyncio.Task):
                tasks.add(task)
            elif task is task._runner.main_task:
                task._runner.entry_queue.run_sync_soon(task.parent_nursery.cancel_scope.cancel)
    _interrupt(idents)
    if attempt.cancel_root is not None and not spared:
        attempt.cancel_root()
    for task in tasks - {attempt.top.task}:
        # Its loop may have closed.
        with contextlib.suppress(RuntimeError):
            if isinstance(task, asyncio.Task):
                task.get_loop().call_soon_threadsafe(task.cancel)


@stacks.reading()
def _interrupt(idents: set[int]) -> None:
    """Raise ``Halt`` in each of these threads that waits, or is in the program's own code."""
    tops = sys._current_frames()
    others = [_queue_at(top) for ident, top in tops.items() if ident not in idents]
    for ident in idents & tops.keys():
        top = tops[ident]
        if not (is_users(top) or _is_waiting(top)) or any(
            stacks.name_of(frame).startswith(_BOOKKEEPING) for frame in stacks.of_thread(top)
        ):
            continue
        waiter = top.f_locals.get("waiter") if stacks.name_of(top) == _WAITS[0] else None
        source = _queue_at(top)
        if sys._current_frames().get(ident) is not top:
            continue
        # It is raised once the thread runs Python again, so the thread must be woken too.
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(ident), ctypes.py_object(Halt))
        if waiter is not None:
            with contextlib.suppress(RuntimeError):
                waiter.release()
        elif source is not None and source not in others:
            source.put(None)
        elif ident == threading.main_thread().ident:
            signals.wake_main_thread()


def _is_waiting(top: FrameType) -> bool:
    name = stacks.name_of(top)
    sleeps = stacks.builtin_call(top.f_code, top.f_lasti)[-1:] == ("sleep",)
    return name.startswith(_WAITS) or (sleeps and not name.startswith("noetic_otel."))


def _queue_at(top: FrameType) -> queue.SimpleQueue[Any] | None:
    """The ``SimpleQueue`` that a thread waits on. Only an item wakes it."""
    names = stacks.builtin_call(top.f_code, top.f_lasti)
    if names[1:][-1:] != ("get",):
        return None
    found = top.f_locals.get(names[0], top.f_globals.get(names[0]))
    for name in names[1:-1]:
        found = inspect.getattr_static(found, name, None)
    return found if type(found) is queue.SimpleQueue else None


def _release_orphans() -> None:
    """Python waits at its exit for threads, and a halted step's may wait for it in turn."""
    deadline, seen = clock.monotonic() + LONG_SECONDS, set[FrameType]()
    while orphans := threads.orphans():
        late = clock.monotonic() > deadline
        with stacks.reading():
            tops = {ident: top for ident, top in sys._current_frames().items() if ident in orphans}
            stuck = {ident for ident, top in tops.items() if _is_stuck(top, late=late)}
        _interrupt({ident for ident in stuck if late or tops[ident] in seen})
        seen = {tops[ident] for ident in stuck}
        time.sleep(0.1)


def _is_stuck(top: FrameType, *, late: bool) -> bool:
    untimed = stacks.name_of(top) == _WAITS[0] and top.f_locals["timeout"] is None
    return untimed or _queue_at(top) is not None or (late and _is_waiting(top))


def _is_news(record: logging.LogRecord) -> bool:
    """A task that a stop has unwound has not failed, whether or not anybody awaits it."""
    return not (isinstance(record.exc_info, tuple) and threads.is_halt(record.exc_info[1]))


logging.getLogger("asyncio").addFilter(_is_news)
with contextlib.suppress(RuntimeError):
    threading._register_atexit(_release_orphans)  # type: ignore[attr-defined]
