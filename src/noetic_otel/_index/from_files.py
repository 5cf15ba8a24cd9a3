"""Keeps an index equal to files and folders, reading only what they have gained.

A file is known by its inode, so the Collector's rotation costs nothing. What a file held goes from
the index when the file does.
"""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from noetic_otel._conventions.span import Span
from noetic_otel._index import database, from_spans, schema
from noetic_otel._index.ahead import ahead
from noetic_otel._index.database import Progress
from noetic_otel._index.embedded import DuckConnection
from noetic_otel._sources.files import File, find_files
from noetic_otel._sources.problems import CutOff, SourceWarning, Warn
from noetic_otel.errors import UsageError

_SAMPLE_BYTES = 4096
_AHEAD_BYTES = 64 * 2**20
"""To read more than this is worth starting a process."""


class _State(Struct):
    """A file as it was last read. The default is that of one whose reading was cut short."""

    stamp: tuple[int, int, int] = (-1, 0, 0)
    """Its size, and when it and its inode last changed."""
    resume_at: int = 0
    """Where its last record begins, if reading can begin there."""
    sample: int = 0
    """A checksum of its first bytes, and of those before ``resume_at``."""
    warnings: list[SourceWarning] = []


class _Changed(NamedTuple):
    name: str
    file: File
    stamp: tuple[int, int, int]
    before: _State


class _Batch(NamedTuple):
    chunks: list[from_spans.Chunk]
    bytes_read: int
    """How far into its file the reading has come."""


_News = tuple[str, _Batch | _State | None]
"""A file's name, with more of its spans, its state once it is read, or None to forget its past."""


class FileFeed:
    def __init__(self, paths: Sequence[str], warn: Warn, *, content: bool) -> None:
        self._paths, self._warn = paths, warn
        self.content = content

    def update(self, connection: DuckConnection, exact: bool, progress: Progress) -> None:
        known = {
            name: msgspec.msgpack.decode(state, type=_State)
            for name, state in connection.execute("SELECT file, state FROM index_files")
        }
        files = {}
        for file in (file for path in self._paths for file in find_files(path)):
            info = os.stat(file.name)
            name = f"{info.st_dev} {info.st_ino}"
            files[name] = file, (info.st_size, info.st_mtime_ns, info.st_ctime_ns)
        for name in known.keys() - files.keys():
            with connection.transaction():
                _forget(connection, name)

        changed = [
            _Changed(name, file, stamp, before)
            for name, (file, stamp) in files.items()
            if (before := known.get(name, _State())).stamp != stamp
        ]
        known |= self._take_in(connection, changed, progress)
        for name in files:
            for warning in known[name].warnings:
                self._warn(warning)
        _build_all(connection, exact, self.content, progress)

    def _take_in(
        self, connection: DuckConnection, changed: list[_Changed], progress: Progress
    ) -> dict[str, _State]:
        unread = sum(it.stamp[0] - it.before.resume_at for it in changed)
        total, done, unbuilt, states = sum(it.stamp[0] for it in changed), 0, 0, {}
        read = _read_ahead if unread > _AHEAD_BYTES else _read_all
        with closing(read(changed, self.content)) as news:
            for name, item in news:
                with connection.transaction():
                    if item is None:
                        _forget(connection, name)
                        _remember(connection, name, _State())
                    elif isinstance(item, _State):
                        _remember(connection, name, item)
                        states[name], done = item, done + item.stamp[0]
                    else:
                        from_spans.keep(connection, item.chunks, name)
                        unbuilt += sum(it.spans for it in item.chunks)
                        progress("Reading traces", min(done + item.bytes_read, total), total)
                # It stays a batch behind the reading, so that few runs are built before they end.
                if unbuilt >= 2 * database.BATCH_SPANS:
                    unbuilt -= database.BATCH_SPANS
                    with connection.transaction():
                        from_spans.build(connection, exact=False, content=self.content)
        return states


def _read_ahead(changed: list[_Changed], content: bool) -> Generator[_News, None, None]:
    """A name such as /dev/stdin would mean another file in the other process."""
    real = [it._replace(file=replace(it.file, path=Path(it.file.name).resolve())) for it in changed]
    return ahead(partial(_read_all, real, content))


