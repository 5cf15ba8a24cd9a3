"""A commit as PostgreSQL's SQL: its fence, its wait for the disk, and then its own statements."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

from noetic_otel.store.database import Batch, Lease, Statement
from noetic_otel.store.postgres_driver import Blobs, Integers
from noetic_otel.store.schema import ROW_BITS, RUN_TABLES

FENCED: Final = "NO001"
"""The error code of a commit whose token or number is not the one that the run's row expects."""
FENCE_FUNCTION: Final = f"""
    CREATE OR REPLACE FUNCTION noetic_fence(run BIGINT, held BIGINT, number BIGINT)
    RETURNS void LANGUAGE plpgsql AS $$ BEGIN
        UPDATE noetic_runs SET commits = number
        WHERE id = run AND token = held AND commits = number - 1;
        IF NOT FOUND THEN RAISE EXCEPTION 'lease lost' USING ERRCODE = '{FENCED}'; END IF;
    END $$"""

_MAX_FOLDED: Final = 16
"""A larger commit seldom comes twice in the same shape, so its plan is not worth keeping."""

_RUN_TABLE: Final = f"(?:{'|'.join(RUN_TABLES)})"
_PUT_ROW: Final = re.compile(rf"(INSERT INTO {_RUN_TABLE}) VALUES \(\?((?:, \?)+)\)([^?]*)")
_DELETE_ROW: Final = re.compile(rf"(DELETE FROM {_RUN_TABLE}) WHERE id = \?")


class Numbered(NamedTuple):
    """A lease's ``number``-th commit."""

    lease: Lease
    number: int
    batch: Batch
    sync: bool


def syncing(sync: bool) -> str:
    """An expression that, if ``sync``, makes its transaction wait for the disk."""
    # A server that is set to commit lazily is overruled; a stricter setting is left as it is.
    overrule = "WHEN 'off' THEN set_config('synchronous_commit', 'on', true)"
    return f"CASE current_setting('synchronous_commit') {overrule} END" if sync else "NULL"


def in_turn(commit: Numbered) -> Statement:
    """Several statements for one message, which the server runs as one transaction."""
    lease, number, batch, sync = commit
    fence = f"SELECT noetic_fence(?, ?, ?), {syncing(sync)}", (lease.key, lease.token, number)
    statements = [fence, *batch.statements(lease.key)]
    sql = "; ".join([text for text, _ in statements])
    return sql, [value for _, values in statements for value in values]


def folded(commit: Numbered) -> Statement | None:
    """The same as a single statement, which can be prepared, if the batch allows that."""
    lease, number, batch, sync = commit
    if batch.in_order or len(batch.changes) > _MAX_FOLDED:
        return None
    columns, run_values = batch.run_columns or ("", ())
    values = [*run_values, lease.key, lease.token, number - 1]
    # The server runs the parts of a WITH last first. This way it locks rows as `in_turn` does.
    changes = batch.changes[::-1]
    for _, more in changes:
        values += more
    return _fold(sync, columns, *[text for text, _ in changes]), values


@functools.lru_cache(maxsize=256)
def _fold(sync: bool, columns: str, *changes: str) -> str:
    assignments = ", ".join(filter(None, ["commits = commits + 1", columns]))
    fence = f"UPDATE noetic_runs SET {assignments} WHERE id = ? AND token = ? AND commits = ?"
    parts = "".join(f", change_{number} AS ({text})" for number, text in enumerate(changes))
    # A call costs more than the update, so the function is here only to raise: there is no run 0.
    refusal = "SELECT noetic_fence(0, 0, 0) WHERE NOT EXISTS (SELECT FROM fence)"
    return f"WITH fence AS ({fence} RETURNING 1){parts} SELECT ({refusal}), {syncing(sync)}"


def can_share(batch: Batch) -> bool:
    """Whether it writes few rows, and none that another run's writer touches."""
    if batch.run_columns or batch.in_order or len(batch.changes) > _MAX_FOLDED:
        return False
    return all(_for_many_rows(text) for text, _ in batch.changes)


def shared(commits: Sequence[Numbered]) -> Statement:
    """Commits of different runs as one statement, which gives the keys of the runs that it stored.

    It leaves out a commit that its fence refuses, and one whose run's row is locked.
    """
    rows: dict[str, list[Sequence[Any]]] = {}
    for commit in commits:
        for text, row in commit.batch.changes:
            rows.setdefault(text, []).append(row)
    fences = [(lease.key, lease.token, number - 1) for lease, number, _, _ in commits]
    keys, tokens, counts = map(Integers, zip(*fences, strict=True))
    values: list[Integers | Blobs] = [keys, tokens, keys, counts, keys]
    changes = sorted(rows)
    for text in changes:
        for column in zip(*rows[text], strict=True):
            values.append(Integers(column) if isinstance(column[0], int) else Blobs(column))
    return _share(any(commit.sync for commit in commits), *changes), values


# A subquery hides an array's length. A plan made for that length would look cheaper than the
# general one, and the server would then plan the statement afresh each time.
_KEYS: Final = "(SELECT ?::bigint[])::bigint[]"
_ADMITTED: Final = f"id >> {ROW_BITS} = ANY (ARRAY(SELECT id FROM fence))"


@functools.lru_cache(maxsize=256)
def _share(sync: bool, *changes: str) -> str:
    its = "(?::bigint[])[array_position(?::bigint[], id)]"
    free = (
        f"SELECT id FROM noetic_runs WHERE id = ANY ({_KEYS}) AND token = {its}"
        f" AND commits = {its} FOR NO KEY UPDATE SKIP LOCKED"
    )
    fence = f"UPDATE noetic_runs SET commits = commits + 1 WHERE id = ANY (ARRAY({free}))"
    parts = "".join(f", change_{n} AS ({_for_many_rows(text)})" for n, text in enumerate(changes))
    return f"WITH fence AS ({fence} RETURNING id){parts} SELECT id, {syncing(sync)} FROM fence"


@functools.lru_cache(maxsize=256)
def _for_many_rows(change: str) -> str | None:
    """A change to one of a run's own rows, with an array in the place of each value."""
    if put := _PUT_ROW.fullmatch(change):
        insert, others, on_conflict = put.groups()
        rows = f"SELECT unnest({_KEYS}) AS id{others.replace('?', 'unnest(?)')}"
        return f"{insert} SELECT * FROM ({rows}) AS rows WHERE {_ADMITTED}{on_conflict}"
    if delete := _DELETE_ROW.fullmatch(change):
        return f"{delete[1]} WHERE id = ANY ({_KEYS}) AND {_ADMITTED}"
    return None
