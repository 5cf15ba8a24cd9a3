"""Whether an attempt's tasks and threads can get on by themselves, or only wait for one another.

It is read off their stacks when somebody asks, so a run pays nothing for it. Whatever is not
recognised counts as work.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import enum
import gc
import logging
import math
import sys
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

from noetic_otel._core import threads
from noetic_otel._core.attempt import Attempt, OpenFrame
from noetic_otel._core.interface import CURRENT
from noetic_otel._runtime import stacks
from noetic_otel._runtime.stacks import Stack, name_of
from noetic_otel._telemetry.user_code import is_users

log = logging.getLogger("noetic_otel")


class Activity(enum.IntEnum):
    BLOCKED = 0
    """Only another task or thread can wake it."""
    WAITING = 1
    """It sleeps, or is in a wait that may end by itself."""
    UNRECORDED = 2
    """It works, but for a step that has been halted or has ended."""
    WORKING = 3


BLOCKED, WAITING, UNRECORDED, WORKING = Activity

_ANYIO = ("anyio._backends._asyncio:", "anyio._backends._trio:")
_LOCKS = (
    "threading:", "queue:", "asyncio.locks:", "asyncio.queues:", "asyncio.mixins:",
    "asyncio.tasks:wait_for", "anyio._core._synchronization:", "anyio.streams.memory:",
    "anyio.abc._streams:", "trio._sync:", "trio._channel:", "trio._abc:", "trio._core._traps:",
    "trio._core._parking_lot:", "noetic_otel._steps.concurrency:Signal.",
    *(at + kind for at in _ANYIO for kind in ("Event.", "Lock.", "Semaphore.", "CapacityLimiter.")),
)  # fmt: skip
# Waits for tasks and threads that have the waiter's context, and so are judged themselves.
_JOINS = (
    "asyncio.taskgroups:", "asyncio.tasks:as_completed.", "asyncio.tasks:_AsCompletedIterator.",
    "trio._core._run:Nursery.", "trio._threads:to_thread_run_sync",
    "concurrent.futures.thread:ThreadPoolExecutor.shutdown",
    "noetic_otel._steps.concurrency:Shield.", *(at + "TaskGroup." for at in _ANYIO),
    "anyio._core._tasks:TaskHandle.",
)  # fmt: skip
_SLEEPS = ("asyncio.tasks:sleep", "trio._timeouts:sleep")
_IN_ANYIO_THREAD = "anyio._backends._asyncio:AsyncIOBackend.run_sync_in_worker_thread"
_WORKERS = (
    "anyio._backends._asyncio:WorkerThread.run",
    "trio._threads:to_thread_run_sync.<locals>.worker_fn",
)
# Our other waits are for a subprocess, a server or the store.
_OUR_WAITS = (
    "noetic_otel._channels.",
    "noetic_otel._core.",
    "noetic_otel._flow.",
    "noetic_otel._runtime.",
    "noetic_otel._steps.",
    "noetic_otel._agent.",
)
_MAY_BE_TIMED = ("noetic_otel._core.threads:", "noetic_otel._core.turns:Turns.take_in_thread")
_NOT_OUR_WAITS = ("noetic_otel._core.process.", "noetic_otel._agent.acp.")

_last_seen: WeakKeyDictionary[Attempt, object] = WeakKeyDictionary()


def is_active(attempt: Attempt) -> bool:
    """The answer is no only from the second time that everything is found at the same wait."""
    return Survey(attempt).activity() is not BLOCKED


class Survey:
    """One look at an attempt. After ``activity``, it lists what it found."""

    def __init__(self, attempt: Attempt) -> None:
        self.threads: dict[int, OpenFrame] = {}
        """By id, each thread and the step that gave it its work."""
        self.in_steps: dict[int | None, OpenFrame] = {}
        """Those of them that run a step, each with its innermost."""
        self.own_loops: dict[int, list[Any]] = {}
        """The tasks of the event loops that those threads run."""
        self._attempt = attempt
        self._places: list[object] = []
        self._tasks: dict[Any, OpenFrame] = {}
        self._timed: set[Any] = set()

    def activity(self) -> Activity:
        try:
            with stacks.reading():
                found = max(self._look(), default=BLOCKED)
        except Exception:
            # What it reads changes under it.
            log.debug("Run %r could not be surveyed.", self._attempt.run.run_id, exc_info=True)
            found = WORKING
        # One that has just been woken still looks blocked.
        places = None if found else (self._attempt.transaction.span_count, frozenset(self._places))
        before, _last_seen[self._attempt] = _last_seen.get(self._attempt), places
        return WAITING if not found and places != before else found

    def _look(self) -> Iterator[Activity]:
        attempt = self._attempt
        innermost = {frame.task: frame for frame in list(attempt.open)}
        steps = {t.ident: f for t, f in innermost.items() if isinstance(t, threading.Thread)}
        self.in_steps = steps
        driver = getattr(attempt.thread, "ident", None)
        busy: Counter[Any] = Counter()
        for ident, top in sys._current_frames().items():
            if ident == threading.get_ident():
                continue
            stack, work = stacks.of_thread(top), threads.running.get(ident)
            owner = self._owner_of(stack, work)
            if owner and isinstance(work, threads.Job):
                busy[work.pool] += 1
            if owner := steps.get(ident) or owner:
                self.threads[ident] = owner
            elif ident != driver:
                continue
            if (loop := stacks.loop_in(stack)) is None:
                yield _for(owner or attempt.top, self._thread(stack))
            else:
                yield from self._loop(loop, stack, innermost, ident, owner)
        for job in threads.queued(attempt):
            if busy[job.pool] < job.pool._max_workers:
                yield _for(self._ours(job.frame) or attempt.top, WORKING)

    def _owner_of(self, stack: Stack, work: threads.Job | threads.Loan | None) -> OpenFrame | None:
        if work is not None:
            return self._ours(work.peek() if isinstance(work, threads.Loan) else work.frame)
        worker = stacks.find(stack[-8:], *_WORKERS)
        # An idle one has deleted the variable.
        return self._frame_in(worker.f_locals.get("context")) if worker else None

    def _ours(self, frame: object) -> OpenFrame | None:
        return frame if isinstance(frame, OpenFrame) and frame.attempt is self._attempt else None

    def _frame_in(self, context: contextvars.Context | None) -> OpenFrame | None:
        return None if context is None else self._ours(CURRENT.peek(context))

    def _loop(
        self,
        loop: Any,
        stack: Stack,
        steps: dict[Any, OpenFrame],
        ident: int,
        owner: OpenFrame | None,
    ) -> Iterator[Activity]:
        """``owner`` is the step whose thread runs the loop, if the application's does not."""
        is_asyncio = isinstance(loop, asyncio.AbstractEventLoop)
        tasks: list[Any] = list(asyncio.all_tasks(loop) if is_asyncio else loop.tasks)
        if owner is not None:
            self.own_loops[ident] = tasks
        self._tasks, foreign = {}, []
        for task in tasks:
            if frame := self._frame_in(_context_of(task)):
                self._tasks[task] = frame
            elif frame := steps.get(task) or (owner if is_asyncio else None):
                # It is in a run of its own.
                foreign.append(frame)
        for task, frame in self._tasks.items():
            if getattr(task.get_coro() if is_asyncio else task.coro, "cr_running", False):
                # While it holds the thread, no other task can do anything.
                self.threads[ident] = frame
                yield _for(frame, self._thread(stack))
                return
        yield from (_for(frame, WORKING) for frame in foreign)
        for timer in list(getattr(loop, "_scheduled", ())):
            if not timer.cancelled() and self._frame_in(timer._context):
                scope = getattr(timer._callback, "__self__", None)
                if task := getattr(scope, "_task", None) or getattr(scope, "_host_task", None):
                    self._timed.add(task)
                elif getattr(timer._callback, "__name__", "") != "_release_waiter":
                    yield WAITING
        for task, frame in self._tasks.items():
            yield _for(frame, self._asyncio_task(task) if is_asyncio else self._trio_task(task))

    def _thread(self, stack: Stack) -> Activity:
        top = stack[0]
        self._places.append((id(top), top.f_lasti))
        timed = False
        if name_of(top) == "threading:Condition.wait":
            timed = top.f_locals["timeout"] is not None
        elif not name_of(top).startswith(("threading:Thread.join", "threading:Thread._wait_for")):
            call = stacks.builtin_call(top.f_code, top.f_lasti)[-1:]
            if call == ("sleep",):
                return WAITING
            if call not in (("with",), ("acquire",), ("get",)) or not is_users(top):
                return WORKING
        if join := stacks.find(stack[:5], "noetic_otel._core.threads:_join"):
            if stacks.find(stack[:8], "concurrent.futures.thread:ThreadPoolExecutor.shutdown"):
                return BLOCKED
            return self._jobs([join.f_locals["thread"]], timed=join.f_locals["timeout"] is not None)
        caller = _caller(stack)
        if caller is not None and name_of(caller).startswith("concurrent.futures._base:"):
            held = caller.f_locals
            return self._jobs(list(held["fs"]) if "fs" in held else [held["self"]], timed=timed)
        if caller is not None and name_of(caller) == "multiprocessing.pool:ApplyResult.wait":
            job = threads.job_of(result := caller.f_locals["self"])
            if job in threads.running.copy().values():
                return self._jobs([result], timed=timed)
        return self._at_lock(caller, timed=timed)

    def _jobs(self, handles: Iterable[Any], *, timed: bool = False) -> Activity:
        """For one who waits for these threads, or for these futures of threads."""
        found = WAITING if timed else BLOCKED
        for handle in handles:
            job = threads.job_of(handle)
            is_future = isinstance(handle, concurrent.futures.Future)
            if not (job and self._ours(job.frame)) and not (is_future and handle.done()):
                found = max(found, WAITING if is_future and not handle.running() else WORKING)
        return found

    def _asyncio_task(self, task: Any) -> Activity:
        awaited = task._fut_waiter
        stack = stacks.of_coroutine(task.get_coro())
        if not stack or name_of(stack[0]).startswith(_SLEEPS):
            return WAITING
        if awaited is None or awaited.done():
            return WORKING
        self._places.append((id(task), id(awaited)))
        name, caller = name_of(stack[0]), _caller(stack)
        if name == "asyncio.tasks:wait_for" and (inner := stack[0].f_locals["fut"]) in self._tasks:
            # Before Python 3.12, the wait that it limits has a task of its own.
            self._timed.add(inner)
            return self._asyncio_task(inner)
        if name == "asyncio.tasks:wait_for":
            return max(WAITING, self._future(stack[0].f_locals["fut"], caller))
        if name == "asyncio.tasks:_wait":
            held = stack[0].f_locals
            found = max(self._future(future, caller) for future in list(held["fs"]))
            return max(found, BLOCKED if held["timeout"] is None else WAITING)
        if stacks.find(stack[:3], "noetic_otel._steps.concurrency:Shield.in_thread"):
            return WORKING
        if name == _IN_ANYIO_THREAD or (caller and name_of(caller).startswith(_JOINS)):
            return BLOCKED
        if name.startswith(_LOCKS):
            return self._at_lock(caller, timed=task in self._timed)
        return self._future(awaited, caller)

    def _future(self, future: Any, caller: FrameType | None) -> Activity:
        if future.done() or future in self._tasks:
            return BLOCKED
        if children := getattr(future, "_children", None):
            return max(self._future(child, caller) for child in children)
        # Only its callbacks know what `wrap_future` or `shield` made it for.
        for callback, _ in future._callbacks or ():
            if getattr(callback, "__module__", "") in ("asyncio.futures", "asyncio.tasks"):
                cells = dict(
                    zip(callback.__code__.co_freevars, callback.__closure__ or (), strict=True)
                )
                if "source" in cells:
                    return self._jobs([cells["source"].cell_contents])
                if "inner" in cells:
                    return self._future(cells["inner"].cell_contents, caller)
        users = caller is not None and is_users(caller)
        return WAITING if users and not isinstance(future, asyncio.Task) else WORKING

    def _trio_task(self, task: Any) -> Activity:
        stack = stacks.of_coroutine(task.coro)
        caller = _caller(stack)
        if caller is not None and name_of(caller).startswith(_SLEEPS):
            return WAITING
        if task._next_send_fn is not None:
            return WORKING
        self._places.append((id(task), id(stack[0])))
        if caller is not None and name_of(caller).startswith(_JOINS):
            return BLOCKED
        return self._at_lock(caller, timed=task._cancel_status.effective_deadline() < math.inf)

    def _at_lock(self, caller: FrameType | None, *, timed: bool) -> Activity:
        """A library's lock, queue or event often stands for its I/O."""
        name = "" if caller is None else name_of(caller)
        if caller is None or is_users(caller) or name.startswith(_MAY_BE_TIMED):
            return WAITING if timed else BLOCKED
        ours = name.startswith(_OUR_WAITS) and not name.startswith(_NOT_OUR_WAITS)
        return BLOCKED if ours else WORKING


def _for(frame: OpenFrame, activity: Activity) -> Activity:
    return (
        min(activity, UNRECORDED) if frame.ended or (frame.halted and not frame.guard) else activity
    )


def _caller(stack: Stack) -> FrameType | None:
    return next((frame for frame in stack if not name_of(frame).startswith(_LOCKS)), None)


def _context_of(task: Any) -> contextvars.Context | None:
    if not isinstance(task, asyncio.Future):
        return task.context  # type: ignore[no-any-return]
    if sys.version_info >= (3, 12):
        return task.get_context()  # type: ignore[attr-defined,no-any-return]
    # A task's own context comes before those of its callbacks.
    found = (held for held in gc.get_referents(task) if isinstance(held, contextvars.Context))
    return getattr(task, "_context", None) or next(found, None)
