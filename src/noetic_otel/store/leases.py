"""One writer per run. A run's row names its holder, and ``Presence`` says if that lives."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from noetic_otel.errors import StoreError
from noetic_otel.store import span_rows
from noetic_otel.store.database import Database, Lease, Query
from noetic_otel.store.records import Run
from noetic_otel.store.rows import damaged, log, read_run
from noetic_otel.store.schema import UNFINISHED, require_current
from noetic_otel.store.writer import SqlWriter

_CLAIM_TRIES, _CLAIM_PAUSE_SECONDS = 50, 0.02
_RUNNABLE = """(status <> 'paused' OR nudges > heeded OR EXISTS (
    SELECT 1 FROM noetic_requests AS request
    WHERE request.run_id = noetic_runs.run_id AND decision IS NULL
    AND expires_at > noetic_runs.heeded_at AND expires_at <= ?))"""


class _Contended(Exception):
    """A run could be claimed when it was read, but not when it was to be locked."""


class Leases:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._claimed: dict[str, SqlWriter] = {}
        self._unreleased: set[Lease] = set()
        """Given up while the database could not be told."""

    def acquire(self, run_id: str) -> SqlWriter:
        if (claimed := self._claimed.pop(run_id, None)) is not None:
            return claimed
        me = self._database.presence.me()
        self.finish_releases()
        with self._taking() as (query, taken):
            key = self.lock_idle(query, run_id)
            if key is None:
                raise StoreError(
                    "RUN_NOT_FOUND",
                    f"The store {self._database.location} has no run {run_id!r}.",
                    "See `noetic-otel runs`.",
                )
            taken.append(self._take(query, key, me))
        return taken[0]

    def lock_idle(self, query: Query, run_id: str) -> int | None:
        """Lock the run's row and give its key, or raise if a live writer has it."""
        rows = query(
            "SELECT id, holder, holder_name FROM noetic_runs WHERE run_id = ?"
            + self._database.lock_rows,
            (run_id,),
        )
        if not rows:
            return None
        key, holder, holder_name = rows[0]
        if holder is not None and self._database.presence.lives(holder, query):
            raise StoreError(
                "RUN_IN_USE",
                f"Run {run_id!r} is in use by {holder_name}.",
                "Wait for it to end, or stop it with `noetic-otel cancel`.",
            )
        return int(key)

    def abandoned(self) -> list[str]:
        self.finish_releases()
        with self._database.read() as query:
            rows = query(
                f"SELECT run_id, holder FROM noetic_runs WHERE {UNFINISHED}"
                " AND status = 'running' ORDER BY id"
            )
            live = self.live(query, [holder for _, holder in rows])
        return [run_id for run_id, holder in rows if holder not in live]

    def live(self, query: Query, holders: Sequence[str | None]) -> set[str]:
        lives = self._database.presence.lives
        return {holder for holder in set(holders) if holder is not None and lives(holder, query)}

    def claim(self, names: Sequence[str], skip: Sequence[str] = ()) -> Run | None:
        if not names:
            return None
        # A row that is locked is passed over, but the lock may be only a shipper's, and brief.
        for _ in range(_CLAIM_TRIES):
            with suppress(_Contended):
                return self._claim(names, skip)
            time.sleep(_CLAIM_PAUSE_SECONDS)
        return None

    def _claim(self, names: Sequence[str], skip: Sequence[str]) -> Run | None:
        me = self._database.presence.me()
        self.finish_releases()
        # An idle worker only reads, so its polling never queues for the write lock.
        with self._database.read() as query:
            holders = [
                holder
                for (holder,) in query(
                    f"SELECT DISTINCT holder FROM noetic_runs WHERE {UNFINISHED}"
                    " AND holder IS NOT NULL"
                )
            ]
            dead = sorted(set(holders) - self.live(query, holders))
            sql = (
                f"SELECT id, holder FROM noetic_runs WHERE {UNFINISHED} AND {_RUNNABLE}"
                f" AND {_among('name', names)} AND NOT {_among('run_id', skip)}"
                f" AND (holder IS NULL OR {_among('holder', dead)}) ORDER BY id LIMIT 1"
            )
            parameters = (time.time(), *names, *skip, *dead)
            if not query(sql, parameters):
                return None
        with self._taking() as (query, taken):
            rows = query(sql + self._database.lock_free_rows, parameters)
            if not rows or self.live(query, [rows[0][1]]):
                raise _Contended
            key = rows[0][0]
            try:
                taken.append(writer := self._take(query, key, me))
            except StoreError as error:
                if error.code != "STORE_CORRUPT":
                    raise
                log.warning("A run's row is damaged, so no worker will take it (row %d).", key)
                query("UPDATE noetic_runs SET status = 'parked' WHERE id = ?", (key,))
                return None
        self._claimed[writer.run.run_id] = writer
        return writer.run

    def unclaim(self, run_id: str) -> None:
        if (claimed := self._claimed.pop(run_id, None)) is not None:
            claimed.release()

    def finish_releases(self) -> None:
        for lease in list(self._unreleased):
            self._release(lease)

    @contextmanager
    def _taking(self) -> Iterator[tuple[Query, list[SqlWriter]]]:
        """A COMMIT that seemed to fail may have taken the run, which must then be given back."""
        taken: list[SqlWriter] = []
        try:
            with self._database.write() as query:
                yield query, taken
        except BaseException:
            self._unreleased.update(writer.lease for writer in taken)
            raise

    def _take(self, query: Query, key: int, me: str) -> SqlWriter:
        require_current(query, self._database.location, self._database.digest_key)
        columns = "run_id, token + 1, nudges, span_count, crc, data"
        ((run_id, token, nudges, had, crc, data),) = query(
            f"SELECT {columns} FROM noetic_runs WHERE id = ?", (key,)
        )
        run, count = read_run(crc, data), span_rows.count(query, key)
        # A run that has come apart from its rows would start afresh, side effects and all.
        if run is None or run.run_id != run_id or (had and not count):
            raise damaged(f"run {run_id!r}")
        query(
            "UPDATE noetic_runs SET holder = ?, holder_name = ?, token = ?, commits = 0"
            " WHERE id = ?",
            (me, f"process {os.getpid()} on {socket.gethostname()}", token, key),
        )
        lease = Lease(run_id, key, token, me, os.getpid())
        self._unreleased.discard(lease)
        return SqlWriter(self._database, lease, run, count, nudges, self._release)

    def _release(self, lease: Lease) -> None:
        if lease.pid != os.getpid():
            self._unreleased.discard(lease)
            return
        self._unreleased.add(lease)
        with suppress(StoreError):
            with self._database.write() as query:
                query(
                    "UPDATE noetic_runs SET holder = NULL, holder_name = NULL, span_count = ?"
                    " WHERE id = ? AND token = ? AND holder = ?",
                    (span_rows.count(query, lease.key), lease.key, lease.token, lease.holder),
                )
            self._unreleased.discard(lease)


def _among(column: str, values: Sequence[str]) -> str:
    return f"({column} IN ({', '.join('?' * len(values))}))" if values else "(1 = 0)"
