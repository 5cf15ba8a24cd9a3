"""``effects``."""

from __future__ import annotations

import csv
import io
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Annotated

import typer

from noetic_otel._cli import terminal
from noetic_otel._cli.filters import RunsArgument
from noetic_otel._cli.options import JsonOption, parse_time
from noetic_otel._cli.source import Source, reads_runs
from noetic_otel._cli.terminal import Line
from noetic_otel._conventions.wording import many, some, tally
from noetic_otel._rebuild.effects import Answer, Effect, effects_of
from noetic_otel._stored_values import StoredValues
from noetic_otel.errors import UsageError

INCOMPLETE = 3
_SHOWN = 200
_STYLES = {"completed": "green", "in_doubt": "bold red", "failed": "red", "waiting": "yellow"}
_APPROVAL = "approval", "approval_by", "approval_at", "approval_reason"
_COLUMNS = [name for name in Effect.__struct_fields__ if name != "answers"]


@reads_runs
def effects(
    source: Source,
    run_ids: RunsArgument = None,
    until: Annotated[
        str | None, typer.Option(metavar="WHEN", help="The end of the period that --since begins.")
    ] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, for a spreadsheet.")] = False,
    as_json: JsonOption = False,
) -> None:
    """List side effects: what was asked, who approved it, how often it began, and how it ended.

    From a store the list holds content: arguments, results, reasons and idempotency keys.

    Exit status: 0, or 3 if a trace is incomplete and so may lack some.
    """
    if as_csv and as_json:
        raise UsageError("INVALID_ARGUMENTS", "Both --csv and --json were given.", "Give one.")
    period = source.since or 0.0, math.inf if until is None else parse_time(until, "--until")
    partial: list[str] = []
    found = (each for each in _read(source, run_ids or [], partial) if _is_within(each, *period))
    if as_json:
        terminal.say_json_list(found)
    elif as_csv:
        _write_csv(found)
    else:
        terminal.say_lines(_lines(found))
    if partial:
        terminal.warn(
            f"These traces are not whole, so side effects may be missing: {some(partial)}."
        )
    raise typer.Exit(INCOMPLETE if partial else 0)


def _read(source: Source, run_ids: list[str], partial: list[str]) -> Iterator[Effect]:
    source.rereads = True
    for run in map(source.run, dict.fromkeys(run_ids)) if run_ids else source.runs():
        if run.gaps and not run.live:
            partial.append(run.run_id)
        listed = list(effects_of(run))
        if listed and not source.origins:
            StoredValues(source.open_store(), run).add_to(listed)
        yield from listed


def _is_within(effect: Effect, since: float, until: float) -> bool:
    """Whether anything happened to it in the period."""
    moments = effect.asked_at, effect.ended_at, *(answer.at for answer in effect.answers)
    return any(since <= each.timestamp() <= until for each in moments if each)


def _lines(found: Iterable[Effect]) -> Iterator[Line]:
    endings: Counter[str] = Counter()
    for effect in found:
        endings[effect.ended] += 1
        times = {0: "never began", 1: "began once"}.get(effect.began, f"began {effect.began} times")
        yield (
            (f"{_time(effect.asked_at)}  ", "dim"),
            f"{effect.run_id}  ",
            (f"{effect.path}  ", "bold"),
            (effect.ended, _STYLES.get(effect.ended, "")),
            f" ({effect.error_type})" if effect.error_type else "",
            (f", {times}", "bold red" if effect.began > 1 else ""),
        )
        details = [("arguments", effect.arguments)]
        details += [(answer.kind, _said(answer)) for answer in effect.answers]
        details += [("result", effect.result), ("key", effect.idempotency_key)]
        for label, value in details:
            if value is not None:
                yield (f"  {label:11}", "dim"), terminal.safe(value, _SHOWN)
    if endings:
        yield ()
        yield [f"{many(endings.total(), 'side effect')}: {tally(endings)}."]
    else:
        yield ["There is no side effect to list."]


def _said(answer: Answer) -> str:
    if answer.answer is None:
        return f"no answer yet to {answer.request_id}"
    reason = f": {answer.reason}" if answer.reason else ""
    return f"{answer.answer} by {answer.by} at {_time(answer.at)}{reason}"


def _time(at: datetime | None) -> str:
    return at.strftime("%Y-%m-%dT%H:%M:%SZ") if at else ""


def _write_csv(found: Iterable[Effect]) -> None:
    _write_row([*_COLUMNS, *_APPROVAL, "other_answers"])
    for effect in found:
        approval = next((a for a in reversed(effect.answers) if a.kind == "approval"), None)
        said = approval or Answer("", "")
        others = "; ".join(_said(answer) for answer in effect.answers if answer is not approval)
        cells = [getattr(effect, name) for name in _COLUMNS]
        _write_row([*cells, said.answer, said.by, said.at, said.reason, others])


def _write_row(cells: Iterable[object]) -> None:
    line = io.StringIO()
    csv.writer(line, quoting=csv.QUOTE_ALL, lineterminator="\n").writerow(map(_cell, cells))
    terminal.write(line.getvalue())


def _cell(value: object) -> str:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first."""
    if value is None or isinstance(value, datetime):
        return _time(value)
    text = terminal.safe(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
