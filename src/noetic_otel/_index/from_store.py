"""Keeps an index equal to a store. The store has the spans, so the index needs no copy of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from noetic_otel import _clock as clock
from noetic_otel._index import database, schema
from noetic_otel._index.cells import Rows
from noetic_otel._index.database import Progress
from noetic_otel._index.embedded import DuckConnection
from noetic_otel._index.rows import add_run, run_key
from noetic_otel._rebuild.run import assemble
from noetic_otel._store import revisions
from noetic_otel._store.sql import SqlStore
from noetic_otel._stored_runs import with_row


class _Change(NamedTuple):
    now: revisions.Revision | None
    old_key: str | None


class StoreFeed:
    def __init__(self, store: SqlStore, *, content: bool) -> None:
        self._store = store
        self.content = content

    def update(self, connection: DuckConnection, exact: bool, progress: Progress) -> None:
        store = self._store
        total, done = revisions.size(store)[0], 0
        for passed, changes in _changes(store, connection, exact):
            for batch in _batches(changes):
                self._apply(store, connection, batch)
                done += len(batch)
                progress("Indexing runs", min(done, total), total)
            done += passed - len(changes)

    def _apply(self, store: SqlStore, connection: DuckConnection, batch: list[_Change]) -> None:
        rows: Rows = defaultdict(list)
        for revision, row, spans in revisions.read(store, [it.now for it in batch if it.now]):
            began = clock.monotonic()
            run = with_row(traced := assemble(row.run_id, spans), row)
            pace = (clock.monotonic() - began) / max(1, len(spans))
            if run.status != traced.status:
                # An operator has cancelled it, or queued it again.
                run = replace(run, end_ns=max(run.end_ns, int(row.updated_at * 1e9)))
            key = run_key(run)
            add_run(rows, key, run, revision.key, with_content=self.content, starts_at=row.wake_at)
            due = database.due(len(spans), pace)
            rows[schema.ORIGINS.name].append((key, row.run_id, revision.mark, revision.key, due))
        with connection.transaction():
            database.replace_runs(connection, (it.old_key for it in batch if it.old_key), rows)


def _changes(
    store: SqlStore, connection: DuckConnection, exact: bool
) -> Iterator[tuple[int, list[_Change]]]:
    """Go through the store and the index side by side. Give each page's size and differences."""
    after = -1
    while True:
        page = revisions.page(store, after)
        last = page[-1].key if page else 2**62
        known = {
            key: rest
            for key, *rest in connection.execute(
                "SELECT number, origin, run_key, due FROM index_origins"
                " WHERE number > $1 AND number <= $2",
                (after, last),
            )
        }
        changes, now = [], clock.now()
        for revision in page:
            mark, old_key, due = known.pop(revision.key, (None, None, 0))
            if mark != revision.mark and (exact or due <= now):
                changes.append(_Change(revision, old_key))
        yield len(page), [*(_Change(None, gone[1]) for gone in known.values()), *changes]
        if not page:
            return
        after = last


def _batches(changes: list[_Change]) -> Iterator[list[_Change]]:
    batch, spans = [], 0
    for change in changes:
        batch.append(change)
        spans += change.now.spans if change.now else 0
        if spans >= database.BATCH_SPANS:
            yield batch
            batch, spans = [], 0
    if batch:
        yield batch
