"""The rows of what a run asked of models, tools, loops, channels and people."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime

from noetic_otel._conventions import attrs, context, genai, names
from noetic_otel._conventions.span import Event
from noetic_otel._index import content, schema
from noetic_otel._index.cells import (
    Row,
    RunRows,
    error_type,
    extent_cells,
    retries,
    usage_cells,
)
from noetic_otel._rebuild import dialects
from noetic_otel._rebuild.cost import NO_USAGE
from noetic_otel._rebuild.failures import has_failed
from noetic_otel._rebuild.node import Node, amount, count, flag, text
from noetic_otel._rebuild.stops import stops


def add_model_calls(made: RunRows) -> tuple[int, int]:
    """Give how many there are, and how many failed."""
    unmetered = set(made.run.unmetered)
    calls = list(dict.fromkeys([*made.run.calls, *made.run.unmetered, *_refused_calls(made)]))
    for node in calls:
        found = node.span.attributes
        made.rows[schema.MODEL_CALLS.name].append(
            (
                *made.in_step(node),
                made.callers[node.index] or None,
                _waste(made, node),
                dialects.first_text(found, content.PROVIDER) or None,
                dialects.first_text(found, dialects.MODEL) or None,
                *made.ending(node),
                error_type(node.span),
                *extent_cells(node),
                *usage_cells(node.usage or NO_USAGE),
                node not in unmetered,
                retries(node),
                text(found, context.REANCHOR_REASON) or None,
                text(found, context.REANCHOR_LAYER) or None,
            )
        )
    return len(calls), sum(node.outcome == "failed" for node in calls)


def _waste(made: RunRows, call: Node) -> str | None:
    step = made.enclosing[call.index]
    found = made.wasted.get(step) if step else None
    return found.kind if step and found and found.covers(step, call) else None


def _refused_calls(made: RunRows) -> Iterator[Node]:
    """Model calls that failed at no cost. Of nested reports, the outermost stands."""
    run, until = made.run, 0
    for node, role in zip(run.nodes, run.roles, strict=True):
        if role == "model" and node.index >= until:
            until = node.end
            if node.outcome == "failed" and run.usage_under(node) == NO_USAGE:
                yield node


def add_tool_calls(made: RunRows) -> tuple[int, int]:
    tools: dict[int, str] = {}
    calls = failures = 0
    for node, role in zip(made.run.nodes, made.run.roles, strict=True):
        if role != "tool":
            continue
        found = node.span.attributes
        tool = dialects.first_text(found, dialects.TOOL) or node.step_id or node.span.name
        tools[node.index] = tool
        # A framework, its instrumentation and an MCP client may each report the one call.
        if tools.get(node.parent) == tool or node.outcome == "replayed":
            continue
        if not node.ran and (node.outcome == "paused" or attrs.ERROR_REPLAYED in found):
            continue
        kind = text(found, genai.TOOL_ERROR_KIND)
        failed = has_failed(node.span)
        calls, failures = calls + 1, failures + failed
        made.rows[schema.TOOL_CALLS.name].append(
            (
                *made.in_step(node),
                tool,
                *made.ending(node),
                failed,
                error_type(node.span),
                kind or None,
                text(found, genai.TOOL_DECISION) or None,
                *extent_cells(node),
            )
        )
    return calls, failures


def verdicts(made: RunRows) -> Iterator[Row]:
    for node in made.run.nodes:
        for event in node.span.events if node.path else ():
            if event.name == names.VERDICT:
                found = event.attributes
                yield (
                    *made.of(node),
                    text(found, "loop"),
                    node.above,
                    count(found, "iteration"),
                    flag(found, "stop"),
                    text(found, "reason") or None,
                    event.time_ns,
                )


def add_channel_warnings(made: RunRows) -> int:
    warnings = 0
    for node in made.run.nodes:
        found = node.span.attributes
        if attrs.CHANNEL_WARNING in found and node.seq is not None:
            warnings += (burst := count(found, attrs.CHANNEL_COUNT) or 1)
            what = text(found, attrs.CHANNEL_NAME), text(found, attrs.CHANNEL_WARNING)
            row = (*made.in_step(node), *what, burst, node.span.start_ns)
            made.rows[schema.CHANNEL_WARNINGS.name].append(row)
    return warnings


def add_requests(made: RunRows) -> dict[str, int]:
    """Give when each open one was asked."""
    run = made.run
    mentions: defaultdict[str, list[tuple[Node, Event]]] = defaultdict(list)
    for node in run.nodes:
        for event in node.span.events if node.seq is not None else ():
            if event.name in (names.PAUSED, names.RESOLVED):
                mentions[text(event.attributes, "request")].append((node, event))
    asked_at = {}
    for request_id, seen in mentions.items():
        seen.sort(key=lambda pair: (pair[0].attempt, pair[1].time_ns, pair[1].name))
        pauses = [event for _, event in seen if event.name == names.PAUSED]
        answer = next((e.attributes for _, e in seen if e.name == names.RESOLVED), {})
        waited = amount(answer, "waited_seconds")
        (_, first), (node, last) = seen[0], seen[-1]
        waited_ns = int((waited or 0) * 1e9)
        asked = first.time_ns if pauses else max(0, first.time_ns - waited_ns)
        kind = text(last.attributes, "kind")
        waiting = not answer and run.status == "paused" and node.attempt == run.through_attempt
        if waiting:
            asked_at[request_id] = asked
        made.rows[schema.REQUESTS.name].append(
            (
                *made.in_step(node),
                request_id,
                kind,
                text(pauses[0].attributes, "cause") if pauses else None,
                asked,
                len(pauses),
                waiting,
                text(answer, "answer") or None,
                asked + waited_ns if answer else None,
                waited,
            )
        )
    return asked_at


def waiting(made: RunRows, asked_at: dict[str, int], starts_at: float | None) -> Row:
    """What the run has waited for longest, on what, since when and until when."""
    run = made.run
    if run.status == "scheduled" and starts_at is not None:
        return "start", None, run.start_ns, round(starts_at * 1e6) * 1000
    if run.attempts and run.status in ("paused", "waiting", "running"):
        for stop in stops(run, run.through_attempt, run.end_ns):
            if wait := stop.wait:
                since = asked_at.get(wait.subject) or _nanoseconds(stop.since)
                until = wait.until and _nanoseconds(wait.until)
                return wait.kind, wait.subject or None, since, until
    return None, None, None, None


def _nanoseconds(time: datetime) -> int:
    return round(time.timestamp() * 1e6) * 1000
