"""One thread per runtime that brings live attempts the news from other processes."""

from __future__ import annotations

import contextlib
import logging
import threading
import time

from noetic_otel._channels.port import port_of
from noetic_otel._core import races, threads  # noqa: F401 (importing races takes effect)
from noetic_otel._core.attempt import Attempt
from noetic_otel._core.logs import mark_log_records
from noetic_otel._runtime import multiprocess  # noqa: F401 (importing it takes effect)
from noetic_otel._runtime.activity import is_active
from noetic_otel._runtime.driving.suspension import look_after_held, suspend_idle, wake_waits
from noetic_otel._runtime.driving.unwinding import unwind_if_stuck
from noetic_otel._runtime.engine import frame_engine
from noetic_otel._runtime.life_signs import LifeSigns
from noetic_otel.errors import NoeticError, StoreError

log = logging.getLogger("noetic_otel")

POLL_SECONDS = 0.25
_SETTLE_SECONDS = 0.003
"""For a task that has announced a wait to get to it."""


class Watcher:
    def __init__(self, live: dict[str, Attempt], life_signs: LifeSigns) -> None:
        self._live = live
        self._life_signs = life_signs
        self._closing = threading.Event()
        self._roused = threading.Event()
        self._starting = threading.Lock()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        with self._starting:
            threads.track_libraries()
            mark_log_records()
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(
                    target=self._watch, name="noetic-watch", daemon=True
                )
                self._thread.start()

    def rouse(self) -> None:
        """A run has begun a long wait, and should not keep its place until the next round."""
        self._roused.set()

    def close(self) -> None:
        self._closing.set()
        self._roused.set()
        if self._thread is not None:
            self._thread.join(5)
        self._life_signs.withdraw()

    def _watch(self) -> None:
        while self._until_next_round():
            attempts = list(self._live.values())
            if attempts:
                publishing = frame_engine(attempts[0].top).publishing
                publishing.notice_followers()
                publishing.remove_expired()
            quiet = _quiet_runs(attempts)
            for attempt in attempts:
                try:
                    _look_after(attempt, may_have_news=attempt.run.run_id not in quiet)
                except StoreError as error:
                    log.debug("Run %r could not be polled: %s", attempt.run.run_id, error)
                    if error.code == "STORE_CORRUPT":
                        # That will not pass, and a step may be waiting for the damaged message.
                        attempt.stop(error, "failed", cancel=True)
                except NoeticError as error:
                    attempt.stop(error, "failed", cancel=True)
                except Exception:
                    log.exception("Run %r could not be polled.", attempt.run.run_id)
            self._life_signs.give([each for each in attempts if each.transaction.is_this_process])

    def _until_next_round(self) -> bool:
        """Meanwhile suspend the runs that only wait. False once the watcher is closed."""
        due = time.monotonic() + POLL_SECONDS
        while (left := due - time.monotonic()) > 0 and not self._closing.is_set():
            if self._roused.wait(left):
                self._closing.wait(_SETTLE_SECONDS)
                self._roused.clear()
            if suspend_idle(list(self._live.values())):
                self._roused.set()
        return not self._closing.is_set()


def _quiet_runs(attempts: list[Attempt]) -> set[str]:
    """One query spares each of these its own. The storage protocol does not require it."""
    # Whatever fails here fails again for the run at fault, which then reports it.
    with contextlib.suppress(Exception):
        if attempts and (ask := getattr(attempts[0].store, "quiet_runs", None)):
            return set(ask({attempt.run.run_id: port_of(attempt).pulled for attempt in attempts}))
    return set()


def _look_after(attempt: Attempt, *, may_have_news: bool) -> None:
    if attempt.waits.open:
        look_after_held(attempt)
        wake_waits(attempt)
    if may_have_news and port_of(attempt).expects_mail:
        port_of(attempt).pull()
    port_of(attempt).hear_shared(within=POLL_SECONDS / 2)
    if (warnings := port_of(attempt).warnings) is not None:
        warnings.flush()
    if attempt.transaction.failure is not None:
        with attempt.transaction:
            attempt.transaction.commit()
    if attempt.gate.waiting and attempt.stopped is not None:
        attempt.gate.wake_all()
    elif attempt.gate.waiting:
        active = is_active(attempt)
        with attempt.transaction:
            attempt.gate.look(active)
    unwind_if_stuck(attempt)
    if may_have_news and (attempt.stopped is None or attempt.is_pausing):
        attempt.check_cancellation()
