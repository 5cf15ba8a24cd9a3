"""``diff``."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Annotated

import typer

from noetic_otel._cli import terminal, words
from noetic_otel._cli.options import JsonOption
from noetic_otel._cli.source import Source, reads_runs
from noetic_otel._conventions.wording import many, tally
from noetic_otel._rebuild import Cost, Diff, Run, diff_runs
from noetic_otel._rebuild.cost import FREE
from noetic_otel._rebuild.diffs import StepDiff
from noetic_otel.errors import UsageError

_LISTED = 25
_REPLAYS = "Steps include the original cost of replayed work. The headings count what was spent."
_MEANINGS = {
    "only_a": "only A has it",
    "only_b": "only B has it",
    "definition": "its version, kind or settings differ",
    "input": "it was called with another input",
    "outcome": "it ended in another way",
    "verdict": "the loop's verdict differs",
    "output": "it gave another output, though nothing before it differs",
}


@reads_runs
def diff(
    source: Source,
    a: Annotated[str, typer.Argument(metavar="A", help="`RUN`, or `RUN@N` for its attempt N.")],
    b: Annotated[
        str, typer.Argument(metavar="B", help="As for A. `@N` alone is an attempt of A's run.")
    ],
    everything: Annotated[bool, typer.Option("--all", help="List every difference.")] = False,
    exit_code: Annotated[bool, typer.Option("--exit-code", help="Exit 1 if they diverge.")] = False,
    json: JsonOption = False,
) -> None:
    """Align two runs or attempts by step, and show where they diverge."""
    found = diff_of(source, a, b)
    if json:
        terminal.say_json(found)
    else:
        _print(found, everything)
    raise typer.Exit(int(exit_code and found.first_divergence is not None))


def diff_of(source: Source, a: str, b: str) -> Diff:
    source.rereads = True
    run_a, attempt_a = _find(source, a, None)
    run_b, attempt_b = _find(source, b, run_a)
    return diff_runs(run_a, run_b, attempt_a=attempt_a, attempt_b=attempt_b)


def _find(source: Source, given: str, other: Run | None) -> tuple[Run, int | None]:
    match = re.fullmatch(r"(.*)@(\d{1,9})", given, re.DOTALL)
    if match is None:
        return source.run(given), None
    if other and match[1] in ("", other.run_id):
        return other, int(match[2])
    try:
        return source.run(match[1] or None), int(match[2])
    except UsageError as error:
        if error.code not in ("UNKNOWN_RUN", "NO_MATCH"):
            raise
        # A run id may itself end in @ and a number.
        return source.run(given), None


def _print(found: Diff, everything: bool) -> None:
    for letter, side in (("A", found.a), ("B", found.b)):
        lacks = (
            "it may yet call more steps" if side.live else "trace incomplete: steps may be missing"
        )
        unpriced = side.unpriced_calls if side.cost.cost_usd is not None else 0
        terminal.say(
            (f"{letter}  {side.run_id}", "bold"),
            f" attempt {side.attempt}  " if side.attempt else "  ",
            words.status(side.status),
            f"  {words.cost(side.cost, side.lower_bound)}",
            f" ({many(unpriced, 'call')} with no price)" * bool(unpriced),
            (f"  {lacks}" * (side.complete is False), "yellow"),
        )
        steps = (step.a if letter == "A" else step.b for step in found.steps)
        if twice := sum(step.spent_twice for step in steps if step):
            terminal.say((f"   {many(twice, 'finished step')} ran again; `audit` says why.", "red"))
    terminal.say()
    if not found.values_compared:
        note = "The runs are from different stores, so values cannot be compared."
        terminal.say((note, "yellow"))
    if first := found.first_divergence:
        terminal.say(
            ("first divergence: ", "bold red"), first.path, f": {_MEANINGS[first.change]}."
        )
    else:
        terminal.say(("no divergence", "bold green"), f" in {many(len(found.steps), 'step')}.")
        if not found.results_compared:
            terminal.say(("No results were compared, so they may differ.", "yellow"))
        elif uncompared := len(found.steps) - found.results_compared:
            terminal.say(f"{many(uncompared, 'step')} had no results to compare.")

    if changed := list(changed_steps(found)):
        counts = tally(Counter(_word(change) for step in changed for change in step.changes))
        terminal.say_lines([(), [f"Differences: {counts}."]])
        listed = changed if everything else changed[:_LISTED]
        rows = [[_path(step), ", ".join(_change(step, c) for c in step.changes)] for step in listed]
        terminal.say_table(["STEP", "DIFFERS IN"], rows)
        if len(listed) < len(changed):
            terminal.say((f"… {len(changed) - len(listed):,} more; --all lists them.", "dim"))
    _print_costs(found)


def changed_steps(found: Diff) -> Iterator[StepDiff]:
    """A step that only one side has stands for all that is under it."""
    alone_at = None
    for step in found.steps:
        if alone_at is None or step.depth <= alone_at:
            alone_at = None if step.a and step.b else step.depth
            if step.changes:
                yield step


def _word(change: str) -> str:
    return {"only_a": "only in A", "only_b": "only in B"}.get(change, change)


def _path(step: StepDiff) -> str:
    return next(side.path for side in (step.a, step.b) if side)


def _change(step: StepDiff, change: str) -> str:
    if step.a and step.b and change in ("outcome", "verdict"):
        before, after = (terminal.safe(getattr(side, change), 50) for side in (step.a, step.b))
        return f"{change} ({before} → {after})"
    return _word(change)


def _print_costs(found: Diff) -> None:
    """The steps whose totals moved most, each with everything under it."""
    totals: defaultdict[str, list[Cost]] = defaultdict(lambda: [FREE, FREE])
    for step in found.steps:
        for at, side in enumerate((step.a, step.b)):
            totals[step.name][at] += side.cost if side else FREE

    def shift(name: str) -> tuple[float, int, float]:
        x, y = totals[name]
        tokens = [(cost.input_tokens or 0) + (cost.output_tokens or 0) for cost in (x, y)]
        money = abs((x.cost_usd or 0) - (y.cost_usd or 0))
        return money, abs(tokens[0] - tokens[1]), abs(x.seconds - y.seconds)

    moved = [name for name in totals if shift(name) > (0, 0, 0.005)]
    if moved := sorted(moved, key=shift, reverse=True)[:8]:
        rows = [
            [terminal.safe(name, 60), *("-" if c is FREE else words.cost(c) for c in totals[name])]
            for name in moved
        ]
        terminal.say_lines([(), ["Time and cost moved most in:"]])
        terminal.say_table(["STEP", "A", "B"], rows)
        if any(it and it.outcome == "replayed" for step in found.steps for it in (step.a, step.b)):
            terminal.say((_REPLAYS, "dim"))
