"""The options that pick runs, shared by ``runs``, ``advise`` and ``check``."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Annotated, Any, TypeVar, get_args

import typer

from noetic_otel._cli.options import option_group, panel, parse_labels, parse_time
from noetic_otel._cli.source import Source
from noetic_otel._index import Index, facts
from noetic_otel._index.database import storable
from noetic_otel._index.facts import View
from noetic_otel._rebuild import Run
from noetic_otel._rebuild.grouping import unknown_run
from noetic_otel._sources.files import find_files
from noetic_otel._store import revisions
from noetic_otel._store.records import Run as Row
from noetic_otel._store.records import RunStatus
from noetic_otel._store.sql import SqlStore
from noetic_otel.errors import UsageError

T = TypeVar("T")

LARGE_SPANS = 20_000
LARGE_BYTES = 16 * 2**20
"""About a second's reading. Less is read straight from the source."""

RunsArgument = Annotated[
    list[str] | None, typer.Argument(metavar="RUN...", help="Only these runs. Default: all.")
]

option = panel("Which runs")


@dataclass
class Filters:
    status: Annotated[
        list[str] | None,
        option("--status", "Only runs with this status, such as failed. Repeatable.", "STATUS"),
    ] = None
    name: Annotated[
        str | None, option("--name", "The root step's id; `*` and `?` match anything.", "PATTERN")
    ] = None
    session: Annotated[
        str | None, option("--session", "Only runs of this session or conversation.", "ID")
    ] = None
    until: Annotated[
        str | None, option("--until", "Only runs that had started by then.", "WHEN")
    ] = None
    label: Annotated[
        list[str] | None, option("--label", "Runs with this label. Repeatable.", "NAME=VALUE")
    ] = None

    def select(
        self, source: Source, view: View[T], run_ids: Sequence[str] | None = None, newest: int = 0
    ) -> Iterator[T]:
        """Of each run, the newest first. ``newest`` says that only so many will be taken."""
        wanted = self._test()
        if source.index_url is None:
            if run_ids:
                source.rereads = True
                return map(view.of, filter(wanted, map(source.run, dict.fromkeys(run_ids))))
            if not self._is_large(source, newest):
                return map(view.of, filter(wanted, source.runs(wanted, apart=True)))
        index = source.index()
        condition = self.condition(source, index, run_ids or ())
        return facts.read(index, view, *condition, losses=source.losses, newest=newest)

    def condition(
        self, source: Source, index: Index, run_ids: Sequence[str] = ()
    ) -> tuple[str, list[Any]]:
        """The same choice as SQL on ``runs r``, and its parameters."""
        clauses, values = ["TRUE"], list[Any]()

        def add(clause: str, *given: Any) -> None:
            marks = (f"${len(values) + at}" for at in range(1, len(given) + 1))
            clauses.append(clause.format(*marks))
            values.extend(storable(it) if isinstance(it, str) else it for it in given)

        def one_of(column: str, given: Sequence[str]) -> None:
            add(f"r.{column} IN ({', '.join(['{}'] * len(given)) or 'NULL'})", *given)

        if run_ids:
            one_of("run_id", run_ids)
            known = index.query(f"SELECT run_id FROM runs r WHERE {clauses[-1]}", values).rows
            if missing := set(run_ids) - {run_id for (run_id,) in known}:
                raise unknown_run(min(missing), [])
        if statuses := self._statuses():
            one_of("status", statuses)
        if self.name is not None:
            names = index.query("SELECT DISTINCT workflow FROM runs").rows
            one_of("workflow", [name for (name,) in names if self._is_named(name)])
        if self.session is not None:
            add("r.session_id = {}", self.session)
        if source.since:
            add("r.last_activity_at >= to_timestamp({})", source.since)
        if self.until is not None:
            add("r.started_at <= to_timestamp({})", parse_time(self.until, "--until"))
        for label in parse_labels(self.label).items():
            add("r.run_key IN (SELECT run_key FROM labels WHERE name = {} AND value = {})", *label)
        return " AND ".join(clauses), values

    def period(self, source: Source) -> tuple[float | None, float | None]:
        return source.since, None if self.until is None else parse_time(self.until, "--until")

    def _is_large(self, source: Source, newest: int) -> bool:
        """Whether there is enough to read for an index to pay."""
        if source.origins:
            if not source.is_files():
                return False
            return sum(it.size or 0 for at in source.origins for it in find_files(at)) > LARGE_BYTES
        store = source.open_store()
        if not isinstance(store, SqlStore):
            return False
        runs, spans = revisions.size(store)
        chosen = min(runs, newest or runs)
        if spans * chosen > LARGE_SPANS * runs and (self != Filters() or source.since):
            wanted, since = self._test(), source.since or 0
            chosen = min(
                chosen, sum(it.updated_at >= since and wanted(it) for it in store.list_runs())
            )
        return spans * chosen > LARGE_SPANS * runs

    def _test(self) -> Callable[[Row | Run], bool]:
        statuses, labels = self._statuses(), parse_labels(self.label).items()
        latest = None if self.until is None else parse_time(self.until, "--until")

        def wanted(run: Row | Run) -> bool:
            started = run.start_ns / 1e9 if isinstance(run, Run) else run.created_at
            return (
                (not statuses or run.status in statuses)
                and (self.name is None or self._is_named(run.name))
                and (self.session is None or run.session_id == self.session)
                and (latest is None or started <= latest)
                and (not labels or labels <= run.labels.items())
            )

        return wanted

    def _is_named(self, name: str) -> bool:
        return name == self.name or fnmatchcase(name, self.name or "")

    def _statuses(self) -> list[str]:
        known = (*get_args(RunStatus), "unknown")
        allowed = [word for given in self.status or () for word in given.lower().split(",")]
        if wrong := [word for word in allowed if word not in known]:
            raise UsageError(
                "BAD_STATUS",
                f"No run has the status {wrong[0]!r}.",
                f"Use one of: {', '.join(known)}.",
            )
        return allowed


takes_filters = option_group(Filters)
