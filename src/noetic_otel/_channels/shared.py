"""Shared queues and values, which live in the store and so outlast every run and process.

A channel is a log of sends and takes. Only one writer can add its next line, so only one receiver
gets a message. What a run sent or took goes into a log of its own in the same transaction.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable
from typing import TypeVar
from weakref import WeakKeyDictionary

from noetic_otel import _clock as clock
from noetic_otel._channels.mailbox import Envelope, Mailbox
from noetic_otel._core.attempt import TRY, Attempt, OpenFrame
from noetic_otel._ledger.identity import fingerprint
from noetic_otel._store.protocol import Store
from noetic_otel._store.records import LogLine, Message
from noetic_otel._store.sql import SqlStore
from noetic_otel.errors import StoreError

T = TypeVar("T")

TAKEN = "\ttaken from "
"""Before a shared queue's name, names the run's own copy of what it took. No channel can clash."""
_SENT, _TOOK = b"+", b"-"
_SENT_AT = b"@"
"""Begins a send that has its time, which those of format 1 lack."""
_SKIP_LINES = 256


_activities: WeakKeyDictionary[Attempt, SharedActivity] = WeakKeyDictionary()


def activity_of(attempt: Attempt) -> SharedActivity:
    if attempt not in _activities:
        _activities[attempt] = SharedActivity(attempt)
    return _activities[attempt]


class SharedActivity:
    """What one run has sent to shared channels and taken from them, over all its attempts."""

    def __init__(self, attempt: Attempt) -> None:
        self._followed_logs = attempt.followed_logs
        self._log = f"run:{attempt.run.run_id}:shared"
        self.count = 0
        self.taken: list[Message] = []
        """What earlier attempts took. The numbers are negative, to stay clear of stored sends."""
        self.sent: Counter[bytes] = Counter()
        self.mailboxes: set[Mailbox] = set()
        """Those that this attempt uses, and so watches for other processes' sends."""
        self._made: WeakKeyDictionary[object, Counter[bytes]] = WeakKeyDictionary()
        for line in attempt.store.read_log(self._log) if attempt.run.attempt > 1 else ():
            self.count = line.seq + 1
            if line.data.startswith(_SENT):
                self.sent[line.data[1:]] += 1
            else:
                channel, _, value = line.data[1:].partition(b"\n")
                self.taken.append(Message(-self.count, TAKEN + channel.decode(), value))

    def line(self, data: bytes) -> LogLine:
        self._followed_logs.add(self._log)
        return LogLine(self._log, self.count, data)

    def made_by(self, frame: OpenFrame) -> Counter[bytes]:
        """The sends that this try of the frame has come to so far."""
        tried = TRY.get()
        return self._made.setdefault(tried if tried and tried.frame is frame else frame, Counter())


def _send_in(line: LogLine) -> tuple[float, bytes]:
    if not line.data.startswith(_SENT_AT):
        return 0.0, line.data[1:]
    sent_at, _, encoded = line.data[1:].partition(b" ")
    return float(sent_at), encoded


class SharedMailbox(Mailbox):
    """Its envelopes mirror the log, but for those that have no encoding."""

    def __init__(self, name: str, mode: str, store: Store) -> None:
        super().__init__(name, mode)
        self._store = store
        self.log = self._log = f"shared:{mode}:{name}"
        self._live: dict[int, Envelope] = {}
        # The value of the log's name says how many of its lines a new reader can skip.
        self._length = self._skipped = int(store.get_value(self._log) or 0)
        self._read_at = 0.0

    def catch_up(self, *, within: float = 0.0) -> bool:
        if time.monotonic() - self._read_at < within:
            return False
        lines = self._store.read_log(self._log, self._length)
        self._read_at = time.monotonic()
        gone = {int(line.data[1:]) for line in lines if line.data.startswith(_TOOK)}
        for line in lines:
            if line.data.startswith(_TOOK):
                if envelope := self._live.pop(int(line.data[1:]), None):
                    self._remove(envelope)
                    self.wake()
            elif line.seq not in gone and (self.mode == "queue" or line is lines[-1]):
                sent_at, encoded = _send_in(line)
                self._hold(self.stored_envelope(line.seq, encoded), line.seq, sent_at)
            elif line.seq == 0:
                self.first_sent_at = _send_in(line)[0]
            self._length = line.seq + 1
        return bool(lines)

    def alone(self, act: Callable[[], T]) -> T:
        self.catch_up()
        while True:
            try:
                return act()
            except StoreError as error:
                if error.code != "LOG_CONFLICT" or not self.catch_up():
                    raise

    def was_sent(self, envelope: Envelope, frame: OpenFrame) -> bool:
        activity, mark = activity_of(frame.attempt), self._mark(envelope, frame)
        made = activity.made_by(frame)
        repeats = made[mark] < activity.sent[mark]
        if repeats:
            made[mark] += 1
        return repeats

    def send(self, envelope: Envelope, frame: OpenFrame | None) -> int:
        if envelope.encoded is None:
            return self.put(envelope)
        mark = self._mark(envelope, frame) if frame else b""
        now = clock.now()
        self._append(b"%s%r %s" % (_SENT_AT, now, envelope.encoded), frame, _SENT + mark)
        if frame is not None:
            activity = activity_of(frame.attempt)
            activity.made_by(frame)[mark] += 1
            # Within an attempt, only a new try comes to the same send again.
            if TRY.get() is not None:
                activity.sent[mark] += 1
        self._hold(envelope, self._length - 1, now)
        return 0

    def _claim(self, envelope: Envelope, frame: OpenFrame | None) -> None:
        if (place := envelope.place) is None:
            return
        copy = b"%s%s\n%s" % (_TOOK, self.name.encode(), envelope.encoded)
        self._append(b"%s%d" % (_TOOK, place), frame, copy)
        del self._live[place]
        if frame is not None:
            envelope.number = -activity_of(frame.attempt).count

    def _mark(self, envelope: Envelope, frame: OpenFrame) -> bytes:
        return fingerprint(ascii((frame.node.path, self._log, envelope.encoded)).encode())

    def _hold(self, envelope: Envelope, place: int, sent_at: float) -> None:
        envelope.sent_at = sent_at
        if place == 0:
            self.first_sent_at = sent_at
        if self.mode == "value":
            self._live.clear()
        self._live[place], envelope.place = envelope, place
        self.put(envelope)

    def _append(self, data: bytes, frame: OpenFrame | None, own: bytes) -> None:
        if self._length % _SKIP_LINES == 0:
            oldest = next(iter(self._live), self._length)
            if oldest > self._skipped:
                self._store.put_value(self._log, b"%d" % oldest)
                self._skipped = oldest
        activity = activity_of(frame.attempt) if frame else None
        lines = [LogLine(self._log, self._length, data)]
        lines += [activity.line(own)] if activity else []
        if data.startswith(_SENT_AT) and isinstance(self._store, SqlStore):
            self._store.append_log(lines, wakes=self._log)
        else:
            self._store.append_log(lines)
        self._length += 1
        if activity:
            activity.count += 1
