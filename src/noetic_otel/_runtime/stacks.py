"""Reads, from another thread, where a thread or a task stands and whose code that is."""

from __future__ import annotations

import contextlib
import dis
import functools
import gc
import os
import sys
import threading
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

Stack = list[FrameType]
"""The innermost frame comes first."""

_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME")
_reading = threading.RLock()


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """Every look at another thread's frames must be inside this.

    Python 3.11 may collect garbage in the midst of such a read. A finaliser then lets the other
    thread leave its frame, and the process crashes.
    """
    if sys.version_info >= (3, 12):
        yield
        return
    with _reading:
        # Programs switch the collector on and off as they go, but seldom change these.
        thresholds = gc.get_threshold()
        try:
            gc.set_threshold(0)
            yield
        finally:
            gc.set_threshold(*thresholds)


if hasattr(os, "register_at_fork"):
    # Or the child would never collect.
    os.register_at_fork(
        before=_reading.acquire, after_in_parent=_reading.release, after_in_child=_reading.release
    )


def of_thread(frame: FrameType | None) -> Stack:
    stack = []
    while frame is not None:
        stack.append(frame)
        frame = frame.f_back
    return stack


def of_coroutine(awaited: Any) -> Stack:
    stack = []
    while awaited is not None:
        if type(awaited).__name__.startswith(("async_generator_", "coroutine_wrapper")):
            awaited = gc.get_referents(awaited)[0]
        for kind, link in (("cr", "cr_await"), ("gi", "gi_yieldfrom"), ("ag", "ag_await")):
            if frame := getattr(awaited, f"{kind}_frame", None):
                stack.append(frame)
                awaited = getattr(awaited, link)
                break
        else:
            break
    return stack[::-1]


def name_of(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}:{frame.f_code.co_qualname}"


def find(stack: Stack, *names: str) -> FrameType | None:
    return next((frame for frame in stack if name_of(frame) in names), None)


def is_woken(top: FrameType) -> bool:
    """Events, queues and futures all wait on a condition, and a wake-up takes one off its list."""
    if name_of(top) != "threading:Condition.wait":
        return False
    held = top.f_locals
    return held.get("waiter") not in list(held["self"]._waiters)  # noqa: SLF001


def loop_in(stack: Stack) -> Any:
    """The asyncio loop or the trio runner that a thread runs."""
    for frame in stack:
        name = name_of(frame)
        if name == "asyncio.base_events:BaseEventLoop.run_forever":
            return frame.f_locals["self"]
        if name == "asyncio.runners:Runner.run":
            return frame.f_locals["self"]._loop  # noqa: SLF001
        if name == "trio._core._run:run":
            return frame.f_locals["runner"]
    return None


@functools.lru_cache(256)
def builtin_call(code: CodeType, offset: int) -> tuple[str, ...]:
    """The call at that offset, for one that has no frame: ``("with",)``, or a dotted name.

    ``self.lock.acquire()`` gives ``("self", "lock", "acquire")``, and a call that has arguments
    gives nothing, unless it is ``sleep``.
    """
    before = [found for found in dis.get_instructions(code) if found.offset <= offset]
    call = before[-1]
    if call.opname == "BEFORE_WITH":
        return ("with",)
    if "CALL" not in call.opname or call.positions is None:
        return ()
    # The callee's instructions are those that begin where the call does, and end before it does.
    place = call.positions
    names: list[str] = []
    for found in reversed(before):
        at = found.positions
        if at and (at.lineno, at.col_offset) == (place.lineno, place.col_offset):
            if found.opname.startswith((*_LOADS, "LOAD_ATTR", "LOAD_METHOD")):
                names.insert(0, str(found.argval))
            if found.opname.startswith(_LOADS):
                break
    return tuple(names) if call.arg == 0 or names[-1:] == ["sleep"] else ()
