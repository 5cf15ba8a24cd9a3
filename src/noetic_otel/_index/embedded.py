"""The index in a DuckDB file, which is open only while it is being read or brought up to date.

DuckDB lets in either one writer or any number of readers, and turns the rest away. The folder's own
lock makes them wait instead.
"""

from __future__ import annotations

import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import duckdb
import msgspec

from noetic_otel._index import database, schema
from noetic_otel._index.database import Progress, Result, no_progress
from noetic_otel._index.schema import Table
from noetic_otel._store import index_folder
from noetic_otel.errors import UsageError

T = TypeVar("T")

UNUSED_SECONDS = 30 * 86_400
"""An index in the user's cache is removed once it has not been used for this long."""

_SETTINGS: dict[str, Any] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    # Each checkpoint compresses every table's last block anew.
    "checkpoint_threshold": "96MB",
    **index_folder.LIMITS,
}
_VECTOR = 2048
_DAMAGE = (duckdb.IOException, duckdb.SerializationException)
_FROM_JSON = {schema.TIME: ("BIGINT", "make_timestamptz"), schema.BLOB: ("TEXT", "from_base64")}


class DuckConnection:
    def __init__(self, connection: duckdb.DuckDBPyConnection) -> None:
        self._connection = connection

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        return self._connection.execute(sql, parameters).fetchall()

    def insert(self, table: Table, columns: list[Sequence[Any]]) -> None:
        # Without Arrow or NumPy, JSON arrays are the quickest way in. They come as rows, since the
        # planner would turn a constant one into a value for each cell, which takes twice as long.
        names, cells, arrays = [], [], list[list[str]]()
        for column, values in zip(table.columns, columns, strict=True):
            if values.count(None) < len(values):
                kind, convert = _FROM_JSON.get(column.type, (column.type, ""))
                parts = (values[at : at + _VECTOR] for at in range(0, len(values), _VECTOR))
                arrays.append([msgspec.json.encode(part).decode() for part in parts])
                names.append(column.name)
                cells.append(f"""{convert}(unnest(from_json({column.name}, '["{kind}"]')))""")
        given = ", ".join(f"unnest(?) AS {name}" for name in names)
        select = f"SELECT {', '.join(cells)} FROM (SELECT {given})"
        self.execute(f"INSERT INTO {table.name} ({', '.join(names)}) {select}", arrays)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """After an error the connection is closed, which takes the transaction back."""
        self._connection.begin()
        yield
        self._connection.commit()


class Feed(Protocol):
    """Brings an index up to date with its source."""

    content: bool

    def update(self, connection: DuckConnection, exact: bool, progress: Progress) -> None: ...


class Window(NamedTuple):
    """Which rows of an answer are wanted, and how long the query may take to give them."""

    start: int
    rows: int
    seconds: float


