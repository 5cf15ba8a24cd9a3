"""One run, rebuilt from its spans."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import groupby, islice
from operator import attrgetter

from msgspec import Struct, field

from noetic_otel._conventions import attrs, failures
from noetic_otel._conventions.span import Span
from noetic_otel._rebuild import dialects
from noetic_otel._rebuild.calls import count_calls, subtree_usage, unmetered_calls
from noetic_otel._rebuild.commits import in_commit_order, wrong_totals
from noetic_otel._rebuild.cost import NO_USAGE, Cost, Usage
from noetic_otel._rebuild.gaps import Anomaly, Gap, anomalies, foreign_gaps, runtime_gaps
from noetic_otel._rebuild.labels import labels_of
from noetic_otel._rebuild.node import Node, amount, count, flag, text
from noetic_otel._rebuild.tree import Tree, build_tree


class Attempt(Struct, frozen=True):
    """One process's part of a run: how it ended, and how much it ran and replayed."""

    number: int
    outcome: str
    """``running`` if it has no span of its own yet."""
    executed: int
    """Steps whose body ran, the root included."""
    replayed: int
    spans: int
    start_ns: int
    end_ns: int
    """The last sign of life, if it is running or was interrupted."""
    max_entries: int | None
    max_entry_bytes: int | None
    """``None`` if the cap was lifted."""
    interrupted_by: str | None = None
    """``kill``, ``shutdown`` or ``exit``, if it was interrupted."""


