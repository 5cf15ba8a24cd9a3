"""Has concurrent calls end on a resume in the order in which they ended before.

Replays take no time, so they would otherwise end in the order of their calls. Code that asks which
came first, as ``wait`` and ``as_completed`` do, would then take another branch in each attempt.

A call that has its value joins a line. It goes on once it is the earliest, and the run's other
tasks and threads have come to rest, so that none is about to bring an earlier one.
"""

from __future__ import annotations

import asyncio
import contextlib
import heapq
import itertools
import math
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Hashable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import anyio

from noetic_otel._core.gate import LONGEST_SECONDS
from noetic_otel._steps.concurrency import Signal, current_task

T = TypeVar("T")

Moving = Callable[[Collection[int], int | None], Mapping[Hashable, bool]]
"""What the run has at work in threads, not counting those first given, but counting the last.
With each, whether it is only on its way to or from a call, rather than in the program's code."""

_ROUNDS = 12
"""Of the event loop, for what the last turn set going to reach its next call."""
_LONE_ROUNDS = 2
"""While no other task has been seen: for one that has just been made to show itself."""
_PATIENCE_SECONDS = 1.0
"""A thread that works for this long without a call, or holds its event loop, is passed over."""
_SLACK_SECONDS = 0.5
"""How far the turns may fall behind their earlier pace for the sake of the program's own code."""
_MOST_ERRANDS = 50
"""Of one caller between its turns. One that polls a slow store may be there for good."""
_POLL_SECONDS = 0.001
_LONGEST_LOOK_SECONDS = 0.01
"""Any more between two looks is the machine's doing, and not the program's."""


class Moment(NamedTuple):
    ended_at: float = math.inf
    """In an earlier attempt. What ends only now comes after all that did."""
    due_at: float = 0.0
    """For a wait that ends only now: when its message was sent, or its deadline."""


class _Place(NamedTuple):
    moment: Moment
    number: int
    wake: Callable[[], None]


class _Errand:
    """A use of the store, after which its caller may ask for an early turn."""

    def __init__(self) -> None:
        self.thread, self.began, self.is_done = threading.get_ident(), time.monotonic(), False

    def run(self, work: Callable[..., T], *args: Any) -> T:
        try:
            return work(*args)
        finally:
            self.is_done = True

    def holds_up(self, thread: int, now: float) -> bool:
        """Its caller's event loop may be blocked, and that by the very thread which asks."""
        return (self.thread == thread or not self.is_done) and now < self.began + LONGEST_SECONDS


def _has_nothing_to_run() -> bool:
    """Whether more rounds of the event loop would be empty. Only asyncio's own loop shows that."""
    loop: Any = asyncio._get_running_loop()
    if getattr(loop, "_ready", True):
        return False
    timers = loop._scheduled  # noqa: SLF001
    return not timers or timers[0].when() > loop.time() + _POLL_SECONDS


