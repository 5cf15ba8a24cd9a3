"""An attempt's waits for what lies outside its run, and what they must settle for a resume."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from noetic_otel import _clock as clock
from noetic_otel._core.interface import Frame
from noetic_otel._core.turns import Turns
from noetic_otel._ledger.node import Node
from noetic_otel._store.records import Run, Wait
from noetic_otel._telemetry.recording import RecordedSpan

T = TypeVar("T")

_MOST_FAILURES = 1000


class Suspended(Exception):
    """The run gave up its place to wait. It reaches a worker, and never a user's call."""


@dataclass(frozen=True)
class Service:
    """What a worker promises the runs that it drives: to wake them, and so to let them go."""

    names: Collection[str]
    """The root steps that it takes."""
    limited: Collection[str]
    """Those of them that only a claim may start, since their runs are counted."""
    note_suspension: Callable[[Run], None]
    drain_ends: Callable[[], float | None]
    """Once it has been told to stop: when it will interrupt its runs."""
    wakes: bool
    """False for a child that only its parent can start again, and for a store with no timers."""


class Failure(NamedTuple):
    """How a step failed, in case the run goes on from that into a wait."""

    node: Node
    error: bytes | None
    """``None`` if it cannot be raised again in the step's place."""
    footprint: bytes
    tries: int = 1


class Timeout(NamedTuple):
    node: Node
    error: BaseException
    steps: int
    """How many steps the attempt had begun by then."""


Key = tuple[str, int]
"""A place in the run, and how often the attempt had come to it."""


class Cuts:
    """The calls that the program has cancelled, and how long that may take to happen again."""

    def __init__(self) -> None:
        self.stored: dict[Key, float] = {}
        self.lines = 0
        self.new: dict[Key, tuple[Node, float]] = {}
        self.errors: dict[Key, BaseException] = {}
        self.visits: Counter[str] = Counter()
        """Of the places that have no row."""


class ListedWait:
    """An open wait, as whoever looks after its attempt sees it. ``OpenWait`` adds the waiting."""

    survives = True
    """Its deadline and what it waits for are stored, so the run may be resumed to end it."""
    log: str | None = None
    """A log in the store, a new line of which may end it."""
    polls = False
    """Nothing in this process tells it of an arrival."""
    checks = 0
    """How often its thread has looked whether it is cancelled. A task is told of that."""
    span: RecordedSpan | None = None
    wake: Callable[[], None]

    def __init__(self, frame: Frame, wait: Wait) -> None:
        self.frame, self.wait = frame, wait
        self.entered_at = clock.monotonic()
        self.look_again: Callable[[], float | None] = lambda: None
        """Asked once the store will tell of any news: when the run must be woken regardless."""

    @property
    def left(self) -> float:
        return math.inf if self.wait.until is None else self.wait.until - clock.now()


class WaitBook:
    def __init__(self) -> None:
        self.service: Service | None = None
        """Of the worker that drives the attempt, or its parent's."""
        self.open: dict[ListedWait, None] = {}
        self.halted: list[ListedWait] = []
        """Those that a stop has ended, and that the next attempt will take up."""
        self.failures: dict[str, Failure] = {}
        self.has_met_outage = False
        """This attempt fell back, or a step that calls no other timed out or lost a connection."""
        self.before_new_wait: list[Callable[[], None]] = []
        """Each adds to a new wait's first commit what a resume needs to come back to it."""
        self.timeouts: list[Timeout] = []
        self.cuts = Cuts()
        self.turns: Turns | None = None
        """A first attempt has none."""
        self.adopted: set[Node] = set()
        """Rows that a concurrent call with another duration is about to claim."""
        self.is_new = False
        """A wait has begun since the attempt was last looked at."""
        self.look_at, self.looks = 0.0, 0
        self.suspended_for: list[ListedWait] = []
        """Those that were open when the attempt was found to have nothing else to do."""
        self.would_lose_work = False
        """A resume could not get past something that has happened, so the attempt must stay."""

    @property
    def may_suspend(self) -> bool:
        return self.service is not None and self.service.wakes

    def use_store(
        self, offload: Callable[..., Awaitable[Any]], work: Callable[..., T], *args: Any
    ) -> Awaitable[T]:
        """Have ``offload`` do the work, without losing the calling task's turn."""
        if self.turns is None:
            return offload(work, *args)
        return self.turns.use_store_through(offload, work, *args)

    def note_timeout(self, timeout: Timeout) -> None:
        self.timeouts.append(timeout)
        del self.timeouts[:-100]

    def note_failure(self, failure: Failure) -> None:
        self.failures[failure.node.path] = failure
        if len(self.failures) > _MOST_FAILURES:
            del self.failures[next(iter(self.failures))]
