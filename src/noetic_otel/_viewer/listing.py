"""The list of runs: a page of the indexes' ``runs``, filtered and sorted."""

from __future__ import annotations

import time
from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from noetic_otel._index import Index
from noetic_otel._index.database import storable
from noetic_otel._viewer.indexes import Indexes, Snapshot

HOURS = {"1h": 1, "6h": 6, "24h": 24, "7d": 168, "30d": 720}
Range = Literal["", "1h", "6h", "24h", "7d", "30d"]

_Moment = Annotated[datetime, Meta(tz=True)]
_MOST_CHOICES = 500
_MOST_WORDS = 20
_COLUMNS = {
    "name": "workflow",
    "status": "status",
    "active": "epoch_ms(last_activity_at)",
    "started": "epoch_ms(started_at)",
    "version": "NULLIF(version, '')",
    "attempts": "attempts",
    "spans": "spans",
    "seconds": "seconds",
    "tokens": "COALESCE(input_tokens::HUGEINT + output_tokens, input_tokens, output_tokens)",
    "cost": "cost_usd",
    "troubles": "COALESCE(rows_of_trouble, 0)",
    "drops": "drops",
    "findings": "findings",
}
"""Those that it can be sorted by."""
_SELECTED = ", ".join(
    [
        *(f'{sql} AS "{name}"' for name, sql in _COLUMNS.items()),
        "run_key AS key, run_id, session_id, agents, complete, lower_bound, unpriced_calls",
        "error_type, waiting_for, epoch_us(last_activity_at) AS moment, COUNT(*) OVER () AS total",
    ]
)
_RUNS = (
    "runs LEFT JOIN (SELECT run_key, COUNT(*) AS rows_of_trouble FROM troubles GROUP BY run_key)"
    " USING (run_key)"
)
_LABEL = "name || '=' || value"
_SEARCHED = "lower(concat_ws(chr(10), run_id, workflow, session_id, agents, trace_id, error_type))"
_HOLDS_WORD = (
    f"(contains({_SEARCHED}, lower(?)) OR run_key IN"
    f" (SELECT run_key FROM labels WHERE contains(lower({_LABEL}), lower(?))"
    " UNION ALL SELECT run_key FROM troubles WHERE contains(lower(cause), lower(?))"
    " UNION ALL SELECT run_key FROM attempts WHERE contains(lower(error_type), lower(?))))"
)
_FLAGS = {
    "drops": "drops > 0",
    "findings": "findings > 0",
    "resumed": "attempts > 1",
    "incomplete": "NOT complete AND status <> 'running'",
}
_CHOICES = {
    "workflow": ("workflow", "runs"),
    "release": ("version", "runs"),
    "label": (_LABEL, "labels"),
    "trouble": ("kind", "troubles"),
}


class Search(Struct, frozen=True):
    q: str = ""
    range: Range = ""
    since: _Moment | None = None
    until: _Moment | None = None
    """These three bound the last activity."""
    workflow: str = ""
    status: str = ""
    release: str = ""
    """The service's version."""
    label: str = ""
    """``name=value``, or a name alone."""
    session: str = ""
    trouble: str = ""
    """A kind, or ``any``."""
    drops: bool = False
    findings: bool = False
    resumed: bool = False
    incomplete: bool = False
    sort: Annotated[str, Meta(pattern=f"^-?({'|'.join(_COLUMNS)})$")] = "-active"
    page: Annotated[int, Meta(ge=1, le=10_000)] = 1
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100
    version: str = ""


