"""Finished work that a later attempt did not claim.

A call whose input or definition has changed takes a new path, so the runtime gives it no cause.
Here it is paired with the step that it displaced. What nothing displaced was discarded.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from noetic_otel._conventions import attrs
from noetic_otel._rebuild.node import Node, text
from noetic_otel._rebuild.paths import PathHistory
from noetic_otel._rebuild.run import Run

_DEFINITION = (attrs.STEP_KIND, attrs.STEP_VERSION, attrs.STEP_SETTINGS)


def definition(node: Node) -> tuple[str, ...]:
    return tuple(text(node.span.attributes, key) for key in _DEFINITION)


def what_changed(old: Node, new: Node) -> str:
    if definition(old) != definition(new):
        return "definition_changed"
    held = {text(node.span.attributes, attrs.HELD_DIGEST) for node in (old, new)}
    return "input_changed" if old.input_digest != new.input_digest or len(held) > 1 else ""


def displaced(history: PathHistory, first_calls: list[Node]) -> Iterator[tuple[Node, Node]]:
    """Pair each finished step that was left unclaimed with the new call that took its place."""
    fresh: defaultdict[tuple[int, str, str], list[Node]] = defaultdict(list)
    for node in first_calls:
        # A kill may have come before the call that would have claimed the old step.
        cut_short = history.called.get(node.path, node).outcome in ("interrupted", "running")
        if not node.keyed and not cut_short:
            fresh[node.attempt, node.above, node.step_id].append(node)
    wanted = {key[1:] for key in fresh}
    earlier: defaultdict[tuple[str, ...], list[Node]] = defaultdict(list)
    for old in history.completed.values():
        if (old.above, old.step_id) in wanted and _was_replayable(old) and not old.keyed:
            earlier[old.above, old.step_id].append(old)

    for (attempt, above, step_id), calls in fresh.items():
        left = {
            old: None
            for old in sorted(earlier[above, step_id], key=lambda node: node.index)
            if history.called[old.path].attempt < attempt
        }
        pairs = list(_pair(left, calls))
        taken = {old for old, _ in pairs}
        earlier[above, step_id] = [old for old in earlier[above, step_id] if old not in taken]
        yield from pairs


def _pair(left: dict[Node, None], calls: list[Node]) -> Iterator[tuple[Node, Node]]:
    """Equal inputs pair first, as only the definition can have changed; the rest pair in order."""
    by_input: defaultdict[str, list[Node]] = defaultdict(list)
    for old in reversed(left):
        by_input[old.input_digest].append(old)
    unpaired = []
    for new in calls:
        same = by_input[new.input_digest]
        if same and what_changed(same[-1], new):
            del left[same[-1]]
            yield same.pop(), new
        else:
            unpaired.append(new)
    yield from (pair for pair in zip(left, unpaired, strict=False) if what_changed(*pair))


def replacements(run: Run, rerun: Node) -> list[Node]:
    """The new calls that a finished step made, as it ran again, in place of those it had made.

    A call that was only added repeats nothing, and nor does a paid one that replaces free ones.
    """
    if (earlier := run.producer(rerun)) is None:
        return []
    before, now = ({n.path: n for n in _calls_of(run, step)} for step in (earlier, rerun))
    left = [
        old
        for path, old in before.items()
        if path not in now and old.outcome in ("completed", "replayed") and _is_work(old)
    ]
    new = [n for n in _calls_of(run, rerun) if n.path not in before and n.outcome != "replayed"]
    changed = {old.step_id for old in left} & {node.step_id for node in new}
    others = {_is_paid(run, old) for old in left if old.step_id not in changed}
    return [node for node in new if node.step_id in changed or _is_paid(run, node) in others]


def _calls_of(run: Run, step: Node) -> Iterator[Node]:
    at = step.index + 1
    while at < step.end:
        node = run.nodes[at]
        if node.kind:
            yield node
        at = node.end if node.kind else at + 1


def _is_paid(run: Run, step: Node) -> bool:
    cost = run.saved(step) if step.outcome == "replayed" else run.cost(step)
    return bool(cost.input_tokens or cost.output_tokens or cost.cost_usd)


def discarded(history: PathHistory, displaced_paths: set[str]) -> Iterator[Node]:
    """The outermost finished steps that the completed run has no use for."""
    if "" not in history.completed:
        return
    # A step with a receipt may be served from outside the ledger, without being called.
    kept = {path for path, node in history.completed.items() if node.receipt}
    stale = {path for path, n in history.called.items() if history.unclaimed(n)} - kept
    if not stale:
        return
    is_stale = history.at_or_under(lambda node: node.path in stale)

    def explains(node: Node) -> bool:
        # A person's result, or a stored error, stands for the step and those that it had called.
        given = text(node.span.attributes, attrs.REQUEST_ANSWER) == "result"
        kept = attrs.ERROR_REPLAYED in node.span.attributes
        return given or kept or node.path in displaced_paths or history.passed_over(node)

    explained = history.at_or_under(explains)
    lost = {
        path: node
        for path, node in history.completed.items()
        if _is_work(node) and is_stale(path) and not explained(path)
    }
    within_lost = history.at_or_under(lambda node: node.path in lost)
    yield from (node for path, node in lost.items() if not within_lost(history.called[path].above))


def _is_work(node: Node) -> bool:
    """A side effect left behind is an orphan instead, and a skipped step was never to be kept."""
    return bool(node.kind) and node.idempotent and node.ledger_outcome != "skipped"


def _was_replayable(node: Node) -> bool:
    return _is_work(node) and not node.receipt
