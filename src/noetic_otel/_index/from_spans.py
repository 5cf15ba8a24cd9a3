"""Keeps spans as they come, in any order, and builds the runs that they belong to.

Keeping a span and building its run are separate transactions, with the backlog between them. A run
is always built from all of its spans, which is why order, lateness and repeats change nothing.
"""

from __future__ import annotations

import secrets
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import count
from typing import NamedTuple

import msgspec

from noetic_otel import _clock as clock
from noetic_otel._conventions import attrs
from noetic_otel._conventions.span import Attributes, Span
from noetic_otel._index import database, schema
from noetic_otel._index.cells import Rows
from noetic_otel._index.content import without_content
from noetic_otel._index.database import Connection, select_among, storable
from noetic_otel._index.rows import add_run, run_key
from noetic_otel._rebuild import node
from noetic_otel._rebuild.namesakes import rebuild_apart
from noetic_otel._sources import problems
from noetic_otel.errors import UsageError

TRACES = 5000
"""The most that are built together."""
_POSTPONED_SECONDS = 3600
_NO_RESOURCE: Attributes = {}
_decoder = msgspec.msgpack.Decoder(list[tuple[Attributes, list[Span]]])


class _Kept(NamedTuple):
    """What is kept of a trace: how many spans, in the batches from ``first`` to ``last``."""

    spans: int
    first: int
    last: int


class Chunk(NamedTuple):
    """Spans of one trace that came together, as they are kept."""

    trace_id: str
    last_activity_ns: int
    spans: int
    data: bytes


def chunks(spans: list[Span], *, content: bool) -> list[Chunk]:
    traces: defaultdict[str, list[Span]] = defaultdict(list)
    for span in spans if content else without_content(spans):
        traces[storable(span.trace_id)].append(span)
    return [Chunk(it, _last_activity(own), len(own), _pack(own)) for it, own in traces.items()]


def keep(connection: Connection, new: list[Chunk], file: str = "") -> None:
    batch = int(clock.now() * 1e9)
    database.insert(connection, schema.SPANS, [(it.trace_id, file, batch, *it[1:]) for it in new])
    enqueue(connection, {it.trace_id: it.spans for it in new})


def _last_activity(spans: list[Span]) -> int:
    return max(max(it.start_ns, it.end_ns) for it in spans)


def enqueue(connection: Connection, traces: dict[str, int]) -> None:
    """Have these traces built, given how many spans each has gained."""
    now, ids = int(clock.now() * 1e9), count(secrets.randbits(62))
    waiting = [(next(ids), trace_id, spans, now) for trace_id, spans in traces.items()]
    database.insert(connection, schema.BACKLOG, waiting)


def build(connection: Connection, *, exact: bool, content: bool, most: int = TRACES) -> int:
    """Build the runs of the traces that have waited longest. Give how many backlog rows went.

    Only one transaction may do this at a time, but any number may ``keep`` meanwhile.
    """
    oldest = _oldest(connection, exact, most)
    # Before the spans are read, so that a row which comes meanwhile stays.
    sql = "SELECT id, trace_id FROM backlog WHERE {}"
    waiting = select_among(connection, sql, "trace_id", set(oldest))
    if not waiting:
        return 0
    traces = _load(connection, dict(_affordable(_find(connection, oldest))))
    old_keys = _add_related(connection, traces)

    rows: Rows = defaultdict(list)
    taken: set[str] = set()
    spans, began = [span for own in traces.values() for span in own], clock.monotonic()
    runs = rebuild_apart(spans)
    pace = (clock.monotonic() - began) / max(1, len(spans))
    for run in runs:
        key = next(it for ordinal in count() if (it := run_key(run, ordinal)) not in taken)
        taken.add(key)
        add_run(rows, key, run, run.start_ns, with_content=content)
        due = database.due(len(run.nodes), pace)
        firsts = _firsts([it.span for it in run.nodes])
        rows[schema.ORIGINS.name] += [(key, run.run_id, *first, due) for first in firsts.items()]
    database.replace_runs(connection, old_keys, rows)
    done = [number for number, trace_id in waiting if trace_id in traces]
    for condition, values in database.among("id", done):
        connection.execute(f"DELETE FROM backlog WHERE {condition}", values)
    return len(done)


def postpone(connection: Connection) -> list[str]:
    """Let the rest of the backlog pass its oldest trace, and give that one's id."""
    oldest, due = _oldest(connection, False, 1), clock.now() + _POSTPONED_SECONDS
    database.insert(connection, schema.ORIGINS, [(it, it, it, 1, due) for it in oldest])
    return oldest


def _oldest(connection: Connection, exact: bool, most: int) -> list[str]:
    is_due = f"trace_id NOT IN (SELECT origin FROM index_origins WHERE due > {clock.now()})"
    found = connection.execute(
        f"SELECT trace_id FROM backlog WHERE {'TRUE' if exact else is_due}"
        f" ORDER BY received_at, id LIMIT {most}"
    )
    return [trace_id for (trace_id,) in found]


