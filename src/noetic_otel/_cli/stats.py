"""``stats``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any

import typer

from noetic_otel._cli import terminal, words
from noetic_otel._cli.audit import FINDINGS
from noetic_otel._cli.comparing import compare_runs
from noetic_otel._cli.filters import Filters, takes_filters
from noetic_otel._cli.options import JsonOption, panel
from noetic_otel._cli.source import Source, reads_index
from noetic_otel._conventions.wording import many, some
from noetic_otel._index import Index
from noetic_otel._index.totals import KEYS, LABEL, totals
from noetic_otel.errors import UsageError

_ROWS = 20
_comparing = panel("Comparing")


@reads_index
@takes_filters
def stats(
    filters: Filters,
    source: Source,
    sides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[BEFORE] [AFTER]",
            help="With --compare: two versions, or two periods such as `2d..1d 1d..`; or one"
            " version or moment, against what came before it. Default: the two latest versions.",
        ),
    ] = None,
    by: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY",
            help="workflow (the default), step, model, version, service, run, session, resource,"
            " label, or one label's name. Repeatable.",
        ),
    ] = None,
    limit: Annotated[
        int | None,
        typer.Option(
            min=0,
            metavar="N",
            help=f"The first N; 0 for all. Default: {_ROWS}, or all with --json.",
        ),
    ] = None,
    compare: Annotated[bool, _comparing("--compare", "Say what got worse or better.")] = False,
    exit_code: Annotated[bool, _comparing("--exit-code", "Exit 1 if anything got worse.")] = False,
    json: JsonOption = False,
) -> None:
    """Add up cost, waste and failures across runs, or compare two versions or periods."""
    if not compare and (sides or exit_code):
        given = repr(sides[0]) if sides else "--exit-code"
        hint = "Add it, or group with --by, as in `stats --by step`."
        raise UsageError("NOT_COMPARING", f"{given} needs --compare.", hint)
    if compare and by:
        hint = "Leave it out: a comparison covers every workflow, step and model."
        raise UsageError("BY_IN_COMPARISON", "--by does not go with --compare.", hint)
    limit = (0 if json else _ROWS) if limit is None else min(limit, 2**31)
    index = source.index()
    chosen = filters.condition(source, index)
    if compare:
        worse = compare_runs(index, chosen, sides or (), limit, json=json)
        raise typer.Exit(FINDINGS if worse and exit_code else 0)
    keys = parse_keys(index, by or ["workflow"])
    period = filters.period(source)
    rows = totals(index, keys, *chosen, period, limit=limit + bool(limit))
    if json:
        terminal.say_json(rows[: limit or None])
        return
    [whole] = totals(index, (), *chosen, period)
    if not whole["runs"]:
        filtered = filters != Filters() or source.since
        terminal.say("No run matches." if filtered else "There are no runs yet.")
        return
    if rows:
        _print(keys, rows[: limit or None])
    if limit and len(rows) > limit:
        terminal.say((f"These are the first {limit:,}. --limit 0 lists them all.", "dim"))
    _print_whole(whole)


def parse_keys(index: Index, given: Sequence[str]) -> list[str]:
    keys = []
    for word in (word.strip() for text in given for word in text.split(",")):
        if (key := word.lower().removesuffix("s")) not in KEYS:
            name = word.removeprefix(LABEL).removeprefix("label=")
            known = [it for (it,) in index.query("SELECT DISTINCT name FROM labels").rows]
            if name not in known:
                labels = f"The labels are: {some(sorted(known), 10)}." if known else ""
                raise UsageError(
                    "BAD_KEY",
                    f"--by got {word!r}, and no run has such a label.",
                    f"Use one of: {', '.join(KEYS)}. {labels}",
                )
            key = LABEL + name
        keys.append(key)
    return list(dict.fromkeys(keys))


def _print(keys: list[str], rows: list[dict[str, Any]]) -> None:
    table: list[tuple[str, list[terminal.Piece]]] = [
        (
            key.removeprefix(LABEL).upper(),
            [("(none)", "dim") if row[key] is None else (row[key], "bold") for row in rows],
        )
        for key in keys
    ]
    figures = {
        ">RUNS": ["" if "run" in keys else _count(row["runs"]) for row in rows],
        ">CALLS": [_count(row["calls"]) * bool({"step", "model"} & {*keys}) for row in rows],
        ">FAILED": [_count(row["failed"]) for row in rows],
        ">RETRIES": [_count(row["retries"]) for row in rows],
        ">TIME": [_time(row["seconds"]) for row in rows],
        ">TOKENS": [_tokens(row) for row in rows],
        ">COST": [_cost(row) for row in rows],
        ">WASTED": [_wasted(row) for row in rows],
        ">WASTED TIME": [_time(row["wasted_seconds"]) for row in rows],
        ">IN FAILED RUNS": [words.money(row["in_failed_runs_cost_usd"] or None) for row in rows],
    }
    for title, cells in figures.items():
        if any(cells):
            table.append((title, [(cell, "red" if "WASTED" in title else "") for cell in cells]))
    titles, columns = zip(*table, strict=True)
    terminal.say_table(list(titles), zip(*columns, strict=True))


def _print_whole(row: dict[str, Any]) -> None:
    facts = [many(row["runs"], "run"), f"{row['failed']:,} failed"]
    facts += filter(None, [_cost(row) or (_tokens(row) and f"{_tokens(row)} tokens")])
    kinds = (
        (row["spent_twice_cost_usd"], "spent twice"),
        (row["lost_cost_usd"], "lost to failed tries"),
    )
    both = all(usd for usd, _ in kinds)
    how = ", ".join(f"{words.money(usd) if both else 'all'} {kind}" for usd, kind in kinds if usd)
    facts += [f"{_wasted(row)} wasted" + f" ({how})" * bool(how)] if _wasted(row) else []
    terminal.say()
    terminal.say(("In all: ", "dim"), ", ".join(facts), ".")
    if unknown := row["unpriced_calls"] + row["unmetered_calls"]:
        terminal.say(
            (f"The cost leaves out {many(unknown, 'call')} with no price or usage.", "dim")
        )


def _count(number: int | None) -> str:
    return f"{number:,}" if number else ""


def _time(seconds: float | None) -> str:
    return words.duration(seconds) if seconds else ""


def _tokens(row: dict[str, Any]) -> str:
    figure = _count((row["input_tokens"] or 0) + (row["output_tokens"] or 0))
    return figure and "≥" * bool(row["unmetered_calls"]) + figure


def _cost(row: dict[str, Any]) -> str:
    figure = words.money(row["cost_usd"])
    return figure and "≥" * bool(row["unpriced_calls"] or row["unmetered_calls"]) + figure


def _wasted(row: dict[str, Any]) -> str:
    tokens = many(row["wasted_tokens"], "token") if row["wasted_tokens"] else ""
    return words.money(row["wasted_cost_usd"] or None) or tokens
