"""Removes whole finished runs, and the spans of a schedule's old ticks."""

from __future__ import annotations

import math
import os
import re
import time
from collections import deque
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import NamedTuple

from msgspec import Struct, field

from noetic_otel._conventions import attrs, genai
from noetic_otel._conventions.span import Span
from noetic_otel._store import Store, index_pruning, open_sql_store, rows, span_rows
from noetic_otel._store.database import Query, among, in_parts
from noetic_otel._store.records import Request, Start
from noetic_otel._store.removals import Past, value_name
from noetic_otel._store.schema import RUN_TABLES, key_range
from noetic_otel._store.sql import SqlStore, delete_rows, get_value, own_logs, requests_of
from noetic_otel._store.transient import logs_of
from noetic_otel._store.writer import put_value
from noetic_otel.errors import StoreError, UsageError

FINISHED = ("completed", "failed", "cancelled")


class Pruned(Struct):
    """What was removed, or in a dry run what would be."""

    dry_run: bool
    bytes_before: int
    bytes_after: int
    """In a dry run, an estimate."""
    runs: list[str] = field(default_factory=list)
    ticks: int = 0
    spans: int = 0
    unsent_spans: int = 0
    """How many of ``spans`` were never exported."""
    over_size: bool = False
    """What must be spared is more than ``max_bytes``."""
    unresolved: list[str] = field(default_factory=list)
    """The runs that were spared because nobody knows if one of their side effects happened."""


class _Finished(NamedTuple):
    updated_at: float
    key: int
    run_id: str
    token: int
    past: Past
    parent: str | None


class _Tick(Struct, gc=False):
    ended_at: float
    began_ns: int
    path: str
    run_key: int
    keys: list[int] = field(default_factory=list)
    logs: list[bytes] = field(default_factory=list)
    size: int = 0
    unsent: int = 0


def prune(
    store: Store | str | os.PathLike[str] | None = None,
    *,
    older_than: float | None = None,
    max_bytes: int | None = None,
    keep_unsent: bool = False,
    dry_run: bool = False,
    include_unresolved: bool = False,
) -> Pruned:
    """Remove what ended over ``older_than`` seconds ago, then the oldest until ``max_bytes`` fit.

    A run that is live, queued, waiting or left to be resumed is spared, with the runs that it
    detached. Of such a run, only its schedules' settled ticks go: their spans and agents' logs.
    A run with a side effect in doubt is spared too, unless ``include_unresolved`` is set.
    """
    _check("older_than", older_than)
    _check("max_bytes", max_bytes)
    if older_than is None and max_bytes is None:
        raise UsageError(
            "PRUNE_INVALID", "Nothing says what to prune.", "Give an age, a size or both."
        )
    options = keep_unsent, dry_run, include_unresolved
    if store is None or isinstance(store, str | os.PathLike):
        with closing(open_sql_store(store, create=False)) as opened:
            return _Pruner(opened, *options).run(older_than, max_bytes)
    if not isinstance(store, SqlStore):
        raise UsageError(
            "PRUNE_INVALID",
            f"A {type(store).__name__} cannot be pruned from here.",
            "Call its delete_run for each run that is to go.",
        )
    return _Pruner(store, *options).run(older_than, max_bytes)


def _check(name: str, value: object) -> None:
    if value is not None and not (isinstance(value, int | float) and value >= 0):
        raise UsageError("PRUNE_INVALID", f"{name} is {value!r}.", "Give a number, 0 or more.")


