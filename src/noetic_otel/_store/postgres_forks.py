"""Makes a fork wait for threads that may hold one of the locks of the driver's OpenSSL.

A child would inherit the lock as held, and none of its threads could connect. A thread takes such
locks while it connects, and again as it ends. Before Python 3.13, that is after ``join`` returns.
"""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

PATIENCE_SECONDS = 1.0
"""A thread that takes longer is waiting for the network, and holds no lock meanwhile."""

_gate = threading.RLock()
_connecting: set[object] = set()
_ended: deque[int] = deque(maxlen=256)
"""The system's ids of the threads that Python has most recently finished with."""
_local = threading.local()


class _Mark:
    """Python drops it as its thread ends."""

    def __init__(self) -> None:
        self._thread, self._ended = threading.get_native_id(), _ended

    def __del__(self) -> None:
        self._ended.append(self._thread)


def note_thread() -> None:
    """The calling thread is about to use a connection."""
    if not hasattr(_local, "mark"):
        _local.mark = _Mark()


@contextmanager
def connecting() -> Iterator[None]:
    note_thread()
    with _gate:
        _connecting.add(token := object())
    try:
        yield
    finally:
        _connecting.discard(token)


def _before_fork() -> None:
    _gate.acquire()
    deadline = time.monotonic() + PATIENCE_SECONDS
    while (_connecting or _ended) and time.monotonic() < deadline:
        if _ended and not os.path.exists(f"/proc/self/task/{_ended[0]}"):
            _ended.popleft()
        else:
            time.sleep(0.001)


def _in_child() -> None:
    _connecting.clear()
    # The thread that forked has a new id here, and the old one must not be kept.
    vars(_local).clear()
    _ended.clear()
    _gate.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_gate.release, after_in_child=_in_child
    )
