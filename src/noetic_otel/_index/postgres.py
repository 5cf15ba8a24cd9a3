"""The index in PostgreSQL, which any number of receivers may feed at once."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg import RawCursor

from noetic_otel import _clock as clock
from noetic_otel._conventions.span import Span
from noetic_otel._index import database, from_spans, schema
from noetic_otel._index.database import Progress, Result, no_progress
from noetic_otel._index.postgres_query import read_only
from noetic_otel._index.schema import Table
from noetic_otel._store.postgres_driver import Connection, Server
from noetic_otel.errors import UsageError

log = logging.getLogger("noetic_otel")

_EPOCH_2000 = 946_684_800_000_000
_WIRE = {
    schema.TEXT: "text",
    schema.INT: "int8",
    schema.REAL: "float8",
    schema.BOOL: "bool",
    # On the wire a timestamp is an integer: the microseconds since 2000.
    schema.TIME: "int8",
    schema.BLOB: "bytea",
}
_BUILDER = f"{int.from_bytes(b'NoIx')}, hashtext(current_schema())"
"""The lock of whoever changes the derived tables."""


class _Connection:
    def __init__(self, connection: Connection) -> None:
        # Not `connection.cursor`, which instrumentation wraps.
        self.cursor = RawCursor(connection)

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        self.cursor.execute(sql.encode(), parameters or None, binary=bool(parameters))
        return self.cursor.fetchall() if self.cursor.description else []

    def insert(self, table: Table, columns: list[Sequence[Any]]) -> None:
        cells = [
            [it if it is None else it - _EPOCH_2000 for it in values]
            if column.type == schema.TIME
            else values
            for column, values in zip(table.columns, columns, strict=True)
        ]
        with self.cursor.copy(f"COPY {table.name} FROM STDIN (FORMAT BINARY)".encode()) as copy:
            copy.set_types([_WIRE[column.type] for column in table.columns])
            for row in zip(*cells, strict=True):
                copy.write_row(row)


class PostgresIndex:
    def __init__(self, url: str, *, content: bool = False) -> None:
        self._server = Server(url)
        self._content = content
        self.label = self._server.location
        self._idle: list[Connection] = []
        self._lock = threading.Lock()

    def close(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()

    def update(self, *, exact: bool = True, progress: Progress = no_progress) -> None:
        """Its receivers do that."""

    def prepare(self) -> None:
        """Make the tables, or make the derived ones again if another release made them."""
        with self._transaction() as connection:
            connection.execute(f"SELECT pg_advisory_xact_lock({_BUILDER})")
            if connection.execute("SELECT to_regclass('index_meta')") == [(None,)]:
                _create(connection, (*schema.KEPT, *schema.DERIVED))
            elif not _is_current(connection):
                for table in schema.DERIVED:
                    connection.execute(f"DROP TABLE IF EXISTS {table.name}")
                _create(connection, schema.DERIVED)
                connection.execute(
                    "INSERT INTO backlog SELECT -(random() * 1e18)::bigint, trace_id, SUM(spans),"
                    " now() FROM index_spans GROUP BY trace_id"
                )
            connection.execute("DELETE FROM index_meta")
            database.insert(connection, schema.META, [(database.made_by(),)])

    def add(self, spans: list[Span]) -> None:
        """Once this returns, the spans are on the server's disk."""
        with self._transaction() as connection:
            connection.execute(
                "SELECT set_config('synchronous_commit', 'on', true)"
                " WHERE current_setting('synchronous_commit') = 'off'"
            )
            from_spans.keep(connection, from_spans.chunks(spans, content=self._content))

    def build(self, *, exact: bool = False) -> int:
        """Build one batch of the backlog, unless another receiver is doing so."""
        with self._building() as connection:
            if connection is None:
                return 0
            # One trace that cannot be built must not hold up a whole team's.
            most = from_spans.TRACES
            while most:
                try:
                    with connection.cursor.connection.transaction():
                        how = {"exact": exact, "content": self._content}
                        return from_spans.build(connection, most=most, **how)
                except Exception as error:
                    if isinstance(error, psycopg.OperationalError) or exact:
                        raise
                    if not (most := most // 2):
                        for trace_id in from_spans.postpone(connection):
                            log.exception("The trace %s cannot be indexed for now.", trace_id)
            return 1

    def expire(self, seconds: float) -> int:
        """Remove a batch of what has been idle for that long, and give how many traces went."""
        with self._building() as connection:
            if connection is None:
                return 0
            return from_spans.expire(connection, clock.now() - seconds)

    def lag(self) -> tuple[float, int]:
        """How long the backlog's oldest span has waited, and how many wait."""
        with self._transaction() as connection:
            sql = "SELECT extract(epoch FROM MIN(received_at)), SUM(spans) FROM backlog"
            ((oldest, spans),) = connection.execute(sql)
        return (max(0.0, clock.now() - float(oldest)), int(spans)) if oldest else (0.0, 0)

    def query_each(self, queries: Sequence[str]) -> list[Result]:
        return [self.query(sql) for sql in queries]

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> Result:
        """One SELECT, which can change nothing and read no file."""
        with self._transaction(commit=False) as connection:
            if connection.execute("SELECT to_regclass('index_meta')") == [(None,)]:
                raise UsageError(
                    "NO_INDEX",
                    f"{self.label} holds no index.",
                    "`noetic-otel receive` makes one. To read a store, give --store instead.",
                )
            try:
                return read_only(connection.cursor, sql, parameters)
            except psycopg.Error as error:
                if error.sqlstate is None or error.sqlstate.startswith(("08", "57P")):
                    raise
                raise database.bad_query(error.diag.message_primary or "") from None

    @contextmanager
    def _building(self) -> Iterator[_Connection | None]:
        with self._transaction() as connection:
            if connection.execute(f"SELECT pg_try_advisory_xact_lock({_BUILDER})") != [(True,)]:
                yield None
                return
            # What a crash takes back is still in the backlog. The statistics of tables that fill
            # this fast are stale, and every statement here has an index to go by.
            connection.execute(
                "SET LOCAL synchronous_commit = off; SET LOCAL enable_seqscan = off;"
                " SET LOCAL jit = off; SET LOCAL idle_in_transaction_session_timeout = '10min'"
            )
            # A receiver of another release has taken over the building.
            yield connection if _is_current(connection) else None

    @contextmanager
    def _transaction(self, *, commit: bool = True) -> Iterator[_Connection]:
        with self._lock:
            connection = self._idle.pop() if self._idle else None
        try:
            connection = connection or self._server.connect()
            try:
                with connection.transaction(force_rollback=not commit):
                    yield _Connection(connection)
            except BaseException:
                connection.close()
                raise
        except psycopg.Error as error:
            # After a restart of the server, the others are dead too.
            self.close()
            words = self._server.translate(error).message.replace("The store", "The index", 1)
            hint = "Check that the server runs, and that the role has a schema of the index's own."
            raise UsageError("INDEX_UNAVAILABLE", words, hint) from None
        with self._lock:
            self._idle.append(connection)


def _create(connection: _Connection, tables: Sequence[Table]) -> None:
    for table in tables:
        connection.execute(schema.definition(table))
        for lookup in table.lookups:
            connection.execute(f"CREATE INDEX ON {table.name} {lookup}")


def _is_current(connection: _Connection) -> bool:
    return connection.execute("SELECT made_by FROM index_meta") == [(database.made_by(),)]
