"""When the commits of a process's concurrent runs wait, so as to go in one statement.

A statement, a transaction and a flush cost the server more than a step's rows do. But a wait is
time lost unless the process is busy anyway. So a commit waits only while more are under way than
the process could prepare in one round trip: a few runs, or a distant server, see no waiting.

There is no lock here, since a finaliser may commit at any point in any thread. A commit belongs to
whichever thread pops it from ``_waiting``.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Final

from noetic_otel.store.postgres_commits import Numbered

PATIENCE_SECONDS: Final = 0.02
"""No commit waits longer for its turn, and none waits at all for a statement that is older."""
CARRIED_SECONDS: Final = 1.0
"""After this long in another thread's statement, a commit is sent again by its own."""

_PREPARING_SECONDS: Final = 250e-6
"""About the CPU time that a commit costs a busy process, if its steps do nothing."""
_FEWEST_UNDER_WAY: Final = 3
_FULL_GROUP: Final = 4
"""So many go without further waiting, if they are no fewer than those under way."""
_FORGETTING: Final = 1.0005
"""Lets the quickest round trip be forgotten, in case the server has moved."""


class Ticket:
    """A commit, and what a shared statement made of it."""

    __slots__ = ("commit", "news", "stored")

    def __init__(self, commit: Numbered) -> None:
        self.commit = commit
        self.stored: bool | None = False
        """``None`` if it was in a statement whose end is not known."""
        self.news: SimpleQueue[tuple[bool | None] | None] = SimpleQueue()
        """A value for ``stored``, from the thread that took the commit; or a call to its turn."""

    def await_outcome(self, seconds: float) -> None:
        with suppress(Empty):
            while (news := self.news.get(timeout=seconds)) is None:
                pass
            (self.stored,) = news


class Sharing:
    def __init__(self, connections: int) -> None:
        self._connections = connections
        self._waiting: dict[Ticket, bool] = {}
        self._under_way: dict[Ticket, tuple[float, int]] = {}
        """By each statement's sender: when it began, and how many commits it has."""
        self._quickest = math.inf

    def wait_for_turn(self, ticket: Ticket) -> bool:
        """True if the caller is to send it, and then to call ``finish``. If not, another has."""
        self._waiting[ticket] = True
        news = None
        if self._is_crowded():
            with suppress(Empty):
                news = ticket.news.get(timeout=PATIENCE_SECONDS)
        if self._waiting.pop(ticket, False):
            self._under_way[ticket] = time.monotonic(), 1
            return True
        if news is None:
            ticket.stored = None
            ticket.await_outcome(CARRIED_SECONDS)
        else:
            (ticket.stored,) = news
        return False

    def send_with_others(
        self, ticket: Ticket, send: Callable[[list[Numbered]], Collection[int]]
    ) -> None:
        """Take along whatever waits. ``send`` gives the keys of the runs whose commits it stored.

        If nothing waits, or ``send`` does not store it, the commit is still the caller's to send.
        """
        group = {ticket.commit.lease.key: ticket}
        with suppress(KeyError):
            while self._waiting:
                other, _ = self._waiting.popitem()
                # Rows are admitted by their run, so a lost lease must not go with its successor.
                if group.setdefault(other.commit.lease.key, other) is not other:
                    other.news.put((False,))
        self._under_way[ticket] = time.monotonic(), len(group)
        if len(group) == 1:
            return
        stored = None
        try:
            stored = send([each.commit for each in group.values()])
        finally:
            for key, each in group.items():
                outcome = None if stored is None else key in stored
                if each is ticket:
                    ticket.stored = outcome
                else:
                    each.news.put((outcome,))

    def finish(self, ticket: Ticket, *, succeeded: bool) -> None:
        began, _ = self._under_way.pop(ticket)
        if succeeded:
            self._quickest = min(time.monotonic() - began, self._quickest * _FORGETTING)
        if (waiting := list(self._waiting)) and not self._is_crowded():
            waiting[0].news.put(None)

    def _is_crowded(self) -> bool:
        recently = time.monotonic() - PATIENCE_SECONDS
        sizes = [size for began, size in list(self._under_way.values()) if began > recently]
        if len(sizes) >= self._connections:
            return True
        under_way = sum(sizes)
        is_busy = under_way >= max(_FEWEST_UNDER_WAY, self._quickest / _PREPARING_SECONDS)
        return is_busy and len(self._waiting) < max(_FULL_GROUP, under_way)