class _Pruner:
    def __init__(
        self, store: SqlStore, keep_unsent: bool, dry_run: bool, include_unresolved: bool
    ) -> None:
        self._store = store
        self._database = store.database
        self._keep_unsent = keep_unsent
        self._include_unresolved = include_unresolved
        self._parents: set[str | None] = set()
        self._changed: set[int] = set()
        """The keys of the runs that have gone, or have lost ticks."""
        size = self._database.size()
        if not dry_run:
            store.transient.remove_expired()
        self._result = Pruned(dry_run, size, size)
        self._data = sum(
            int(self._database.select(f"SELECT SUM(LENGTH(data)) FROM {table}")[0][0] or 0)
            for table in ("noetic_runs", "noetic_logs", *RUN_TABLES)
        )
        self._overhead = (self._database.used() or self._data) / self._data if self._data else 1.0

    def run(self, older_than: float | None, max_bytes: int | None) -> Pruned:
        result = self._result
        cutoff = -math.inf if older_than is None else time.time() - older_than
        limit = math.inf if max_bytes is None else max_bytes
        finished, unfinished = self._sort_runs()
        try:
            for run in finished:
                if run.updated_at > cutoff and self._used() <= limit:
                    break
                self._remove_run(run)
            if older_than is not None or self._used() > limit:
                ticks = [tick for key in unfinished for tick in self._settled_ticks(key)]
                oldest_first = deque(sorted(ticks, key=lambda tick: tick.ended_at))
                while batch := self._next_ticks(oldest_first, cutoff, limit):
                    self._remove_ticks(batch)
        finally:
            if self._changed:
                index_pruning.forget(self._database, self._changed)
        result.over_size = self._used() > limit
        if result.dry_run:
            result.bytes_after = min(result.bytes_before, self._estimate())
        else:
            self._database.compact()
            result.bytes_after = self._database.size()
        return result

    def _estimate(self) -> int:
        return int(self._data * self._overhead)

    def _used(self) -> int:
        return (None if self._result.dry_run else self._database.used()) or self._estimate()

    def _sort_runs(self) -> tuple[list[_Finished], list[int]]:
        """The runs that may go, oldest first, and the keys of those that are not finished."""
        finished, unfinished, resumable = [], [], set()
        after = 0
        while page := self._database.select(
            "SELECT id, run_id, status, updated_at, token, crc, data FROM noetic_runs WHERE id > ?"
            " ORDER BY id LIMIT 500",
            (after,),
        ):
            after = page[-1][0]
            for key, run_id, status, updated_at, token, crc, data in page:
                run = rows.read_run(crc, data)
                parent = run.parent_run if run else None
                self._parents.add(parent)
                if status in FINISHED:
                    lost = run is None or run.history_lost or run.doubtful
                    past = Past(run.clears if run else 0, lost)
                    finished.append(_Finished(updated_at, key, run_id, token, past, parent))
                else:
                    unfinished.append(key)
                if status != "completed":
                    resumable.add(run_id)
        # A resume that found its detached child gone would start it again, side effects and all.
        free = (run for run in finished if run.parent not in resumable)
        return sorted(free), unfinished

    def _remove_run(self, run: _Finished) -> None:
        result, database = self._result, self._database
        first, last = key_range(run.key)
        with database.read() if result.dry_run else database.write() as query:
            lock = "" if result.dry_run else database.lock_rows
            # An unchanged token means that nobody has resumed it since the list was made.
            found = query(
                "SELECT holder, sampled, shipped, LENGTH(data) FROM noetic_runs"
                f" WHERE id = ? AND token = ?{lock}",
                (run.key, run.token),
            )
            if not found or self._store.leases.live(query, [found[0][0]]):
                return
            _, sampled, shipped, size = found[0]
            count = "SELECT COUNT(*) FROM noetic_spans WHERE id BETWEEN ? AND ?"
            unsent = query(count, (first + shipped, last))[0][0] if sampled else 0
            if unsent and self._keep_unsent:
                return
            effects = _side_effects(query, run.key)
            if not self._include_unresolved and _any_unresolved(query, run.run_id, effects):
                result.unresolved.append(run.run_id)
                return
            spans = query(count, (first, last))[0][0]
            for table in RUN_TABLES:
                measure = f"SELECT SUM(LENGTH(data)) FROM {table} WHERE id BETWEEN ? AND ?"
                size += int(query(measure, (first, last))[0][0] or 0)
            logs = (*own_logs(query, run.run_id), *logs_of(run.run_id))
            size += sum(_log_size(query, log) for log in logs)
            if not result.dry_run:
                # The side effects of a run's detached children count as its own.
                lost = bool(effects) or run.past.history_lost or run.run_id in self._parents
                self._remember(query, run.run_id, Past(run.past.clears, lost))
                if lost and run.parent is not None:
                    self._remember(query, run.parent, Past(0, True))
                delete_rows(query, run.run_id)
        if not result.dry_run:
            self._changed.add(run.key)
            database.let_others_write()
        result.runs.append(run.run_id)
        result.spans += spans
        result.unsent_spans += unsent
        self._data -= size

    def _remember(self, query: Query, run_id: str, past: Past) -> None:
        if past != Past():
            name = value_name(self._store, run_id)
            known = Past.decode(get_value(query, name))
            merged = Past(max(known.clears, past.clears), known.history_lost or past.history_lost)
            query(*put_value(name, rows.encode(merged)))

    def _settled_ticks(self, run_key: int) -> list[_Tick]:
        """A span is committed before its parent, so reading backwards meets each tick first."""
        first, last = key_range(run_key)
        sql = "SELECT sampled, shipped FROM noetic_runs WHERE id = ?"
        marks = [first + mark for on, mark in self._database.select(sql, (run_key,)) if on]
        unsent_from = marks[0] if marks else last + 1
        ticks: list[_Tick] = []
        members: dict[str, _Tick] = {}
        newest = None
        while page := self._database.select(
            "SELECT id, crc, data FROM noetic_spans WHERE id BETWEEN ? AND ?"
            f" ORDER BY id DESC LIMIT {span_rows.PAGE}",
            (first, last),
        ):
            newest, last, reached_ns = newest or page[0][0], page[-1][0] - 1, math.inf
            for key, crc, data in page:
                # The newest span stays, since the next one's number comes from it.
                if key == newest or (span := rows.read_span(crc, data)) is None:
                    continue
                tick = members.get(span.parent_id or "")
                if tick is None and span.attributes.get(attrs.TICK_SETTLED) is True:
                    path = span.attributes.get(attrs.STEP_PATH, "")
                    ticks.append(tick := _Tick(span.end_ns / 1e9, span.start_ns, path, run_key))
                if tick is not None:
                    members[span.span_id] = tick
                elif ticks and _is_from_a_wait(span):
                    tick = ticks[-1]
                if tick is not None:
                    tick.keys.append(key)
                    tick.size += len(data)
                    tick.unsent += key >= unsent_from
                    if span.attributes.get(attrs.STEP_KIND) == genai.INVOKE_AGENT:
                        self._add_agent_logs(tick, span)
                if attrs.SPAN_SEQ in span.attributes:
                    reached_ns = span.end_ns
            members = {id: tick for id, tick in members.items() if tick.began_ns <= reached_ns}
        return [tick for tick in ticks if not (tick.unsent and self._keep_unsent)]

    def _add_agent_logs(self, tick: _Tick, agent: Span) -> None:
        """An agent's log, and those of its retries. One with a replay key may be called again."""
        path = agent.attributes.get(attrs.STEP_PATH, "")
        if not path.startswith(f"{tick.path}/"):
            return
        name = rows.name_bytes(f"run:{agent.attributes[attrs.RUN_ID]}:{path}")
        for log, size in self._database.select(
            "SELECT log, SUM(LENGTH(data)) FROM noetic_logs WHERE log = ? OR log BETWEEN ? AND ?"
            " GROUP BY log",
            (name, name + b"~0", name + b"~:"),
        ):
            if log not in tick.logs:
                tick.logs.append(log)
                tick.size += int(size)

    def _next_ticks(self, ticks: deque[_Tick], cutoff: float, limit: float) -> list[_Tick]:
        """Take a transaction's worth of the ticks that are due."""
        result, excess = self._result, self._used() - limit
        batch: list[_Tick] = []
        while ticks and len(batch) < 200 and (ticks[0].ended_at <= cutoff or excess > 0):
            batch.append(tick := ticks.popleft())
            excess -= tick.size * self._overhead
            self._data -= tick.size
            result.ticks += 1
            result.spans += len(tick.keys)
            result.unsent_spans += tick.unsent
        return batch

    def _remove_ticks(self, ticks: list[_Tick]) -> None:
        if self._result.dry_run:
            return
        with self._database.write() as query:
            _delete(query, "noetic_spans", "id", [key for tick in ticks for key in tick.keys])
            _delete(query, "noetic_logs", "log", [log for tick in ticks for log in tick.logs])
        self._changed.update(tick.run_key for tick in ticks)
        self._database.let_others_write()


