"""A rebuilt run as rows. Each tuple has its table's columns in order (``schema.py``)."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

from noetic_otel._conventions import attrs, genai
from noetic_otel._conventions.span import Span
from noetic_otel._index import call_rows, content, facts, ledger_rows, schema
from noetic_otel._index.cells import (
    Row,
    Rows,
    RunRows,
    cost_cells,
    error_type,
    extent_cells,
    retries,
    service_cells,
    usage_cells,
)
from noetic_otel._rebuild import Run, Usage, audit_run, drops
from noetic_otel._rebuild.cost import NO_USAGE, total
from noetic_otel._rebuild.dialects import AGENT, first_text
from noetic_otel._rebuild.node import Node, count, flag, text
from noetic_otel._rebuild.stops import at_fault
from noetic_otel._rebuild.troubles import Trouble, find_troubles

_MOST_AGENTS = 50
_NO_COST: Row = (None, None, None, None)


def run_key(run: Run, ordinal: int = 0) -> str:
    """Keys sort by time, so the rows of one run lie in few of DuckDB's blocks.

    ``ordinal`` tells apart the runs of one id that begin in one trace and one second.
    """
    trace_id = run.nodes[0].span.trace_id if run.nodes else ""
    # An attempt's own span comes last, so its start marker is what a live run has to go by.
    start_ns = next((n.span.start_ns for n in run.nodes[:2] if n.seq == 1), run.start_ns)
    name = f"{ordinal} {trace_id} {run.run_id}".encode(errors="surrogatepass")
    seconds = min(max(0, start_ns) // 10**9, 2**32 - 1)
    return f"{seconds:08x}{hashlib.blake2b(name, digest_size=8).hexdigest()}"


def add_run(
    rows: Rows,
    key: str,
    run: Run,
    place: int,
    *,
    with_content: bool,
    starts_at: float | None = None,
) -> None:
    """``place`` orders the run in lists. Only its store knows when a scheduled run starts."""
    audit, troubles = audit_run(run), find_troubles(run)
    _add_rows(RunRows(rows, key, run, audit), troubles, with_content, starts_at)
    rows[schema.FACTS.name].append((key, place, *facts.encode(run, audit, troubles)))


def _add_rows(
    made: RunRows, troubles: list[Trouble], with_content: bool, starts_at: float | None
) -> None:
    run, rows = made.run, made.rows
    by_table = {
        schema.ATTEMPTS.name: list(_attempt_rows(made)),
        schema.STEPS.name: list(_step_rows(made)),
        schema.VERDICTS.name: list(call_rows.verdicts(made)),
        schema.FINDINGS.name: list(ledger_rows.findings(made)),
        schema.TROUBLES.name: [_trouble_row(made, it) for it in troubles],
        schema.LABELS.name: [(*made.of_run, *label) for label in run.labels.items()],
        schema.GAPS.name: [(*made.of_run, it.attempt, it.kind, it.message) for it in run.gaps],
        schema.CONTENT.name: list(_content_rows(made)) if with_content else [],
    }
    for name, found in by_table.items():
        rows[name] += found
    last = _latest_root(made)
    span = last.span if last else Span("", "", None, "", 0, 0)
    steps = [node for node in run.nodes if node.kind]
    rows[schema.RUNS.name].append(
        (
            *made.of_run,
            run.status,
            run.through_attempt,
            run.complete,
            run.start_ns,
            run.end_ns,
            run.seconds,
            *service_cells(span),
            run.session_id,
            text(span.attributes, attrs.RESOURCE_ID) or None,
            _agents(made),
            text(span.attributes, attrs.PARENT_RUN) or None,
            span.trace_id or None,
            error_type(span),
            *call_rows.waiting(made, call_rows.add_requests(made), starts_at),
            len(run.nodes),
            sum(attempt.executed for attempt in run.attempts),
            sum(attempt.replayed for attempt in run.attempts),
            sum(node.outcome == "failed" and node.ran for node in steps),
            sum(retries(node) for node in steps if node.span.events),
            *call_rows.add_model_calls(made),
            *call_rows.add_tool_calls(made),
            call_rows.add_channel_warnings(made),
            *ledger_rows.add_ledger(made),
            len(made.audit.findings),
            *usage_cells(run.usage),
            run.unpriced_calls,
            len(run.unmetered),
            run.lower_bound,
            *cost_cells(made.audit.saved),
            *cost_cells(made.audit.spent_twice),
            *cost_cells(total(made.lost.values())),
            *ledger_rows.add_exposures(made),
        )
    )


def _agents(made: RunRows) -> str | None:
    names: dict[str, None] = {}
    for node, role in zip(made.run.nodes, made.run.roles, strict=True):
        if name := first_text(node.span.attributes, AGENT) if role != "other" else "":
            names[name] = None
        elif role == "agent" and node.seq is None:
            names[node.span.name] = None
    return "\n".join(islice(names, _MOST_AGENTS)) or None


def _latest_root(made: RunRows) -> Node | None:
    """The latest attempt's own span or, failing that, its first."""
    run = made.run
    if not run.attempts:
        return run.nodes[0] if run.nodes else None
    return _first_nodes(made)[run.through_attempt][0]


