"""One attempt's spans on their way into the store.

Everything an attempt writes joins one pending commit, in order, under one lock. A span gets its
number as it joins, so whatever prefix of the attempt survives a kill has no gap in it. If a commit
fails, its contents stay and go with the next.
"""

from __future__ import annotations

import logging
import os
import random
import threading
import time
from collections.abc import Callable, Sequence

from noetic_otel.conventions import attrs, names
from noetic_otel.conventions.span import ERROR, INTERNAL, MAX_ITEMS, Attributes, Span
from noetic_otel.errors import RunFailure, StoreError
from noetic_otel.store.database import Process
from noetic_otel.store.protocol import Writer
from noetic_otel.store.records import Commit, Run
from noetic_otel.telemetry.content import ContentPolicy
from noetic_otel.telemetry.recording import RecordedSpan

log = logging.getLogger("noetic_otel")

# Not the global generator: user code that seeds that one would repeat our ids.
_random = random.Random()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_random.seed)

# Past this backlog, a store that keeps failing is tried once a second rather than at every step.
_BACKLOG_SPANS = 200
_SLOW_FAILURE_SECONDS = 2.0


def new_trace_id() -> str:
    return f"{_random.getrandbits(128) or 1:032x}"


class Journal:
    def __init__(
        self,
        writer: Writer,
        run: Run,
        content: ContentPolicy,
        on_commit: Callable[[Run, Sequence[Span]], None],
        on_lease_lost: Callable[[RunFailure], None],
    ) -> None:
        self.run = run
        self.content = content
        self.lock = threading.RLock()
        self.pending = Commit()
        self.span_count = 0
        self.failure: Exception | None = None
        """Why the latest commit failed, if it did."""
        self._writer: Writer | None = writer
        self._on_commit = on_commit
        self._on_lease_lost = on_lease_lost
        self._retry_at = 0.0
        self._process = os.getpid()
        # A wall clock that jumps must not give a span a negative length.
        self._clock_offset = time.time_ns() - time.monotonic_ns()

    def now(self) -> int:
        """Whole microseconds, which is all that Jaeger keeps."""
        return (self._clock_offset + time.monotonic_ns()) // 1000 * 1000

    def open(
        self,
        name: str,
        trace_id: str,
        parent_id: str | None,
        attributes: Attributes,
        kind: int = INTERNAL,
        *,
        instant: bool = False,
    ) -> RecordedSpan:
        """Begin a span, with the lock held. An ``instant`` one ends before the next commit."""
        run, seq = self.run, self.span_count
        self.span_count = seq + 1
        attributes[attrs.RUN_ID] = run.run_id
        attributes[attrs.ATTEMPT] = run.attempt
        attributes[attrs.WORKFLOW] = run.name
        attributes[attrs.SPAN_SEQ] = seq
        span_id = f"{_random.getrandbits(64) or 1:016x}"
        record = Span(
            trace_id, span_id, parent_id, name, self.now(), 0, attributes, kind=kind,
            scope=names.SCOPE,
        )  # fmt: skip
        if not instant:
            self.pending.opened.append((seq, record))
        return RecordedSpan(self, seq, record)

    def child(
        self,
        parent: RecordedSpan,
        name: str,
        attributes: Attributes,
        kind: int = INTERNAL,
        *,
        instant: bool = False,
    ) -> RecordedSpan:
        above = parent.record
        return self.open(name, above.trace_id, above.span_id, attributes, kind, instant=instant)

    def close(self, span: RecordedSpan, outcome: str, *, instant: bool = False) -> None:
        """End a span, with the lock held."""
        record = span.record
        if len(record.events) > MAX_ITEMS:
            self.spill(span)
        record.attributes[attrs.OUTCOME] = outcome
        if outcome == "interrupted":
            record.status = ERROR
        record.end_ns = span.ends_at or self.now()
        if not instant:
            self.pending.closed.append(span.seq)
        self.pending.spans.append(record)

    def spill(self, span: RecordedSpan) -> None:
        """Move the oldest events to child spans until the rest fit."""
        events = span.record.events
        while len(events) > MAX_ITEMS:
            overflow = self.overflow(span, {})
            overflow.events = events[:MAX_ITEMS]
            del events[:MAX_ITEMS]

    def overflow(self, span: RecordedSpan, attributes: Attributes) -> Span:
        """Add a finished child that carries what does not fit on ``span``, with the lock held."""
        name = f"{names.OVERFLOW} {span.record.name}"
        child = self.child(span, name, attributes | {attrs.OVERFLOW: True}, instant=True)
        self.close(child, "completed", instant=True)
        return child.record

    def checkpoint(self, span: RecordedSpan) -> None:
        """Store an open span as it now stands, so that its events survive a kill."""
        with self.lock:
            if span.is_recording() and self._writer is not None:
                self.spill(span)
                self.pending.opened.append((span.seq, span.record))
                self.commit()

    def adopt(self, span: Span) -> bool:
        """Keep a copy of another library's finished span, unless the attempt is over."""
        with self.lock:
            if self._writer is None:
                return False
            self.pending.spans.append(span)
            self.commit()
            return True

    def commit(self, *, insist: bool = False) -> bool:
        """Write what is pending, with the lock held, and say whether that succeeded."""
        pending, writer = self.pending, self._writer
        if writer is None or Process.id != self._process:
            return False
        began = time.monotonic()
        if began < self._retry_at and not insist:
            return False
        try:
            writer.commit(pending)
        except StoreError as error:
            if self.failure is None:
                log.warning("Run %r could not write to its store: %s", self.run.run_id, error)
            self.failure, now = error, time.monotonic()
            # A lock or a lost server fails slowly, and must not take all of the run's time.
            if now - began > _SLOW_FAILURE_SECONDS or len(pending.spans) > _BACKLOG_SPANS:
                self._retry_at = now + max(1.0, now - began)
            return False
        except RunFailure as error:
            self.failure, self._writer = error, None
            self._on_lease_lost(error)
            return False
        self.failure, self._retry_at = None, 0.0
        self.pending = Commit()
        if pending.spans:
            self._on_commit(self.run, pending.spans)
        return True

    def seal(self) -> None:
        """Write nothing more: the attempt is over, and the run may have another writer."""
        with self.lock:
            self._writer = None