class Turns:
    def __init__(self, moving: Moving, is_needed: bool) -> None:
        self.is_needed = is_needed
        """The run has waited or has had concurrent calls. Any other is spared the cost."""
        self._moving = moving
        self._lock = threading.Lock()
        self._lines: dict[int | None, list[_Place]] = {}
        """A heap for each event loop's thread, and under ``None`` one for all other threads."""
        self._looked_at: dict[int | None, float] = {}
        self._reserved: dict[object, tuple[float, float]] = {}
        """The moment of each, and when it lapses: its event loop may be held by one in line."""
        self._left: set[int] = set()
        self._numbers = itertools.count()
        self._errands: set[_Errand] = set()
        self._errands_by: Counter[object] = Counter()
        self._in_line: set[int] = set()
        self._last_thread: int | None = None
        self._last_ended_at = self._moved_at = 0.0
        self._moving_since: dict[Hashable, float] = {}
        self._rounds, self._slack = _LONE_ROUNDS, _SLACK_SECONDS

    @property
    def has_line(self) -> bool:
        return bool(self._lines)

    def use_store(self, work: Callable[..., T], *args: Any) -> T:
        """In this thread, without losing the caller's turn."""
        errand = self._begin_errand()
        try:
            return work(*args)
        finally:
            self._end_errand(errand)

    async def use_store_through(
        self, offload: Callable[..., Awaitable[T]], work: Callable[..., T], *args: Any
    ) -> T:
        errand = self._begin_errand()
        try:
            return await offload(errand.run, work, *args)
        finally:
            self._end_errand(errand)

    @contextlib.contextmanager
    def reserved(self, ended_at: float) -> Iterator[None]:
        """Hold later replays back for a call that is in no line, as it waits at the gate."""
        key = object()
        with self._lock:
            self._reserved[key] = ended_at, time.monotonic() + _PATIENCE_SECONDS
        try:
            yield
        finally:
            with self._lock:
                del self._reserved[key]

    async def take(self, moment: Moment, branched: bool, task: object) -> None:
        """Return once the run has gone on from every call that ended before that moment."""
        loop, signal = threading.get_ident(), Signal()
        line, place = self._join(loop, moment, signal.set, task)
        if branched:
            self._rounds = _ROUNDS
        try:
            quiet = 0
            while True:
                # A thread that has just come to rest may have left the loop something to do.
                rounds = self._rounds if self._last_thread in (None, loop) else 2 * _ROUNDS
                is_alone = quiet > 0 and _has_nothing_to_run()
                if line[0] is not place:
                    quiet = 0
                    await signal.wait()
                elif self._errands_hold_up(loop) or (
                    (is_alone or quiet in (self._rounds, rounds)) and self._must_wait(loop, place)
                ):
                    quiet = 0
                    await anyio.sleep(_POLL_SECONDS)
                elif quiet == rounds or (is_alone and _has_nothing_to_run()):
                    return
                else:
                    quiet += 1
                    await anyio.lowlevel.checkpoint()
                self._looked_at[loop] = time.monotonic()
        finally:
            self._leave(loop, place)

    def take_in_thread(self, moment: Moment) -> None:
        thread, event = threading.get_ident(), threading.Event()
        line, place = self._join(None, moment, event.set, current_task())
        try:
            self._in_line.add(thread)
            if line[0] is not place:
                # The first may have been waiting for this thread only.
                self._wake_first(line)
            while True:
                if line[0] is not place:
                    event.wait()
                    event.clear()
                elif self._must_thread_wait(thread, place):
                    event.wait(_POLL_SECONDS)
                    event.clear()
                elif line[0] is place:
                    return
        finally:
            self._in_line.discard(thread)
            self._leave(None, place)

    def _wake_first(self, line: list[_Place]) -> None:
        with self._lock:
            line[0].wake()

    def _begin_errand(self) -> _Errand:
        errand, caller = _Errand(), current_task()
        with self._lock:
            if self._lines:
                self._errands_by[caller] += 1
            if self._errands_by[caller] <= _MOST_ERRANDS:
                self._errands.add(errand)
        return errand

    def _end_errand(self, errand: _Errand) -> None:
        with self._lock:
            if errand in self._errands:
                self._errands.remove(errand)
                self._moving_since.pop(errand.thread, None)
                self._moved_at = time.monotonic()

    def _errands_hold_up(self, thread: int) -> bool:
        now = time.monotonic()
        return any(errand.holds_up(thread, now) for errand in list(self._errands))

    def _join(
        self, key: int | None, moment: Moment, wake: Callable[[], None], caller: object
    ) -> tuple[list[_Place], _Place]:
        with self._lock:
            line, place = self._lines.setdefault(key, []), _Place(moment, next(self._numbers), wake)
            heapq.heappush(line, place)
            self._errands_by.pop(caller, None)
            self._moved_at = self._looked_at[key] = time.monotonic()
        return line, place

    def _leave(self, key: int | None, place: _Place) -> None:
        with self._lock:
            line = self._lines[key]
            self._left.add(place.number)
            while line and line[0].number in self._left:
                self._left.remove(heapq.heappop(line).number)
            slack = self._slack + self._gap_before(place)
            self._slack = min(max(slack, _POLL_SECONDS), _SLACK_SECONDS)
            self._last_ended_at, self._last_thread = place.moment.ended_at, threading.get_ident()
            self._moved_at = self._looked_at[key] = time.monotonic()
            if line:
                line[0].wake()
            else:
                del self._lines[key]
            if not self._lines:
                self._errands_by.clear()

    def _must_thread_wait(self, thread: int, place: _Place) -> bool:
        """A look is dear. Behind an errand, one is only made now and then, to keep the clocks."""
        is_held_up = self._errands_hold_up(thread)
        if is_held_up and time.monotonic() < self._looked_at[None] + _POLL_SECONDS:
            return True
        return self._must_wait(None, place) or is_held_up

    def _must_wait(self, key: int | None, place: _Place) -> bool:
        """For the first of a line. Threads are looked at first, since one may be about to join."""
        if self._is_behind_reserved(place):
            return True
        at_rest = self._in_line | {threading.get_ident()}
        moving, now = self._moving(at_rest, self._last_thread), time.monotonic()
        with self._lock:
            looked_at, self._looked_at[key] = self._looked_at[key], now
            self._moving_since = {each: self._moving_since.get(each, now) for each in moving}
            for other, line in self._lines.items():
                if line[0] < place and now < self._looked_at[other] + _PATIENCE_SECONDS:
                    return True
            heeded = [
                moving[each]
                for each, since in self._moving_since.items()
                if now < since + _PATIENCE_SECONDS
            ]
            if any(heeded) or not heeded:
                return bool(heeded) and now < self._moved_at + _PATIENCE_SECONDS
            is_patient = self._slack + self._gap_before(place) > 0
            self._slack -= min(now - looked_at, _LONGEST_LOOK_SECONDS)
            return is_patient

    def _is_behind_reserved(self, place: _Place) -> bool:
        """New work is not, since the call at the gate may be waiting for what follows it."""
        now = time.monotonic()
        with self._lock:
            return any(
                ended_at < place.moment.ended_at < math.inf and now < lapses_at
                for ended_at, lapses_at in self._reserved.values()
            )

    def _gap_before(self, place: _Place) -> float:
        """The program's own code had only so long before, and must not now run one at a time."""
        if (ended_at := place.moment.ended_at) == math.inf:
            return 0.0
        return min(max(0.0, ended_at - self._last_ended_at), _PATIENCE_SECONDS)
