"""Which step a thread works for. Python hands no context to a thread, so this module does.

Work in a pool belongs to the step that submitted it. A plain thread belongs to the step that
started it, while that step is open. Only our own variables and the step's span are carried, and
outside a run each wrapper calls the original and does nothing else.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import functools
import itertools
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import anyio.to_thread
from opentelemetry import context

from noetic_otel._core import strands
from noetic_otel._core.attempt import TRY, Attempt, OpenFrame, Try
from noetic_otel._core.interface import CURRENT, Frame
from noetic_otel._steps.concurrency import current_task, is_cancellation, on_event_loop
from noetic_otel._steps.inherited import Lent
from noetic_otel.errors import Halt

# Threads that these start serve whoever comes, and each piece of their work has its own context.
POOLS = ("concurrent.futures.", "multiprocessing.", "anyio._backends.", "trio._core.")
_TASK_MAKERS = (
    ("uvloop", "Loop", "create_task"),
    ("trio._core._run", "Runner", "spawn_impl"),
)
ON_START: list[Callable[[threading.Thread], None]] = []
"""Each hears of a thread in its starter. Another wrapper of ``start`` would hide that starter."""
_JOIN_SECONDS = 0.25
_WORK = "_noetic_work"
_TIMES = "_noetic_times"


class Job:
    """A piece of a pool's work, or all that a plain thread does."""

    def __init__(self, frame: Frame, pool: Any = None) -> None:
        self.frame = frame
        self.tried = TRY.peek()
        self.pool = pool
        self.tracing = context.Context(context.get_current().copy())
        """Its submitter's OpenTelemetry context: the current span, and any baggage."""
        self.parent = current_job()
        """The job that submitted it."""
        self.effects: list[Any] = []
        self.submitted = time.monotonic()
        self.abandoned: float | None = None
        """When its waiter gave up on it, unless somebody has had its result since."""
        self.collected = False
        self.ended = math.inf
        self.is_spreading: Callable[[int], bool] | None = None
        """If many threads share it: whether more than so many are about to take it up."""

    def abandon(self) -> None:
        if self.abandoned is None and not self.collected:
            self.abandoned = time.monotonic()
            _crew_of(self.frame).abandoned[self] = None

    def collect(self) -> None:
        self.collected = True
        if self.abandoned is not None:
            self.abandoned = None
            _crew_of(self.frame).abandoned.pop(self, None)

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        frame, tried = CURRENT.set(self.frame), TRY.set(self.tried)
        span = context.attach(self.tracing)
        try:
            with _working(self):
                return function(*args, **kwargs)
        finally:
            self.ended = time.perf_counter()
            context.detach(span)
            TRY.reset(tried)
            CURRENT.reset(frame)


class Loan:
    """A plain thread's hold on its step. Nothing of the run is left in it after the attempt."""

    pool = is_spreading = None

    def __init__(self, job: Job) -> None:
        self.job: Job | None = job
        self.used = False
        self.halted = False
        """Its step was unwound by a stop."""
        _crew_of(job.frame).loans.add(self)

    def peek(self) -> Frame | None:
        if (job := self.job) is None or job.frame.ended:
            return None
        tried = job.tried
        return None if tried and tried.ended and tried.frame is job.frame else job.frame

    def frame(self) -> Frame | None:
        job = self.job
        if (frame := self.peek()) is not None:
            self.used = True
        elif self.used and (job.frame.halted if job else self.halted):
            # It would otherwise do the rest of a stopped run's steps, with no record of them.
            raise Halt
        return frame

    def tried(self) -> Try | None:
        job = self.job
        return job.tried if job and self.peek() else None

    def end(self) -> None:
        if (job := self.job) is not None:
            self.halted, self.job = job.frame.halted, None

    def run(self, function: Callable[[], object]) -> None:
        CURRENT.set(Lent(self.frame, self.peek))
        TRY.set(Lent(self.tried, self.tried))
        context.attach(_LentSpan(self))
        with _working(self):
            try:
                function()
            except BaseException as error:
                if not (is_halt(error) or (self.used and is_cancellation(error))):
                    raise


class _LentSpan(context.Context):
    """An OpenTelemetry context that holds its starter's for as long as the loan lasts."""

    def __init__(self, loan: Loan) -> None:
        self._loan = loan

    def copy(self) -> dict[str, object]:
        job = self._loan.job
        return dict(job.tracing) if job and self._loan.peek() else {}

    def get(self, key: str, default: Any = None) -> Any:
        return self.copy().get(key, default)


class _Crew:
    """What an attempt has in threads."""

    def __init__(self) -> None:
        self.queued: set[Job] = set()
        self.starting: set[Job | Loan] = set()
        """What has been handed to a thread other than a pool's, and has not begun."""
        self.awaited: set[Job] = set()
        """What a task has handed to a thread of anyio's or trio's, until that task goes on."""
        self.abandoned: dict[Job, None] = {}
        self.loans: WeakSet[Loan] = WeakSet()
        self.numbers: WeakKeyDictionary[Frame, Iterator[int]] = WeakKeyDictionary()
        """For the futures that each step submits."""


