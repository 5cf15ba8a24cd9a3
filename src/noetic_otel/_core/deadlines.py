"""A wait as a step, whose row remembers its deadline and how it ended.

A new try, or an equal call after a failure, comes to the same row again. The row therefore keeps a
record for each such visit, and a resume, which begins again with the first try, meets them in turn.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NamedTuple, cast

import anyio
import msgspec
from msgspec import Struct
from msgspec.structs import replace

from noetic_otel import _clock as clock
from noetic_otel._conventions import names
from noetic_otel._core import cuts
from noetic_otel._core.attempt import Attempt, OpenFrame
from noetic_otel._core.interface import Call, Frame, Hooks
from noetic_otel._core.turns import Moment
from noetic_otel._core.wait_book import Timeout
from noetic_otel._core.waits import OpenWait, prepare_for_wait, take_turn, wait_attributes
from noetic_otel._ledger.node import Node
from noetic_otel._steps.concurrency import current_task, is_cancellation, on_event_loop
from noetic_otel._steps.definition import Definition
from noetic_otel._steps.signature import arguments_of
from noetic_otel._store.records import Wait, WaitKind

_SIBLINGS_SECONDS = 0.25
"""For concurrent calls to claim their own rows, before one takes a row that is not quite its."""


class Limit(NamedTuple):
    """A deadline as the program gave it: seconds from the start, or a moment."""

    seconds: float = math.inf
    moment: float | None = None

    def after(self, since: float) -> float | None:
        deadline = since + self.seconds if self.moment is None else self.moment
        return None if deadline == math.inf else deadline


class _Visit(Struct, array_like=True):
    since: float
    until: float | None
    ended_by: str = ""
    ended_at: float = 0.0


class _Memo(Struct, array_like=True):
    limit: Limit | None
    """What a concurrent call was told apart by."""
    visits: list[_Visit]


def _memo_of(node: Node) -> _Memo | None:
    stored = node.start.memo if node.start else None
    return msgspec.msgpack.decode(stored, type=_Memo) if stored else None


class _WaitCall(Hooks):
    def __init__(self, parent: OpenFrame, kind: WaitKind, on: str | None, limit: Limit) -> None:
        self.parent, self.kind, self.on, self.limit = parent, kind, on, limit
        subject = {"timer": "sleep", "message": f"recv {on}", "child": "child"}[kind]
        self.step = Definition(subject.encode()[:128].decode(errors="ignore"), names.WAIT)
        # One task's waits come in order, whatever they last, and their lengths are often computed.
        self.label = None if current_task() is parent.task else limit

    def call(self) -> Call:
        named: dict[str, Any] = {"on": self.on}
        if self.label is not None:
            named["limit"] = repr(tuple(self.label))
        return Call(self.step, arguments_of(named), hooks=self)

    def unclaimed_strangers(self) -> list[tuple[Node, Limit]]:
        """The rows that concurrent calls made with other limits, unless one has this call's."""
        parent = self.parent
        if self.label is None or not parent.node.unclaimed.get(self.step.id):
            return []
        if parent.history.unclaimed(self.step.id, self.call().arguments.json):
            return []
        with parent.attempt.transaction:
            rows = [node for each in parent.node.unclaimed[self.step.id].values() for node in each]
        memos = (
            (node, _memo_of(node)) for node in rows if node not in parent.attempt.waits.adopted
        )
        return [(node, memo.limit) for node, memo in memos if memo and memo.limit]

    def adopt(self) -> None:
        """A limit that differs in each attempt would otherwise begin a new wait in each."""
        with self.parent.attempt.transaction:
            if found := self.unclaimed_strangers():
                node, self.label = found[0]
                self.parent.attempt.waits.adopted.add(node)

    def on_start(self, frame: Frame) -> None:
        frame = cast(OpenFrame, frame)
        node = frame.node
        self.memo = memo = _memo_of(node) or _Memo(self.label, [])
        # A replay was a visit too.
        number = max(node.visits, 1 if node.repeat and memo.visits else 0)
        node.visits = number + 1
        self.is_new = number >= len(memo.visits)
        if self.is_new:
            now = clock.now()
            memo.visits.append(_Visit(now, self.limit.after(now)))
            frame.history.set_memo(msgspec.msgpack.encode(memo))
            prepare_for_wait(frame.attempt)
        self.visit = visit = memo.visits[min(number, len(memo.visits) - 1)]
        self.waiting = OpenWait(frame, Wait(self.kind, self.on, visit.since, visit.until))
        frame.span.record.attributes.update(wait_attributes(self.waiting.wait))
        self.waiting.take_span(frame.span)
        self.waiting.is_resumed = not self.is_new and not visit.ended_by

    async def catch_up(self, frame: OpenFrame) -> None:
        """Let all that came before this wait's end happen again first."""
        visit = self.visit
        if visit.ended_by == "cancelled":
            seconds = frame.attempt.waits.cuts.stored.get((frame.path, frame.node.visits), 0.0)
            await cuts.linger(frame, time.monotonic(), seconds)
        if not self.is_new:
            await take_turn(frame, visit.ended_at)

    @contextlib.contextmanager
    def recording(self, frame: OpenFrame) -> Iterator[OpenWait]:
        visit, waiting = self.visit, self.waiting
        assert frame.call is not None
        was_over = visit.ended_by not in ("", "cancelled")
        if was_over and visit.ended_by != "deadline":
            # What it took then is delivered again, however late that now looks.
            waiting.accepts_late, waiting.survives = True, False
            waiting.wait = replace(waiting.wait, until=self.limit.after(clock.now()))
        try:
            yield waiting
        except BaseException as error:
            if is_cancellation(error) and frame.attempt.stopped is None and not was_over:
                visit.ended_by = "cancelled"
                frame.history.set_memo(msgspec.msgpack.encode(self.memo))
            raise
        if not was_over and waiting.ended_by is not None:
            visit.ended_by, visit.ended_at = waiting.ended_by, waiting.ended_at
            frame.history.set_memo(msgspec.msgpack.encode(self.memo))
            waiting.note_end(frame.span)
        # An entry could stand for only one visit, and for no message.
        frame.footprint.received = self.kind == "message"
        frame.call.durable = self.kind != "child" and len(self.memo.visits) == 1
        earlier = visit.ended_at - visit.since - frame.elapsed
        for above in frame.chain() if earlier > 0 and not self.is_new else ():
            above.footprint.saved_seconds += earlier


