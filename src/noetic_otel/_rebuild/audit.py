"""What ran again, why, what that cost, and what would have prevented it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from noetic_otel._conventions import attrs, names
from noetic_otel._rebuild import causes, changes
from noetic_otel._rebuild.cost import FREE, Cost, total
from noetic_otel._rebuild.gaps import Gap
from noetic_otel._rebuild.node import Node, count, text
from noetic_otel._rebuild.paths import PathHistory
from noetic_otel._rebuild.run import Attempt, Run
from noetic_otel._rebuild.values import Sequel, changed_values

FindingKind = Literal["rerun", "discarded", "orphaned_effect", "stale_code", "value_changed"]


class Finding(Struct, frozen=True, gc=False):
    """One case of repeated, lost or stale work, with its cause, cost and remedy."""

    kind: FindingKind
    path: str
    attempt: int
    cause: str
    step_id: str
    span_id: str
    """The span to look at: the re-run, the discarded step, the side effect or the replay."""
    earlier_span_id: str | None
    """The span of the work that was repeated or served."""
    cost: Cost
    why: str
    remedy: str
    sequels: tuple[Sequel, ...] = ()
    """For ``value_changed``: what ran after the earlier value, and after the new one."""


class Restart(Struct, frozen=True, gc=False):
    """A step that ran again as it had to, for instance because it was interrupted."""

    path: str
    attempt: int
    cause: str
    span_id: str
    cost: Cost
    """What its earlier try had cost, without its child steps."""


class Audit(Struct, frozen=True):
    """What a run repeated or lost, why, and at what cost."""

    run_id: str
    verdict: Literal["clean", "findings", "incomplete"]
    status: str
    complete: bool | None
    through_attempt: int
    attempts: tuple[Attempt, ...]
    findings: tuple[Finding, ...]
    restarts: tuple[Restart, ...]
    gaps: tuple[Gap, ...]
    spent: Cost
    saved: Cost
    """By replays. Seconds are the steps' own, so parallel work can save more than the run took."""
    spent_twice: Cost
    """On the ``rerun`` findings."""
    restarted: Cost
    """On the earlier tries of the ``restarts``."""
    lower_bound: bool = False
    """A model call was cut short or has no usage, so more may have been spent."""


def audit_run(run: Run) -> Audit:
    """Find the work that a run repeated or lost, as ``noetic-otel audit`` does."""
    auditor = _Auditor(run)
    findings = sorted(auditor.findings(), key=lambda pair: (pair[0].attempt, pair[0].index))
    return Audit(
        run_id=run.run_id,
        verdict="incomplete" if not run.complete else "findings" if findings else "clean",
        status=run.status,
        complete=run.complete,
        through_attempt=run.through_attempt,
        attempts=run.attempts,
        findings=tuple(finding for _, finding in findings),
        restarts=tuple(auditor.restarts),
        gaps=run.gaps,
        spent=Cost.of(run.seconds, run.usage),
        saved=total(run.saved(node) for node in auditor.replays),
        spent_twice=total(finding.cost for _, finding in findings if finding.kind == "rerun"),
        restarted=total(restart.cost for restart in auditor.restarts),
        lower_bound=run.lower_bound,
    )


Found = Iterator[tuple[Node, Finding]]


