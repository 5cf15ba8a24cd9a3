"""Where an embedded index lies, and who may use it when.

The store has to know this much, so that ``clear`` and ``prune`` leave nothing in its index.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from noetic_otel._store.database import Database
from noetic_otel._store.presence import try_lock
from noetic_otel._store.rows import log

FILE = "index.duckdb"
BEHIND = "behind"
"""While this file exists, the index may lack runs that a reader has seen it take in."""
LIMITS: dict[str, Any] = {
    # Past this it spills to the index's folder. The default is most of the machine's memory.
    "memory_limit": "512MB",
    "threads": min(4, os.cpu_count() or 1),
}
_LOCK = "lock"


def cache_folder(name: str) -> Path:
    """For the index of a source that it cannot lie beside."""
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    ours = os.environ.get("NOETIC_CACHE") or os.path.join(base, "noetic-otel")
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()
    return Path(ours, "index", digest[:24])


def store_folders(database: Database) -> list[Path]:
    """Where a store's index may be, the first choice first."""
    key = database.digest_key.hex()
    if database.remote:
        return [cache_folder(key)]
    path = os.path.realpath(os.path.expanduser(database.location))
    return [Path(f"{path}-index"), cache_folder(f"{path} {key}")] if os.path.isfile(path) else []


@contextmanager
def locked(
    folder: Path, *, shared: bool, keep_waiting: Callable[[], bool] = lambda: True
) -> Iterator[bool]:
    """Gives whether it has the lock. The kernel takes that from a process that dies."""
    descriptor = os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        while not (taken := try_lock(descriptor, shared=shared)) and keep_waiting():
            time.sleep(0.02)
        yield taken
    finally:
        os.close(descriptor)


def empty(folder: Path) -> None:
    """Remove all but the lock, which the caller holds and others may be waiting for."""
    for path in folder.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        elif path.name != _LOCK:
            path.unlink()


def discard(database: Database) -> None:
    """DuckDB keeps what was deleted in its free blocks, so the whole index goes."""
    clean(database, empty)


def clean(database: Database, remove: Callable[[Path], None]) -> None:
    """Call ``remove`` for each index of the store, once nobody is using that."""
    for folder in filter(os.path.isdir, store_folders(database)):
        try:
            with locked(folder, shared=False):
                remove(folder)
        except OSError as error:
            log.warning("%s keeps removed runs. Remove that folder: %s.", folder, error.strerror)