async def wait_until(
    parent: Frame,
    kind: WaitKind,
    on: str | None,
    limit: Limit,
    wait: Callable[[OpenWait], Awaitable[bool]],
    timeout: Callable[[], Exception] | None = None,
) -> None:
    """Make a step of ``wait``, which says whether something arrived. If not, raise ``timeout``."""
    calling = _WaitCall(cast(OpenFrame, parent), kind, on, limit)
    if calling.unclaimed_strangers():
        await anyio.sleep(_SIBLINGS_SECONDS)
        calling.adopt()

    async def body(frame: Frame) -> bool:
        await calling.catch_up(cast(OpenFrame, frame))
        with calling.recording(cast(OpenFrame, frame)) as waiting:
            return calling.visit.ended_by != "deadline" and await wait(waiting)

    if not await parent.dispatch(calling.call(), body) and timeout is not None:
        attempt, error = calling.parent.attempt, timeout()
        attempt.waits.note_timeout(Timeout(calling.waiting.frame.node, error, attempt.steps))
        raise error


def block_until(parent: Frame, limit: Limit) -> None:
    calling = _WaitCall(cast(OpenFrame, parent), "timer", None, limit)
    if calling.unclaimed_strangers():
        time.sleep(_SIBLINGS_SECONDS)
        calling.adopt()

    def body(frame: Frame) -> bool:
        with calling.recording(cast(OpenFrame, frame)) as waiting:
            if calling.visit.ended_by != "deadline":
                waiting.block()
            elif (turns := calling.parent.attempt.waits.turns) and not on_event_loop():
                turns.take_in_thread(Moment(calling.visit.ended_at))
        return False

    parent.dispatch_sync(calling.call(), body)


def forget_timeouts(attempt: Attempt, failure: BaseException) -> None:
    """The run has failed of a timeout. To raise that again would make every resume fail as well."""
    causes: list[BaseException] = []
    found: list[BaseException | None] = [failure]
    while found:
        if (error := found.pop()) is not None and not any(error is each for each in causes):
            causes.append(error)
            inner = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
            found += [error.__cause__, error.__context__, *inner]
    cuts.forget(attempt, causes)
    for node, error, steps in attempt.waits.timeouts:
        if node.start and (steps == attempt.steps or any(error is each for each in causes)):
            node.start.memo = None
            attempt.transaction.save_start(node.start)