class EmbeddedIndex:
    """It takes the first of ``folders`` that can be written, or else a temporary one."""

    def __init__(self, feed: Feed, folders: Sequence[Path] = ()) -> None:
        self._feed = feed
        self._temporary: tempfile.TemporaryDirectory[str] | None = None
        # A copy of content must not outlive its source, in a place that nobody thinks of.
        folder = None if feed.content else next(filter(_prepare, folders), None)
        if folder is None:
            self._temporary = tempfile.TemporaryDirectory(prefix="noetic-index-")
            folder = Path(self._temporary.name)
        self.folder = folder
        self._path = folder / index_folder.FILE

    def close(self) -> None:
        if self._temporary:
            self._temporary.cleanup()

    def update(self, *, exact: bool = True, progress: Progress = no_progress) -> None:
        """Unless ``exact``, a long live run may lag, and an index in use is left as it is."""

        def keep_waiting() -> bool:
            progress("Waiting for the index", 0, None)
            return exact

        with self._locked(shared=False, keep_waiting=keep_waiting) as taken:
            if not taken:
                return
            try:
                self._update(exact, progress)
            except (*_DAMAGE, duckdb.InternalException, duckdb.CatalogException, _Outdated):
                self._remove()
                self._update(exact, progress)
            (self.folder / index_folder.BEHIND).unlink(missing_ok=True)

    def query(
        self, sql: str, parameters: Sequence[Any] = (), *, window: Window | None = None
    ) -> Result:
        """One SELECT, which can reach nothing but the index."""
        return self._read(lambda connection: _select(connection, sql, parameters, window))

    def query_each(self, queries: Sequence[str]) -> list[Result]:
        return self._read(lambda connection: [_select(connection, it, (), None) for it in queries])

    def _read(self, ask: Callable[[duckdb.DuckDBPyConnection], T], *, again: bool = True) -> T:
        with self._locked(shared=True):
            damaged = False
            try:
                if not (again and (self.folder / index_folder.BEHIND).exists()):
                    with closing(self._connect(read_only=True)) as connection:
                        return ask(connection)
            except _DAMAGE:
                if not again:
                    raise
                damaged = self._path.exists()
        if damaged:
            with self._locked(shared=False):
                self._remove()
        # Otherwise it has never been made, `clear` has removed it, or `prune` has taken runs out.
        self.update()
        return self._read(ask, again=False)

    def _update(self, exact: bool, progress: Progress) -> None:
        new = not self._path.exists()
        with closing(self._connect(read_only=False)) as opened:
            connection = DuckConnection(opened)
            if new:
                with connection.transaction():
                    tables = (*schema.DERIVED, *schema.KEPT)
                    connection.execute("; ".join(map(schema.definition, tables)))
                    database.insert(connection, schema.META, [(database.made_by(),)])
            elif connection.execute("SELECT made_by FROM index_meta") != [(database.made_by(),)]:
                raise _Outdated
            self._feed.update(connection, exact, progress)

    def _connect(self, *, read_only: bool) -> duckdb.DuckDBPyConnection:
        connection = duckdb.connect(self._path, read_only=read_only, config=_SETTINGS)
        connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
        return connection

    def _remove(self) -> None:
        for path in (f"{self._path}.wal", self._path):
            with suppress(FileNotFoundError):
                os.unlink(path)

    @contextmanager
    def _locked(self, *, shared: bool, **how: Any) -> Iterator[bool]:
        try:
            _prepare(self.folder)
            with index_folder.locked(self.folder, shared=shared, **how) as taken:
                yield taken
        except (duckdb.Error, OSError) as error:
            raise UsageError(
                "INDEX_UNAVAILABLE",
                f"The index in {self.folder} cannot be used: {_words(error)}.",
                "Make room there, or remove that folder: it is made again when it is needed.",
            ) from error


class _Outdated(Exception):
    pass


def _select(
    connection: duckdb.DuckDBPyConnection,
    sql: str,
    parameters: Sequence[Any],
    window: Window | None,
) -> Result:
    try:
        statements = connection.extract_statements(sql)
        if [it.type for it in statements] != [duckdb.StatementType.SELECT]:
            raise database.not_a_query()
        with _stopped_after(window and window.seconds, connection):
            rows = _fetch(connection.execute(statements[0], parameters), window)
    except _DAMAGE:
        raise
    except duckdb.Error as error:
        raise database.bad_query(_words(error)) from None
    return database.result((it[0] for it in connection.description), rows)


def _fetch(connection: duckdb.DuckDBPyConnection, window: Window | None) -> list[Any]:
    if window is None:
        return connection.fetchall()
    for passed in range(0, window.start, _VECTOR):
        if not connection.fetchmany(min(_VECTOR, window.start - passed)):
            return []
    return connection.fetchmany(window.rows)


@contextmanager
def _stopped_after(seconds: float | None, connection: duckdb.DuckDBPyConnection) -> Iterator[None]:
    if seconds is None:
        yield
        return
    timer = threading.Timer(seconds, connection.interrupt)
    timer.start()
    try:
        yield
    except duckdb.Error as error:
        # While rows are being fetched, an interrupt comes as an error of another class.
        if not isinstance(error, duckdb.InterruptException) and "INTERRUPT" not in str(error):
            raise
        message = f"The query was stopped after {seconds:g} s."
        hint = "Choose fewer runs in WHERE, and join tables on run_key."
        raise UsageError("QUERY_TOO_SLOW", message, hint) from None
    finally:
        timer.cancel()
        timer.join()


def _prepare(folder: Path) -> bool:
    try:
        if not folder.is_dir():
            _remove_unused()
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.utime(folder)
    except OSError:
        return False
    return os.access(folder, os.W_OK)


def _remove_unused() -> None:
    for folder in index_folder.cache_folder("").parent.glob("*"):
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime > UNUSED_SECONDS:
                with index_folder.locked(folder, shared=False, keep_waiting=bool) as taken:
                    if taken:
                        index_folder.empty(folder)


def _words(error: Exception) -> str:
    """Without the copy of the statement that DuckDB adds."""
    return " ".join(str(error).partition("\n\nLINE")[0].split())
