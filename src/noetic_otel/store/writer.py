"""Turns a run's commits into SQL. This is the hot path: a step passes through it twice."""

from __future__ import annotations

import time
from collections.abc import Callable
from threading import RLock

from noetic_otel.conventions import attrs
from noetic_otel.store import blobs, span_rows
from noetic_otel.store.database import Database, Lease, Process, Statement, lease_lost, reentered
from noetic_otel.store.records import Commit, LogLine, OpenAttempt, Request, Run
from noetic_otel.store.rows import (
    name_bytes,
    name_column,
    name_text,
    pack,
    pack_decision,
    pack_text,
)
from noetic_otel.store.schema import key_range

_REPLACE = "ON CONFLICT (id) DO UPDATE SET crc = excluded.crc, data = excluded.data"
_PUT_START = (
    f"INSERT INTO noetic_starts VALUES (?, ?, ?, ?, ?) {_REPLACE}, guarded = excluded.guarded"
)
_PUT_ENTRY = f"INSERT INTO noetic_entries VALUES (?, ?, ?, ?) {_REPLACE}, path = excluded.path"
_PUT_PROGRESS = f"INSERT INTO noetic_progress VALUES (?, ?, ?) {_REPLACE}"
_PUT_RESOURCE = f"INSERT INTO noetic_resources VALUES (?, ?, ?) {_REPLACE}"
_PUT_RUN = (
    "UPDATE noetic_runs SET name = ?, status = ?, updated_at = ?, sampled = ?, crc = ?, data = ?"
    " WHERE id = ?"
)
_PUT_REQUEST = (
    "INSERT INTO noetic_requests (request_id, run_id, created_at, expires_at, decision, crc, data)"
    " VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (request_id) DO UPDATE SET"
    " expires_at = excluded.expires_at, crc = excluded.crc, data = excluded.data,"
    " decision = COALESCE(noetic_requests.decision, excluded.decision)"
)


