"""Steps under ``multiprocessing``, process pools and ``os.fork``.

A process that a step starts by itself cannot record a step, and so refuses it. The work of a
``multiprocessing.pool.ThreadPool`` belongs to the step that hands it out.
"""

from __future__ import annotations

import concurrent.futures
import functools
import multiprocessing.pool
import multiprocessing.process
import os
import time
from collections.abc import Callable
from typing import Any, NoReturn, cast

from opentelemetry import trace

from noetic_otel._core.interface import CURRENT, Frame
from noetic_otel._core.threads import POOLS, Job, job_of, wrap
from noetic_otel.errors import Halt, UsageError

_HANDING_OUT_SECONDS = 0.1
"""For the pool's own thread to put the work in its queue."""


class _Refusal:
    """The current frame in such a process. Only a thread that inherits it may look at it."""

    ended = halted = False
    span = trace.INVALID_SPAN

    def __getattr__(self, name: str) -> NoReturn:
        raise UsageError(
            "STEP_IN_FOREIGN_PROCESS",
            "A step, or the run, was used in a process that a step had started, such as a process"
            " pool's worker. Nothing there can be recorded.",
            "Give the step subprocess=True and call it from a ThreadPoolExecutor, or give the"
            " process a plain function.",
        )


_REFUSAL = cast(Frame, _Refusal())


def _refuse() -> None:
    CURRENT.set(_REFUSAL)


def _refusing(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = CURRENT.set(_REFUSAL)
    try:
        return function(*args, **kwargs)
    finally:
        CURRENT.reset(token)


class _RefusesOnArrival:
    def __reduce__(self) -> tuple[Any, ...]:
        return _refuse, ()


@wrap(multiprocessing.process.BaseProcess, "start")
def _start(start: Any, process: Any) -> None:
    if CURRENT.peek() is None:
        start(process)
    elif str(getattr(getattr(process, "_target", None), "__module__", "")).startswith(POOLS):
        # A pool may outlive the run, so it is each piece of its work that is marked.
        token = CURRENT.set(None)
        try:
            start(process)
        finally:
            CURRENT.reset(token)
    else:
        vars(process)["_noetic_refusal"] = _RefusesOnArrival()
        start(process)


@wrap(concurrent.futures.ProcessPoolExecutor, "submit")
def _submit(submit: Any, pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if CURRENT.peek() is not None:
        function = functools.partial(_refusing, function)
    return submit(pool, function, *args, **kwargs)


@wrap(multiprocessing.pool.Pool, "apply_async", "_map_async", "imap", "imap_unordered")
def _hand_out(method: Any, pool: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
    if (frame := CURRENT.peek()) is None:
        return method(pool, func, *args, **kwargs)
    if not isinstance(pool, multiprocessing.pool.ThreadPool):
        return method(pool, functools.partial(_refusing, func), *args, **kwargs)
    job = Job(frame)
    job.is_spreading = functools.partial(_is_spreading, pool, job.submitted)

    def work(*args: Any, **kwargs: Any) -> Any:
        try:
            return job.run(func, *args, **kwargs)
        except Halt as halt:
            # This pool passes on only an Exception. Anything else ends its thread, unanswered.
            raise concurrent.futures.CancelledError from halt

    result = method(pool, work, *args, **kwargs)
    if isinstance(result, multiprocessing.pool.ApplyResult):
        vars(result)["_noetic_work"] = job
    return result


def _is_spreading(pool: Any, submitted: float, threads: int) -> bool:
    is_new = time.monotonic() < submitted + _HANDING_OUT_SECONDS
    return threads < pool._processes and (is_new or not pool._inqueue.empty())  # noqa: SLF001


@wrap(multiprocessing.pool.ApplyResult, "get")
def _get(get: Any, result: Any, timeout: float | None = None) -> Any:
    try:
        return get(result, timeout)
    finally:
        if job := job_of(result):
            (job.collect if result.ready() else job.abandon)()


def _after_fork() -> None:
    if CURRENT.peek() is not None:
        _refuse()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