_crews: dict[Attempt, _Crew] = {}
running: dict[int, Job | Loan] = {}
"""By thread id."""


def _crew_of(frame: Frame) -> _Crew:
    if not isinstance(frame, OpenFrame):
        # It stands for a frame of another process.
        return _Crew()
    attempt = frame.attempt
    if (crew := _crews.get(attempt)) is None:
        crew = _crews.setdefault(attempt, _Crew())
        attempt.on_end.append(functools.partial(_disband, attempt))
        if attempt.top.ended:
            _disband(attempt)
    return crew


def _disband(attempt: Attempt) -> None:
    if crew := _crews.pop(attempt, None):
        # A copy, since threads may be adding to it.
        for reference in crew.loans.data.copy():  # type: ignore[attr-defined]
            if loan := reference():
                loan.end()


@contextlib.contextmanager
def _working(work: Job | Loan) -> Iterator[None]:
    thread = threading.get_ident()
    outer, running[thread] = running.get(thread), work
    # Only now, so that it is always to be found in one place or the other.
    _note_begun(work)
    try:
        yield
    finally:
        if outer is None:
            running.pop(thread, None)
        else:
            running[thread] = outer


def _note_begun(work: Job | Loan) -> None:
    if (job := work.job if isinstance(work, Loan) else work) is not None:
        crew = _crew_of(job.frame)
        crew.queued.discard(job)
        crew.starting.discard(work)


def current_job() -> Job | None:
    """The job that the caller is in, if that is of the caller's own run."""
    work = running.get(threading.get_ident())
    job = work.job if isinstance(work, Loan) else work
    if job is None or not isinstance(frame := CURRENT.peek(), OpenFrame):
        return None
    return job if frame.attempt is getattr(job.frame, "attempt", None) else None


def _current_strand(frame: Frame) -> strands.Strand | None:
    return strands.of(frame, current_task(), current_job())


def current_place() -> int | None:
    """Where the calling task or thread stands, unless it is its step's own."""
    strand = (frame := CURRENT.peek()) and _current_strand(frame)
    return strand.place if strand else None


def abandoned(attempt: Attempt) -> Collection[Job]:
    crew = _crews.get(attempt)
    return list(crew.abandoned) if crew else ()


def queued(attempt: Attempt) -> Collection[Job]:
    crew = _crews.get(attempt)
    return list(crew.queued) if crew else ()


def starting(attempt: Attempt) -> Collection[Job | Loan]:
    crew = _crews.get(attempt)
    return list(crew.starting) if crew else ()


def is_handing_over(attempt: Attempt) -> bool:
    """Whether work is on its way to a thread other than a pool's, or a result from one."""
    if (crew := _crews.get(attempt)) is None:
        return False
    return bool(crew.starting) or any(job.ended < math.inf for job in list(crew.awaited))


def orphans() -> set[int]:
    """The threads of halted steps that Python would wait for at its exit."""
    waited_for = {thread.ident for thread in threading.enumerate() if not thread.daemon}
    return {
        ident
        for ident, work in running.copy().items()
        if ident in waited_for and (work.halted if isinstance(work, Loan) else work.frame.halted)
    }


def job_of(handle: object) -> Job | None:
    """The job of a future, or of a plain thread."""
    work = getattr(handle, _WORK, None)
    return work.job if isinstance(work, Loan) else work


class Times:
    """When one of asyncio's tasks or futures was first seen, and when it ended, as ranks."""

    _ranks = itertools.count()

    def __init__(self) -> None:
        self.began, self.ended = next(self._ranks), math.inf

    def note_end(self, future: object) -> None:
        self.ended = next(self._ranks)


def times_of(future: object) -> Times | None:
    return getattr(future, _TIMES, None)


def time_future(future: object) -> None:
    if times_of(future) is None and isinstance(future, asyncio.Future):
        setattr(future, _TIMES, times := Times())
        future.add_done_callback(times.note_end)


def is_halt(error: BaseException | None) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(is_halt(inner) for inner in error.exceptions)
    return isinstance(error, Halt)


class Future(concurrent.futures.Future[Any]):
    """Tells its job whether anybody still waits for it."""

    _noetic_work: Job
    _noetic_number: int

    def __hash__(self) -> int:
        """``wait`` gives sets of futures, whose order a resume must repeat."""
        return self._noetic_number

    def cancel(self) -> bool:
        job = self._noetic_work
        if cancelled := super().cancel():
            _crew_of(job.frame).queued.discard(job)
            job.collect()
        elif not self.done() or on_event_loop():
            # A task can be cancelled while the result is on its way to the loop.
            job.abandon()
        return cancelled

    def result(self, timeout: float | None = None) -> Any:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        try:
            error = super().exception(timeout)
        except TimeoutError:
            self._noetic_work.abandon()
            raise
        self._noetic_work.collect()
        return error

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        if (frame := CURRENT.peek()) is None:
            return super().add_done_callback(fn)
        job = Job(frame)

        def call(future: object) -> None:
            # It would end the pool's thread.
            with contextlib.suppress(Halt):
                job.run(fn, future)

        return super().add_done_callback(call)


