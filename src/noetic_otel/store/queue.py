"""Which runs a worker may take, found without reading those that only wait.

A survey shortlists the oldest, through one index for each reason to take a run. A claim then
locks the first on that list that still qualifies.
"""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import Final

from noetic_otel.errors import StoreError
from noetic_otel.store.database import Database, Statement, among
from noetic_otel.store.rows import log
from noetic_otel.store.schema import DUE_AT, HELD, NOT_ENDED, QUEUE_INDEXES, READY, UNFINISHED

_SHORTLIST: Final = 64
_FRESH_SECONDS: Final = 0.25
"""While its claims succeed, a worker surveys no more often than this."""
_INDEX_RETRY_SECONDS: Final = 60.0

_RUNNABLE: Final = f"""(status <> 'paused' OR nudges > heeded OR EXISTS (
    SELECT 1 FROM noetic_requests AS request WHERE request.run_id = noetic_runs.run_id
    AND CASE WHEN {DUE_AT} <= ? THEN expires_at > noetic_runs.heeded_at END))"""


class Queue:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._shortlist: list[tuple[int, str]] = []
        """Keys and run ids, oldest first."""
        self._dead: list[str] = []
        self._fresh_until = 0.0
        self._index_at = 0.0
        """When next to try adding the indexes: never, once they are there."""

    @property
    def needs_survey(self) -> bool:
        return not self._shortlist or time.monotonic() >= self._fresh_until

    def survey(self, names: Sequence[str], skip: Sequence[str]) -> bool:
        """Find out which holders are dead, and say whether any run could be claimed."""
        runs, requests = "noetic_runs WHERE", "noetic_requests AS due WHERE"
        if not self._has_indexes():
            # Those that every store has can still keep the query off finished runs.
            runs, requests = f"{runs} {UNFINISHED} AND", f"{requests} decision IS NULL AND"
        with self._database.read() as query:
            holders = query(f"SELECT DISTINCT holder FROM {runs} {HELD}")
            lives = self._database.presence.lives
            self._dead = dead = [holder for (holder,) in holders if not lives(holder, query)]
            claimable, values = self._claimable(names)
            found = query(
                f"SELECT id, run_id FROM {runs} {READY} AND {among('name', names)}"
                " ORDER BY id LIMIT ?",
                (*names, _SHORTLIST + len(skip)),
            )
            # Given a join, or no lower bound, the planner would expect many and read every row.
            found += query(
                f"SELECT (SELECT id FROM noetic_runs WHERE run_id = due.run_id AND {claimable}),"
                f" run_id FROM {requests} {DUE_AT} >= 0 AND {DUE_AT} <= ?",
                (*values, time.time()),
            )
            if dead:
                found += query(
                    f"SELECT id, run_id FROM {runs} {HELD} AND {among('holder', dead)}"
                    f" AND {claimable}",
                    (*dead, *values),
                )
        skipped = set(skip)
        wanted = {(key, run_id) for key, run_id in found if key and run_id not in skipped}
        self._shortlist = sorted(wanted)[:_SHORTLIST]
        self._fresh_until = time.monotonic() + _FRESH_SECONDS
        return bool(wanted)

    def first(self, names: Sequence[str], skip: Sequence[str]) -> Statement:
        """The end of a ``SELECT`` of the oldest shortlisted run that can still be claimed."""
        skipped = set(skip)
        keys = [key for key, run_id in self._shortlist if run_id not in skipped]
        claimable, values = self._claimable(names)
        return f"WHERE {among('id', keys)} AND {claimable} ORDER BY id LIMIT 1", (*keys, *values)

    def strike_off(self, up_to: float = math.inf) -> None:
        self._shortlist = [listed for listed in self._shortlist if listed[0] > up_to]

    def _claimable(self, names: Sequence[str]) -> Statement:
        dead = self._dead
        condition = (
            f"{NOT_ENDED} AND {_RUNNABLE} AND {among('name', names)}"
            f" AND (holder IS NULL OR {among('holder', dead)})"
        )
        return condition, (time.time(), *names, *dead)

    def _has_indexes(self) -> bool:
        if time.monotonic() >= self._index_at:
            self._add_indexes()
        return self._index_at == math.inf

    def _add_indexes(self) -> None:
        try:
            for name, definition in QUEUE_INDEXES.items():
                self._database.add_index(name, definition)
        except StoreError as error:
            if not self._index_at:
                log.warning(
                    "The queue's indexes could not be added, so taking a run is slow while many"
                    " are paused. A worker whose role owns the tables adds them. %s",
                    error.message,
                )
            self._index_at = time.monotonic() + _INDEX_RETRY_SECONDS
        else:
            self._index_at = math.inf