class _Auditor:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.replays = [node for node in run.commits if node.outcome == "replayed"]
        self.restarts: list[Restart] = []
        self._remedies = causes.Remedies(run)
        self._first_calls: list[Node] = []
        self._priced: set[Node] = set()

    def findings(self) -> Found:
        run = self.run
        for node in self.replays:
            if attrs.REPLAY_SOURCE in node.span.attributes:
                yield self._finding("stale_code", "source_changed", node, run.producer(node), FREE)
        yield from self._orphans()
        if run.through_attempt < 2 and not any(node.rerun_cause for node in run.nodes):
            return
        reruns = list(self._reruns())
        history = PathHistory(run.commits)
        pairs = list(changes.displaced(history, self._first_calls))
        prices = self._price_changed_calls({new.path for _, new in pairs})
        for node, finding in reruns:
            calls = changes.replacements(run, node)
            yield node, replace(finding, cost=finding.cost + total(map(self._price, calls)))
        for old, new, sequels in changed_values(run):
            _, finding = self._finding("value_changed", "output_changed", new, old, FREE)
            yield new, replace(finding, sequels=sequels)
        for old, new in pairs:
            yield self._finding("rerun", changes.what_changed(old, new), new, old, prices[new.path])
        for node in changes.discarded(history, {old.path for old, _ in pairs}):
            yield self._finding("discarded", "unclaimed", node, None, run.cost(node))

    def _reruns(self) -> Found:
        steps = sorted((node for node in self.run.nodes if node.kind), key=lambda n: n.attempt)
        called: dict[str, int] = {}
        executed: dict[str, Node] = {}
        for node in steps:
            path = node.path
            if node.outcome != "replayed":
                earlier = executed.get(path)
                executed[path] = node
                cause = node.rerun_cause
                if earlier is None:
                    if node.attempt > 1 and not cause:
                        self._first_calls.append(node)
                elif not cause and called[path] < node.attempt:
                    cause = self._unnamed_cause(earlier, node)
                if cause in causes.EXPECTED:
                    cost = self.run.own_cost(earlier) if earlier else FREE
                    self.restarts.append(
                        Restart(path, node.attempt, cause, node.span.span_id, cost)
                    )
                elif cause:
                    self._priced.add(node)
                    yield self._finding("rerun", cause, node, earlier, self.run.own_cost(node))
            called[path] = node.attempt

    def _unnamed_cause(self, earlier: Node, node: Node) -> str:
        """The runtime names every re-run at an old path, but the audit does not rely on that."""
        if earlier.outcome != "completed" or node.outcome == "paused":
            return ""
        if cause := changes.what_changed(earlier, node):
            return cause
        at = node.parent
        while at >= 0:
            if any(event.name == names.RETRY for event in self.run.nodes[at].span.events):
                return "failed"
            at = self.run.nodes[at].parent
        return "unknown"

    def _price_changed_calls(self, paths: set[str]) -> dict[str, Cost]:
        """All that ran under a changed call is new to the runtime, so the change pays for it."""
        run, prices = self.run, dict.fromkeys(paths, FREE)
        for top in run.nodes if paths else ():
            if top.path in paths and top.outcome != "replayed":
                prices[top.path] += self._price(top)
        return prices

    def _price(self, top: Node) -> Cost:
        """What it cost with all under it, but for the steps that another finding pays for."""
        run = self.run
        below = [n for n in run.nodes[top.index : top.end] if n.kind]
        unpriced = [n for n in below if n not in self._priced]
        self._priced.update(below)
        return run.cost(top) if unpriced == below else total(map(run.own_cost, unpriced))

    def _orphans(self) -> Found:
        events = {
            text(event.attributes, "path"): (head, event.attributes)
            for head in self.run.commits
            if head.seq == 0
            for event in head.span.events
            if event.name == names.ORPHANED
        }
        history = PathHistory(self.run.commits if events else [])
        for path, (head, found) in sorted(events.items()):
            node = history.completed.get(path) or history.called.get(path) or head
            yield (
                node,
                Finding(
                    "orphaned_effect",
                    path,
                    count(found, "attempt") or node.attempt,
                    "never_claimed",
                    text(found, "step_id"),
                    node.span.span_id,
                    None,
                    FREE,
                    causes.why("never_claimed"),
                    self._remedies.of("never_claimed"),
                ),
            )

    def _finding(
        self, kind: FindingKind, cause: str, node: Node, earlier: Node | None, cost: Cost
    ) -> tuple[Node, Finding]:
        return node, Finding(
            kind,
            node.path,
            node.attempt,
            cause,
            node.step_id,
            node.span.span_id,
            earlier.span.span_id if earlier else None,
            cost,
            causes.why(cause),
            self._remedies.of(cause),
        )
