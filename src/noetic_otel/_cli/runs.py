"""``runs``."""

from __future__ import annotations

from collections.abc import Generator
from itertools import islice
from typing import Annotated

import typer

from noetic_otel._cli import terminal, words
from noetic_otel._cli.filters import Filters, option, takes_filters
from noetic_otel._cli.options import JsonOption
from noetic_otel._cli.source import Source, reads_index
from noetic_otel._index.facts import SUMMARY
from noetic_otel._rebuild import Summary

_ROWS = 50


@reads_index
@takes_filters
def runs(
    filters: Filters,
    source: Source,
    has_drops: Annotated[
        bool, option("--has-drops", "The ledger refused or removed an entry.")
    ] = False,
    has_findings: Annotated[bool, option("--has-findings", "The audit has findings.")] = False,
    limit: Annotated[
        int | None,
        typer.Option(
            min=0,
            metavar="N",
            help=f"The newest N; 0 for all. Default: {_ROWS}, or all with --json.",
        ),
    ] = None,
    json: JsonOption = False,
) -> None:
    """List runs, the newest last."""
    if limit is None:
        limit = 0 if json else _ROWS
    troubled = has_drops or has_findings
    found = find_runs(filters, source, limit, has_drops=has_drops, has_findings=has_findings)
    rows = list(islice(found, limit or None))[::-1]
    more = next(found, None) is not None
    found.close()
    if json:
        terminal.say_json(rows)
    elif not rows:
        filtered = filters != Filters() or source.since or troubled
        terminal.say("No run matches." if filtered else "There are no runs yet.")
    else:
        _print(rows)
        if more:
            terminal.say((f"These are the newest {limit:,}. --limit 0 lists them all.", "dim"))


def find_runs(
    filters: Filters, source: Source, newest: int, *, has_drops: bool, has_findings: bool
) -> Generator[Summary, None, None]:
    """The newest first. ``newest``, unless it is 0, says that only so many will be taken."""
    for row in filters.select(source, SUMMARY, newest=0 if has_drops or has_findings else newest):
        if (row.drops or not has_drops) and (row.findings or not has_findings):
            yield row


def _print(rows: list[Summary]) -> None:
    table: dict[str, list[terminal.Piece]] = {
        "RUN": [(row.run_id, "bold") for row in rows],
        "NAME": [terminal.safe(row.name, 40) for row in rows],
        "STATUS": [words.status(row.status) for row in rows],
        "STARTED": [f"{row.started.astimezone():%Y-%m-%d %H:%M:%S}" for row in rows],
        ">TIME": [words.duration(row.seconds) if row.spans else "" for row in rows],
        ">ATTEMPTS": [_figure(row.attempts) for row in rows],
        ">SPANS": [f"{row.spans:,}" for row in rows],
        ">TOKENS": [
            _bounded(_tokens(row), row.lower_bound) or "?" * row.lower_bound for row in rows
        ],
        ">COST": [
            _bounded(words.money(row.usage.cost_usd), row.lower_bound or row.unpriced_calls > 0)
            for row in rows
        ],
        "LABELS": [" ".join(map("=".join, row.labels.items())) for row in rows],
        ">DROPS": [_figure(row.drops) for row in rows],
        ">FINDINGS": [(_figure(row.findings), "red") if row.findings else "" for row in rows],
        "TRACE": [
            ("incomplete", "yellow") if row.complete is False and row.status != "running" else ""
            for row in rows
        ],
    }
    used = {title: cells for title, cells in table.items() if any(cells)}
    terminal.say_table(list(used), zip(*used.values(), strict=True))


def _tokens(row: Summary) -> str:
    return _figure((row.usage.input_tokens or 0) + (row.usage.output_tokens or 0))


def _bounded(figure: str, is_partial: bool) -> str:
    return f"≥{figure}" if figure and is_partial else figure


def _figure(number: int) -> str:
    return f"{number:,}" if number else ""
