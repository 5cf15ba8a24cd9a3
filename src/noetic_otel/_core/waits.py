"""A wait for what lies outside the run: a timer, a message or a child.

Each has a span, and is listed with its attempt, so that a worker can tell when a run does nothing
else. No long wait has a timer on the event loop. The watcher wakes it shortly before its deadline,
which keeps it true to the wall clock, and leaves every timer that a run has to be the program's.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import math
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import TypeVar, cast

import anyio

from noetic_otel import _clock as clock
from noetic_otel._conventions import attrs, names
from noetic_otel._conventions.span import Attributes
from noetic_otel._core import cuts, failures
from noetic_otel._core.attempt import Attempt, OpenFrame
from noetic_otel._core.interface import Frame
from noetic_otel._core.turns import Moment, Moving, Turns
from noetic_otel._core.wait_book import ListedWait, Suspended
from noetic_otel._ledger.node import Node
from noetic_otel._steps.concurrency import (
    Signal,
    check_thread_cancelled,
    current_task,
    on_event_loop,
)
from noetic_otel._store.records import Wait
from noetic_otel._telemetry.recording import RecordedSpan

T = TypeVar("T")

SHORT_SECONDS = 1.0
"""No run gives up its place for less than this."""
_EAGER_SECONDS = 1.0
"""A wait that polls does so by itself at first, since many children are quick."""
_OUT_OF_TURN_SECONDS = 0.25


class OpenWait(ListedWait):
    """One wait in one attempt. Set its options, and then call ``until`` or ``block``."""

    frame: OpenFrame
    accepts_late = False
    is_resumed = False
    ended_by: str | None = None
    ended_at = 0.0

    @property
    def latest(self) -> float:
        """The last moment at which a message is in time."""
        return math.inf if self.wait.until is None or self.accepts_late else self.wait.until

    async def until(
        self,
        signal: Signal,
        arrival: Callable[[], Awaitable[float | None]] | None = None,
        refresh: Callable[[], object] | None = None,
    ) -> bool:
        """Whether something arrived before the deadline. ``arrival`` says when it was sent.

        ``refresh`` fetches what other processes have sent, before the deadline is let stand.
        """
        frame, pause, in_turn = self.frame, 0.005, not self.is_resumed
        self.wake = signal.set_soon
        with frame.waiting(signal), self._listed():
            while True:
                left, sent_at = self.left, await arrival() if arrival else None
                arrived = sent_at is not None and sent_at <= self.latest
                if not arrived and left <= 0 and refresh is not None:
                    await frame.offload(refresh)
                    refresh = None
                    continue
                if arrived or left <= 0:
                    if in_turn or len(frame.run.waits) < 2:
                        return self._end(arrived)
                    await take_turn(frame, None, (sent_at if arrived else self.wait.until) or 0.0)
                    await anyio.sleep(self._delay(sent_at if arrived else None))
                    in_turn = True
                    continue
                in_turn = True
                self._halt_if_stopping()
                limit = left if left <= SHORT_SECONDS else math.inf
                if self.polls and clock.monotonic() - self.entered_at < _EAGER_SECONDS:
                    limit, pause = min(limit, pause), min(pause * 1.5, 0.25)
                with anyio.move_on_after(limit):
                    await signal.wait()

    def block(self) -> None:
        """Wait for the deadline in this thread."""
        attempt, event = self.frame.attempt, _Event()
        self.wake, self.polls = event.set_soon, True
        attempt.waiters.add(event)
        try:
            with self._listed():
                while (left := self.left) > 0:
                    self._halt_if_stopping()
                    if not on_event_loop():
                        self._raise_if_cancelled()
                    elif self._suspend_at_once():
                        continue
                    self.checks += 1
                    event.wait(left if left <= SHORT_SECONDS else None)
        finally:
            attempt.waiters.discard(event)
        self._end(False)

    def _raise_if_cancelled(self) -> None:
        """Whoever cancels a thread must wait for it, as a race does for its losers."""
        if self.frame.guard is None:
            check_thread_cancelled()
            if any(frame.is_stray for frame in self.frame.chain()):
                raise asyncio.CancelledError

    def _suspend_at_once(self) -> bool:
        """No task can get on while this holds their thread, not even those of other runs."""
        attempt = self.frame.attempt
        if not (attempt.waits.may_suspend and may_be_left(attempt) and self.left > SHORT_SECONDS):
            return False
        attempt.stop(Suspended(), "waiting")
        return True

    def _delay(self, sent_at: float | None) -> float:
        """After an outage several are over at once, and a race must go to the one that was first.

        What arrived before the run's first deadline ends at once, then that, and then the rest.
        """
        waits = self.frame.run.waits
        if waits[0].until is None:
            return 0.0
        if (sent_at or self.wait.until or 0.0) > waits[0].until:
            return 2 * _OUT_OF_TURN_SECONDS
        may_be_beaten = sent_at is None and any(wait.kind != "timer" for wait in waits)
        return _OUT_OF_TURN_SECONDS if may_be_beaten else 0.0

    def _halt_if_stopping(self) -> None:
        if self.frame.is_stopping:
            raise self.frame.halt()

    def _end(self, arrived: bool) -> bool:
        ending = "child" if self.wait.kind == "child" else "message"
        self.ended_by, self.ended_at = ending if arrived else "deadline", clock.now()
        return arrived

    @contextlib.contextmanager
    def _listed(self) -> Iterator[None]:
        attempt = self.frame.attempt
        attempt.waits.open[self], attempt.waits.is_new = None, True
        if attempt.waits.may_suspend and self.left > SHORT_SECONDS:
            attempt.host.on_wait()
        try:
            yield
        except BaseException:
            if attempt.stopped is not None:
                attempt.waits.halted.append(self)
            raise
        finally:
            del attempt.waits.open[self]
            if self.span is not None:
                self.span.record.attributes.pop(attrs.WAIT_BESIDE_CODE, None)

    def take_span(self, span: RecordedSpan) -> None:
        """Code that is in no step has no span, so a kill would not show that it was running."""
        self.span = span
        if any(frame.forked and frame.call for frame in self.frame.chain()):
            span.record.attributes[attrs.WAIT_BESIDE_CODE] = True

    def note_end(self, span: RecordedSpan) -> None:
        if self.ended_by is not None:
            span.record.attributes[attrs.WAIT_ENDED_BY] = self.ended_by
            span.record.attributes[attrs.WAIT_SECONDS] = max(0.0, self.ended_at - self.wait.since)


class _Event:
    """What ``Signal`` is to a task, for a thread. A signal's handler may set it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()

    def set_soon(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._lock.release()

    def wait(self, seconds: float | None) -> None:
        self._lock.acquire(timeout=-1 if seconds is None else seconds)


def may_be_left(attempt: Attempt) -> bool:
    """Whether a resume would come back to its waits. A side effect left half done is in doubt."""
    if attempt.waits.would_lose_work or any(frame.guard for frame in list(attempt.open)):
        return False
    return all(wait.survives for wait in list(attempt.waits.open))


def prepare_to_wake(attempt: Attempt, moving: Moving) -> None:
    """As a resume begins."""
    cuts.load(attempt)
    nodes = list(attempt.tree.top.subtree())
    waited = attempt.run.waits or any(n.start and n.start.kind == names.WAIT for n in nodes)
    attempt.waits.turns = Turns(moving, bool(waited) or _have_overlapped(nodes))


def _have_overlapped(nodes: list[Node]) -> bool:
    """Whether one step ended while another, which had not called it, was running."""
    ends = []
    for node in nodes:
        if node.start and (entry := node.entry or node.start.receipt):
            ends.append((entry.completed_at, entry.seconds, node))
        elif node.start and node.start.error:
            ends.append((node.start.failed_at, 0.0, node))
    ends.sort(key=lambda end: end[0])
    return any(
        ended - seconds < earlier and node not in other.ancestors()
        for (earlier, _, other), (ended, seconds, node) in itertools.pairwise(ends)
    )


async def look_aside(within: Frame, look: Callable[[], T]) -> T:
    """In a thread, without losing the caller's turn."""
    return await cast(OpenFrame, within).attempt.waits.use_store(anyio.to_thread.run_sync, look)


async def take_turn(within: Frame, ended_at: float | None, due_at: float = 0.0) -> None:
    """On a resume, let the concurrent calls that ended before this wait go on first."""
    frame, task = cast(OpenFrame, within), current_task()
    if turns := frame.attempt.waits.turns:
        branched = frame.branched or task is not frame.task
        turns.is_needed |= branched
        await turns.take(Moment(ended_at or math.inf, due_at), branched, task)


def prepare_for_wait(attempt: Attempt) -> None:
    """Inside the transaction, as a wait first begins."""
    failures.keep(attempt)
    cuts.keep(attempt)
    for prepare in attempt.waits.before_new_wait:
        prepare()


def wait_attributes(wait: Wait) -> Attributes:
    known = {
        attrs.WAIT_FOR: wait.kind,
        attrs.WAIT_ON: wait.on,
        attrs.WAIT_SINCE: wait.since,
        attrs.WAIT_UNTIL: wait.until,
    }
    return {name: value for name, value in known.items() if value is not None}


@contextlib.asynccontextmanager
async def traced_wait(within: Frame, subject: str, wait: Wait) -> AsyncIterator[OpenWait]:
    """A wait that is no step: it has nothing to remember, or its caller remembers for it."""
    frame = cast(OpenFrame, within)
    transaction, waiting = frame.attempt.transaction, OpenWait(frame, wait)
    with transaction:
        span = transaction.open_span(frame.span, f"{names.WAIT} {subject}", wait_attributes(wait))
        waiting.take_span(span)
        if wait.kind != "message":
            prepare_for_wait(frame.attempt)

    def close(outcome: str) -> None:
        with transaction:
            waiting.note_end(span)
            transaction.close_span(span, outcome)
            # After an error, the commit that ends the frame soon follows.
            if outcome == "completed":
                transaction.commit()

    try:
        await frame.offload(transaction.checkpoint, span)
        yield waiting
    except BaseException as error:
        close(frame.outcome_of(error))
        raise
    await frame.offload(close, "completed")
