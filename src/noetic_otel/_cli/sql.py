"""``sql``."""

from __future__ import annotations

import math
from collections import Counter
from datetime import datetime
from typing import Annotated, Any

import typer

from noetic_otel._cli import terminal
from noetic_otel._cli.options import JsonOption
from noetic_otel._cli.source import Source, reads_index
from noetic_otel._index.database import Result, storable
from noetic_otel.errors import UsageError


@reads_index
def sql(
    source: Source,
    query: Annotated[
        str, typer.Argument(metavar="QUERY", help="The query, which must be a single SELECT.")
    ],
    content: Annotated[
        bool, typer.Option("--content", help="Fill the table `content`, with prompts and the like.")
    ] = False,
    json: JsonOption = False,
) -> None:
    """Ask the index a question in SQL. `--json` prints a list of row objects.

    The tables include runs, labels, attempts, steps, model_calls, tool_calls, ledger_entries and
    findings. A query can change nothing, and can read no other file.
    """
    if source.since is not None and not any("://" in origin for origin in source.origins):
        raise UsageError(
            "SINCE_IN_QUERY",
            "--since only limits what is fetched from Jaeger or Tempo.",
            "Put it in the query: WHERE last_activity_at > now() - INTERVAL '1 day'.",
        )
    found = source.index(content=content).query(cleaned(query))
    if json:
        terminal.say_json(as_json(found))
    elif not found.rows:
        terminal.say("No rows.")
    else:
        columns = zip(_distinct(found.columns), zip(*found.rows, strict=True), strict=True)
        header = [
            ">" * any(type(it) in (int, float) for it in cells) + terminal.safe(name.lstrip(">"))
            for name, cells in columns
        ]
        terminal.say_table(header, ([_shown(cell) for cell in row] for row in found.rows))


def cleaned(query: str) -> str:
    return storable(query.removeprefix("\ufeff"))


def as_json(found: Result) -> list[dict[str, Any]]:
    return Result(_distinct(found.columns), found.rows).dicts()


def _distinct(names: list[str]) -> list[str]:
    """A join may give two columns one name, and an object would keep only the last."""
    taken, seen, distinct = set(names), Counter[str](), []
    for name in names:
        seen[name] += 1
        if seen[name] > 1:
            while f"{name}_{seen[name]}" in taken:
                seen[name] += 1
            taken.add(name := f"{name}_{seen[name]}")
        distinct.append(name)
    return distinct


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and math.isfinite(value):
        return f"{value:.12g}"
    if isinstance(value, datetime):
        return value.isoformat(" ", "milliseconds").replace("+00:00", "Z")
    return "" if value is None else str(value)
