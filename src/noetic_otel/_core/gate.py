"""Where a call waits for concurrent steps to catch up with what an earlier attempt did.

A resume runs its branches in another order than the first time. So a call that finds the run out
of step waits until that has passed, or until no task or thread can get on, and only then is judged.
"""

from __future__ import annotations

import heapq
import itertools
import math
import threading
from collections.abc import Callable, Hashable
from typing import Any, Literal

from noetic_otel import _clock as clock
from noetic_otel._ledger.node import Node
from noetic_otel._ledger.tree import Tree

Reason = Literal["owner", "order", "state", "questions", "effects", "new_work"]
"""Waits for an earlier reason are ended first, since that may let the later ones end well.
Only a rehearsal has ``new_work``, which is never let through."""

_IN_TURN: tuple[Reason, ...] = ("owner", "order", "state", "questions", "effects")
_BEFORE_NEW_WORK: tuple[Reason, ...] = ("owner", "order", "questions")

POLL_SECONDS = 0.01
LONGEST_SECONDS = 30.0
"""A task that looks busy may itself be waiting for the caller, in a way that we cannot see."""
BRIEF_SECONDS = 0.5
"""For a wait that only spares a pause."""


class Waiter:
    """One call's place at the gate."""

    # Few calls ever wait, so the class holds the defaults.
    can_wait = True
    is_held = False
    topic: Hashable = None
    """What it waits to hear of."""
    reason: Reason = "effects"
    since = math.inf
    given_up: tuple[Reason, ...] = ()
    woken = False
    on_wake: Callable[[], None] | None = None

    def wake(self) -> None:
        self.woken = True
        if self.on_wake is not None:
            self.on_wake()


class Gate:
    def __init__(self, tree: Tree) -> None:
        self._unmet = tree.unmet
        self._lock = threading.Lock()
        self.waiting: dict[Hashable, dict[Waiter, None]] = {}
        self._progress_at = 0.0
        self._stale_keys: set[str] = set()
        """Keys of the state that a replay has waited for in vain, and no other will."""
        self._arrived: set[int] | None = set()
        """The places that calls have come from, until one has been waited for in vain."""
        began = ((node.start and node.start.receipt, node) for node in tree.effects.values())
        self._by_age = sorted(
            ((r.completed_at - r.seconds, node) for r, node in began if r),
            key=lambda pair: -pair[0],
        )
        """When each side effect of an earlier attempt began, the oldest last."""
        self._turns: list[tuple[float, int]] = []
        self._numbers = itertools.count()
        tree.unmet.on_change = self._met

    def may_hold(self, waiter: Waiter, reason: Reason, topic: Any = None) -> bool:
        """Not if the call cannot wait, or if that has already been in vain."""
        if reason == "owner" and (self._arrived is None or topic in self._arrived):
            return False
        in_vain = reason in waiter.given_up or (reason == "state" and topic[0] in self._stale_keys)
        return waiter.can_wait and not in_vain

    def hold(self, waiter: Waiter, reason: Reason, topic: Hashable) -> None:
        """Have the call wait to hear of the topic. For the state, that is a key and a version."""
        with self._lock:
            waiter.topic, waiter.reason, waiter.woken, waiter.is_held = topic, reason, False, True
            waiter.since = min(waiter.since, clock.monotonic())
            self.waiting.setdefault(topic, {})[waiter] = None

    def arrive(self, place: int) -> None:
        """Whichever row this call leaves, its task or thread will not come for."""
        if self._arrived is not None and place not in self._arrived:
            self._arrived.add(place)
            self.notify(place)

    def hold_for_older(self, waiter: Waiter, moment: float) -> bool:
        """Have it wait for the unmet side effects that began before that moment."""
        if self._oldest() >= moment:
            return False
        turn = moment, next(self._numbers)
        heapq.heappush(self._turns, turn)
        self.hold(waiter, "order", turn)
        return True

    @property
    def keeps_order(self) -> bool:
        return bool(self._by_age)

    def leave(self, waiter: Waiter) -> None:
        with self._lock:
            if (others := self.waiting.get(waiter.topic)) is not None:
                others.pop(waiter, None)
                if not others:
                    del self.waiting[waiter.topic]
            waiter.topic = waiter.on_wake = None
            waiter.is_held = False

    def notify(self, topic: Hashable) -> None:
        with self._lock:
            waiters = self.waiting.pop(topic, {})
        for waiter in waiters:
            self._progress_at = clock.monotonic()
            waiter.wake()

    def wake_all(self) -> None:
        for topic in list(self.waiting):
            self.notify(topic)

    def look(self, is_active: bool) -> bool:
        """Called now and then, inside the transaction. Says whether it ended a wait as in vain."""
        with self._lock:
            waiters = [waiter for found in self.waiting.values() for waiter in found]
        now = clock.monotonic()
        # A wait for what lies behind new work would not be in vain in a real attempt.
        held_back = any(waiter.reason == "new_work" for waiter in waiters)
        for reason in _BEFORE_NEW_WORK if held_back else _IN_TURN:
            limit = LONGEST_SECONDS if reason in ("state", "effects") else BRIEF_SECONDS
            due = [
                waiter
                for waiter in waiters
                if waiter.reason == reason
                and (not is_active or now - max(waiter.since, self._progress_at) >= limit)
            ]
            if due and reason == "order":
                self._by_age.clear()
                self._give_turns()
            elif due and reason == "owner":
                self._arrived = None
                for waiter in waiters:
                    if waiter.reason == reason:
                        waiter.wake()
            elif due:
                for waiter in due:
                    waiter.given_up += (reason,)
                    if reason == "state" and isinstance(waiter.topic, tuple):
                        self._stale_keys.add(waiter.topic[0])
                    waiter.wake()
            if due:
                return True
        return False

    def _oldest(self) -> float:
        while self._by_age and self._by_age[-1][1] not in self._unmet:
            self._by_age.pop()
        return self._by_age[-1][0] if self._by_age else math.inf

    def _give_turns(self) -> None:
        while self._turns and self._turns[0][0] <= self._oldest():
            self.notify(heapq.heappop(self._turns))

    def _met(self, effect: Node, emptied: Node | None) -> None:
        self._progress_at = clock.monotonic()
        if self.waiting:
            self.notify(effect)
            if emptied is not None:
                self.notify(emptied)
            self._give_turns()
