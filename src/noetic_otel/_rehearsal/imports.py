"""Tells which calls that were blocked during the imports can have changed the user's code.

What a module's top level asks of the network, such as a flag, may decide which steps are called.
What a library asks as it is itself imported, or a pool's thread keeps asking, is its own affair.
"""

from __future__ import annotations

import threading
import time
from bisect import bisect_right
from collections.abc import Callable, Iterable
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any, NamedTuple

from noetic_otel._core.threads import wrap
from noetic_otel._rehearsal.system_calls import Refusal
from noetic_otel._telemetry.user_code import is_users_module


class Imports(NamedTuple):
    """Each name is that of a module of the user's, or empty for a library's."""

    times: list[float]
    modules: list[str]
    """The one whose top level ran from each of those times on."""
    threads: dict[int, str]
    """The one that made each Python thread, and may have waited for it."""
    refusals: list[Refusal]
    """Those of Python's sockets. Only the parent process hears of the others."""

    def doubt(self, others: Iterable[Refusal]) -> str | None:
        """Why the code may not be what a resume would run."""
        for refusal in sorted([*self.refusals, *others]):
            importing = self.modules[bisect_right(self.times, refusal.at) - 1]
            if module := self.threads.get(refusal.thread, importing):
                return (
                    f"The module {module} {refusal.words} as it was imported, which was blocked."
                    " Make that call in a step, or in code that only starts the program."
                )
        return None


class Watcher:
    """Watches until ``finish``. Its wrappers stay, as the code may have wrapped them in turn."""

    def __init__(self) -> None:
        self._refusals: list[Refusal] = []
        self._turns: list[tuple[float, ModuleType | None]] = [(0.0, None)]
        self._makers: list[tuple[threading.Thread, ModuleType | None]] = []
        self._is_on = True
        # No audit event tells when a module's top level has ended, nor always of a new thread.
        wrap(SourceFileLoader, "exec_module")(self._execute)
        wrap(threading.Thread, "__init__")(self._make_thread)

    def _execute(self, execute: Callable[..., None], loader: object, module: ModuleType) -> None:
        if not self._is_on or threading.get_ident() != threading.main_thread().ident:
            return execute(loader, module)
        outer = self._turns[-1][1]
        self._turns.append((time.monotonic(), module))
        try:
            return execute(loader, module)
        finally:
            self._turns.append((time.monotonic(), outer))

    def _make_thread(
        self, make: Callable[..., None], thread: threading.Thread, /, *args: Any, **kwargs: Any
    ) -> None:
        make(thread, *args, **kwargs)
        if self._is_on:
            # `current_thread` would make a Thread for one that has none.
            current = threading.get_native_id()
            mine = (module for it, module in list(self._makers) if it.native_id == current)
            self._makers.append((thread, next(mine, self._turns[-1][1])))

    def note(self, refusal: Refusal) -> None:
        if self._is_on:
            self._refusals.append(refusal)

    def finish(self) -> Imports:
        """Only once all is imported is it known which installed packages have steps."""
        self._is_on = False
        threads = {
            thread.native_id or 0: "" if thread.daemon and thread.is_alive() else _own(module)
            for thread, module in list(self._makers)
        }
        times, modules = zip(*self._turns, strict=True)
        return Imports(list(times), list(map(_own, modules)), threads, list(self._refusals))


def _own(module: ModuleType | None) -> str:
    name, file = str(getattr(module, "__name__", "")), str(getattr(module, "__file__", ""))
    return name if is_users_module(name, file) else ""
