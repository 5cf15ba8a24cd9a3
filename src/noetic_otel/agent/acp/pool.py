"""How long a session lives: for its step, its run's attempt, or its runtime."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import AsyncIterator
from concurrent.futures import wait
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import anyio

from noetic_otel.agent.acp.options import AcpAgent
from noetic_otel.errors import UsageError, missing_extra
from noetic_otel.runtime.attempt import Attempt
from noetic_otel.runtime.frame import Frame

if TYPE_CHECKING:
    from noetic_otel.agent.acp.link import Link

_POLL_SECONDS = 0.02
# The SDK gives a process 2 s to leave after its input closes, and 2 s after SIGTERM.
_CLOSE_SECONDS = 10.0


class _Seat:
    """One kept session. It takes one turn at a time."""

    def __init__(self, terms: list[Any]) -> None:
        self.terms = terms
        self.link: Link | None = None
        self.taken = threading.Lock()


class _Pool:
    def __init__(self) -> None:
        self.seats: dict[tuple[Attempt | None, str], _Seat] = {}
        self.links: set[Link] = set()

    def open(self, agent: AcpAgent) -> Link:
        try:
            from noetic_otel.agent.acp.link import Link
        except ImportError as error:
            raise missing_extra("acp", "An ACP agent") from error
        self.links.add(link := Link(agent))
        link.closed.add_done_callback(lambda _: self.links.discard(link))
        return link

    def vacate(self, key: tuple[Attempt | None, str]) -> None:
        if (link := self.seats.pop(key).link) is not None:
            link.close()

    def close(self) -> None:
        for link in (links := list(self.links)):
            link.close()
        wait([link.closed for link in links], _CLOSE_SECONDS)


_pools: WeakKeyDictionary[object, _Pool] = WeakKeyDictionary()
_lock = threading.Lock()


def _pool_of(attempt: Attempt) -> _Pool:
    with _lock:
        if (pool := _pools.get(attempt.runtime)) is None:
            pool = _pools[attempt.runtime] = _Pool()
            attempt.runtime._closing.callback(pool.close)
        return pool


@contextlib.asynccontextmanager
async def session(frame: Frame, agent: AcpAgent, keep_alive: str, name: str) -> AsyncIterator[Link]:
    attempt, terms = frame.attempt, agent._session_terms()
    pool = _pool_of(attempt)
    if keep_alive == "step":
        link = pool.open(agent)
        try:
            yield link
        finally:
            await closed(link)
        return
    key = (attempt if keep_alive == "run" else None, name)
    with _lock:
        if (seat := pool.seats.get(key)) is None:
            seat = pool.seats[key] = _Seat(terms)
            if keep_alive == "run":
                attempt.on_end.append(lambda: pool.vacate(key))
    if seat.terms != terms:
        raise UsageError(
            "ACP_SESSION_CONFLICT",
            f"The session {name!r} is open with another agent, folder or set of capabilities.",
            "Give the steps the same AcpAgent, or different reuse keys.",
        )
    with frame.idle():
        while not seat.taken.acquire(blocking=False):
            await anyio.sleep(_POLL_SECONDS)
    try:
        if seat.link is None or not seat.link.usable:
            seat.link = pool.open(agent)
        yield seat.link
    finally:
        seat.taken.release()


async def closed(link: Link) -> None:
    """Close it and wait, so that the agent cannot go on working after its step has ended."""
    link.close()
    with anyio.move_on_after(_CLOSE_SECONDS, shield=True):
        while not link.closed.done():
            await anyio.sleep(_POLL_SECONDS)
