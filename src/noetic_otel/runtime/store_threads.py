"""The threads in which an asyncio loop's tasks wait for a store across a network.

They are not the loop's own, since a program may fill those with waits for async steps. Nor are they
a ``ThreadPoolExecutor``: a step comes here twice, and its futures would add a sixth to the cost.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, Final

THREADS: Final = 8
"""The most for one loop."""
_EXIT_SECONDS: Final = 5.0


class Uncancellable(asyncio.Future[None]):
    """A task that is cancelled while it awaits this hears of that once this is done."""

    def cancel(self, msg: Any = None) -> bool:
        return False


class Job:
    __slots__ = ("_args", "_context", "_error", "_value", "_work", "ended", "has_run")

    def __init__(self, work: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self._context, self._work, self._args = contextvars.copy_context(), work, args
        self._value: Any = None
        self._error: BaseException | None = None
        self.has_run = False
        self.ended = Uncancellable()

    def run(self) -> None:
        try:
            self._value = self._context.run(self._work, *self._args)
        except BaseException as error:
            self._error = error
        self.has_run = True

    def result(self) -> Any:
        if self._error is not None:
            raise self._error
        return self._value


class _Threads:
    def __init__(self) -> None:
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._ended: deque[Job] = deque()
        self._loop_is_called = False
        self._started = 0
        self.unfinished: set[Job] = set()

    def start(self, job: Job) -> None:
        if self._started < min(len(self.unfinished) + 1, THREADS):
            threading.Thread(target=self._serve, name="noetic-store", daemon=True).start()
            self._started += 1
        self.unfinished.add(job)
        # A KeyboardInterrupt may have swallowed the last call.
        self._loop_is_called = False
        self._jobs.put(job)

    def close(self) -> None:
        for _ in range(self._started):
            self._jobs.put(None)

    def _serve(self) -> None:
        while (job := self._jobs.get()) is not None:
            job.run()
            self._ended.append(job)
            # Jobs that end together, as shared commits do, wake the loop once.
            if not self._loop_is_called:
                self._loop_is_called = True
                # Once the loop has closed, there is nobody left to tell.
                with contextlib.suppress(RuntimeError):
                    job.ended.get_loop().call_soon_threadsafe(self._wake_tasks)
            del job

    def _wake_tasks(self) -> None:
        self._loop_is_called = False
        while self._ended:
            self.unfinished.discard(job := self._ended.popleft())
            job.ended.set_result(None)


_by_loop: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Threads]
_by_loop = weakref.WeakKeyDictionary()


def start(loop: asyncio.AbstractEventLoop, work: Callable[..., Any], *args: Any) -> Job:
    """Call this on the loop."""
    if (threads := _by_loop.get(loop)) is None:
        _close_those_of_closed_loops()
        threads = _by_loop[loop] = _Threads()
        weakref.finalize(loop, threads.close).atexit = False
    threads.start(job := Job(work, args))
    return job


def _close_those_of_closed_loops() -> None:
    """A closed loop may be kept from the collector for long, by a traceback for one."""
    for reference in _by_loop.keyrefs():
        loop = reference()
        if loop is not None and loop.is_closed() and (threads := _by_loop.pop(loop, None)):
            threads.close()


def _finish_jobs() -> None:
    """A loop in a daemon thread may have the receipt of a side effect on its way to the store."""
    deadline = time.monotonic() + _EXIT_SECONDS
    for reference in _by_loop.keyrefs():
        loop = reference()
        threads = None if loop is None else _by_loop.get(loop)
        for job in list(threads.unfinished) if threads else ():
            while not job.has_run and time.monotonic() < deadline:
                time.sleep(0.005)


# As concurrent.futures does, so as to come before the `atexit` calls that close the stores.
with contextlib.suppress(RuntimeError):
    threading._register_atexit(_finish_jobs)  # type: ignore[attr-defined]
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_by_loop.clear)