def _read_all(changed: list[_Changed], content: bool) -> Generator[_News, None, None]:
    for it in changed:
        yield from _read(*it, content)


def _read(
    name: str, file: File, stamp: tuple[int, int, int], before: _State, content: bool
) -> Iterator[_News]:
    start = before.resume_at
    # A file that has changed without growing was edited, or only renamed.
    appended = stamp[0] > before.stamp[0] or stamp[:2] == before.stamp[:2]
    if not (appended and start and _sample(file, start) == before.sample):
        start = 0
        yield name, None
    heard: list[SourceWarning] = []
    last = reached = start

    def advance(count: int) -> None:
        nonlocal reached
        reached += count

    def spans() -> Iterable[Span]:
        nonlocal last
        for offset, found in replace(file, start=start).records(None, heard.append, advance):
            last = start + offset
            yield from found or ()

    try:
        for chunks in _in_batches(spans(), content):
            yield name, _Batch(chunks, reached)
    except UsageError:
        if not start:
            raise
        # So that the refusal gives the line's true number.
        yield from _read(name, file, stamp, _State(), content)
        return
    # The last record may have been cut off only because its writer was in the midst of it.
    lasting = [it for it in before.warnings if start and not _is_at_end(it)]
    last = last if file.can_start_at(last) else 0
    yield name, _State(stamp, last, _sample(file, last), list(dict.fromkeys([*lasting, *heard])))


class SpanFeed:
    """For what can be read only as a whole: a pipe or a server. It is read at the first update."""

    def __init__(self, read: Callable[[], Iterable[Span]], *, content: bool) -> None:
        self._read = read
        self.content = content

    def update(self, connection: DuckConnection, exact: bool, progress: Progress) -> None:
        if not connection.execute("SELECT 1 FROM index_spans LIMIT 1"):
            for chunks in _in_batches(_counted(self._read(), progress), self.content):
                with connection.transaction():
                    from_spans.keep(connection, chunks)
        _build_all(connection, exact, self.content, progress)


def _counted(spans: Iterable[Span], progress: Progress) -> Iterator[Span]:
    for done, span in enumerate(spans):
        if not done % 1000:
            progress("Reading traces", done, None)
        yield span


def _is_at_end(warning: SourceWarning) -> bool:
    return warning.code == CutOff.code and warning.message.endswith("What came before it was read.")


def _in_batches(spans: Iterable[Span], content: bool) -> Iterator[list[from_spans.Chunk]]:
    stream = iter(spans)
    while batch := list(islice(stream, database.BATCH_SPANS)):
        yield from_spans.chunks(batch, content=content)


def _build_all(connection: DuckConnection, exact: bool, content: bool, progress: Progress) -> None:
    ((total,),) = connection.execute("SELECT COUNT(*) FROM backlog")
    done = 0
    while done < total:
        progress("Indexing runs", done, total)
        with connection.transaction():
            built = from_spans.build(connection, exact=exact, content=content)
        done = done + built if built else total


def _forget(connection: DuckConnection, name: str) -> None:
    held = connection.execute("SELECT DISTINCT trace_id FROM index_spans WHERE file = $1", [name])
    from_spans.enqueue(connection, {trace_id: 0 for (trace_id,) in held})
    connection.execute("DELETE FROM index_spans WHERE file = $1", [name])
    connection.execute("DELETE FROM index_files WHERE file = $1", [name])


def _remember(connection: DuckConnection, name: str, state: _State) -> None:
    connection.execute("DELETE FROM index_files WHERE file = $1", [name])
    database.insert(connection, schema.FILES, [(name, msgspec.msgpack.encode(state))])


def _sample(file: File, offset: int) -> int:
    with open(file.path or file.name, "rb") as stream:
        head = stream.read(min(offset, _SAMPLE_BYTES))
        stream.seek(max(0, offset - _SAMPLE_BYTES))
        return zlib.crc32(head + stream.read(min(offset, _SAMPLE_BYTES)))
