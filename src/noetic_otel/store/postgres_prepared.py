"""Runs a commit as one prepared statement, which the server need not parse and plan at each step.

A run's commits come in a few shapes that repeat. Each becomes a ``WITH`` query: the fence, and then
the commit's own statements, which the server runs in no stated order.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import re
from collections.abc import Generator
from typing import Any, Final, NamedTuple
from weakref import WeakKeyDictionary

from psycopg.errors import DuplicatePreparedStatement, InvalidSqlStatementName, error_from_result
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGconn, PGresult
from psycopg.waiting import Wait

from noetic_otel.store.database import Statement
from noetic_otel.store.postgres_driver import Connection, execute

MAX_STATEMENTS: Final = 16
"""A larger commit seldom comes twice in the same shape."""
MAX_SHAPES: Final = 32
"""For each connection, since the server keeps their plans in that session's memory."""
REPLAN_EVERY: Final = 500
"""A plan made while a table was small reads all of it, however the table then grows."""

# The function is called only to raise its error: a call costs more than the update does.
_FENCE: Final = (
    "UPDATE noetic_runs SET commits = $3 WHERE id = $1 AND token = $2 AND commits = $3 - 1"
)
_REFUSAL: Final = "(SELECT noetic_fence($1, $2, $3) WHERE NOT EXISTS (SELECT FROM fence))"
_BIGINT, _BYTEA = 20, 17


class _Shape(NamedTuple):
    name: bytes
    text: bytes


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
        self,
        connection: Connection,
        setting: str,
        fence: tuple[int, int, int],
        statements: list[Statement],
    ) -> bool:
        """Commit, after evaluating ``setting``; or do nothing, and say so.

        No two statements may touch one row, and each parameter must be an integer or bytes.
        """
        if not self._kept or len(statements) > MAX_STATEMENTS:
            return False
        shape = _shape(setting, *[text for text, _ in statements])
        session = self._sessions.get(connection) or self._sessions.setdefault(
            connection, _Session()
        )
        values = [*fence, *[value for _, values in statements for value in values]]
        wire = connection.pgconn
        try:
            if shape.name not in session.prepared:
                if len(session.prepared) >= MAX_SHAPES:
                    return False
                types = [_BIGINT if isinstance(value, int) else _BYTEA for value in values]
                wire.send_prepare(shape.name, shape.text, types)
                _finish(connection)
                session.prepared.add(shape.name)
            session.uses += 1
            if session.uses % REPLAN_EVERY == 0:
                execute(connection, "DISCARD PLANS")
            binary = [v.to_bytes(8, signed=True) if isinstance(v, int) else v for v in values]
            wire.send_query_prepared(shape.name, binary, [1] * len(binary))
            _finish(connection)
        except (DuplicatePreparedStatement, InvalidSqlStatementName):
            self._kept = False
            return False
        return True


@functools.lru_cache(maxsize=256)
def _shape(setting: str, *statements: str) -> _Shape:
    numbers = itertools.count(4)
    parts = "".join(f", change_{n} AS ({text})" for n, text in enumerate(statements))
    parts = re.sub(r"\?", lambda _: f"${next(numbers)}", parts)
    text = f"WITH fence AS ({_FENCE} RETURNING 1){parts} SELECT {_REFUSAL}, {setting}".encode()
    # Behind a pooler, a name may have been prepared by another process. It must mean the same.
    return _Shape(b"noetic_" + hashlib.sha256(text).hexdigest()[:32].encode(), text)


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
