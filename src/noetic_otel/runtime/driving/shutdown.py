"""Ends a process's live attempts within a bound, and leaves their runs resumable."""

from __future__ import annotations

import functools
import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from noetic_otel.errors import RunFailure, StoreError
from noetic_otel.runtime.attempt import Attempt
from noetic_otel.runtime.driving.recovery import recover

if TYPE_CHECKING:
    from noetic_otel.runtime.core import Runtime

log = logging.getLogger("noetic_otel")

SHIP_SECONDS = 3.0
"""With the default grace, this fits in the 10 s that Docker waits before it sends SIGKILL."""
_POLL_SECONDS = 0.02
_CUT_SECONDS = 1.0


def interrupt(attempt: Attempt, *, hard: bool = False) -> None:
    """This takes no lock, so a signal handler may call it."""
    message = f"Run {attempt.run.run_id!r} was stopped by a shutdown. It can be resumed."
    attempt.stop(RunFailure("interrupted", message), "interrupted", hard=hard, cancel=True)


def live_attempts(runtime: Runtime) -> list[Attempt]:
    """A forked child has copies of its parent's attempts, which are not its to end."""
    attempts = list(runtime._live.values())
    return [attempt for attempt in attempts if attempt.journal._process == os.getpid()]


def end_attempts(runtime: Runtime) -> None:
    if attempts := live_attempts(runtime):
        runtime.interrupt()
        # An attempt on this thread's own loop gets nowhere while the thread waits.
        cut_off([one for one in attempts if one.thread is threading.current_thread()])
        wind_down([runtime], threading.Event())


def wind_down(
    runtimes: Sequence[Runtime],
    hurry: threading.Event,
    meanwhile: Callable[[], None] = lambda: None,
) -> bool:
    """Wait for interrupted attempts, and say whether they all ended within their grace."""
    began = time.monotonic()
    while True:
        left = [attempt for runtime in runtimes for attempt in live_attempts(runtime)]
        if not left:
            return True
        grace = max(attempt.runtime._shutdown_grace for attempt in left)
        if hurry.is_set() or time.monotonic() - began >= grace:
            cut_off(left)
            return False
        meanwhile()
        hurry.wait(_POLL_SECONDS)


def cut_off(attempts: Sequence[Attempt]) -> None:
    """Close attempts whose steps are still running, just as a kill and a recovery would.

    If the store does not answer in time, that recovery is left to whoever opens it next.
    """
    do_within(_CUT_SECONDS, [functools.partial(_cut_off, one) for one in attempts])


def do_within(seconds: float, chores: Sequence[Callable[[], object]]) -> None:
    """Do the chores side by side, and leave behind any that has not finished in time."""
    threads = [threading.Thread(target=chore, daemon=True) for chore in chores]
    deadline = time.monotonic() + seconds
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))


def _cut_off(attempt: Attempt) -> None:
    journal, runtime = attempt.journal, attempt.runtime
    with journal.lock:
        if attempt.span.record.end_ns or attempt.top.ended:
            return
        interrupt(attempt, hard=True)
        busy = [frame.node.path for frame in attempt.open if not frame.open_children]
        attempt.commit(insist=True)
        journal.seal()
        journal.failure = RunFailure("interrupted", "The attempt was closed by a shutdown.")
        try:
            recover(attempt.store, attempt.writer, runtime._export.committed, alive=attempt.run)
        except (StoreError, RunFailure) as error:
            log.warning("Run %r could not be closed: %s", attempt.run.run_id, error)
        finally:
            attempt.writer.release()
            if runtime._live.get(attempt.run.run_id) is attempt:
                del runtime._live[attempt.run.run_id]
    log.warning(
        "Run %r was closed while %s still ran. Whatever that does from now on is not recorded.",
        attempt.run.run_id, ", ".join(busy[:3]) or "its code",
    )  # fmt: skip
