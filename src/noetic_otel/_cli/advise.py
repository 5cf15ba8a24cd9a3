"""``advise``."""

from __future__ import annotations

from collections.abc import Sequence

from noetic_otel._cli import terminal
from noetic_otel._cli.filters import Filters, RunsArgument, takes_filters
from noetic_otel._cli.options import JsonOption
from noetic_otel._cli.source import Source, reads_index
from noetic_otel._conventions.wording import many, some
from noetic_otel._index.facts import NEEDS
from noetic_otel._rebuild import Need
from noetic_otel._rebuild.advice import combine
from noetic_otel.errors import UsageError


@reads_index
@takes_filters
def advise(
    filters: Filters,
    source: Source,
    run_ids: RunsArgument = None,
    json: JsonOption = False,
) -> None:
    """Find the smallest retention caps that would have exposed no work."""
    advice = combine(filters.select(source, NEEDS, run_ids))
    if not advice.runs:
        raise UsageError(
            "NO_RUNS",
            "There is no run with a ledger to advise on.",
            "Check the source and filters.",
        )
    if json:
        terminal.say_json(advice)
        return
    runs = many(advice.runs, "run")
    caps = f"Retention(max_entries={advice.max_entries}, max_entry_bytes={advice.max_entry_bytes})"
    terminal.say_lines(
        [
            [f"The smallest caps that would have exposed no finished work, over {runs}:"],
            (),
            ["  ", (caps, "bold")],
            (),
            ["Leave room above them if later runs may be larger. With no caps, nothing is lost."],
        ]
    )
    if advice.over_cap:
        terminal.say((f"Had lower caps than they needed: {some(advice.over_cap)}.", "red"))
    if advice.incomplete:
        partial = some(advice.incomplete)
        terminal.say((f"Still running or missing spans, so may need more: {partial}.", "yellow"))
    if advice.unsafe:
        title = "Unsafe to evict, since equal code and input have given different outputs:"
        terminal.say_lines([(), [(title, "red")]])
        rows: list[terminal.Line] = [
            [f"{it.lost:,}", f"{it.differed:,} of {it.repeated:,}", it.step_id, (it.run_id, "dim")]
            for it in advice.unsafe
        ]
        terminal.say_table([">DROPPED", ">DIFFERED", "STEP", "RUN"], rows, indent="  ")
    _needs("The fullest ledger held these, with no recorded ancestor:", ">ENTRIES", advice.crowding)
    _needs("The largest entries:", ">BYTES", advice.largest)
    _needs(
        "No cap helps these, which were unserialisable (see @step(ignore=...)):",
        ">CALLS",
        advice.unserialisable,
    )


def _needs(title: str, unit: str, needs: Sequence[Need]) -> None:
    if needs:
        terminal.say_lines([(), [title]])
        rows: list[terminal.Line] = [
            [f"{need.amount:,}", need.step_id, (need.run_id, "dim")] for need in needs[:5]
        ]
        terminal.say_table([unit, "STEP", "RUN"], rows, indent="  ")
