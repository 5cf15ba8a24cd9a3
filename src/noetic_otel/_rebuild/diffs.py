"""Two runs, or two attempts, aligned step by step."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from typing import Literal

from msgspec import Struct

from noetic_otel._conventions import attrs, digests, genai, names
from noetic_otel._rebuild import content
from noetic_otel._rebuild.audit import audit_run
from noetic_otel._rebuild.changes import definition
from noetic_otel._rebuild.cost import FREE, Cost, total
from noetic_otel._rebuild.ledger import require_attempt
from noetic_otel._rebuild.node import Node, flag, text
from noetic_otel._rebuild.run import Run

Change = Literal["only_a", "only_b", "definition", "code", "input", "outcome", "verdict", "output"]


class Side(Struct, frozen=True):
    run_id: str
    attempt: int | None
    status: str
    complete: bool | None
    cost: Cost
    """What the attempt, or the whole run, spent. A replay counts for nothing."""
    lower_bound: bool = False
    live: bool = False
    """It is still running, and its trace lacks nothing else."""
    unpriced_calls: int = 0


class StepSide(Struct, frozen=True):
    path: str
    span_id: str
    outcome: str
    verdict: str | None
    cost: Cost
    """With all that is under it. A replay counts for what it cost when it ran."""
    spent_twice: bool = False
    """It had finished before, and ran again: the audit has a ``rerun`` finding for it."""


class StepDiff(Struct, frozen=True):
    name: str
    depth: int
    changes: tuple[Change, ...]
    a: StepSide | None
    b: StepSide | None


class Divergence(Struct, frozen=True):
    path: str
    change: Change
    step: int
    """Its index in ``Diff.steps``."""


class Diff(Struct, frozen=True):
    """Two runs or attempts, compared step by step."""

    a: Side
    b: Side
    values_compared: bool
    """False if the runs come from different stores, whose digests have different keys."""
    first_divergence: Divergence | None
    steps: tuple[StepDiff, ...]
    """Parents before children, unchanged ones too."""
    results_compared: int = 0
    """How many of the steps had a result on both sides that could be compared."""


def diff_runs(
    a: Run, b: Run, *, attempt_a: int | None = None, attempt_b: int | None = None
) -> Diff:
    """Compare two runs, each as its last attempt saw it, or as the given attempt did.

    A replay stands for the step that made its value, so a run that was killed and resumed equals
    one that was not. Traces of other frameworks are aligned by span name.
    """
    left, right = _View(a, attempt_a), _View(b, attempt_b)
    compare = left.key == right.key or not (left.key and right.key)
    steps: list[StepDiff] = []
    first: Divergence | None = None
    results = 0
    # A step's input differs before its children run, and its output after. The stack holds pairs
    # to enter, and the divergences to consider on the way out.
    stack: list[tuple[Node | None, Node | None, int] | Divergence] = [
        (x, y, 0) for x, y in reversed(_align(left, right, left.roots(), right.roots()))
    ]
    while stack:
        item = stack.pop()
        if isinstance(item, Divergence):
            first = first or item
            continue
        x, y, depth = item
        either = x or y
        assert either is not None
        path = either.path or either.span.name
        early: list[Change] = ["only_a" if x else "only_b"]
        late: list[Change] = []
        if x and y:
            early, late = _changes(left, right, x, y, compare)
            results += compare and bool(left.values(x)[1] and right.values(y)[1])
            if late:
                stack.append(Divergence(path, late[0], len(steps)))
        pairs = _align(left, right, left.below(x) if x else [], right.below(y) if y else [])
        stack += [(*pair, depth + 1) for pair in reversed(pairs)]
        # Other code matters only through what it does, which the other changes show.
        if telling := [change for change in early if change != "code"]:
            first = first or Divergence(path, telling[0], len(steps))
        name = (left if x else right).made(either).span.name
        steps.append(StepDiff(name, depth, (*early, *late), left.step(x), right.step(y)))
    return Diff(left.side(), right.side(), compare, first, tuple(steps), results)


class _View:
    """A run as one attempt saw it, with each replay opened up."""

    def __init__(self, run: Run, attempt: int | None) -> None:
        if attempt is not None:
            require_attempt(run, attempt)
        self.run, self.attempt = run, attempt
        keys = (text(n.span.attributes, digests.KEY_ID) for n in run.commits if n.seq == 1)
        self.key = next(keys, "")
        self._twice = {it.span_id for it in audit_run(run).findings if it.kind == "rerun"}
        self._opened: set[Node] = set()
        self._saved: dict[int, Cost] = {}
        for node in reversed(run.nodes):
            if node.outcome == "replayed":
                self._saved[node.index] = run.saved(node)
            if saved := self._saved.get(node.index):
                self._saved[node.parent] = saved + self._saved.get(node.parent, FREE)

    def roots(self) -> list[Node]:
        tops = list(self.run.children())
        if not self.run.attempts:
            return tops
        number = self.attempt or self.run.through_attempt
        return [node for top in tops if top.attempt == number for node in self._placed(top, 0)]

    def made(self, node: Node) -> Node:
        return (node.outcome == "replayed" and self.run.producer(node)) or node

    def below(self, node: Node) -> list[Node]:
        if not self.run.attempts:
            return list(self.run.children(node))
        # A keyed step may be replayed many times; its subtree is compared once.
        if (made := self.made(node)) in self._opened:
            return []
        self._opened.add(made)
        return list(self._placed(made, 1))

    def _placed(self, top: Node, skip: int) -> Iterator[Node]:
        at = top.index + skip
        while at < top.end:
            node = self.run.nodes[at]
            if node.path:
                yield node
            at = node.end if node.path else at + 1

    def label(self, node: Node) -> str:
        if node.keyed:
            return node.path
        if node.path:
            return node.step_id if node.kind else node.path[node.path.rfind("[") :]
        return node.span.name

    def values(self, node: Node) -> tuple[str, str]:
        if self.run.attempts:
            return node.input_digest, node.output_digest
        return content.captured(node.span)

    def step(self, node: Node | None) -> StepSide | None:
        if node is None:
            return None
        cost = self.run.cost(node) + self._saved.get(node.index, FREE)
        path, span_id = node.path or node.span.name, node.span.span_id
        return StepSide(path, span_id, node.outcome, _verdict(node), cost, span_id in self._twice)

    def side(self) -> Side:
        run, status = self.run, self.run.status
        cost = Cost.of(run.seconds, run.usage)
        for attempt in run.attempts:
            if attempt.number == self.attempt:
                status = attempt.outcome
                cost = total(run.cost(top) for top in run.children() if top.attempt == self.attempt)
        short = any(self.attempt in (None, call.attempt) for call in run.unmetered)
        calls = (call.usage for call in run.calls if self.attempt in (None, call.attempt))
        unpriced = sum(usage is None or usage.cost_usd is None for usage in calls)
        # An attempt that has ended lacks nothing just because a later one is under way.
        live = run.live and self.attempt in (None, run.through_attempt)
        complete = not live if run.live else run.complete
        return Side(run.run_id, self.attempt, status, complete, cost, short, live, unpriced)


def _align(
    left: _View, right: _View, xs: list[Node], ys: list[Node]
) -> list[tuple[Node | None, Node | None]]:
    """Calls of one step pair by equal input first, as concurrent ones start in any order."""
    if not (xs and ys):
        return [*((x, None) for x in xs), *((None, y) for y in ys)]
    partners: dict[Node, Node] = {}
    taken: set[Node] = set()

    def pair_by(key: Callable[[_View, Node], Hashable]) -> None:
        waiting: defaultdict[Hashable, deque[Node]] = defaultdict(deque)
        for y in ys:
            if y not in taken:
                waiting[key(right, y)].append(y)
        for x in xs:
            if x not in partners and (queue := waiting.get(key(left, x))):
                partners[x] = queue.popleft()
                taken.add(partners[x])

    if len(xs) > 1 or len(ys) > 1:
        pair_by(lambda view, node: (view.label(node), view.values(node)[0]))
    pair_by(_View.label)

    # What only B has goes after the step that it follows there.
    extra: defaultdict[Node | None, list[tuple[Node | None, Node | None]]] = defaultdict(list)
    previous = None
    for y in ys:
        if y in taken:
            previous = y
        else:
            extra[previous].append((None, y))
    rows = list(extra[None])
    for x in xs:
        partner = partners.get(x)
        rows += [(x, partner), *(extra[partner] if partner else ())]
    return rows


def _changes(
    left: _View, right: _View, x: Node, y: Node, compare: bool
) -> tuple[list[Change], list[Change]]:
    (x_in, x_out), (y_in, y_out) = left.values(x), right.values(y)
    x, y = left.made(x), right.made(y)
    codes = {text(node.span.attributes, attrs.STEP_SOURCE) for node in (x, y)}
    if not compare and text(x.span.attributes, attrs.STEP_KIND) in genai.PROMPTED_KINDS:
        codes = set()  # An agent's is keyed, as it stands for its prompt.
    # The last part of a definition, the settings, is a digest.
    parts = None if compare else -1
    early: dict[Change, object] = {
        "definition": definition(x)[:parts] != definition(y)[:parts],
        "code": len(codes - {""}) > 1,
        "input": compare and x_in and y_in and x_in != y_in,
    }
    late: dict[Change, object] = {
        "outcome": x.outcome != y.outcome and {x.outcome, y.outcome} != {"completed", "replayed"},
        "verdict": _stops(x) != _stops(y) and x.outcome == y.outcome,
        "output": compare and x_out and y_out and x_out != y_out,
    }
    return [c for c in early if early[c]], [c for c in late if late[c]]


def _stops(node: Node) -> bool:
    return flag(node.span.attributes, attrs.LOOP_STOP)


def _verdict(node: Node) -> str | None:
    for event in node.span.events:
        if event.name == names.VERDICT:
            word = "stop" if flag(event.attributes, "stop") else "go on"
            return ": ".join(filter(None, (word, text(event.attributes, "reason"))))
    return None
