"""What was lost to tries that came to nothing."""

from __future__ import annotations

from typing import Literal, NamedTuple

from noetic_otel._conventions import genai, names
from noetic_otel._rebuild import causes, changes
from noetic_otel._rebuild.audit import Audit
from noetic_otel._rebuild.cost import NO_USAGE, Cost
from noetic_otel._rebuild.node import Node, text
from noetic_otel._rebuild.run import Run

_FRUITLESS = frozenset({"failed", "cancelled", "interrupted"})
_CHANGED = ("input_changed", "definition_changed")


class Waste(NamedTuple):
    kind: Literal["spent_twice", "lost"]
    until_ns: int | None = None
    """If only its tries before the last were lost, when those ended."""

    def covers(self, step: Node, call: Node) -> bool:
        """Whether a model call that is the step's own was a part of it."""
        if self.until_ns is None:
            return True
        return call is not step and call.span.start_ns // 1000 <= self.until_ns // 1000


def wasted_steps(run: Run, audit: Audit) -> dict[Node, Waste]:
    steps = [node for node in run.nodes if node.kind and node.outcome != "replayed"]
    restarted: set[Node] = set()
    latest: dict[str, Node] = {}
    for node in sorted(steps, key=lambda node: node.attempt):
        # A new try of a step runs its children again, in the same attempt and with no cause.
        if (earlier := latest.get(node.path)) and (
            node.rerun_cause in causes.EXPECTED
            or (earlier.attempt == node.attempt and not node.rerun_cause)
        ):
            restarted.add(earlier)
            # A finished agent starts a new conversation, whose calls have other paths.
            logs = {text(each.span.attributes, genai.AGENT_LOG) for each in (earlier, node)}
            if len(logs - {""}) > 1:
                restarted.update(run.nodes[earlier.index : earlier.end])
        latest[node.path] = node

    reruns = {it.span_id: it.cause for it in audit.findings if it.kind == "rerun"}
    changed: set[str] = set()
    replacements: set[Node] = set()
    wasted, priced_until = {}, 0
    for node in steps:
        if (cause := reruns.get(node.span.span_id)) in _CHANGED and run.producer(node) is None:
            changed.add(node.path)
        elif cause:
            replacements.update(changes.replacements(run, node))
        if node.path in changed or node in replacements:
            # A changed call pays for all that ran under it, in every attempt that it takes.
            priced_until = max(priced_until, node.end)
        if cause or node.index < priced_until:
            wasted[node] = Waste("spent_twice")
        elif node.outcome in _FRUITLESS or node in restarted:
            wasted[node] = Waste("lost")
        elif retries := [it.time_ns for it in node.span.events if it.name == names.RETRY]:
            wasted[node] = Waste("lost", max(retries))
    return wasted


def lost_to_failed_tries(run: Run, wasted: dict[Node, Waste]) -> dict[Node, Cost]:
    """By step, without its child steps, and without what the audit counts as spent twice."""
    return {
        step: run.own_cost(step) if until_ns is None else _own_cost_until(run, step, until_ns)
        for step, (kind, until_ns) in wasted.items()
        if kind == "lost"
    }


def _own_cost_until(run: Run, step: Node, time_ns: int) -> Cost:
    seconds, usage = (time_ns // 1000 - step.span.start_ns // 1000) / 1e6, NO_USAGE
    at = step.index + 1
    while at < step.end:
        node = run.nodes[at]
        if node.span.start_ns // 1000 <= time_ns // 1000:
            if node.kind:
                seconds -= node.seconds
            elif node.usage:
                usage += node.usage
        at = node.end if node.kind else at + 1
    return Cost.of(max(0.0, seconds), usage)
