"""What the rows of one run share, and the groups of cells that many tables have."""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property
from typing import Any

from noetic_otel._conventions import attrs, names
from noetic_otel._conventions.span import ERROR, Span
from noetic_otel._index import content
from noetic_otel._rebuild import Audit, Cost, Run, Usage
from noetic_otel._rebuild.node import Node, text
from noetic_otel._rebuild.refs import callers
from noetic_otel._rebuild.waste import lost_to_failed_tries, wasted_steps

Row = tuple[Any, ...]
Rows = defaultdict[str, list[Row]]
"""By the name of the table."""


class RunRows:
    """A run whose rows are being added to ``rows``."""

    def __init__(self, rows: Rows, key: str, run: Run, audit: Audit) -> None:
        self.rows, self.run = rows, run
        self.of_run = key, run.run_id, run.name
        self.audit = audit
        self.wasted = wasted_steps(run, audit)
        self.lost = lost_to_failed_tries(run, self.wasted)
        self.callers = callers(run)
        self.own: dict[Node, Cost] = {}
        self.enclosing: list[Node | None] = []
        """For each node, the step that it is or is in."""
        self.prefixes: list[Row] = []
        resource = None
        for node in run.nodes:
            above = self.enclosing[node.parent] if node.parent >= 0 else None
            self.enclosing.append(node if node.kind else above)
            if node.span.resource is not resource:
                resource = node.span.resource
                prefix = (*self.of_run, *service_cells(node.span))
            self.prefixes.append(prefix)

    def of(self, node: Node) -> Row:
        span = node.span
        return *self.prefixes[node.index], node.attempt, span.trace_id, span.span_id

    def in_step(self, node: Node) -> Row:
        step = self.enclosing[node.index]
        return *self.of(node), step and step.step_id, step and step.path

    def ending(self, node: Node) -> Row:
        by = self._interruptions.get(node.attempt) if node.outcome == "interrupted" else None
        return node.outcome, by

    @cached_property
    def _interruptions(self) -> dict[int, str | None]:
        return {attempt.number: attempt.interrupted_by for attempt in self.run.attempts}

    @cached_property
    def by_id(self) -> dict[str, Node]:
        return {node.span.span_id: node for node in self.run.nodes}


def service_cells(span: Span) -> Row:
    return tuple(text(span.resource, key) or None for key in content.SERVICE)


def extent_cells(node: Node) -> Row:
    span = node.span
    if node.outcome == "running":
        return span.start_ns, None, None
    return span.start_ns, span.end_ns, node.seconds


def error_type(span: Span) -> str | None:
    if attrs.ERROR_TYPE in span.attributes:
        return text(span.attributes, attrs.ERROR_TYPE) or None
    if span.status != ERROR:
        return None
    raised = (text(e.attributes, "exception.type") for e in span.events)
    return max(raised, default="") or None


def retries(node: Node) -> int:
    return sum(event.name == names.RETRY for event in node.span.events)


def cost_cells(cost: Cost) -> Row:
    return cost.seconds, cost.input_tokens, cost.output_tokens, cost.cost_usd


def usage_cells(usage: Usage) -> Row:
    return (
        usage.input_tokens,
        usage.output_tokens,
        usage.cache_read_tokens,
        usage.cache_write_tokens,
        usage.cost_usd,
    )