class Listing:
    def __init__(self, indexes: Indexes, since: float | None) -> None:
        self._indexes, self._since = indexes, since
        self._choices: tuple[str, dict[str, list[str]]] = "", {}

    def search(self, search: Search) -> dict[str, Any] | None:
        """``None`` if nothing has changed since ``version``."""
        if (now := self._indexes.current()) is None:
            return {"progress": self._indexes.progress, "unfinished": True}
        warnings = self._indexes.warnings()
        minute = int(time.time() // 60) if search.range else 0
        version = f"{now.version}.{bool(now.behind):d}.{minute}.{hash(tuple(warnings))}"
        if version == search.version:
            return None
        runs, total = self._page(list(now.indexes.values()), search)
        return {
            "runs": runs,
            "total": total,
            "choices": self._choices_in(now),
            "sources": list(now.indexes),
            "warnings": warnings,
            "behind": now.behind,
            "version": version,
        }

    def _page(self, indexes: list[Index], search: Search) -> tuple[list[dict[str, Any]], int]:
        condition, values = _condition(search, self._since)
        column, falling = search.sort.removeprefix("-"), search.sort.startswith("-")
        order = f'"{column}" {"DESC" if falling else "ASC"} NULLS LAST, moment DESC, key DESC'
        end = search.page * search.limit
        skipped = end - search.limit if len(indexes) == 1 else 0
        rows: list[dict[str, Any]] = []
        total = 0
        for at, index in enumerate(indexes):
            where, given = condition, values
            if at and (twins := _twins(indexes[:at], index)):
                where += f" AND run_key NOT IN (SELECT unnest(CAST(${len(values) + 1} AS TEXT[])))"
                given = [*values, twins]
            found = index.query(
                f"WITH page AS MATERIALIZED (SELECT {_SELECTED} FROM {_RUNS} WHERE {where}"
                f" ORDER BY {order} LIMIT {end - skipped} OFFSET {skipped})"
                f" SELECT *, (SELECT list({_LABEL} ORDER BY name) FROM labels"
                " WHERE labels.run_key = page.key) AS labels FROM page",
                given,
            ).dicts()
            rows, total = rows + found, total + (found[0]["total"] if found else 0)
        rows.sort(key=lambda row: (row["moment"], row["key"]), reverse=True)
        known = [row for row in rows if row[column] is not None]
        known.sort(key=lambda row: row[column], reverse=falling)
        rows = known + [row for row in rows if row[column] is None]
        return rows[end - search.limit - skipped : end - skipped], total

    def _choices_in(self, now: Snapshot) -> dict[str, list[str]]:
        """The commonest values of each filter."""
        if self._choices[0] != now.version:
            queries = [
                f"SELECT {value} AS it FROM {table} WHERE it <> '' GROUP BY it"
                f" ORDER BY COUNT(*) DESC, it LIMIT {_MOST_CHOICES}"
                for value, table in _CHOICES.values()
            ]
            results = [index.query_each(queries) for index in now.indexes.values()]
            self._choices = (
                now.version,
                {
                    name: sorted({value for each in results for (value,) in each[at].rows})
                    for at, name in enumerate(_CHOICES)
                },
            )
        return self._choices[1]


def _twins(earlier: list[Index], index: Index) -> list[str]:
    """Its runs that an earlier source has too, as when a store's spans are also received."""
    keys = [key for (key,) in index.query("SELECT run_key FROM runs").rows]
    sql = "SELECT run_key FROM runs WHERE run_key IN (SELECT unnest(CAST($1 AS TEXT[])))"
    return [key for it in earlier if keys for (key,) in it.query(sql, [keys]).rows]


def _condition(search: Search, since: float | None) -> tuple[str, list[Any]]:
    clauses = ["TRUE", *(sql for flag, sql in _FLAGS.items() if getattr(search, flag))]
    values: list[Any] = []

    def add(clause: str, value: str | float | None) -> None:
        if value not in ("", None):
            values.append(storable(value) if isinstance(value, str) else value)
            clauses.append(clause.replace("?", f"${len(values)}"))

    for word in search.q.split()[:_MOST_WORDS]:
        add(_HOLDS_WORD, word)
    add("workflow = ?", search.workflow)
    add("status = ?", search.status)
    add("runs.version = ?", search.release)
    add("session_id = ?", search.session)
    labelled = _LABEL if "=" in search.label else "name"
    add(f"run_key IN (SELECT run_key FROM labels WHERE {labelled} = ?)", search.label)
    add("run_key IN (SELECT run_key FROM troubles WHERE ? IN (kind, 'any'))", search.trouble)
    recent = time.time() - HOURS[search.range] * 3600 if search.range else None
    for start in (since, recent, search.since.timestamp() if search.since else None):
        add("last_activity_at >= to_timestamp(?)", start)
    add("last_activity_at <= to_timestamp(?)", search.until.timestamp() if search.until else None)
    return " AND ".join(clauses), values
