"""Channels: how steps that run side by side pass messages."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, Generic, TypeVar

import anyio

from noetic_otel import _clock as clock
from noetic_otel._channels.declaration import Declaration, Mode, envelope_for, mailbox_of
from noetic_otel._channels.handles import ChannelHandle
from noetic_otel._channels.mailbox import STREAM_BUFFER, Envelope, Listener, Mailbox
from noetic_otel._channels.port import port_of
from noetic_otel._channels.readings import NEXT, NOTHING, readings_of
from noetic_otel._channels.shared import TAKEN
from noetic_otel._core import cuts
from noetic_otel._core.attempt import OpenFrame, open_frame
from noetic_otel._core.deadlines import Limit, wait_until
from noetic_otel._core.host import Hosted
from noetic_otel._core.placement import forwarded
from noetic_otel._core.waits import OpenWait, traced_wait
from noetic_otel._ledger import classes, values
from noetic_otel._steps.checks import require_choice, require_count, require_name
from noetic_otel._steps.concurrency import Signal
from noetic_otel._store.records import Wait
from noetic_otel.errors import RunFailure, UsageError

T = TypeVar("T")

_DEFAULT_SECONDS = 30


def channel(
    name: str,
    *,
    mode: Mode = "queue",
    capacity: int | None = None,
    type: Any = None,
    external: bool = False,
    shared: bool = False,
) -> Channel[Any]:
    """Declare a channel. Each run that uses it has its own, unless it is ``shared``.

    Args:
        mode: A ``value`` holds the latest send; a ``queue`` gives each send to one receiver; a
            ``topic`` gives each send to all who wait at that moment.
        capacity: How many items a queue holds before steps wait to send, and a send from outside
            drops the oldest. With none, steps wait at 1,000 and nothing is dropped.
        type: What every send must be.
        external: Let code outside the run send and listen, through ``handle``.
        shared: One channel serves all the runs on a store, or for a topic, of a runtime.
    """
    require_name("channel name", name, "INVALID_NAME")
    require_choice("A channel's mode", mode, ("value", "queue", "topic"))
    if capacity is not None:
        require_count("capacity", capacity)
    classes.remember(type)
    return Channel(name, mode, capacity, type, external, shared)


class Channel(Declaration, Generic[T]):
    """Passes messages between steps, or in from outside the run. Make one with ``channel``."""

    @forwarded
    async def send(self, value: T, *, timeout: float = 30) -> None:
        """Send, waiting for room in a full queue. A ``timeout`` of 0 sets no limit."""
        frame, limit = open_frame(f"Channel {self.name!r}"), _limit(timeout)
        mailbox, envelope = mailbox_of(self, frame), envelope_for(self, value, frame)
        await anyio.lowlevel.checkpoint_if_cancelled()
        if self._put(frame, mailbox, envelope, None):
            await anyio.lowlevel.cancel_shielded_checkpoint()
            return
        signal = Signal()
        with _queued(frame, mailbox, mailbox.senders, signal):
            await self._wait(
                frame, signal, "send", limit, lambda: self._put(frame, mailbox, envelope, signal)
            )

    @forwarded
    def try_send(self, value: T) -> bool:
        """Send unless the queue is full, and say which. It never waits, so a ``def`` can use it."""
        frame = open_frame(f"Channel {self.name!r}")
        return self._put(frame, mailbox_of(self, frame), envelope_for(self, value, frame), None)

    @forwarded
    async def recv(self, *, timeout: float | timedelta | None = None) -> T:
        """Wait for a message, for 30 s by default. A ``timeout`` of 0 sets no limit.

        On an external or shared channel, the deadline of a ``timeout`` that is given is stored, and
        a worker's run gives up its place while it waits.
        """
        frame = open_frame(f"Channel {self.name!r}")
        limit = _limit(_DEFAULT_SECONDS if timeout is None else timeout)
        mailbox, taken = mailbox_of(self, frame), list[T]()
        if self.mode == "queue":
            with frame.attempt.memory:
                mailbox.note_consumer(frame)
        wait = functools.partial(self._receive, frame, mailbox, limit, taken)
        timed_out = functools.partial(self._timeout, frame, "recv", limit)
        if not (self.external or self.shared):
            await wait(None)
        elif timeout is not None:
            await wait_until(frame, "message", self.name, Limit(limit), wait, timed_out)
        else:
            async with cuts.as_before(frame, f"recv {self.name}", timed_out):
                await wait(None)
        return self._as_before(frame, taken)[0] if self.mode == "value" else taken[0]

    async def _receive(
        self,
        frame: OpenFrame,
        mailbox: Mailbox,
        limit: float,
        taken: list[T],
        waiting: OpenWait | None,
    ) -> bool:
        if self.mode == "topic":
            return await self._listen(frame, mailbox, limit, taken, waiting)
        signal = Signal()
        with _queued(frame, mailbox, mailbox.receivers, signal):
            # Fellow workers get to show themselves before anyone acts on a message.
            await anyio.lowlevel.checkpoint()
            take = functools.partial(self._take, frame, mailbox, signal, taken)
            if waiting is None:
                await self._wait(frame, signal, "recv", limit, take)
                return True

            async def arrival() -> float | None:
                if self._taken_earlier(frame):
                    return 0.0
                with frame.attempt.memory:
                    mailbox.catch_up()
                    envelope = mailbox.peek(signal)
                if envelope is None:
                    return None
                return mailbox.first_sent_at if self.mode == "value" else envelope.sent_at

            waiting.log = mailbox.log
            if self.shared:
                waiting.look_again = functools.partial(_look_again, frame, mailbox)
            # A full queue may drop the message before it is taken, or another process take it.
            while await waiting.until(signal, arrival, port_of(frame.attempt).pull):
                if take(waiting.latest):
                    return True
        return False

    @forwarded
    def try_recv(self, default: Any = None) -> Any:
        """A message if one is there, or else the default. A topic always gives the default."""
        frame, taken = open_frame(f"Channel {self.name!r}"), list[T]()
        mailbox = mailbox_of(self, frame)
        if self.mode == "queue" and (self.external or self.shared):
            readings = readings_of(frame.attempt)
            if (seen := readings.earlier(frame, self.name)) != NOTHING:
                self._take(frame, mailbox, None, taken)
            if seen is None:
                readings.note(frame, self.name, NEXT if taken else NOTHING)
        elif self._take(frame, mailbox, None, taken) or self.mode == "value":
            taken = self._as_before(frame, taken)
        return taken[0] if taken else default

    def _as_before(self, frame: OpenFrame, taken: list[T]) -> list[T]:
        """What has been read of a value, unless an earlier attempt read another here."""
        if not (self.external or self.shared):
            return taken
        readings = readings_of(frame.attempt)
        if (seen := readings.earlier(frame, self.name)) is not None:
            return [] if seen == NOTHING else taken if seen == NEXT else [values.decode(seen)]
        try:
            seen = values.encode(taken[0]) if taken else NOTHING
        except values.Unserialisable:
            seen = NEXT
        readings.note(frame, self.name, seen)
        return taken

    def handle(self, runtime: Hosted, run_id: str | None = None) -> ChannelHandle[T]:
        """For code outside the run to send and listen. A shared channel needs no run id."""
        return ChannelHandle(self, runtime, run_id)

    def _put(
        self, frame: OpenFrame, mailbox: Mailbox, envelope: Envelope, turn: Signal | None
    ) -> bool:
        def put() -> int | None:
            if not mailbox.has_room or (mailbox.senders and mailbox.senders[0] is not turn):
                return None
            return mailbox.send(envelope, frame)

        with frame.attempt.memory:
            lagging = 0 if mailbox.was_sent(envelope, frame) else mailbox.alone(put)
        if lagging:
            details = {"capacity": STREAM_BUFFER}
            port_of(frame.attempt).warn(frame, self.name, "subscriber_drop", details, lagging)
        heard_outside = self.external and self.mode == "topic"
        if heard_outside and readings_of(frame.attempt).is_news(frame, self.name):
            # A handle's stream hears only its own runtime, and followers may be anywhere.
            frame.emit("topic_message", {"channel": self.name, "value": envelope.value})
        return lagging is not None

    def _take(
        self,
        frame: OpenFrame,
        mailbox: Mailbox,
        turn: Signal | None,
        taken: list[T],
        sent_by: float = math.inf,
    ) -> bool:
        own = self._taken_earlier(frame)

        def take() -> bool:
            envelope = mailbox.peek(turn)
            if envelope is None or (self.mode == "queue" and envelope.sent_at > sent_by):
                return False
            taken.append(mailbox.take(envelope, frame))
            mailbox.wake()
            return True

        with frame.attempt.memory:
            if own is not None and own.envelopes:
                taken.append(own.take(own.envelopes[0], frame))
                return True
            return mailbox.alone(take)

    def _taken_earlier(self, frame: OpenFrame) -> Mailbox | None:
        """What earlier attempts took from a shared queue is theirs again, and comes first."""
        if not (self.shared and self.mode == "queue"):
            return None
        own = port_of(frame.attempt).bind(TAKEN + self.name, "queue", self.capacity)
        return own if own.envelopes else None

    async def _listen(
        self,
        frame: OpenFrame,
        mailbox: Mailbox,
        limit: float,
        taken: list[T],
        waiting: OpenWait | None,
    ) -> bool:
        listener = Listener()

        async def arrival() -> float | None:
            return 0.0 if listener.envelopes else None

        with frame.attempt.memory:
            mailbox.listeners.append(listener)
        try:
            if waiting is None:
                await self._wait(
                    frame, listener.signal, "recv", limit, lambda: bool(listener.envelopes)
                )
            else:
                # What is sent to a topic while nobody listens is lost.
                waiting.survives = False
                if not await waiting.until(listener.signal, arrival):
                    return False
        finally:
            with frame.attempt.memory:
                mailbox.listeners.remove(listener)
        with frame.attempt.memory:
            taken.append(mailbox.take(listener.envelopes[0], frame))
        return True

    async def _wait(
        self,
        frame: OpenFrame,
        signal: Signal,
        operation: str,
        limit: float,
        done: Callable[[], bool],
    ) -> None:
        if done():
            return
        if operation == "recv" and (self.external or self.shared):
            if await self._wait_briefly(frame, signal, limit, done):
                return
            raise self._timeout(frame, operation, limit)
        if limit == math.inf:
            details = {"operation": operation}
            port_of(frame.attempt).warn(frame, self.name, "unbounded_wait", details)
        with frame.waiting(signal), anyio.move_on_after(limit):
            while True:
                await signal.wait()
                if done():
                    return
                if frame.is_stopping:
                    raise frame.halt()
        raise self._timeout(frame, operation, limit)

    async def _wait_briefly(
        self, frame: OpenFrame, signal: Signal, limit: float, done: Callable[[], bool]
    ) -> bool:
        """With the default timeout, which starts afresh in each attempt."""

        async def arrival() -> float | None:
            return 0.0 if done() else None

        wait = Wait("message", self.name, now := clock.now(), now + limit)
        async with traced_wait(frame, f"recv {self.name}", wait) as waiting:
            waiting.survives = False
            return await waiting.until(signal, arrival)

    def _timeout(self, frame: OpenFrame, operation: str, limit: float) -> RunFailure:
        return RunFailure(
            "channel_timeout",
            f"A {operation} on {self.name!r} waited {limit:g} s.",
            step_id=frame.step_id,
            channel=self.name,
            limit=limit,
        )


@contextlib.contextmanager
def watching(channel: Channel[Any] | None, on_send: Callable[[], None]) -> Iterator[float]:
    """Be told of each send, and take nothing. Gives the time of the last one from outside."""
    if channel is None:
        yield 0.0
        return
    frame = open_frame("A channel")
    mailbox = mailbox_of(channel, frame)
    with frame.attempt.memory:
        mailbox.watchers.append(on_send)
        latest = max((envelope.sent_at for envelope in mailbox.envelopes), default=0.0)
    try:
        yield latest
    finally:
        mailbox.watchers.remove(on_send)


def _look_again(frame: OpenFrame, mailbox: Mailbox) -> float | None:
    with frame.attempt.memory:
        mailbox.catch_up()
        return clock.now() if mailbox.envelopes else None


@contextlib.contextmanager
def _queued(frame: OpenFrame, mailbox: Mailbox, line: Any, signal: Signal) -> Iterator[None]:
    with frame.attempt.memory:
        line.append(signal)
        mailbox.wake()
    try:
        yield
    finally:
        with frame.attempt.memory:
            line.remove(signal)
            mailbox.wake()


def _limit(timeout: float | timedelta) -> float:
    if isinstance(timeout, timedelta):
        # What is left of a deadline may be nothing, which must not come to mean no limit.
        return max(timeout.total_seconds(), 1e-6)
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout >= 0:
        raise UsageError(
            "INVALID_CHANNEL_TIMEOUT",
            f"The timeout is {timeout!r}.",
            "Give seconds, or 0 for no limit.",
        )
    return timeout or math.inf
