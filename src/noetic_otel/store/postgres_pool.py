"""One process's connections: psycopg's pool, with the one that was used last kept in hand.

The pool lends its connections in turn. A run's commits would then go to one server process after
another, each with cold caches, which makes a step about a tenth slower.
"""

from __future__ import annotations

import threading
import time
from contextlib import suppress
from typing import Final

import psycopg
from psycopg_pool import ConnectionPool

from noetic_otel.store.postgres_driver import Connection, Server
from noetic_otel.store.postgres_sharing import Sharing

_KEEP_SECONDS: Final = 60.0
"""This often a connection goes back all the same, so that the pool can retire an old one."""


class Pool:
    def __init__(self, server: Server, size: int) -> None:
        self._pool: ConnectionPool[Connection] = ConnectionPool(
            kwargs=server.options,
            min_size=1,
            max_size=size,
            open=False,
            name="noetic-otel",
            num_workers=1,
            # Callers ask again and again, so the pool's own back-off need never grow.
            reconnect_timeout=1,
        )
        self.sharing = Sharing(size)
        self._lock = threading.RLock()
        self._in_hand: Connection | None = None
        self._keep_until = 0.0
        self._waiting: set[int] = set()
        self._closed = False

    def borrow(self, timeout: float) -> Connection:
        thread = threading.get_ident()
        try:
            with self._lock:
                connection, self._in_hand = self._in_hand, None
                if connection is not None:
                    return connection
                self._waiting.add(thread)
            if self._pool.closed:
                self._pool.open()
            return self._pool.getconn(timeout)
        finally:
            self._waiting.discard(thread)

    def give_back(self, connection: Connection) -> None:
        """For a connection whose last statement succeeded, and that is in no transaction."""
        with self._lock:
            if self._in_hand is None and not self._waiting and not self._closed:
                if (now := time.monotonic()) < self._keep_until:
                    self._in_hand = connection
                    return
                self._keep_until = now + _KEEP_SECONDS
        self._pool.putconn(connection)

    def reset(self, connection: Connection) -> None:
        """Give back a connection in any state."""
        with suppress(psycopg.Error):
            connection.rollback()
        if connection.broken:
            connection.close()
        self._pool.putconn(connection)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            connection, self._in_hand = self._in_hand, None
        if connection is not None:
            self._pool.putconn(connection)
        self._pool.close(timeout=1)
