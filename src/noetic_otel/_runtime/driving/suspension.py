"""Ends the attempt of a worker's run that only waits, and leaves word of what must wake it.

It is unwound as a pause is. That happens only once every task and thread of the run has been seen
twice at a durable wait, or waiting for one that is. A timer, a lock or a queue of the program's own
could be its next move, so any of them keeps the run where it is.
"""

from __future__ import annotations

import math
import time

from noetic_otel import _clock as clock
from noetic_otel._conventions import attrs
from noetic_otel._core.attempt import Attempt
from noetic_otel._core.wait_book import ListedWait, Suspended
from noetic_otel._core.waits import SHORT_SECONDS, may_be_left, wait_attributes
from noetic_otel._runtime.activity import WAITING, Survey
from noetic_otel._runtime.idleness import IdleSurvey
from noetic_otel._store.sql import SqlStore
from noetic_otel.errors import StoreError

_MOST_LISTED = 20
_QUICK_LOOKS, _CHECK_LOOKS = 5, 20
_BETWEEN_LOOKS_SECONDS = 0.002
_SECONDS_PER_STEP, _FREE_STEPS, _LONG_SECONDS = 0.05, 20, 300.0
"""A wake-up replays the run's steps, so the more it has, the longer a wait must be to pay."""
_LONGEST_LINGER_SECONDS = 5.0


def wake_waits(attempt: Attempt) -> None:
    """Have the waits that are nearly due set their own timers, and those that poll look again."""
    for wait in list(attempt.waits.open):
        if wait.polls or wait.left <= SHORT_SECONDS:
            wait.wake()


def suspend_idle(attempts: list[Attempt]) -> bool:
    """Say whether one was not idle yet, but has only just begun to wait."""
    surveys = {one: IdleSurvey(one) for one in attempts if _is_worth_a_look(one)}
    seen = {one: list(one.waits.open) for one in surveys}
    # One that has just been woken still looks blocked, and so each is looked at twice.
    idle = [one for one, survey in surveys.items() if survey.is_idle()]
    idle = [one for one in idle if _threads_go_on_waiting(seen[one])]
    if idle:
        time.sleep(_BETWEEN_LOOKS_SECONDS)
    for attempt in idle:
        if surveys[attempt].is_idle() and list(attempt.waits.open) == seen[attempt]:
            attempt.waits.suspended_for = seen[attempt]
            attempt.stop(Suspended(), "waiting")
    return any(one.stopped is None and one.waits.looks < _QUICK_LOOKS for one in surveys)


def _threads_go_on_waiting(waits: list[ListedWait]) -> bool:
    """Only a thread itself can tell that it has been cancelled, and is being waited for."""
    before = {wait: wait.checks for wait in waits if wait.checks}
    for wait in before:
        wait.wake()
    for _ in range(_CHECK_LOOKS):
        if all(wait.checks > checks for wait, checks in before.items()):
            return True
        time.sleep(_BETWEEN_LOOKS_SECONDS / 2)
    return False


def _is_worth_a_look(attempt: Attempt) -> bool:
    book, now = attempt.waits, time.monotonic()
    waits = list(book.open)
    if book.is_new:
        book.is_new, book.look_at, book.looks = False, 0.0, 0
    if not (waits and book.may_suspend) or attempt.stopped is not None or now < book.look_at:
        return False
    if not may_be_left(attempt) or _would_repeat_work(attempt) or not _pays(attempt, waits):
        return False
    # A run that stays for long is looked at less often.
    book.looks += 1
    book.look_at = now + min(2.0, 0.02 * (book.looks - _QUICK_LOOKS))
    return True


def _would_repeat_work(attempt: Attempt) -> bool:
    tally = attempt.ledger.tally
    lost = tally.dropped_oversize or tally.dropped_unserialisable or tally.evicted
    return attempt.host.settings.strict and bool(lost)


def _pays(attempt: Attempt, waits: list[ListedWait]) -> bool:
    if _drain_ends(attempt) is not None:
        return min(wait.left for wait in waits) > SHORT_SECONDS
    cost = max(0, attempt.steps - _FREE_STEPS) * _SECONDS_PER_STEP
    if min(wait.left for wait in waits) <= min(SHORT_SECONDS + cost, _LONG_SECONDS):
        return False
    # Nobody knows how soon a message or a child will come.
    linger = min(cost / 5, _LONGEST_LINGER_SECONDS)
    return all(
        clock.monotonic() - wait.entered_at >= linger for wait in waits if wait.wait.kind != "timer"
    )


def _drain_ends(attempt: Attempt) -> float | None:
    return attempt.waits.service.drain_ends() if attempt.waits.service else None


def look_after_held(attempt: Attempt) -> None:
    """If a run that stays in memory only waits, it is to blame for no kill, and gets no drain."""
    waits, ends = list(attempt.waits.open), _drain_ends(attempt)
    spans = (wait.span for wait in waits if wait.span)
    suspected = [span for span in spans if attrs.WAIT_BESIDE_CODE in span.record.attributes]
    left = min((wait.left for wait in waits), default=0.0)
    outlasts = ends is not None and left > ends - time.monotonic()
    if attempt.stopped is not None or not (suspected or outlasts):
        return
    waiting, frames = {wait.frame for wait in waits}, list(attempt.open)
    if any(not (frame.open_below or frame in waiting) for frame in frames):
        return
    if Survey(attempt).activity() > WAITING:
        return
    with attempt.transaction:
        for span in (span for span in suspected if span.is_recording()):
            span.record.attributes.pop(attrs.WAIT_BESIDE_CODE, None)
            attempt.transaction.save_span(span)
        attempt.transaction.commit()
    if outlasts and not any(frame.guard for frame in frames):
        attempt.interrupt()


def leave_word(attempt: Attempt, outcome: str) -> None:
    """Before the attempt's last commit, set what the run waits for and when it must be woken."""
    run, book, store = attempt.run, attempt.waits, attempt.host.store
    halted = sorted(book.halted, key=lambda each: each.wait.until or math.inf)
    run.waits, run.wake_at = [each.wait for each in halted], None
    if len(halted) > _MOST_LISTED:
        others = [wait for wait in run.waits[_MOST_LISTED - 1 :] if wait.kind != "timer"]
        run.waits[_MOST_LISTED - 1 :] = (others or run.waits[_MOST_LISTED - 1 :])[:1]
    if outcome not in ("waiting", "paused") or not isinstance(store, SqlStore):
        return
    halted = [each for each in halted if each.survives]
    moments = [each.wait.until for each in halted]
    logs = {each.log for each in halted if each.log}
    children = {each.wait.on for each in halted if each.wait.kind == "child" and each.wait.on}
    try:
        if logs or children:
            store.watch(run.run_id, list(logs), list(children))
        moments += (each.look_again() for each in halted)
    except StoreError:
        moments.append(clock.now())
    if not set(book.suspended_for) <= set(halted):
        # It ended just as the attempt was stopped, and what it let go on was then refused.
        moments.append(clock.now())
    run.wake_at = min((moment for moment in moments if moment is not None), default=None)
    if outcome == "waiting" and run.waits:
        attempt.span.record.attributes.update(wait_attributes(run.waits[0]))
