"""The boundary with psycopg: connections, statements, and errors that never show a password."""

from __future__ import annotations

import math
import os
import re
from binascii import hexlify
from collections.abc import Sequence
from typing import Any, Self

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.sql import Literal

from noetic_otel._store.database import log_conflict
from noetic_otel._store.postgres_forks import connecting
from noetic_otel._store.rows import unencodable
from noetic_otel.errors import StoreError

# Without these, a network that silently drops packets would hang a call for a quarter of an hour.
_DEFAULTS = {
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 30_000,
    "fallback_application_name": "noetic-otel",
}
_FAULTS = {
    "53100": ("STORE_FULL", "Free some disk space; `noetic-otel prune` removes old runs."),
    "25006": ("STORE_READ_ONLY", "Connect to the primary server, with a role that may write."),
    "42501": ("STORE_READ_ONLY", "Grant the role its tables, and CREATE on the schema at first."),
    "3F000": ("STORE_UNAVAILABLE", "Create the schema that the URL's search_path names."),
    "55P03": ("STORE_LOCKED", "End the transaction that holds the lock, and try again."),
    "54000": ("STORE_VALUE_INVALID", "Shorten the id: an index holds at most about 2,700 bytes."),
    "XX001": ("STORE_CORRUPT", "Restore the database from a backup."),
    "XX002": ("STORE_CORRUPT", "Rebuild the index with REINDEX."),
}
_OTHER_FAULT = ("STORE_UNAVAILABLE", "Check the URL, and that the server is running.")


class Connection(psycopg.Connection[tuple[Any, ...]]):
    @classmethod
    def connect(cls, conninfo: str = "", **options: Any) -> Self:
        with connecting():
            return super().connect(conninfo, **options)


class Server:
    def __init__(self, url: str) -> None:
        given = _parse(url)
        self._secrets = [str(given[key]) for key in ("password", "sslpassword") if given.get(key)]
        user = f"{given['user']}@" if given.get("user") else ""
        port = f":{given['port']}" if given.get("port") else ""
        path = re.search(r"search_path=(\S+)", str(given.get("options", "")))
        self.location = (
            f"postgresql://{user}{given.get('host', '')}{port}/{given.get('dbname', '')}"
            + (f" (schema {path[1]})" if path else "")
        )
        driver = {"autocommit": True, "prepare_threshold": None, "client_encoding": "utf8"}
        self.options: dict[str, Any] = {**_DEFAULTS, **given, **driver}

    def connect(self) -> Connection:
        return Connection.connect(**self.options)

    def translate(self, error: Exception) -> StoreError:
        if not isinstance(error, psycopg.Error) or isinstance(error, psycopg.DataError):
            return unencodable(error)
        if error.sqlstate == "23505" and error.diag.table_name == "noetic_logs":
            return log_conflict()
        # Not the whole of the server's message, whose details quote the statement and its data.
        words = error.diag.message_primary or str(error).strip().partition("\n")[0]
        for secret in self._secrets:
            words = words.replace(secret, "***")
        code, hint = _FAULTS.get(error.sqlstate or "", _OTHER_FAULT)
        return StoreError(code, f"The store {self.location} cannot be used: {words}.", hint)


def execute(connection: Connection, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
    """Give the rows of the last of the statements in ``sql``."""
    # Values go in as literals, since only a message with no parameters can hold several statements.
    text = sql.encode()
    if parameters:
        text = text.replace(b"?", b"%b") % tuple(_literal(v, connection) for v in parameters)
    # Not `connection.cursor`, which instrumentation wraps: each commit would make spans to commit.
    with psycopg.Cursor(connection) as cursor:
        cursor.execute(text)
        cursor.set_result(-1)
        return cursor.fetchall() if cursor.rownumber is not None else []


def _literal(value: object, connection: Connection) -> bytes:
    """Nearly all values are integers and bytes, which need none of the driver's slow quoting."""
    if type(value) is int:
        return b" %d" % value
    if isinstance(value, bytes | bytearray):
        return rb"E'\\x%b'::bytea" % hexlify(value)
    return Literal(value).as_bytes(connection)


def _parse(url: str) -> dict[str, Any]:
    # After an unescaped @ or /, the rest of a password would be taken for the host, and shown.
    if "@" not in re.sub(r"^[^@/]*[@/]", "", url.partition("://")[2], count=1):
        try:
            given = conninfo_to_dict(url)
        except (psycopg.Error, UnicodeError):
            pass
        else:
            if re.fullmatch(r"[0-9,]*", str(given.get("port", ""))):
                return dict(given)
    raise StoreError(
        "STORE_LOCATION_INVALID",
        "The PostgreSQL URL is malformed, or has an unknown parameter.",
        "Write postgresql://user:password@host:5432/database, with %40 for @ and %2F for /.",
    )


def setting(name: str, default: float, *, least: float) -> float:
    text = os.environ.get(name, "").strip()
    try:
        value = float(text or default)
    except ValueError:
        value = math.nan
    if not least <= value <= 86_400:
        raise StoreError(
            "STORE_SETTING_INVALID", f"{name} is {text!r}.", f"Give a number from {least} to 86400."
        )
    return value