def _is_from_a_wait(span: Span) -> bool:
    """What a schedule's sleep and wake-up leave behind, which goes with the next tick."""
    found = span.attributes
    if attrs.WAIT_FOR in found and attrs.STEP_PATH not in found and found[attrs.SPAN_SEQ]:
        return True
    routine = found.get(attrs.OUTCOME) in ("waiting", "replayed") or found.get(attrs.SPAN_SEQ) == 1
    return routine and found.get(attrs.ATTEMPT, 0) > 1


def _side_effects(query: Query, run_key: int) -> list[Start | None]:
    """The markers of those that began. One that is damaged is ``None``."""
    sql = "SELECT crc, data FROM noetic_starts WHERE id BETWEEN ? AND ? AND guarded <> 0"
    starts = (rows.read_start(*row) for row in query(sql, key_range(run_key)))
    return [start for start in starts if start is None or start.runs]


def _any_unresolved(query: Query, run_id: str, effects: list[Start | None]) -> bool:
    unknown = []
    for start in effects:
        if start is None:
            return True
        if start.doubt is not None or start.receipt is None:
            unknown.append((start.path, start.runs))
    answered: set[tuple[str, int]] = set()
    # A damaged request answers nothing.
    with suppress(StoreError):
        for request in requests_of(query, run_id) if unknown else ():
            answered.update(_settled_by(request))
    return not answered.issuperset(unknown)


def _settled_by(request: Request) -> list[tuple[str, int]]:
    """The path of each side effect that a person has ruled on, and how often it had begun."""
    if not request.decision or request.decision.answer not in ("rerun", "abandoned", "result"):
        return []
    marker = re.fullmatch(r"marker (.*) (\d+)", request.subject, re.DOTALL)
    return [*request.unmet.items(), *([(marker[1], int(marker[2]))] if marker else [])]


def _delete(query: Query, table: str, column: str, values: Sequence[object]) -> None:
    for part in in_parts(values):
        query(f"DELETE FROM {table} WHERE {among(column, part)}", part)


def _log_size(query: Query, log: bytes) -> int:
    sql = "SELECT SUM(LENGTH(data)) FROM noetic_logs WHERE log = ?"
    return int(query(sql, (log,))[0][0] or 0)