def expire(connection: Connection, before: float) -> int:
    """Remove a batch of the traces that have been idle since then. Give how many went.

    A run goes whole or not at all, and one that waits to go on stays.
    """
    idle = "last_activity_at < to_timestamp($1)"
    found = connection.execute(
        f"SELECT DISTINCT trace_id FROM index_spans s WHERE {idle}"
        " AND NOT EXISTS (SELECT 1 FROM backlog b WHERE b.trace_id = s.trace_id)"
        " AND NOT EXISTS (SELECT 1 FROM index_origins o JOIN runs r ON r.run_key = o.run_key"
        f" WHERE o.origin = s.trace_id AND (NOT r.{idle} OR r.status IN ('paused', 'waiting')))"
        f" LIMIT {TRACES}",
        [before],
    )
    trace_ids = [trace_id for (trace_id,) in found]
    sql = "SELECT run_key FROM index_origins WHERE {}"
    keys = {key for (key,) in select_among(connection, sql, "origin", trace_ids)}
    database.replace_runs(connection, keys, {})
    for condition, values in database.among("trace_id", trace_ids):
        # A span that has come meanwhile stays.
        old = "last_activity_at < to_timestamp($2)"
        connection.execute(
            f"DELETE FROM index_spans WHERE {condition} AND {old}", [*values, before]
        )
    return len(trace_ids)


def _find(connection: Connection, trace_ids: Iterable[str]) -> dict[str, _Kept]:
    kept = dict.fromkeys(trace_ids, _Kept(0, 0, 0))
    sql = "SELECT trace_id, SUM(spans), MIN(batch), MAX(batch) FROM index_spans WHERE {} GROUP BY 1"
    return kept | {it[0]: _Kept(*it[1:]) for it in select_among(connection, sql, "trace_id", kept)}


def _affordable(traces: dict[str, _Kept]) -> Iterator[tuple[str, _Kept]]:
    """As many of the first as make one batch."""
    spans = 0
    for trace_id, kept in traces.items():
        if kept.spans > problems.MAX_RUN_SPANS:
            raise UsageError(
                problems.TooLarge.code,
                f"The trace {trace_id} has more than {problems.MAX_RUN_SPANS:,} spans.",
                "Leave it out of the source, and keep runs shorter than that.",
            )
        yield trace_id, kept
        if (spans := spans + kept.spans) >= database.BATCH_SPANS:
            return


def _load(connection: Connection, wanted: dict[str, _Kept]) -> dict[str, list[Span]]:
    traces: dict[str, list[Span]] = {trace_id: [] for trace_id in wanted}
    if held := [it for it in wanted.values() if it.spans]:
        # Without the range, DuckDB would read the spans of every trace to find these.
        first, last = min(it.first for it in held), max(it.last for it in held)
        sql = f"SELECT trace_id, data FROM index_spans WHERE batch BETWEEN {first} AND {last} AND "
        for trace_id, data in select_among(connection, sql + "{}", "trace_id", traces):
            traces[trace_id] += _unpack(data)
    return traces


def _add_related(connection: Connection, traces: dict[str, list[Span]]) -> set[str]:
    """Add the other traces of these traces' runs. Give the keys of all that was built from them.

    Runs that merely share an id need not be built together, until one goes on in another trace.
    """
    old_keys, new = set[str](), dict(traces)
    while new:
        ids: defaultdict[str, list[Span]] = defaultdict(list)
        for spans in new.values():
            for span in spans:
                ids[node.text(span.attributes, attrs.RUN_ID)].append(span)
        named = {storable(run_id): own for run_id, own in ids.items() if run_id}
        sql = "SELECT run_key, run_id FROM index_origins WHERE {}"
        before = select_among(connection, sql, "origin", new)
        old_keys.update(key for key, _ in before)

        sql = "SELECT run_id FROM index_origins WHERE {} AND number <> 1"
        run_ids = {*named, *(run_id for _, run_id in before)}
        spread = {run_id for (run_id,) in select_among(connection, sql, "run_id", run_ids)}
        spread.update(name for name, own in named.items() if set(_firsts(own).values()) != {1})
        sql = "SELECT origin FROM index_origins WHERE {}"
        others = {origin for (origin,) in select_among(connection, sql, "run_id", spread)}
        traces |= (new := _load(connection, _find(connection, others - traces.keys())))
    return old_keys


def _firsts(spans: list[Span]) -> dict[str, int]:
    """The first attempt in each trace. Another framework's trace counts as a first attempt."""
    firsts: dict[str, int] = {}
    for span in spans:
        if firsts.get(span.trace_id) != 1:
            attempt = node.count(span.attributes, attrs.ATTEMPT)
            first = firsts.setdefault(span.trace_id, 0)
            if attempt and (attempt < first or not first):
                firsts[span.trace_id] = attempt
    return {trace_id: attempt or 1 for trace_id, attempt in firsts.items()}


def _pack(spans: list[Span]) -> bytes:
    """With each resource once."""
    parts: list[tuple[Attributes, list[Span]]] = []
    for span in spans:
        if not parts or span.resource != parts[-1][0]:
            parts.append((span.resource, []))
        parts[-1][1].append(msgspec.structs.replace(span, resource=_NO_RESOURCE))
    return zlib.compress(msgspec.msgpack.encode(parts), 1)


def _unpack(data: bytes) -> Iterator[Span]:
    for resource, spans in _decoder.decode(zlib.decompress(data)):
        for span in spans:
            span.resource = resource
            yield span
