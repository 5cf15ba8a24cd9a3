"""Runs somebody's query on PostgreSQL so that it can change nothing and read no file.

A read-only transaction still lets a superuser read the server's files, and a query can undo
``SET ROLE``. It cannot inside a ``SECURITY DEFINER`` function, so a superuser's query runs in one
that belongs to a role which may only read tables. The caller rolls all of this back.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from psycopg import RawCursor
from psycopg.errors import SyntaxError as BadSyntax

from noetic_otel._index import database
from noetic_otel._index.database import Result
from noetic_otel.errors import UsageError

_DECLARE = "DECLARE answer NO SCROLL CURSOR FOR "
_PRIVILEGES = b"""SELECT current_setting('is_superuser') = 'on', EXISTS (
    SELECT FROM pg_roles r, pg_proc p WHERE pg_has_role(session_user, r.oid, 'MEMBER')
    AND p.proname IN ('pg_read_file', 'pg_read_binary_file', 'pg_ls_dir', 'pg_stat_file',
        'lo_import', 'lo_export') AND has_function_privilege(r.oid, p.oid, 'EXECUTE'))"""
_TYPES = {bool: "boolean", int: "bigint", float: "float8", str: "text", type(None): "text"}


def read_only(cursor: RawCursor[Any], sql: str, parameters: Sequence[Any]) -> Result:
    ((is_superuser, reads_files),) = cursor.execute(_PRIVILEGES).fetchall()
    if reads_files and not is_superuser:
        raise UsageError(
            "ROLE_READS_FILES",
            "The index's URL names a role that may read the server's files.",
            "Connect with a role that may only read the index.",
        )
    if is_superuser:
        cursor.execute(_reader([_TYPES.get(type(it), "timestamptz") for it in parameters]))
    # The last two are as for the dashboards' role: compiling a query takes longer than running it.
    cursor.execute(
        b"SET TRANSACTION READ ONLY; SET LOCAL TimeZone = 'UTC';"
        b" SET LOCAL work_mem = '64MB'; SET LOCAL jit = off"
    )
    try:
        # A cursor takes only a query, and runs none of it yet. Binary results need the extended
        # protocol, which takes only one statement.
        cursor.execute((_DECLARE + sql).encode(), parameters or None, binary=True)
    except BadSyntax as error:
        at_start = len(_DECLARE) + len(sql) - len(sql.lstrip()) + 1
        if error.diag.statement_position in (None, str(at_start)):
            raise database.not_a_query() from None
        raise
    described = cursor.connection.pgconn.describe_portal(b"answer")
    fields = range(described.nfields)
    names = [(described.fname(at) or b"").decode() for at in fields]
    if not is_superuser:
        return database.result(names, cursor.execute(b"FETCH ALL FROM answer").fetchall())
    cursor.execute(
        b"SELECT string_agg('c' || n || ' ' || format_type(t::oid, m::int), ', ' ORDER BY n)"
        b" FROM unnest($1::bigint[], $2::bigint[]) WITH ORDINALITY AS c(t, m, n)",
        ([described.ftype(at) for at in fields], [described.fmod(at) for at in fields]),
    )
    ((columns,),) = cursor.fetchall()
    given = ", ".join(f"${at + 1}" for at in range(len(parameters) + 1))
    call = f"SELECT * FROM pg_temp.as_reader({given}) AS answer({columns})"
    return database.result(names, cursor.execute(call.encode(), (sql, *parameters)).fetchall())


def _reader(types: list[str]) -> bytes:
    using = f" USING {', '.join(f'${at + 2}' for at in range(len(types)))}" if types else ""
    return (
        f"CREATE FUNCTION pg_temp.as_reader({', '.join(['text', *types])}) RETURNS SETOF record"
        f" LANGUAGE plpgsql SECURITY DEFINER AS 'BEGIN RETURN QUERY EXECUTE $1{using}; END';"
        " ALTER FUNCTION pg_temp.as_reader OWNER TO pg_read_all_data"
    ).encode()
