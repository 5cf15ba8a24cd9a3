"""Where a reading command gets its runs: a store, or files and servers."""

from __future__ import annotations

import gc
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, Self

from msgspec.structs import replace

from noetic_otel.cli import terminal
from noetic_otel.cli.when import parse_time
from noetic_otel.errors import UsageError

if TYPE_CHECKING:
    from noetic_otel.conventions.span import Span
    from noetic_otel.rebuild import Run
    from noetic_otel.sources import SourceWarning
    from noetic_otel.store.protocol import Store
    from noetic_otel.store.records import Run as Row

_HEADER = re.compile(r"([\w!#$%&'*+.^`|~-]+) *[:=] *([ -~]*)", re.ASCII)


@dataclass
class Source:
    store: str | None = None
    origins: Sequence[str] = ()
    since: float | None = None
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    timeout: float = 30.0
    rereads: bool = field(default=False, init=False)
    """Set this before asking for more than one run."""
    losses: list[str] = field(default_factory=list, init=False)
    """What the last read could not read."""
    _piped: list[Span] | None = field(default=None, init=False)
    _opened: Store | None = field(default=None, init=False)
    _warned: set[str] = field(default_factory=set, init=False)

    @classmethod
    def from_options(
        cls,
        store: str | None,
        origins: Sequence[str],
        since: str | None,
        headers: Sequence[str],
        timeout: float,
    ) -> Self:
        if store is not None and origins:
            raise UsageError(
                "TWO_SOURCES", "Both --store and --from were given.", "Give one of them."
            )
        if not 0 < timeout < math.inf:
            raise UsageError("BAD_TIMEOUT", f"--timeout is {timeout}.", "Give seconds above 0.")
        start = None if since is None else parse_time(since, "--since")
        return cls(store, origins, start, parse_headers(headers), timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._opened is not None:
            self._opened.close()
            self._opened = None

    def refuse_as_output(self, path: str) -> None:
        """What a command writes holds less than the file that it read."""
        for origin in self.origins:
            with suppress(OSError, ValueError):
                if os.path.isfile(origin) and os.path.samefile(origin, path):
                    raise UsageError(
                        "OUTPUT_IS_SOURCE",
                        f"{path} is being read, and writing there would destroy it.",
                        "Give -o another file.",
                    )

    def open_store(self) -> Store:
        """The store, once the open spans of its dead attempts have been closed."""
        from noetic_otel.runtime.driving.recovery import open_recovered

        if self._opened is None:
            self._opened = open_recovered(self.store, create=False)
        return self._opened

    def run(self, run_id: str | None) -> Run:
        """The run with that id, or the only one."""
        from noetic_otel.rebuild import rebuild_run

        with _no_collection():
            if self.origins:
                return self._with_losses(rebuild_run(self.read(run_id), run_id))
            return self.stored_run(self.row(run_id))

    def runs(self, wanted: Callable[[Row | Run], bool] = lambda run: True) -> Iterator[Run]:
        """The runs since ``--since``, newest first. From a store, each is read as it is taken."""
        from noetic_otel.rebuild import rebuild_runs

        since = self.since or 0.0
        if self.origins:
            with _no_collection():
                found = rebuild_runs(self.read(None))
            recent = (run for run in reversed(found) if run.end_ns >= since * 1e9 or not since)
            yield from map(self._with_losses, filter(wanted, recent))
            return
        rows = self.open_store().list_runs()
        rows = [row for row in reversed(rows) if row.updated_at >= since and wanted(row)]
        with terminal.progress("Reading runs") as advance:
            for done, row in enumerate(rows):
                advance(done, len(rows))
                yield self.stored_run(row)

    def spans(self, run_id: str | None) -> Iterable[Span]:
        """The run's finished spans, each once and as it was recorded."""
        from noetic_otel.rebuild.grouping import select
        from noetic_otel.rebuild.tree import distinct

        if self.origins:
            return distinct(select(self.read(run_id), run_id)[1])[0]
        row = self.row(run_id)
        if row.status == "running":
            terminal.warn(f"Run {row.run_id!r} is still running, so its open spans are left out.")
        return self.open_store().spans(row.run_id)

    def all_spans(self) -> Iterable[Span]:
        from noetic_otel.rebuild.tree import distinct

        if self.origins:
            return distinct(self.read(None))[0]
        store = self.open_store()
        rows = (row for row in store.list_runs() if row.updated_at >= (self.since or 0))
        return (span for row in rows for span in store.spans(row.run_id))

    def read(self, run_id: str | None) -> list[Span]:
        """The spans of the files and servers: one run's, or all."""
        from noetic_otel.sources import read_spans

        if self._piped is not None:
            return self._piped
        # Standard input can be read only once, but a command may ask for several runs.
        keep = self.rereads and "-" in self.origins
        self.losses.clear()
        with terminal.progress("Reading traces") as advance:
            heard: list[SourceWarning] = []
            spans = _hold(
                read_spans(
                    self.origins,
                    run_id=None if keep else run_id,
                    since=self.since,
                    headers=self.headers,
                    timeout=self.timeout,
                    on_warning=heard.append,
                    on_progress=advance,
                )
            )
        for warning in heard:
            if warning.message not in self._warned:
                self._warned.add(warning.message)
                terminal.warn(warning.message)
            if warning.incomplete:
                self.losses.append(warning.message)
        self._piped = spans if keep else None
        return spans

    def row(self, run_id: str | None) -> Row:
        from noetic_otel.rebuild.grouping import only_run, unknown_run

        store = self.open_store()
        if run_id is not None and (found := store.get_run(run_id)):
            return found
        rows = {row.run_id: row for row in store.list_runs()}
        if run_id is None:
            return rows[only_run(list(rows))]
        traced = [
            row.run_id
            for row in rows.values()
            if any(ids and ids[0] == run_id.lower() for ids in (row.first_span, row.last_span))
        ]
        if not traced:
            raise unknown_run(run_id, list(rows))
        return rows[only_run(traced)]

    def stored_run(self, row: Row) -> Run:
        from noetic_otel.rebuild import Gap
        from noetic_otel.rebuild.run import assemble

        store = self.open_store()
        # Open spans first: one that ends in between is then read twice, and not missed.
        spans = store.open_spans(row.run_id) if row.status == "running" else []
        run = assemble(row.run_id, [*spans, *store.spans(row.run_id)])
        if row.attempt > run.through_attempt:
            first = run.through_attempt + 1
            message = f"The store has no readable span after attempt {first - 1} of {row.attempt}."
            gap = Gap("attempts", message, first, first, row.attempt)
            run = replace(run, status=row.status, complete=False, gaps=(*run.gaps, gap))
        if not run.nodes:
            created = int(row.created_at * 1e9)
            run = replace(run, name=row.name, session_id=row.session_id)
            return replace(run, status=row.status, start_ns=created, end_ns=created)
        # An operator can cancel a run, or queue it again, without an attempt to show for it.
        return (
            replace(run, status=row.status)
            if row.attempt == run.through_attempt and row.status != "running"
            else run
        )

    def _with_losses(self, run: Run) -> Run:
        """What could not be read may have been part of any run that has not proved itself over."""
        from noetic_otel.rebuild import Gap

        if not self.losses or (run.complete and run.status == "completed"):
            return run
        lost = (Gap("source", message) for message in self.losses)
        return replace(run, complete=False, gaps=(*run.gaps, *lost))


def _hold(spans: Iterator[Span]) -> list[Span]:
    from noetic_otel.sources import problems

    held = list(islice(spans, problems.MAX_RUN_SPANS + 1))
    if len(held) > problems.MAX_RUN_SPANS:
        raise UsageError(
            problems.TooLarge.code,
            f"The source has more than {problems.MAX_RUN_SPANS:,} spans, too many to hold at once.",
            "Name one run, which may be in a source of any size, or give --from fewer files.",
        )
    return held


def parse_headers(headers: Sequence[str]) -> dict[str, str]:
    parsed = {}
    for number, header in enumerate(headers, 1):
        if not (match := _HEADER.fullmatch(header.strip())):
            # The value may be a credential, so it is not repeated.
            raise UsageError(
                "BAD_HEADER", f"--header number {number} is malformed.", "Write 'Name: value'."
            )
        parsed[match[1]] = match[2]
    return parsed


@contextmanager
def _no_collection() -> Iterator[None]:
    """Spans form no cycles, and the collector would walk them again and again as they pile up."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