class SqlWriter:
    def __init__(
        self,
        database: Database,
        lease: Lease,
        run: Run,
        span_count: int,
        nudges: int,
        on_release: Callable[[Lease], None],
    ) -> None:
        self.run = run
        self.lease = lease
        self._database = database
        self._on_release = on_release
        self._base = key_range(lease.key)[0]
        self._attempt = run.attempt
        self._heeded = (nudges, time.time(), lease.key)
        self._span_count: int | None = span_count
        self._commits = 0
        # Knowing each path's key spares the table an index, and each commit a page.
        self._start_keys: dict[str, int] | None = None
        self._next_start = self._base
        self._released = False
        self._lock = RLock()

    def open_attempt(self) -> OpenAttempt | None:
        with self._database.read() as query:
            spans = span_rows.open_spans(query, self.lease.key)
            first = span_rows.latest_attempt_start(query, self.lease.key)
        if not spans:
            return None
        attempt = spans[0].attributes.get(attrs.ATTEMPT)
        count, last_sign = 0, 0
        finished = span_rows.scan(self._database, self.lease.key, first)
        for group in (spans, (span for _, span in finished)):
            for span in group:
                if span.attributes.get(attrs.ATTEMPT, attempt) != attempt:
                    continue
                count = max(count, span.attributes.get(attrs.SPAN_SEQ, -1) + 1)
                last_sign = max(
                    last_sign, span.start_ns, span.end_ns, *(e.time_ns for e in span.events)
                )
        for span in spans:
            span.resource = {}
        return OpenAttempt(spans, count, last_sign)

    def commit(self, commit: Commit) -> None:
        if self.lease.pid != Process.id:
            raise lease_lost(self.lease, "it belongs to the process that this one was forked from")
        if self._lock._is_owned():  # type: ignore[attr-defined]
            raise reentered()
        with self._lock:
            if self._released:
                raise lease_lost(self.lease, "it was released")
            base = self._base
            statements: list[Statement] = []
            add = statements.append
            keys = self._start_keys
            if keys is None:
                keys = self._load_start_keys() if commit.starts or commit.forgotten else {}
            for start in commit.starts:
                # If the commit fails the key stays reserved, which does no harm.
                key = keys.get(start.path)
                if key is None:
                    key = keys[start.path] = self._next_start
                    self._next_start += 1
                add((_PUT_START, (key, name_column(start.path), int(start.guarded), *pack(start))))
            for path in commit.forgotten:
                if path in keys:
                    add(("DELETE FROM noetic_starts WHERE id = ?", (keys[path],)))
            for entry in commit.entries:
                add((_PUT_ENTRY, (base + entry.seq, name_column(entry.path), *pack(entry))))
            for seq in commit.dropped:
                add(("DELETE FROM noetic_entries WHERE id = ?", (base + seq,)))
            for number, span in commit.opened:
                add((_PUT_PROGRESS, (base + 1 + number, *pack_text(span))))
            for number in commit.closed:
                add(("DELETE FROM noetic_progress WHERE id = ?", (base + 1 + number,)))
            if commit.tally is not None:
                add((_PUT_PROGRESS, (base, *pack(commit.tally))))
            if self._span_count is None:
                with self._database.read() as query:
                    self._span_count = span_rows.count(query, self.lease.key)
            key = base + self._span_count
            if commit.resource is not None:
                add((_PUT_RESOURCE, (key, *pack_text(commit.resource))))
            for span in commit.spans:
                add(("INSERT INTO noetic_spans VALUES (?, ?, ?)", (key, *pack_text(span))))
                key += 1
            if commit.run is not None or commit.requests or commit.lines or commit.values:
                statements += self._rare_statements(commit)
            # Unknown until `apply` returns: a KeyboardInterrupt may come just after its COMMIT.
            self._span_count = None
            self._database.apply(self.lease, self._commits + 1, statements, commit.sync)
            self._commits += 1
            self._span_count = key - base
            for path in commit.forgotten:
                keys.pop(path, None)

    def release(self) -> None:
        with self._lock:
            released, self._released = self._released, True
        if not released:
            self._on_release(self.lease)

    def _rare_statements(self, commit: Commit) -> list[Statement]:
        statements: list[Statement] = []
        if (run := commit.run) is not None:
            columns = (run.name, run.status, run.updated_at, int(run.sampled), *pack_text(run))
            statements.append((_PUT_RUN, (*columns, self.lease.key)))
            if run.attempt > self._attempt:
                heed = "UPDATE noetic_runs SET heeded = ?, heeded_at = ? WHERE id = ?"
                statements.append((heed, self._heeded))
        statements += map(_put_request, commit.requests)
        statements += map(append_line, commit.lines)
        statements += (put_value(name, value) for name, value in sorted(commit.values.items()))
        return statements

    def _load_start_keys(self) -> dict[str, int]:
        with self._database.read() as query:
            rows = query(
                "SELECT id, path FROM noetic_starts WHERE id BETWEEN ? AND ? ORDER BY id",
                key_range(self.lease.key),
            )
        if rows:
            self._next_start = rows[-1][0] + 1
        self._start_keys = {name_text(path): key for key, path in rows}
        return self._start_keys


def _put_request(request: Request) -> Statement:
    decision = None if request.decision is None else pack_decision(request.decision)
    columns = (request.id, request.run_id, request.created_at, request.expires_at, decision)
    return _PUT_REQUEST, (*columns, *pack_text(request))


def append_line(line: LogLine) -> Statement:
    data = blobs.wrap(line.log, line.seq, line.data)
    return "INSERT INTO noetic_logs VALUES (?, ?, ?)", (name_bytes(line.log), line.seq, data)


def put_value(name: str, value: bytes | None) -> Statement:
    if value is None:
        return "DELETE FROM noetic_values WHERE name = ?", (name_bytes(name),)
    return (
        "INSERT INTO noetic_values VALUES (?, ?)"
        " ON CONFLICT (name) DO UPDATE SET value = excluded.value",
        (name_bytes(name), blobs.wrap(name, 0, value)),
    )
