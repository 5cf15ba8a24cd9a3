"""Keeps the cancellations that a run went on from before it began to wait.

A step or a wait that the program cut short, as ``asyncio.wait_for`` does, runs again on a wake-up.
It may then be quicker, or find a message that came late, and the run would take another branch. So
it is kept from ending until whatever cancelled it has had the time to do so again. The
same holds for a model call that was cut short before another model answered.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import AsyncIterator, Callable, Collection

import anyio
import msgspec

from noetic_otel._conventions import names
from noetic_otel._core.attempt import Attempt, OpenFrame
from noetic_otel._core.wait_book import Key
from noetic_otel._ledger.node import Node
from noetic_otel._steps.concurrency import Signal, is_cancellation
from noetic_otel._store.records import LogLine
from noetic_otel.errors import RunFailure

MARGIN_SECONDS = 1.0
_LONGEST_LEAD_SECONDS = 300.0
"""How long before a call the timer that cut it short is taken to have been set, at most."""
_MOST_UNSTORED, _MOST_ERRORS = 1000, 100
_TIMED_OUT = -1.0
"""In place of a duration: the wait ran out by itself, and need not be sat out again."""


def is_in_schedule(frame: OpenFrame) -> bool:
    """A schedule's finished ticks never run again, and it must not grow."""
    return any(above.footprint.taken is not None for above in frame.chain())


def _log(attempt: Attempt) -> str:
    return f"run:{attempt.run.run_id}:cuts"


def load(attempt: Attempt) -> None:
    book = attempt.waits.cuts
    for line in attempt.store.read_log(_log(attempt)):
        book.lines += 1
        book.stored.update(msgspec.msgpack.decode(line.data, type=list[tuple[Key, float]]))


def _store(attempt: Attempt, cuts: list[tuple[Key, float]]) -> None:
    book = attempt.waits.cuts
    if cuts:
        line = LogLine(_log(attempt), book.lines, msgspec.msgpack.encode(cuts))
        attempt.transaction.append_lines([line])
        book.lines += 1
        book.stored.update(cuts)


def note(frame: OpenFrame, key: Key, began: float, error: BaseException) -> None:
    """A call that began then has raised this."""
    if is_cancellation(error) and not frame.is_cancelled_by_us:
        age = (frame.attempt.transaction.now() - frame.attempt.span.record.start_ns) / 1e9
        _note(frame, key, min(age, time.monotonic() - began + _LONGEST_LEAD_SECONDS), error)


def _note(frame: OpenFrame, key: Key, seconds: float, error: BaseException) -> None:
    attempt, book = frame.attempt, frame.attempt.waits.cuts
    if attempt.stopped is not None or is_in_schedule(frame):
        return
    with attempt.transaction:
        book.errors[key] = error
        if len(book.errors) > _MOST_ERRORS:
            del book.errors[next(iter(book.errors))]
        if book.stored.get(key):
            _set_apart(attempt, frame.node, key)
        elif len(book.new) < _MOST_UNSTORED:
            book.new[key] = frame.node, seconds


def keep(attempt: Attempt, only: Callable[[Node], bool] = lambda node: True) -> None:
    """In a new wait's first commit, or in that of a fallback's reply."""
    book = attempt.waits.cuts
    found = {key: book.new.pop(key) for key, (node, _) in list(book.new.items()) if only(node)}
    _store(attempt, [(key, seconds) for key, (_, seconds) in found.items()])
    for key, (node, _) in found.items():
        _set_apart(attempt, node, key)


def _set_apart(attempt: Attempt, node: Node, key: Key) -> None:
    """An equal call is from now on a new one. Its value must not be served to this one."""
    path, visit = key
    is_last = path == node.path and not attempt.waits.cuts.stored.get((path, visit + 1))
    if is_last and node.start and node.start.kind != names.WAIT and not node.side_effects():
        for offered in ((node.parent and node.parent.failed) or {}).values():
            offered[:] = [each for each in offered if each is not node]


def forget(attempt: Attempt, causes: Collection[BaseException]) -> None:
    """The run has failed of these. To cut their calls short again would fail every resume."""
    book = attempt.waits.cuts
    fatal = (key for key, error in book.errors.items() if any(error is each for each in causes))
    _store(attempt, [(key, 0.0) for key in fatal if book.stored.get(key)])


async def linger(frame: OpenFrame, began: float, seconds: float) -> None:
    signal = Signal()
    left = began + seconds + MARGIN_SECONDS - time.monotonic()
    with frame.waiting(signal), anyio.move_on_after(left):
        while not frame.is_stopping:
            await signal.wait()
        raise frame.halt()


@contextlib.asynccontextmanager
async def as_before(
    frame: OpenFrame, subject: str, timeout: Callable[[], RunFailure]
) -> AsyncIterator[None]:
    """Around a wait of the frame's that has no row, and that raises ``timeout`` if it runs out."""
    book, place, began = frame.attempt.waits.cuts, f"{frame.path} {subject}", time.monotonic()
    if not is_in_schedule(frame):
        book.visits[place] += 1
    key = place, book.visits[place]
    try:
        if (seconds := book.stored.get(key)) == _TIMED_OUT:
            raise timeout()
        if seconds:
            await linger(frame, began, seconds)
        yield
    except RunFailure as error:
        if error.kind == timeout().kind:
            _note(frame, key, _TIMED_OUT, error)
        raise
    except BaseException as error:
        note(frame, key, began, error)
        raise
