"""``rehearse``."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated

import typer

from noetic_otel._cli import terminal, words
from noetic_otel._cli.options import JsonOption
from noetic_otel._cli.source import Source, reads_runs
from noetic_otel._cli.steps import DocumentOptions, load_roots, takes_document_options
from noetic_otel._cli.terminal import Line
from noetic_otel._conventions.wording import many, some, tally
from noetic_otel._rebuild.cost import FREE, Cost
from noetic_otel._rehearsal.report import Rehearsal, RehearsedStep, explain
from noetic_otel.errors import UsageError

if TYPE_CHECKING:
    from noetic_otel._rehearsal.child import Done

_STYLES = {"replays": "green", "unknown": "yellow"}
_ORDER = ("refused", "pauses", "repeats", "unknown")
_NAMED_RUNS = 5
_LISTED_STEPS = 30
_MARGIN = 9
_STALE = (
    "Its recorded value is served although it came from other code. In a resumed run, `audit`"
    " and `check` report that as stale_code."
)


@reads_runs
@takes_document_options
def rehearse(
    document: DocumentOptions,
    source: Source,
    targets: Annotated[
        list[str],
        typer.Option(
            "--step",
            metavar="MODULE:FUNCTION",
            help="Today's root step; or a module or a document, as for `worker`. Repeatable.",
        ),
    ],
    run_ids: Annotated[
        list[str] | None,
        typer.Argument(metavar="[RUN]...", help="The default is every unfinished run."),
    ] = None,
    workflow: Annotated[
        str | None, typer.Option(metavar="NAME", help="Take only the runs of this root step.")
    ] = None,
    save: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Save the run as a test's fixture. It holds content."),
    ] = None,
    patience: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long the code may call no step.")
    ] = 30.0,
    as_json: JsonOption = False,
) -> None:
    """Say what would happen to recorded runs if today's code resumed them.

    No side effect, model call or other new work runs, and nothing is stored or exported. The code
    between steps does run, with no network, and its file writes still happen.

    Exit status: 0 every run replays, 1 otherwise.
    """
    from noetic_otel._rehearsal.child import Setup
    from noetic_otel._rehearsal.rehearse import rehearsals
    from noetic_otel._restoring.restore import Reading

    named = run_ids or []
    if save is not None and len(named) != 1:
        raise UsageError("INVALID_ARGUMENTS", "A fixture holds one run.", "Name that run.")
    setup = Setup(functools.partial(load_roots, targets, document), patience, save is not None)
    trace = None
    if source.origins:
        trace = Reading(source.read(named[0] if len(named) == 1 else None), source.losses)
    summary = _Summary()
    with terminal.progress("Rehearsing") as advance:
        done = rehearsals(named, setup, source.store, trace, workflow, advance)
        reports = (summary.add(_saved(each, save)) for each in done)
        if as_json:
            terminal.say_json_list(reports)
        elif len(named) == 1:
            _print_steps(next(reports))
        for _ in reports:
            pass
    if not as_json:
        terminal.say_lines(summary.lines())
    if save is not None and summary.verdicts["replays"]:
        terminal.warn(f"Saved {save}. It holds content: the run's arguments, results and prompts.")
    elif save is not None:
        terminal.warn("No fixture was saved, since the run does not replay under this code.")
    raise typer.Exit(int(bool(summary.groups)))


def _saved(done: Done, path: str | None) -> Rehearsal:
    from noetic_otel._rehearsal.fixtures import save_fixture

    if path is not None and done.copy is not None and done.report.verdict == "replays":
        save_fixture(done.copy, path)
    return done.report


def _print_steps(report: Rehearsal) -> None:
    steps = report.steps
    if len(steps) > _LISTED_STEPS:
        steps = tuple(s for s in steps if s.fate not in ("replayed", "entered") or _is_stale(s))
    rows: list[Line] = [
        [step.path, step.fate, step.cause or "", "" if step.cost == FREE else words.cost(step.cost)]
        for step in steps[:_LISTED_STEPS]
    ]
    if rows:
        terminal.say_table(["STEP", "FATE", "CAUSE", "COST"], rows)
    if unlisted := len(report.steps) - len(rows):
        terminal.say((f"… and {many(unlisted, 'more step')}; --json lists them all.", "dim"))
    if report.steps:
        terminal.say()


def _is_stale(step: RehearsedStep) -> bool:
    return step.cause == "source_changed"


@dataclass
class _Group:
    """The runs with one verdict, for one cause, at one step."""

    first: Rehearsal
    run_ids: list[str] = field(default_factory=list)
    cost: Cost = FREE
    at_risk: Cost = FREE


class _Summary:
    def __init__(self) -> None:
        self.verdicts: Counter[str] = Counter()
        self.groups: dict[tuple[str, str, str], _Group] = {}
        self.stale: dict[str, list[str]] = {}
        """By step id, the runs that would be served a value from other code."""

    def add(self, report: Rehearsal) -> Rehearsal:
        self.verdicts[report.verdict] += 1
        for step_id in dict.fromkeys(step.step_id for step in report.steps if _is_stale(step)):
            self.stale.setdefault(step_id, []).append(report.run_id)
        if report.verdict != "replays":
            step_id = next((s.step_id for s in report.steps if s.path == report.path), "")
            key = report.verdict, report.cause or "", step_id
            group = self.groups.setdefault(key, _Group(report))
            group.run_ids.append(report.run_id)
            group.cost += report.cost
            group.at_risk += report.at_risk
        return report

    def lines(self) -> Iterator[Line]:
        def rank(item: tuple[tuple[str, str, str], _Group]) -> tuple[int, float, int]:
            (verdict, _, _), group = item
            return _ORDER.index(verdict), -(group.cost.cost_usd or 0), -len(group.run_ids)

        for (verdict, cause, step_id), group in sorted(self.groups.items(), key=rank):
            where = f" at {step_id}" if step_id else ""
            runs = many(len(group.run_ids), "run")
            yield (verdict, f"bold {_STYLES.get(verdict, 'red')}"), f": {runs} ({cause}{where})"
            reason, *values = explain(group.first)
            # The other runs have paths and values of their own.
            whose = f"In {group.first.run_id}: " if len(group.run_ids) > 1 else ""
            yield from words.labelled("why", [whose + reason, *values], _MARGIN)
            yield from words.labelled("cost", _priced(group.cost), _MARGIN)
            yield from words.labelled("at risk", _priced(group.at_risk), _MARGIN)
            yield from words.labelled("runs", [some(group.run_ids, _NAMED_RUNS)], _MARGIN)
            yield ()
        for step_id, run_ids in self.stale.items():
            runs = many(len(run_ids), "run")
            yield ("stale", "bold yellow"), f": {runs} (source_changed at {step_id})"
            yield from words.labelled("why", [_STALE], _MARGIN)
            yield from words.labelled("runs", [some(run_ids, _NAMED_RUNS)], _MARGIN)
            yield ()
        if not (count := self.verdicts.total()):
            yield ["There is no unfinished run to rehearse."]
            return
        paid = words.spend(sum((group.cost for group in self.groups.values()), FREE))
        again = f" Paid again or thrown away: {paid}." if paid else ""
        yield [f"{many(count, 'run')} rehearsed: {tally(self.verdicts)}.{again}"]


def _priced(cost: Cost) -> list[str]:
    return [] if cost == FREE else [words.cost(cost)]
