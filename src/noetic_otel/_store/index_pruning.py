"""Takes pruned runs out of a store's embedded index.

DuckDB keeps deleted rows in its file, so the rows that remain are copied to a new one. That is far
quicker than making them again from their spans.
"""

from __future__ import annotations

import os
from collections.abc import Collection
from contextlib import closing
from pathlib import Path

import msgspec

from noetic_otel._store import index_folder
from noetic_otel._store.database import Database

_OWN_TABLES = "SELECT table_name FROM duckdb_columns() WHERE column_name = 'run_key'"
_GONE = """CREATE TEMPORARY TABLE gone AS SELECT run_key AS key FROM index_origins
  WHERE number IN (SELECT unnest(from_json(?, '["BIGINT"]')))"""


def forget(database: Database, run_keys: Collection[int]) -> None:
    """A run that the store still has, less its old ticks, comes back with the next update."""
    index_folder.clean(database, lambda folder: _forget(folder, run_keys))


def _forget(folder: Path, run_keys: Collection[int]) -> None:
    old, new = folder / index_folder.FILE, folder / "pruned.duckdb"
    if not old.exists():
        return
    import duckdb

    try:
        (folder / index_folder.BEHIND).touch()
        # A prune that was killed leaves these.
        for path in folder.glob(f"{new.name}*"):
            path.unlink()
        with closing(duckdb.connect(old, config=index_folder.LIMITS)) as connection:
            connection.execute(_GONE, [msgspec.json.encode(list(run_keys)).decode()])
            connection.begin()
            for (table,) in connection.execute(_OWN_TABLES).fetchall():
                connection.execute(f"DELETE FROM {table} WHERE run_key IN (SELECT key FROM gone)")
            connection.commit()
            quoted = str(new).replace("'", "''")
            connection.execute(f"ATTACH '{quoted}' AS pruned")
            connection.execute(f'COPY FROM DATABASE "{old.stem}" TO pruned; CHECKPOINT pruned')
        Path(f"{old}.wal").unlink(missing_ok=True)
        os.replace(new, old)
    except (duckdb.Error, OSError):
        # The disk may have no room for a copy, which is often why a store is pruned.
        index_folder.empty(folder)
