"""Figures as people read them."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from noetic_otel._cli.terminal import Line
from noetic_otel._conventions.wording import many
from noetic_otel._units import duration as duration
from noetic_otel._units import money as money

if TYPE_CHECKING:
    from noetic_otel._rebuild import Audit, Cost, Gap, Usage

_STYLES = {
    "completed": "green",
    "replayed": "cyan",
    "running": "blue",
    "paused": "yellow",
    "waiting": "blue",
    "scheduled": "blue",
    "failed": "red",
    "interrupted": "red",
    "parked": "red",
}
_GAPS_SHOWN = 8


def status(word: str) -> tuple[str, str]:
    return word, _STYLES.get(word, "dim")


def tokens(spent: Cost | Usage) -> str:
    figures = (spent.input_tokens, "in"), (spent.output_tokens, "out")
    known = [f"{number:,} {way}" for number, way in figures if number is not None]
    return f"{' + '.join(known)} tokens" if known else ""


def spend(spent: Cost | Usage) -> str:
    return ", ".join(filter(None, (tokens(spent), money(spent.cost_usd))))


def cost(spent: Cost, lower_bound: bool = False) -> str:
    paid = spend(spent)
    if lower_bound:
        paid = f"at least {paid}" if paid else "tokens unknown"
    return ", ".join(filter(None, (duration(spent.seconds), paid)))


def labelled(label: str, paragraphs: Iterable[str], width: int = 7) -> Iterator[Line]:
    """Wrapped text, with the label in a margin of that width."""
    wrapped = (textwrap.wrap(each, 97 - width, break_on_hyphens=False) for each in paragraphs)
    for number, line in enumerate(line for lines in wrapped for line in lines):
        yield (f"  {'' if number else label:{width}}", "dim"), line


def gap_lines(gaps: Sequence[Gap], live: bool = False) -> Iterator[Line]:
    if live:
        yield from ((("note: ", "dim"), gap.message) for gap in gaps if gap.kind == "unfinished")
        return
    for gap in gaps[:_GAPS_SHOWN]:
        yield ("gap: ", "bold yellow"), gap.message
    if len(gaps) > _GAPS_SHOWN:
        yield ("gap: ", "bold yellow"), f"{len(gaps) - _GAPS_SHOWN:,} more; --json lists them all."


def spending_lines(audit: Audit, unpriced: int) -> Iterator[Line]:
    partly = unpriced and audit.spent.cost_usd is not None
    caveat = f" ({many(unpriced, 'call')} with no price)" if partly else ""
    if audit.attempts and audit.attempts[-1].outcome == "running":
        # The tree above measures open steps up to now, which may be far longer.
        caveat += ", up to its latest span"
    yield ("spent            ", "dim"), cost(audit.spent, audit.lower_bound), caveat
    replayed = any(attempt.replayed for attempt in audit.attempts)
    if len(audit.attempts) > 1 or replayed:
        repeated = any(finding.kind == "rerun" for finding in audit.findings)
        yield ("saved by replay  ", "dim"), cost(audit.saved) if replayed else "nothing"
        yield (
            ("spent twice      ", "dim"),
            (cost(audit.spent_twice), "red") if repeated else "nothing",
        )
    if spend(audit.restarted):
        yield ("lost to restarts ", "dim"), cost(audit.restarted)
