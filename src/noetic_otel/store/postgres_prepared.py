"""Runs a commit as one prepared statement, which the server need not parse and plan at each step.

A run's commits come in a few shapes that repeat. Each becomes a ``WITH`` query: the fence, and then
the commit's own statements, which the server runs in no stated order.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import operator
import re
import struct
from collections.abc import Callable, Generator
from typing import Any, Final, NamedTuple
from weakref import WeakKeyDictionary

from psycopg.errors import DuplicatePreparedStatement, InvalidSqlStatementName, error_from_result
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGconn, PGresult
from psycopg.waiting import Wait

from noetic_otel.store.database import Batch
from noetic_otel.store.postgres_driver import Connection, execute

MAX_STATEMENTS: Final = 16
"""A larger commit seldom comes twice in the same shape."""
MAX_SHAPES: Final = 32
"""For each connection, since the server keeps their plans in that session's memory."""
REPLAN_EVERY: Final = 500
"""A plan made while a table was small reads all of it, however the table then grows."""

_HELD: Final = "id = $1 AND token = $2 AND commits = $3 - 1"
# The function is called only to raise its error: a call costs more than the update does.
_REFUSAL: Final = "(SELECT noetic_fence($1, $2, $3) WHERE NOT EXISTS (SELECT FROM fence))"
_TYPES: Final[dict[type, tuple[int, Callable[[Any], bytes]]]] = {
    int: (20, struct.Struct(">q").pack),
    float: (701, struct.Struct(">d").pack),
    str: (25, str.encode),
    bytes: (17, bytes),
    bytearray: (17, bytes),
}
"""The server's number for each type, and its binary form."""


class _Shape(NamedTuple):
    name: bytes
    text: bytes
    types: tuple[int, ...]
    encoders: tuple[Callable[[Any], bytes], ...]


class _Session:
    def __init__(self) -> None:
        self.prepared: set[bytes] = set()
        self.uses = 0


class PreparedCommits:
    def __init__(self) -> None:
        self._sessions: WeakKeyDictionary[Connection, _Session] = WeakKeyDictionary()
        self._kept = True
        """False once a pooler has given us a session other than the one that we prepared in."""

    def run(
        self, connection: Connection, setting: str, fence: tuple[int, int, int], batch: Batch
    ) -> bool:
        """Commit, after evaluating the expression ``setting``; or do nothing, and say so."""
        if not self._kept or batch.in_order or len(batch.changes) > MAX_STATEMENTS:
            return False
        columns, values = batch.run_columns or ("", ())
        values = [*fence, *values, *[value for _, values in batch.changes for value in values]]
        texts = tuple([text for text, _ in batch.changes])
        if (shape := _shape(setting, columns, texts, tuple(map(type, values)))) is None:
            return False
        session = self._sessions.get(connection) or self._sessions.setdefault(
            connection, _Session()
        )
        wire = connection.pgconn
        try:
            if shape.name not in session.prepared:
                if len(session.prepared) >= MAX_SHAPES:
                    return False
                wire.send_prepare(shape.name, shape.text, shape.types)
                _finish(connection)
                session.prepared.add(shape.name)
            session.uses += 1
            if session.uses % REPLAN_EVERY == 0:
                execute(connection, "DISCARD PLANS")
            binary = list(map(operator.call, shape.encoders, values))
            wire.send_query_prepared(shape.name, binary, [1] * len(binary))
            _finish(connection)
        except (DuplicatePreparedStatement, InvalidSqlStatementName):
            self._kept = False
            return False
        return True


@functools.lru_cache(maxsize=256)
def _shape(
    setting: str, columns: str, changes: tuple[str, ...], types: tuple[type, ...]
) -> _Shape | None:
    """``None`` for a type that only the driver knows, such as a subclass of ``str``."""
    if not _TYPES.keys() >= set(types):
        return None
    assignments = f"commits = $3, {columns}" if columns else "commits = $3"
    parts = [f"fence AS (UPDATE noetic_runs SET {assignments} WHERE {_HELD} RETURNING 1)"]
    parts += [f"change_{number} AS ({text})" for number, text in enumerate(changes)]
    numbers = itertools.count(4)
    text = re.sub(r"\?", lambda _: f"${next(numbers)}", ", ".join(parts))
    text = f"WITH {text} SELECT {_REFUSAL}, {setting}"
    oids, encoders = zip(*[_TYPES[each] for each in types], strict=True)
    # Behind a pooler, a name may have been prepared by another process. It must mean the same.
    name = hashlib.sha256(f"{oids}{text}".encode()).hexdigest()[:32]
    return _Shape(f"noetic_{name}".encode(), text.encode(), oids, encoders)


def _finish(connection: Connection) -> None:
    """Wait as psycopg's own cursors do, which heeds signals and cancels the query on Ctrl-C."""
    for result in connection.wait(_results(connection.pgconn)):
        if result.status == ExecStatus.FATAL_ERROR:
            raise error_from_result(result)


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
