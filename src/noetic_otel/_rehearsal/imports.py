"""Tells which calls that were blocked during the imports can have changed the user's code.

What a module's top level asks of the network, such as a flag, may decide which steps are called.
What a library asks as it is itself imported, or a pool's thread keeps asking, is its own affair.
A daemon thread's call counts only if the top level may have waited for what came of it.
"""

from __future__ import annotations

import functools
import math
import queue
import threading
import time
from bisect import bisect_right
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any, NamedTuple

from noetic_otel._core.threads import ON_START, wrap
from noetic_otel._rehearsal.system_calls import Refusal
from noetic_otel._telemetry.user_code import is_users_module

_SETTLE_SECONDS = 0.5
"""For a short task to end, so that its verdict does not depend on how quick the imports were."""
_WAITS = (
    (threading.Event, "wait", "_cond"),
    (threading.Semaphore, "acquire", "_cond"),
    (queue.Queue, "get", "not_empty"),
    (queue.Queue, "join", "all_tasks_done"),
    (Future, "result", "_condition"),
    (Future, "exception", "_condition"),
)
"""Each with its condition, which it does not wait on if the other thread was quicker."""


class Imports(NamedTuple):
    """Each name is that of a module of the user's, or empty for a library's."""

    times: list[float]
    modules: list[str]
    """The one whose top level ran from each of those times on."""
    threads: dict[int, tuple[str, float]]
    """The one that started each Python thread, and until when the thread's calls count."""
    refusals: list[Refusal]
    """Those of Python's sockets. Only the parent process hears of the others."""

    def doubt(self, others: Iterable[Refusal]) -> str | None:
        """Why the code may not be what a resume would run."""
        for refusal in sorted([*self.refusals, *others]):
            importing = self.modules[bisect_right(self.times, refusal.at) - 1]
            module, until = self.threads.get(refusal.thread, (importing, math.inf))
            if module and refusal.at <= until:
                return (
                    f"The module {module} {refusal.words} as it was imported, which was blocked."
                    " Make that call in a step, or in code that only starts the program."
                )
        return None


@dataclass(eq=False)
class _Family:
    """A daemon thread with all that it has started in turn, or any other thread alone."""

    module: ModuleType | None
    is_daemon: bool
    threads: list[threading.Thread] = field(default_factory=list)
    has_failed: bool = False

    def has_ended(self, deadline: float) -> bool:
        # The list may grow meanwhile, but a thread is in it before its starter can end.
        for thread in self.threads:
            if thread.is_alive():
                thread.join(max(0.0, deadline - time.monotonic()))
            if thread.is_alive():
                return False
        return True


class _Wait(NamedTuple):
    module: ModuleType | None
    family: _Family | None
    """``None`` if it timed out, and so may have been for any."""
    until: float


class Watcher:
    """Watches until ``finish``. A wrapper that the code has wrapped in turn has to stay."""

    def __init__(self) -> None:
        self._refusals: list[Refusal] = []
        self._turns: list[tuple[float, ModuleType | None]] = [(0.0, None)]
        self._families: dict[threading.Thread, _Family] = {}
        self._signals: dict[threading.Condition, dict[_Family, float]] = {}
        self._waits: list[_Wait] = []
        self._this_thread = threading.local()
        self.is_on = True
        # No audit event tells when a module's top level has ended, nor of threads and waits.
        wrap(SourceFileLoader, "exec_module")(self._execute)
        ON_START.append(self._start)
        self._stand_ins: list[tuple[type, str, object, object]] = []
        self._watch(threading.Thread, "join", self._join)
        self._watch(threading.Condition, "notify", self._notify)
        self._watch(threading.Condition, "wait", self._block)
        for owner, method, condition in _WAITS:
            self._watch(owner, method, functools.partial(self._wait, condition))

    def _watch(self, owner: type, method: str, wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, method)
        wrap(owner, method)(wrapper)
        self._stand_ins.append((owner, method, original, getattr(owner, method)))

    def _execute(self, execute: Callable[..., None], loader: object, module: ModuleType) -> None:
        if not self.is_on or threading.get_ident() != threading.main_thread().ident:
            return execute(loader, module)
        outer = self._turns[-1][1]
        self._turns.append((time.monotonic(), module))
        try:
            return execute(loader, module)
        finally:
            self._turns.append((time.monotonic(), outer))

    def _family(self) -> _Family | None:
        return getattr(self._this_thread, "family", None)

    def _start(self, thread: threading.Thread) -> None:
        if not self.is_on:
            return
        family, run = self._family(), thread.run
        if family is None or not family.is_daemon:
            family = _Family(family.module if family else self._turns[-1][1], thread.daemon)
        family.threads.append(thread)
        self._families[thread] = family

        def run_watched() -> None:
            self._this_thread.family = family
            try:
                run()
            except BaseException:
                family.has_failed = True
                raise

        vars(thread)["run"] = run_watched

    def _note_wait(self, awaited: _Family | None, until: float) -> None:
        family = self._family()
        if self.is_on and not (family and family.is_daemon):
            self._waits.append(
                _Wait(family.module if family else self._turns[-1][1], awaited, until)
            )

    def _join(self, join: Any, thread: threading.Thread, timeout: float | None = None) -> None:
        join(thread, timeout)
        if self.is_on and (family := self._families.get(thread)):
            self._note_wait(family, time.monotonic())

    def _notify(self, notify: Any, condition: threading.Condition, n: int = 1) -> None:
        if self.is_on and (family := self._family()):
            self._signals.setdefault(condition, {})[family] = time.monotonic()
        notify(condition, n)

    def _note_signals(self, condition: threading.Condition) -> None:
        """What a thread did after its signal cannot be what was waited for."""
        for family, at in self._signals.get(condition, {}).copy().items():
            self._note_wait(family, at)

    def _block(self, wait: Any, condition: threading.Condition, timeout: Any = None) -> Any:
        if woken := wait(condition, timeout):
            self._note_signals(condition)
        elif timeout and threading.get_ident() == threading.main_thread().ident:
            self._note_wait(None, time.monotonic())
        return woken

    def _wait(self, condition: str, wait: Any, owner: object, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return wait(owner, *args, **kwargs)
        finally:
            if self.is_on:
                self._note_signals(getattr(owner, condition))

    def note(self, refusal: Refusal) -> None:
        if self.is_on:
            self._refusals.append(refusal)

    def finish(self) -> Imports:
        """Only once all is imported is it known which installed packages have steps."""
        deadline, until = time.monotonic() + _SETTLE_SECONDS, dict[_Family | None, float]()
        for module, family, at in list(self._waits):
            if _own(module):
                until[family] = max(at, until.get(family, 0.0))
        for family in set(self._families.copy().values()):
            # Polling cannot be seen, so whatever did its work and ended may have been waited for.
            if not family.is_daemon or (
                _own(family.module) and family.has_ended(deadline) and not family.has_failed
            ):
                until[family] = math.inf
        self.is_on = False
        # The runtime knows a run's waits by their stacks, which these would change.
        for owner, method, original, stand_in in self._stand_ins:
            if getattr(owner, method) is stand_in:
                setattr(owner, method, original)
        threads = {
            thread.native_id or 0: (_own(it.module), max(until.get(it, 0.0), until.get(None, 0.0)))
            for thread, it in self._families.copy().items()
        }
        times, modules = zip(*self._turns, strict=True)
        return Imports(list(times), list(map(_own, modules)), threads, list(self._refusals))


def _own(module: ModuleType | None) -> str:
    name, file = str(getattr(module, "__name__", "")), str(getattr(module, "__file__", ""))
    return name if is_users_module(name, file) else ""
