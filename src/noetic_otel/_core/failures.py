"""Keeps the failures that a run went on from before it began to wait, or to another model.

A step that failed usually runs again on a resume. But a run that waits is resumed as a matter of
course, and must come back by the way it went: a poll that failed ten times must not be made ten
more times at each wake-up, nor succeed at the first and leave ten reminders unexplained.

So must a run that fell back from one model to another. If the first were to answer on a resume, the
run would pay again, and go on from another reply than the one that it has acted on.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable

from noetic_otel._conventions import genai
from noetic_otel._core import cuts, doubt, replay, unparsed
from noetic_otel._core.attempt import Attempt, OpenFrame
from noetic_otel._core.lost_answers import is_lost_answer
from noetic_otel._core.wait_book import Failure
from noetic_otel._ledger import effects
from noetic_otel._ledger.node import Node
from noetic_otel._ledger.values import Undecodable, Unserialisable
from noetic_otel._store.states import StepState
from noetic_otel.errors import UsageError

FAILED_CALL = "_noetic_failed_call"
"""The attribute with a failed model call's path: of its error, or of that error's ``response``."""
_LONGEST_ERROR = 65_536
_UNANSWERED = (StepState.FAILED, StepState.CANCELLED)


def note_model(frame: OpenFrame, error: BaseException) -> None:
    """A call has failed or been cancelled. An agent has its own model calls in its log."""
    call, node = frame.call, frame.node
    if call is not None and call.step.kind == genai.CHAT and not node.keyed:
        node.model, vars(error)[FAILED_CALL] = call.subject, node.path


def note(frame: OpenFrame, error: BaseException) -> None:
    """A step has failed. It runs again on a resume, unless a wait or a fallback follows."""
    footprint, node, attempt = frame.footprint, frame.node, frame.attempt
    assert node.start is not None
    node.start.footprint, node.start.raised, failure = None, None, Failure(node, None, b"")
    attempt.waits.has_met_outage |= not node.ordinals and is_lost_answer(error)
    # An agent has its failed calls in its log.
    own = frame.call is not None and node.keyed and frame.call.own_key
    if own or isinstance(error, UsageError):
        return
    if not (footprint.received or frame.open_below):
        with contextlib.suppress(Unserialisable), attempt.memory:
            if footprint.arguments is None or footprint.arguments.changes(None) is None:
                encoded = doubt.encode_error(error, partly=bool(node.model))
                before = attempt.waits.failures.get(node.path)
                tries = before.tries + 1 if before else 1
                failure = Failure(node, encoded, footprint.encode(), tries)
    # The error alone must stand for the step, and a hook cannot redact it without changing it.
    fit = not (footprint.writes or footprint.sends) and frame.span.content.redact is None
    if fit and len(failure.error or b"") <= _LONGEST_ERROR:
        node.start.raised = failure.error
    attempt.waits.note_failure(failure)


def keep(attempt: Attempt) -> None:
    """In a new wait's first commit."""
    found, attempt.waits.failures = attempt.waits.failures, {}
    _keep(attempt, found.values())


def keep_before_fallback(frame: OpenFrame) -> None:
    """In the commit of a model's reply: keep what other models had failed with before it began.

    Libraries make each call in a new task or under a step of its own, so only the time links them.
    """
    book, call, began = frame.attempt.waits, frame.call, frame.span.record.start_ns / 1e9
    assert call is not None

    def is_replaced(node: Node) -> bool:
        start = node.start
        if node.model in (None, call.subject) or start is None or start.state not in _UNANSWERED:
            return False
        return start.step_id == call.step.id and start.failed_at <= began

    found = [path for path, each in book.failures.items() if is_replaced(each.node)]
    was_cut = any(is_replaced(node) for node, _ in list(book.cuts.new.values()))
    book.has_met_outage |= bool(found) or was_cut
    _keep(frame.attempt, [book.failures.pop(path) for path in found])
    cuts.keep(frame.attempt, is_replaced)


def _keep(attempt: Attempt, found: Iterable[Failure]) -> None:
    """An equal call is from now on a new one, unless it must meet a side effect that one began."""
    standing = {each.node: each for each in found if _stands(each.node)}
    # One with a side effect under it runs again, to meet that, and a new try shares its rows.
    retried = {node for node in standing if node.keyed or _has_effects_below(node)}
    for node, error, footprint, tries in standing.values():
        start, parent = node.start, node.parent
        assert start is not None and parent is not None
        if error is None or node in retried:
            attempt.waits.would_lose_work |= start.guarded
            continue
        # Its row has room for only the latest of its failures.
        attempt.waits.would_lose_work |= node.repeat and not retried.isdisjoint(node.ancestors())
        start.error, start.footprint = error, footprint
        start.failed_tries = tries if node.model else 0
        attempt.tree.errors[start.path] = start
        attempt.transaction.save_start(start)
        for offered in () if node.has_effect else (parent.failed or {}).values():
            offered[:] = [each for each in offered if each is not node]


def _stands(node: Node) -> bool:
    failed = node.start is not None and node.start.state is StepState.FAILED
    return failed and node.claimed and not node.open and all(map(_may_run_again, node.ancestors()))


def _has_effects_below(node: Node) -> bool:
    return any(effect is not node for effect in node.side_effects())


def kept(parent: OpenFrame, node: Node) -> tuple[BaseException, Callable[[], object]] | None:
    """The error that a call must raise again, and what does again all that came before it."""
    start = node.start
    assert start is not None
    if start.error is None or start.footprint is None or node.claimed or node.repeat:
        return None
    if (error := doubt.decode_error(start.error)) is None:
        return None
    try:
        stored = effects.decode(start.footprint) if start.footprint else effects.Effects()
        return error, replay.prepare_effects(parent, stored)
    except Undecodable:
        return None


def note_replay(frame: OpenFrame) -> None:
    """An SDK tries a model call several times before it gives up, and each try must fail again."""
    node = frame.node
    if node.start is not None and node.start.failed_tries:
        node.visits += 1
        if node.visits < node.start.failed_tries:
            frame.attempt.tree.unclaim(node)


def forget(root: OpenFrame, error: BaseException) -> None:
    """The run has failed. A model's error still stands if the run failed of something else.

    A resume that met no outage may be failing for want of that model's reply, and would for ever.
    """
    tree, others = root.attempt.tree, set()
    if root.halted or root.attempt.waits.has_met_outage:
        others = {path for path, start in tree.errors.items() if start.failed_tries}
    else:
        errors = root.attempt.waits.cuts.errors.values()
        cuts.forget(root.attempt, [each for each in errors if hasattr(each, FAILED_CALL)])
    seen, stack = set(), [error] if others else []
    while stack:
        if id(each := stack.pop()) not in seen:
            seen.add(id(each))
            for holder in (each, vars(each).get("response")):
                others.discard(getattr(holder, FAILED_CALL, ""))
            stack += unparsed.behind(each)
    tree.forget_errors(but=others)


def _may_run_again(node: Node) -> bool:
    if node.start is not None:
        return node.start.state is not StepState.RECORDED
    return node.parent is None or node.parent.children.get(node.path) is node
