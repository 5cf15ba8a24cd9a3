"""``show``."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Any

import typer
from msgspec.structs import asdict, replace

from noetic_otel._cli import particulars, terminal, words
from noetic_otel._cli.declared import declared_lines
from noetic_otel._cli.options import JsonOption, RunArgument
from noetic_otel._cli.outline import Outline
from noetic_otel._cli.source import Source, reads_runs
from noetic_otel._cli.step_logs import print_logs
from noetic_otel._cli.waits import awaited, deadline
from noetic_otel._conventions.wording import many
from noetic_otel._rebuild import Audit, Node, Run, audit_run, declared_workflows, failure_of
from noetic_otel._rebuild.ledger import require_attempt
from noetic_otel._stored_values import StoredValues


@reads_runs
def show(
    source: Source,
    run_id: RunArgument = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Show every span, with nothing folded or cut.")
    ] = False,
    values: Annotated[
        bool,
        typer.Option(
            "--values",
            help="Add steps' inputs and outputs from the store; with --json, exception text too.",
        ),
    ] = False,
    attempt: Annotated[int | None, typer.Option(metavar="N", help="Only this attempt.")] = None,
    depth: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Draw only N levels of the tree.")
    ] = None,
    logs: Annotated[
        bool, typer.Option("--logs", help="Print its log records in place of the tree.")
    ] = False,
    step: Annotated[
        str | None, typer.Option(metavar="PATH", help="Only the logs of this step, by path or id.")
    ] = None,
    logs_from: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="A file or folder of OTLP logs, for a run in a store."),
    ] = None,
    json: JsonOption = False,
) -> None:
    """Draw a run as a tree: attempts, replays, failures, warnings and drops."""
    logs = bool(logs or step or logs_from)
    if source.origins:
        source.origins, logs_from = [*source.origins, *(logs_from or ())], None
    run = source.run(run_id, private=True)
    stored = None if source.origins else StoredValues(source.open_store(), run)
    if attempt is not None:
        require_attempt(run, attempt)
    if logs:
        source.add_logs(run, logs_from or ())
        print_logs(run, step, attempt, json=json)
    elif json:
        # JSON gets piped and logged, so it holds what an export would unless more is asked for.
        terminal.say_json(_as_json(run, audit_run(run), attempt, stored if values else None))
    else:
        print_run(run, stored, fold=not everything, attempt=attempt, depth=depth)
        if run.status == "scheduled" and (row := source.open_store().get_run(run.run_id)):
            terminal.say(f"It waits for {awaited('start', None)} {deadline(row.wake_at)}.")
        if stored is not None and (values or everything):
            terminal.say_lines([(), *particulars.step_value_lines(run, stored, attempt)])


def print_run(
    run: Run,
    values: StoredValues | None = None,
    *,
    fold: bool = True,
    attempt: int | None = None,
    depth: int | None = None,
) -> None:
    audit = audit_run(run)
    outline = Outline(run, audit, fold=fold, depth=depth)
    declared = (line for w in declared_workflows(run) for line in declared_lines(w, fold=fold))
    lines = [headline(run)]
    if values is not None:
        lines += particulars.value_lines(values.of_run, "", fold=fold)
    lines += [*outline.lines(attempt), *declared]
    lines += particulars.failure_lines(run, values, attempt, fold=fold)
    if values is not None and attempt in (None, run.through_attempt):
        lines += particulars.stopped_lines(run, values, fold=fold)
    lines += [(), *_footer(run, audit)]
    if outline.hid_spans and fold:
        lines.append([("Repeats are folded; --all shows every span.", "dim")])
    terminal.say_lines(lines)


def headline(run: Run) -> terminal.Line:
    if not run.nodes and not run.gaps:
        return (run.run_id, "bold"), f"  {run.name}  ", words.status(run.status), "  no attempt yet"
    facts = [many(len(run.nodes), "span")]
    if run.attempts:
        facts.insert(0, many(run.through_attempt, "attempt"))
    trace = {True: "trace complete", False: "trace incomplete", None: "completeness unknown"}
    return [
        (run.run_id, "bold"),
        f"  {terminal.safe(run.name, 80)}  ",
        words.status(run.status),
        f"  {', '.join(facts)}",
        " so far" if run.live else (f", {trace[run.complete]}", "" if run.complete else "yellow"),
    ]


def _footer(run: Run, audit: Audit) -> Iterator[terminal.Line]:
    yield from words.spending_lines(audit, run.unpriced_calls)
    yield from words.gap_lines(run.gaps, run.live)
    for anomaly in run.anomalies:
        if anomaly.kind != "orphan" or not run.attempts:
            yield ("note: ", "yellow"), anomaly.message
    if audit.findings:
        yield [
            (many(len(audit.findings), "finding"), "red"),
            ": `noetic-otel audit` explains.",
        ]


def _as_json(
    run: Run, audit: Audit, attempt: int | None, values: StoredValues | None
) -> dict[str, Any]:
    known = {True: "complete", False: "incomplete", None: "unknown"}
    return {
        "run_id": run.run_id,
        "name": run.name,
        "status": run.status,
        "complete": run.complete,
        "completeness": "running" if run.live else known[run.complete],
        "through_attempt": run.through_attempt,
        "session_id": run.session_id,
        "usage": run.usage,
        "lower_bound": run.lower_bound,
        "model_calls": len(run.calls),
        "spent": audit.spent,
        "saved": audit.saved,
        "spent_twice": audit.spent_twice,
        "restarted": audit.restarted,
        "attempts": run.attempts,
        "gaps": run.gaps,
        "anomalies": run.anomalies,
        "workflows": declared_workflows(run),
        "spans": [
            span_as_json(node, values) for node in run.nodes if attempt in (None, node.attempt)
        ],
    }


def span_as_json(node: Node, values: StoredValues | None) -> dict[str, Any]:
    span = node.span
    failure = failure_of(span if values else replace(span, private=None))
    return {
        "span_id": span.span_id,
        "parent_id": span.parent_id,
        "trace_id": span.trace_id,
        "name": span.name,
        "attempt": node.attempt or None,
        "outcome": node.outcome,
        "ran": node.ran if node.kind else None,
        "failure": failure,
        **(asdict(values.of(node)) if values else {}),
        "path": node.path or None,
        "depth": node.depth,
        "start_ns": span.start_ns,
        "end_ns": span.end_ns or None,
        "usage": node.usage,
        "attributes": span.attributes,
        "events": [
            {"name": event.name, "time_ns": event.time_ns, "attributes": event.attributes}
            for event in span.events
        ],
    }