def wrap(owner: object, *names: str) -> Callable[[Callable[..., Any]], None]:
    """Put a function in place of each of these methods. It is given the original first."""

    def replace(name: str, wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, method)

    def decorate(wrapper: Callable[..., Any]) -> None:
        for name in names:
            replace(name, wrapper)

    return decorate


@wrap(concurrent.futures.ThreadPoolExecutor, "submit")
def _submit(submit: Any, pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (frame := CURRENT.peek()) is None:
        return submit(pool, function, *args, **kwargs)
    job, waiting = Job(frame, pool), _crew_of(frame).queued
    strands.give(job, strands.begin(frame, _current_strand(frame), function))
    waiting.add(job)
    try:
        future = submit(pool, functools.partial(job.run, function), *args, **kwargs)
    except BaseException:
        waiting.discard(job)
        raise
    numbers = _crew_of(frame).numbers.setdefault(frame, itertools.count())
    vars(future).update(_noetic_number=next(numbers))
    vars(future)[_WORK], future.__class__ = job, Future
    return future


@wrap(threading.Thread, "start")
def _start(start: Any, thread: Any) -> None:
    frame = CURRENT.peek()
    if frame is not None and thread.ident is None and not _is_shared(thread):
        loan = vars(thread)[_WORK] = Loan(job := Job(frame))
        _crew_of(frame).starting.add(loan)
        work = getattr(thread, "_target", None) or type(thread)
        strands.give(job, strands.begin(frame, _current_strand(frame), work))
        run = thread.run

        def run_lent() -> None:
            vars(thread).pop("run", None)
            loan.run(run)

        thread.run = run_lent
    for hear in ON_START:
        hear(thread)
    start(thread)


def _create_task(create: Any, *args: Any, **options: Any) -> Any:
    task = create(*args, **options)
    if (frame := CURRENT.peek()) is not None:
        time_future(task)
        coro = task.get_coro() if hasattr(task, "get_coro") else getattr(task, "coro", None)
        strands.give(task, strands.begin(frame, _current_strand(frame), coro))
    return task


@functools.cache
def _track_tasks(loop: Any, method: str) -> None:
    wrap(loop, method)(_create_task)


_track_tasks(asyncio.BaseEventLoop, "create_task")


def _is_shared(thread: threading.Thread) -> bool:
    """Whether it is a pool's or our own. Its starter is hidden if others have wrapped ``start``."""
    starter = str(sys._getframe(3).f_globals.get("__name__"))
    code = str(getattr(getattr(thread, "_target", None) or type(thread), "__module__", ""))
    ours = starter.startswith("noetic_otel.") or thread.name.startswith("noetic-")
    return ours or code.startswith(POOLS) or starter.startswith("asyncio.")


@wrap(threading.Thread, "join")
def _join(join: Any, thread: threading.Thread, timeout: float | None = None) -> None:
    if (job := job_of(thread)) is None:
        return join(thread, timeout)  # type: ignore[no-any-return]
    # In short waits, since nothing could wake the caller from a long one if its run stops.
    join(thread, _JOIN_SECONDS if timeout is None else timeout)
    while thread.is_alive():
        if timeout is not None:
            return job.abandon()
        join(thread, _JOIN_SECONDS)
    return None


@wrap(threading.Thread, "is_alive")
def _is_alive(is_alive: Any, thread: threading.Thread) -> bool:
    alive: bool = is_alive(thread)
    if not alive and (job := job_of(thread)):
        job.collect()
    return alive


@functools.cache
def _track(to_thread: Any) -> None:
    """anyio and trio carry the context themselves, but their threads can be abandoned too."""
    run_sync = to_thread.run_sync

    @functools.wraps(run_sync)
    async def tracked(*args: Any, **options: Any) -> Any:
        if not args or (frame := CURRENT.peek()) is None:
            return await run_sync(*args, **options)
        job = Job(frame)
        # Its caller waits for it, and so lends it its place.
        strands.give(job, _current_strand(frame))

        def work() -> Any:
            try:
                with _working(job):
                    return args[0](*args[1:])
            finally:
                job.ended = time.perf_counter()

        crew = _crew_of(frame)
        crew.starting.add(job)
        crew.awaited.add(job)
        try:
            return await run_sync(work, **options)
        except BaseException as error:
            if is_cancellation(error) and (job.effects or job in running.copy().values()):
                job.abandon()
            raise
        finally:
            crew.starting.discard(job)
            crew.awaited.discard(job)

    to_thread.run_sync = tracked


def track_libraries() -> None:
    """Called as an attempt begins, since trio and uvloop may have been imported after us."""
    _track(anyio.to_thread)
    if trios := sys.modules.get("trio.to_thread"):
        _track(trios)
    for module, name, method in _TASK_MAKERS:
        if hasattr(loop := getattr(sys.modules.get(module), name, None), method):
            _track_tasks(loop, method)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=running.clear)
