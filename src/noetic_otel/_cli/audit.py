"""``audit``."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Annotated

import typer

from noetic_otel._cli import terminal, words
from noetic_otel._cli.options import JsonOption, RunArgument
from noetic_otel._cli.show import headline
from noetic_otel._cli.source import Source, reads_runs
from noetic_otel._cli.terminal import Line
from noetic_otel._conventions.wording import many, some, tally
from noetic_otel._rebuild import Audit, Finding, Run, audit_run
from noetic_otel._rebuild.cost import FREE, total

FINDINGS, INCOMPLETE = 1, 3
_LISTED = 5
_CHECKED = (
    "The trace is whole. No finished step ran again, gave another value, was discarded or came from"
    " other code. No side effect is orphaned."
)
_NOT_CHECKED = (
    "Whether the results are right, what code outside steps did, and whether a side effect was"
    " answered rightly or took effect. `noetic-otel effects` lists those."
)
_TITLES = {
    "rerun": ("finished step ran again", "finished steps ran again"),
    "discarded": ("finished step was discarded", "finished steps were discarded"),
    "orphaned_effect": ("side effect is orphaned", "side effects are orphaned"),
    "stale_code": ("value came from other code", "values came from other code"),
    "value_changed": ("step gave another value", "steps gave other values"),
}


@reads_runs
def audit(
    source: Source,
    run_id: RunArgument = None,
    everything: Annotated[bool, typer.Option("--all", help="List every finding.")] = False,
    json: JsonOption = False,
) -> None:
    """Say what ran again, why, what it cost, and what would have prevented it.

    Exit status: 0 clean, 1 findings, 3 the trace is incomplete or the run is still going.
    """
    run = source.run(run_id)
    report = audit_run(run)
    if json:
        terminal.say_json(report)
    else:
        print_audit(run, report, everything=everything)
    raise typer.Exit({"clean": 0, "findings": FINDINGS, "incomplete": INCOMPLETE}[report.verdict])


def print_audit(run: Run, report: Audit, *, everything: bool = False) -> None:
    terminal.say_lines([headline(run), ()])
    if report.attempts:
        rows: list[Line] = [
            [
                str(attempt.number),
                words.status(attempt.outcome),
                f"{attempt.executed:,}",
                f"{attempt.replayed:,}",
                words.duration(max(0, attempt.end_ns - attempt.start_ns) / 1e9),
            ]
            for attempt in report.attempts
        ]
        if len(rows) > 4 * _LISTED and not everything:
            rows[_LISTED:-_LISTED] = [
                ["…", (f"{len(rows) - 2 * _LISTED:,} more", "dim"), "", "", ""]
            ]
        terminal.say_table(["ATTEMPT", "OUTCOME", ">RAN", ">REPLAYED", ">TIME"], rows)
        terminal.say()
    groups: defaultdict[tuple[str, str], list[Finding]] = defaultdict(list)
    for finding in report.findings:
        groups[finding.kind, finding.cause].append(finding)
    lines = [line for group in groups.values() for line in _group(group, everything)]
    lines += _restarts(report)
    lines += [
        *words.spending_lines(report, run.unpriced_calls),
        (),
        *words.gap_lines(() if run.live else run.gaps),
    ]
    lines.append(_verdict(run, report))
    if report.verdict == "clean":
        lines += [
            *words.labelled("checked", [_CHECKED], 13),
            *words.labelled("not checked", [_NOT_CHECKED], 13),
        ]
    terminal.say_lines(lines)


def _group(findings: list[Finding], everything: bool) -> Iterator[Line]:
    first, spent = findings[0], total(finding.cost for finding in findings)
    yield [(many(len(findings), *_TITLES[first.kind]), "bold red"), f" ({first.cause})"]
    yield from words.labelled("why", [first.why])
    if spent != FREE:
        yield from words.labelled("cost", [words.cost(spent)])
    yield from words.labelled("fix", [first.remedy])
    listed = findings
    if len(findings) > _LISTED + 1 and not everything:
        costliest = sorted(findings, key=_price, reverse=True)
        listed = costliest[:_LISTED]
    for number, finding in enumerate(listed):
        price = "" if finding.cost == FREE else f", {words.cost(finding.cost)}"
        label = "" if number else "where"
        yield (f"  {label:7}", "dim"), finding.path, (f"  attempt {finding.attempt}{price}", "dim")
        for which, sequel in zip(("earlier", "new"), finding.sequels, strict=False):
            made = f", with the side effects {some(sequel.first_side_effects, 3)}"
            after = f"after the {which} value: {many(sequel.steps, 'step')}"
            yield [f"{'':11}{after}{made if sequel.side_effects else ', and no side effect'}"]
    if len(listed) < len(findings):
        yield [(f"{'':9}… and {len(findings) - len(listed):,} cheaper; --all lists them.", "dim")]
    yield ()


def _price(finding: Finding) -> tuple[float, int, float]:
    cost = finding.cost
    return cost.cost_usd or 0, (cost.input_tokens or 0) + (cost.output_tokens or 0), cost.seconds


def _restarts(report: Audit) -> Iterator[Line]:
    if report.restarts:
        causes = Counter(restart.cause for restart in report.restarts)
        steps = many(len(report.restarts), "step")
        yield [f"{steps} had to start over, which is no finding: {tally(causes)}."]
        yield ()


def _verdict(run: Run, report: Audit) -> Line:
    found = many(len(report.findings), "finding")
    if report.verdict == "clean":
        return ("clean", "bold green"), (
            f": no finished work was repeated or lost, through attempt {report.through_attempt}."
        )
    if report.verdict == "findings":
        return (found, "bold red"), f" through attempt {report.through_attempt}."
    if run.live:
        return ("running", "bold blue"), f": {found} so far."
    if not run.nodes and not run.gaps:
        reason = "the run has not started."
    elif not report.attempts and run.nodes:
        reason = "the trace has no noetic-otel attempts, so it cannot show what ran twice."
    else:
        reason = f"{found} in what is here, but the trace is not whole."
    return ("incomplete", "bold yellow"), f": {reason}"
