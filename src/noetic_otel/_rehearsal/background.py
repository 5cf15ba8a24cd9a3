"""Tells the application's own threads, such as a connection pool's, from those of a run.

The background is the threads that start during the imports, and all that they start in turn. They
connect whenever they like, so their calls are refused but laid to no run. Each thread marks itself
before it runs any of the user's code, so no call can come before its mark.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures.thread import _WorkItem
from typing import Any

from noetic_otel._core import threads
from noetic_otel._core.interface import CURRENT
from noetic_otel._rehearsal import system_calls

_this_thread = threading.local()
_earlier: set[int | None] = set()
"""The threads that were there before the imports, such as a monitoring agent's."""


def is_background() -> bool:
    unmarked = threading.get_native_id() in _earlier
    return getattr(_this_thread, "is_background", unmarked) and CURRENT.peek() is None


def follow(is_importing: Callable[[], bool]) -> None:
    """From now on, each thread and each piece of a pool's work is on the side of its starter."""
    _earlier.update(it.native_id for it in threading.enumerate() if it != threading.main_thread())

    def hand_on(work: Any) -> None:
        run, background = work.run, is_importing() or is_background()

        def run_marked(*args: Any) -> None:
            vars(work).pop("run", None)
            # A pool's thread is marked anew by its next piece of work.
            _this_thread.is_background = background
            system_calls.mark_thread(background)
            run(*args)

        work.run = run_marked

    threads.ON_START.append(hand_on)

    # To wrap the submitted function instead would change what its strand is known by.
    @threads.wrap(_WorkItem, "__init__")
    def submit(make: Callable[..., None], work: object, /, *args: Any, **kwargs: Any) -> None:
        make(work, *args, **kwargs)
        hand_on(work)