def _first_nodes(made: RunRows) -> dict[int, list[Node]]:
    """By attempt, its own span and its start; or if it has neither, its earliest span."""
    found: dict[int, list[Node]] = {}
    for node in made.run.nodes:
        if node.seq is not None and (node.seq < 2 or node.attempt not in found):
            found.setdefault(node.attempt, []).append(node)
    for nodes in found.values():
        nodes.sort(key=lambda node: node.seq or 0)
    return found


def _attempt_rows(made: RunRows) -> Iterator[Row]:
    spent: defaultdict[int, Usage] = defaultdict(Usage)
    for call in made.run.calls:
        spent[call.attempt] += call.usage or NO_USAGE
    firsts = _first_nodes(made)
    for attempt in made.run.attempts:
        first = firsts[attempt.number][0]
        found = {k: v for n in firsts[attempt.number] for k, v in n.span.attributes.items()}
        yield (
            *made.of(first),
            attempt.outcome,
            attempt.interrupted_by,
            error_type(first.span) if first.seq == 0 else None,
            attempt.start_ns,
            None if attempt.outcome == "running" else attempt.end_ns,
            max(0, attempt.end_ns // 1000 - attempt.start_ns // 1000) / 1e6,
            attempt.executed,
            attempt.replayed,
            attempt.spans,
            *usage_cells(spent[attempt.number]),
            attempt.max_entries,
            attempt.max_entry_bytes,
            count(found, attrs.LOADED),
            count(found, attrs.TOTAL_HELD),
            count(found, attrs.EXPOSURE_STEPS),
        )


def _step_rows(made: RunRows) -> Iterator[Row]:
    run = made.run
    faulty = {made.enclosing[node.index] for node in at_fault(run)}
    for node in run.nodes:
        if not node.kind:
            continue
        span, found = node.span, node.span.attributes
        own = made.own[node] = run.own_cost(node)
        lost = made.lost.get(node)
        size = node.ledger_bytes if node.ledger_seq is not None else None
        if size is None and span.events:
            size = next((it.bytes for it in drops(node) if it.first_seq is None), None)
        coded = node.kind == "code"
        yield (
            *made.of(node),
            node.step_id,
            node.path,
            node.kind,
            node.index,
            node.depth,
            made.callers[node.index],
            node in faulty,
            node.outcome,
            node.ran,
            error_type(span),
            *extent_cells(node),
            *cost_cells(own),
            retries(node) if span.events else 0,
            node.rerun_cause or None,
            not node.idempotent,
            None if coded else count(found, attrs.LOOP_PASSES),
            None if coded else text(found, genai.AGENT_OUTCOME) or None,
            flag(found, genai.DELIVERY_PASSED) if genai.DELIVERY_PASSED in found else None,
            node.ledger_outcome or None,
            size,
            *(cost_cells(run.saved(node)) if node.outcome == "replayed" else _NO_COST),
            *(cost_cells(lost) if lost else _NO_COST),
        )


def _trouble_row(made: RunRows, it: Trouble) -> Row:
    node = made.by_id[it.span_id]
    what = it.step_id or None, it.path or None, it.kind, it.cause, it.count
    return *made.of(node), *what, node.span.start_ns, *cost_cells(it.cost), it.message


def _content_rows(made: RunRows) -> Iterator[Row]:
    for node in made.run.nodes:
        yield from ((*made.in_step(node), *found) for found in content.left_out(node.span))