class Run(Struct, frozen=True, eq=False, dict=True):
    """A run as its spans show it: its status, attempts, tree, usage and gaps."""

    run_id: str
    """The trace id, if the trace is another framework's."""
    name: str
    status: str
    complete: bool | None
    """``None`` if the trace can prove neither that it is whole nor that it is not."""
    gaps: tuple[Gap, ...]
    anomalies: tuple[Anomaly, ...]
    attempts: tuple[Attempt, ...]
    """Empty for another framework's trace."""
    session_id: str | None
    start_ns: int
    end_ns: int
    usage: Usage
    """What all attempts spent, with each model call counted once."""
    nodes: list[Node]
    """Every span once, parents before children."""
    calls: list[Node]
    """The nodes that have ``usage``."""
    commits: list[Node]
    """The runtime's finished spans, in the order of their commits."""
    unmetered: tuple[Node, ...] = ()
    """Model calls that were cut short or have no usage."""
    labels: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<Run {self.run_id!r}: {self.status}, {len(self.nodes)} spans>"

    @property
    def live(self) -> bool:
        """Its latest attempt has not ended, and its trace lacks only what that has yet to add."""
        open_ones = (self.through_attempt, "unfinished"), (self.through_attempt, "spans")
        return self.status == "running" and all(
            (it.attempt, it.kind) in open_ones for it in self.gaps
        )

    @property
    def through_attempt(self) -> int:
        """The last attempt that the trace shows. There may have been later ones."""
        return self.attempts[-1].number if self.attempts else 0

    @property
    def seconds(self) -> float:
        """The time in attempts, without the waits between them."""
        spans = [(a.start_ns, a.end_ns) for a in self.attempts] or [(self.start_ns, self.end_ns)]
        return sum(max(0, end // 1000 - start // 1000) for start, end in spans) / 1e6

    @property
    def lower_bound(self) -> bool:
        """Whether more may have been spent than ``usage`` says, by the ``unmetered`` calls."""
        return bool(self.unmetered)

    @property
    def unpriced_calls(self) -> int:
        """Model calls that ``usage.cost_usd`` leaves out, as their price is unknown."""
        return sum(call.usage is None or call.usage.cost_usd is None for call in self.calls)

    def children(self, node: Node | None = None) -> Iterator[Node]:
        """The node's children in order of start; with no node, the attempts and other roots."""
        at, end = (node.index + 1, node.end) if node else (0, len(self.nodes))
        while at < end:
            yield self.nodes[at]
            at = self.nodes[at].end

    @cached_property
    def roles(self) -> list[dialects.Role]:
        """For each node, whether it is a model call, a tool call or an agent."""
        return [dialects.role(node.span) for node in self.nodes]

    def usage_under(self, node: Node) -> Usage:
        """The usage of a node and all below it, with each model call counted once."""
        return self._subtree_usage[node.index] or NO_USAGE

    @cached_property
    def _subtree_usage(self) -> list[Usage | None]:
        return subtree_usage(self.nodes)

    def cost(self, node: Node) -> Cost:
        """What the span took and spent, with everything under it."""
        return Cost.of(node.seconds, self.usage_under(node))

    def own_cost(self, step: Node) -> Cost:
        """What the step took and spent outside its child steps: sums count nothing twice."""
        seconds, usage = step.seconds, step.usage or NO_USAGE
        at = step.index + 1
        while at < step.end:
            node = self.nodes[at]
            if node.kind:
                seconds -= node.seconds
            elif node.usage:
                usage += node.usage
            at = node.end if node.kind else at + 1
        return Cost.of(max(0.0, seconds), usage)

    def producer(self, replay: Node) -> Node | None:
        """The step whose value a replay served, if the trace holds it."""
        for node in reversed(self._finished.get(replay.path, ())):
            if (node.attempt, node.seq or 0) < (replay.attempt, replay.seq or 0):
                return node
        return None

    @cached_property
    def _finished(self) -> dict[str, list[Node]]:
        by_path: dict[str, list[Node]] = {}
        for node in self.commits:
            if node.kind and node.outcome == "completed":
                by_path.setdefault(node.path, []).append(node)
        return by_path

    def saved(self, replay: Node) -> Cost:
        """What a replay did not have to spend."""
        found = replay.span.attributes
        usage = Usage(
            count(found, attrs.SAVED_INPUT),
            count(found, attrs.SAVED_OUTPUT),
            cost_usd=amount(found, attrs.SAVED_COST),
        )
        # The runtime knows nothing of the calls that only another library's spans report.
        if usage == NO_USAGE and self.calls and (producer := self.producer(replay)):
            usage = self.usage_under(producer)
        return Cost.of(amount(found, attrs.SAVED_SECONDS) or 0.0, usage)


def assemble(run_id: str, spans: Iterable[Span]) -> Run:
    """Rebuild a run from spans that are all known to be its own, such as a store's."""
    tree = build_tree(spans)
    calls = count_calls(tree.nodes)
    unmetered = tuple(unmetered_calls(tree.nodes))
    commits = in_commit_order(tree.numbered)
    by_attempt = {key: list(group) for key, group in groupby(tree.numbered, attrgetter("attempt"))}
    attempts = tuple(_attempt(number, nodes) for number, nodes in by_attempt.items())
    if attempts:
        gaps = tuple(runtime_gaps(tree, by_attempt)) or tuple(islice(wrong_totals(commits), 1))
        latest = by_attempt[attempts[-1].number][0].span.attributes
        name, session = text(latest, attrs.WORKFLOW), text(latest, attrs.SESSION_ID)
        status = "parked" if flag(latest, attrs.PARKED) else attempts[-1].outcome
        start, end = attempts[0].start_ns, attempts[-1].end_ns
    else:
        gaps = tuple(foreign_gaps(tree))
        name, status, session = _describe_foreign(tree)
        start, end = _extent(tree.nodes)
    return Run(
        run_id=run_id,
        name=name,
        status=status,
        complete=False if gaps else True if attempts else None,
        gaps=gaps,
        anomalies=tuple(anomalies(tree, unmetered)),
        attempts=attempts,
        session_id=session or None,
        start_ns=start,
        end_ns=end,
        usage=sum((call.usage for call in calls if call.usage), NO_USAGE),
        nodes=tree.nodes,
        calls=calls,
        commits=commits,
        unmetered=unmetered,
        labels=labels_of(tree.nodes),
    )


def _attempt(number: int, nodes: list[Node]) -> Attempt:
    head = nodes[0] if nodes[0].seq == 0 else None
    start = next((node for node in nodes[:2] if is_attempt_start(node)), None)
    caps = start.span.attributes if start else {}
    steps = [node for node in nodes if node.kind]
    if head:
        outcome = head.outcome or "unknown"
    else:
        # The root step shares its parent with the start. If it has ended, so has the attempt.
        beside = (n for n in nodes if n.kind and start and n.span.parent_id == start.span.parent_id)
        outcome = next((node.outcome for node in beside), "running")
    by = text(head.span.attributes, failures.INTERRUPTED_BY) if head else ""
    return Attempt(
        number,
        "completed" if outcome == "replayed" else outcome,
        sum(node.ran for node in steps),
        sum(node.outcome == "replayed" for node in steps),
        len(nodes),
        *_extent([head] if head and head.span.end_ns else nodes),
        count(caps, attrs.MAX_ENTRIES),
        count(caps, attrs.MAX_ENTRY_BYTES),
        (by or "kill") if outcome == "interrupted" else None,
    )


def is_attempt_start(node: Node) -> bool:
    return node.seq == 1 and not node.path


def _extent(nodes: list[Node]) -> tuple[int, int]:
    start = min((node.span.start_ns for node in nodes), default=0)
    return start, max((max(node.span.end_ns, node.span.start_ns) for node in nodes), default=0)


def _describe_foreign(tree: Tree) -> tuple[str, str, str]:
    roots = [node for node in tree.nodes if not node.span.parent_id]
    sessions = (dialects.first_text(node.span.attributes, dialects.SESSION) for node in tree.nodes)
    status = "failed" if any(root.outcome == "failed" for root in roots) else "completed"
    name = next((node.span.name for node in roots or tree.nodes), "")
    return name, status if roots else "unknown", next(filter(None, sessions), "")
