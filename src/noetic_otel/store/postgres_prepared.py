"""Prepared statements, which spare the server from parsing and planning at every step.

psycopg can prepare statements too, but it numbers their names. Behind a pooler, a name could then
stand for what another process had prepared.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import operator
import re
import struct
from collections.abc import Callable, Generator, Sequence
from typing import Any, Final, NamedTuple
from weakref import WeakKeyDictionary

from psycopg.adapt import Transformer
from psycopg.errors import DuplicatePreparedStatement, InvalidSqlStatementName, error_from_result
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGconn, PGresult
from psycopg.waiting import Wait

from noetic_otel.store.postgres_driver import Blobs, Connection, Integers, execute, hears_signals

MAX_PREPARED: Final = 64
"""For each connection, since the server keeps their plans in that session's memory."""
REPLAN_EVERY: Final = 1000
"""A plan that was made while a table was small reads all of it, however the table then grows."""

_array_head = struct.Struct(">5i").pack
"""Dimensions, whether any item is null, the items' type, their number, and the first index."""
_sized_integer = struct.Struct(">iq").pack


def _pack_integers(items: Integers) -> bytes:
    return b"".join([_array_head(1, 0, 20, len(items), 1), *[_sized_integer(8, n) for n in items]])


def _pack_blobs(items: Blobs) -> bytes:
    sized = [len(item).to_bytes(4) + item for item in items]
    return b"".join([_array_head(1, 0, 17, len(items), 1), *sized])


_TYPES: Final[dict[type, tuple[int, Callable[[Any], bytes]]]] = {
    int: (20, struct.Struct(">q").pack),
    float: (701, struct.Struct(">d").pack),
    str: (25, str.encode),
    bytes: (17, bytes),
    bytearray: (17, bytes),
    Integers: (1016, _pack_integers),
    Blobs: (1001, _pack_blobs),
}
"""The server's number for each type, and its binary form."""


class _Prepared(NamedTuple):
    name: bytes
    text: bytes
    types: tuple[int, ...]
    encoders: tuple[Callable[[Any], bytes], ...]


class _Session:
    def __init__(self) -> None:
        self.names: set[bytes] = set()
        self.uses = 0


class PreparedStatements:
    def __init__(self) -> None:
        self._sessions: WeakKeyDictionary[Connection, _Session] = WeakKeyDictionary()
        self._kept = True
        """False once a pooler has given us a session other than the one that we prepared in."""

    def run(self, connection: Connection, sql: str, values: Sequence[Any]) -> PGresult | None:
        """Run one statement, outside any transaction. ``None`` means that it was not run."""
        if not self._kept or (prepared := _describe(sql, tuple(map(type, values)))) is None:
            return None
        try:
            binary = list(map(operator.call, prepared.encoders, values))
        except struct.error:
            return None
        session = self._sessions.get(connection)
        if session is None:
            session = self._sessions[connection] = _Session()
        wire = connection.pgconn
        try:
            if prepared.name not in session.names:
                if len(session.names) >= MAX_PREPARED:
                    return None
                wire.send_prepare(prepared.name, prepared.text, prepared.types)
                _checked(_wait(connection))
                session.names.add(prepared.name)
            session.uses += 1
            if session.uses % REPLAN_EVERY == 0:
                execute(connection, "DISCARD PLANS")
            return _checked(_use(connection, prepared.name, binary))
        except (DuplicatePreparedStatement, InvalidSqlStatementName):
            self._kept = False
            return None


def rows_of(result: PGresult, connection: Connection) -> list[Any]:
    if not result.ntuples:
        return []
    transformer = Transformer(connection)
    transformer.set_pgresult(result)
    return transformer.load_rows(0, result.ntuples, tuple)


@functools.lru_cache(maxsize=256)
def _describe(sql: str, types: tuple[type, ...]) -> _Prepared | None:
    """``None`` for a type that only the driver knows, such as a subclass of ``str``."""
    if not types or not _TYPES.keys() >= set(types):
        return None
    numbers = itertools.count(1)
    text = re.sub(r"\?", lambda _: f"${next(numbers)}", sql)
    oids, encoders = zip(*[_TYPES[each] for each in types], strict=True)
    name = hashlib.sha256(f"{oids}{text}".encode()).hexdigest()[:32]
    return _Prepared(f"noetic_{name}".encode(), text.encode(), oids, encoders)


def _use(connection: Connection, name: bytes, binary: list[bytes]) -> list[PGresult]:
    wire, formats = connection.pgconn, [1] * len(binary)
    if not hears_signals():
        # Waiting inside libpq gives up the GIL only once.
        return [wire.exec_prepared(name, binary, formats)]
    wire.send_query_prepared(name, binary, formats)
    return _wait(connection)


def _checked(results: list[PGresult]) -> PGresult:
    # A commit can fail after its statement has given rows.
    for result in results:
        if result.status == ExecStatus.FATAL_ERROR:
            raise error_from_result(result)
    return results[0]


def _wait(connection: Connection) -> list[PGresult]:
    """Wait as psycopg's own cursors do, which heeds signals and cancels the query on Ctrl-C."""
    return connection.wait(_results(connection.pgconn))


def _results(wire: PGconn) -> Generator[Wait, Any, list[PGresult]]:
    while wire.flush():
        yield Wait.RW
        wire.consume_input()
    results: list[PGresult] = []
    while True:
        while wire.is_busy():
            yield Wait.R
            wire.consume_input()
        if (result := wire.get_result()) is None:
            return results
        results.append(result)
