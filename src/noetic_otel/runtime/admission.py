"""Decides what a call is: a replay, a step to run, a question for a person, or a mistake."""

from __future__ import annotations

import time
from typing import Any, NamedTuple

from noetic_otel.conventions import attrs
from noetic_otel.conventions.span import Attributes
from noetic_otel.errors import RunFailure, StoreError, UsageError
from noetic_otel.ledger import identity, receipts
from noetic_otel.ledger.retention import Dropped
from noetic_otel.ledger.tree import LOST, Node, Tree
from noetic_otel.ledger.values import Undecodable
from noetic_otel.runtime import completion, marker, replay, requests
from noetic_otel.runtime.concurrency import on_event_loop
from noetic_otel.runtime.definition import Call
from noetic_otel.runtime.frame import TRY, Frame
from noetic_otel.runtime.grace import Grace
from noetic_otel.runtime.ledger_spans import note_drops, step_attributes
from noetic_otel.runtime.twins import warn_of_twins
from noetic_otel.store.records import Start


class Served(NamedTuple):
    """The call has its value, and no body is to run."""

    value: Any


def admit(parent: Frame, call: Call, task: Any, grace: Grace) -> Frame | Served | None:
    """An open frame whose body may run, or a value, or ``None`` to be asked again shortly."""
    attempt, step = parent.attempt, call.step
    tree = attempt.ledger.tree
    row = _row_for(parent, call, task)
    with attempt.journal.lock:
        stopping = attempt.stopped is not None and not attempt.lets_finish(parent)
        if stopping and not (attempt.is_pausing and (call.needs_approval or row.guarded)):
            raise parent.halt()
        _refuse_misuse(parent, call)
        key_path = None if call.key is None else identity.keyed_path(step.escaped_id, call.key)
        if key_path is None:
            node = tree.match(parent.node, row, task is parent.task, step.namesakes_sources())
        elif (node := tree.keyed.get(key_path)) and _key_is_busy(parent, call, node, grace):
            return None
        corrupt: list[Dropped] = []
        if node is not None and (entry := replay.servable(parent, call, node)) is not None:
            if stopping:
                raise parent.halt()
            try:
                return Served(replay.serve(parent, call, row, node, entry))
            except Undecodable as error:
                corrupt = replay.discard(attempt, node, error)
        fresh = node is None or not node.has_effect
        if stopping and fresh and not call.needs_approval:
            raise parent.halt()
        if not stopping and tree.effects and _must_wait(parent, call, row, node, task, grace):
            note_drops(attempt.span, "corrupt", corrupt, attempt.journal)
            return None
        blocker = None
        if row.guarded and fresh and tree.effects:
            blocker = _in_the_way(parent, call, row)
            if stopping and blocker is not None:
                # Its own call can no longer start, so it may not be in the way at all.
                raise parent.halt()
        cause = None if node is None else _rerun_cause(node, call, row)
        if refusal := _limit_passed(parent, call, node, cause, task):
            note_drops(attempt.span, "corrupt", corrupt, attempt.journal)
            attempt.stop(refusal, "failed")
            raise parent.halt()
        if node is None:
            node = tree.add(parent.node, row, step.escaped_id, key_path)
        else:
            if node.claimed:
                # Its key has come again, and there is no entry to serve.
                tree.release(node)
            tree.claim(node, parent.node)
        frame = _open(parent, call, row, node, task)
        if corrupt:
            note_drops(frame.span, "corrupt", corrupt, attempt.journal)
        if row.guarded or call.needs_approval or attempt.requests:
            return _pass_gate(frame, call, row, blocker, cause, stopping)
        _start(frame, call, row, cause)
        return frame


def _row_for(parent: Frame, call: Call, task: Any) -> Start:
    attempt, step = parent.attempt, call.step
    settings = step.fingerprint if call.settings is None else call.settings
    row = Start(
        "", parent.node.path, step.id, step.kind, step.version,
        attempt.digest(call.arguments.json), attempt.digest.seal(settings) if settings else "",
        attempt.ledger.tree.epoch, attempt.run.attempt,
    )  # fmt: skip
    if not step.idempotent:
        row.guarded = True
        branched = parent.branched or task is not parent.task
        row.queue_fed = branched and any(frame.queue_fed for frame in parent.chain())
    return row


def _refuse_misuse(parent: Frame, call: Call) -> None:
    step = call.step
    if parent.ended or ((tried := TRY.get()) and tried.ended and tried.frame is parent):
        raise UsageError(
            "STEP_AFTER_PARENT",
            f"Step {step.id!r} was called after its parent, {parent.node.path}, had ended.",
            "Await every task that a step starts before it returns, or use a detached spawn.",
        )
    if step.idempotent and not call.needs_approval:
        return
    if call.arguments.opaque and (call.key is None or call.needs_approval):
        name = call.arguments.opaque[0]
        raise UsageError(
            "UNIDENTIFIABLE_CALL",
            f"Step {step.id!r} has a side effect or needs approval, but its argument {name!r}"
            " has no encoding, so one call cannot be told from another.",
            f"If {name!r} does not decide what the step does, add ignore=[{name!r}].",
        )
    if not step.idempotent and call.key is None and any(f.worker for f in parent.chain()):
        raise UsageError(
            "REPLAY_KEY_REQUIRED",
            f"Step {step.id!r} is not idempotent, and runs under workers that share a queue.",
            "They may swap messages on resume, so give the step a replay_key.",
        )


def _key_is_busy(parent: Frame, call: Call, node: Node, grace: Grace) -> bool:
    """Whether an earlier call with this key, or a step that it left behind, is still running."""
    if node.source in call.step.namesakes_sources():
        raise UsageError(
            "DUPLICATE_STEP_ID",
            f"{node.path} was recorded by another function that is also named {call.step.id!r}.",
            "A replay key belongs to a step's id, so give each of the two an id= of its own.",
        )
    if not node.claimed:
        return False
    if any(frame.node is node for frame in parent.chain()):
        raise UsageError(
            "REPLAY_KEY_IN_USE",
            f"{node.path} was called from inside itself.",
            "Give the inner call a replay key of its own.",
        )
    if node.open:
        return True
    can_wait = grace.allowed or not on_event_loop()
    unserved = bool(node.children) and replay.servable(parent, call, node) is None
    return unserved and can_wait and parent.attempt.shoo_below(node, parent.guard)


def _in_the_way(parent: Frame, call: Call, row: Start) -> Node | None:
    tree, above = parent.attempt.ledger.tree, parent.ambiguous or parent.node
    return receipts.in_the_way(
        tree, above, row, named=call.key is not None and not call.positional_key
    )


def _must_wait(
    parent: Frame, call: Call, row: Start, node: Node | None, task: Any, grace: Grace
) -> bool:
    """Whether concurrent steps should first get their chance to claim nearby side effects."""
    attempt = parent.attempt
    tree, above = attempt.ledger.tree, parent.ambiguous or parent.node
    if row.guarded:
        if node is not None and node.has_effect:
            return False
        return _in_the_way(parent, call, row) is not None and grace.lasts(parent)
    # A def step below this one could not wait, so this one waits for it.
    concurrent = parent.branched or task is not parent.task
    if not concurrent or (node is not None and not _is_younger_than_effects(node, tree)):
        return False
    nearby = (n.path for n in receipts.nearby_effects(tree, above) if not _under(n, node))
    if not any(path not in attempt.waited_out for path in nearby):
        return False
    if grace.lasts(parent):
        return True
    if grace.ran_out:
        attempt.waited_out.update(n.path for n in receipts.nearby_effects(tree, above))
    return False


def _is_younger_than_effects(node: Node, tree: Tree) -> bool:
    """A row from a later attempt than an effect says nothing about whose that effect is."""
    born = node.start.born if node.start else 0
    return any(n.start and n.start.marked < born for n in tree.effects.values())


def _under(node: Node, ancestor: Node | None) -> bool:
    return ancestor is not None and any(above is ancestor for above in node.ancestors())


def _rerun_cause(node: Node, call: Call, row: Start) -> str | None:
    start = node.start
    assert start is not None
    if node.repeat:
        return None
    if not call.durable and start.fate != "interrupted":
        return "not_durable" if start.fate in LOST else start.fate
    if start.fate == "recorded":
        if start.version != row.version:
            return "definition_changed"
        return "evicted" if node.entry is None else "unserialisable"
    return start.fate


def _limit_passed(
    parent: Frame, call: Call, node: Node | None, cause: str | None, task: Any
) -> RunFailure | None:
    attempt, step_id = parent.attempt, call.step.id
    if attempt.strict and call.step.idempotent:
        lost = None
        if node is not None and (cause in LOST or cause in ("evicted", "definition_changed")):
            lost = f"{node.path} finished in an earlier attempt, and would run again: {cause}."
        elif node is None and task is parent.task:
            sibling = next(attempt.ledger.tree.finished_siblings(parent.node, step_id), None)
            if sibling is not None:
                lost = f"This call differs from {sibling.path}, which finished earlier."
        if lost:
            message = f"{lost} Resume without strict=True to allow that."
            return RunFailure("replay_refused", message, step_id=step_id, cause=cause)
    return attempt.over_budget(step_id) if attempt.budget and parent.guard is None else None


def _open(parent: Frame, call: Call, row: Start, node: Node, task: Any) -> Frame:
    attempt, step = parent.attempt, call.step
    attributes = step_attributes(call, row, node.path, attempt.digest)
    attributes.update(call.attributes)
    name = f"{step.span_prefix} {call.subject or step.id}"
    span = attempt.journal.child(parent.span, name, attributes, call.span_kind)
    frame = Frame(attempt, parent, node, span, task)
    frame.call = call
    if task is not parent.task and parent is not attempt.top:
        frame.branched = True
        if call.arguments.opaque and call.key is None and frame.ambiguous is None:
            frame.ambiguous = parent.node
        warn_of_twins(parent, call, row.digest, task)
    call.given = None  # A frame may outlive its step.
    if step.retry is not None or node.keyed:
        frame.keeps_children = True
    if row.guarded:
        frame.guard = frame
    if node.keyed:
        attempt.ledger.shelf.moved(node)
    attempt.enter(frame)
    return frame


def _pass_gate(
    frame: Frame, call: Call, row: Start, blocker: Node | None, cause: str | None, stopping: bool
) -> Frame | Served:
    try:
        ruling = requests.rule(frame, call, row, blocker)
    except StoreError as error:
        # The answer cannot be read, and no handler may carry the run past the question.
        frame.attempt.stop(error, "failed")
        ruling = requests.Ruling(waits=True)
    if ruling.waits or stopping:
        halt = frame.halt()
        completion.withhold(frame, halt)
        raise halt
    try:
        requests.apply(frame, ruling)
        answer = ruling.stands_in
        if answer is None:
            _start(frame, call, row, "resolved" if ruling.repeats else cause)
            return frame
        value = call.hooks.value_for(frame, answer, lambda: requests.value_of(call, answer))
    except BaseException as error:
        if not frame.ended:
            completion.withhold(frame, error)
        raise
    requests.account_for(frame, answer, blocker)
    completion.complete(frame, value)
    return Served(value)


def _start(frame: Frame, call: Call, row: Start, cause: str | None) -> None:
    """Commit the start row. For a side effect it is the marker, which must reach the disk."""
    attempt, start = frame.attempt, frame.node.start
    assert start is not None
    epoch = attempt.ledger.tree.epoch
    if start is not row:
        if start.settings != row.settings:
            start.settings, start.reshaped, start.memo = row.settings, epoch, None
        start.kind, start.version, start.digest = row.kind, row.version, row.digest
        start.guarded, start.queue_fed, start.attempt = row.guarded, row.queue_fed, row.attempt
    before = start.fate, start.runs, start.marked, start.receipt
    start.fate, start.marked, start.receipt = "interrupted", epoch, None
    start.runs += 1
    if cause is not None:
        frame.rerun_cause = frame.span.record.attributes[attrs.RERUN_CAUSE] = cause
    attempt.steps += 1
    pending = attempt.journal.pending
    pending.starts.append(start)
    pending.sync |= start.guarded
    if start.guarded:
        frame.marker = marker.Marker(before, time.time())
    call.hooks.on_start(frame)
    if not attempt.commit(insist=start.guarded) and (start.guarded or attempt.is_cut_off):
        marker.take_back(frame, before)
    attempt.announce(frame, "step_started")


def open_scope(owner: Frame, index: int, name: str, attributes: Attributes, task: Any) -> Frame:
    """Its span needs no commit of its own: its first child's follows at once."""
    attempt = owner.attempt
    with attempt.journal.lock:
        if owner.ended:
            raise owner.halt()
        node = attempt.ledger.tree.scope(owner.node, index)
        attributes[attrs.STEP_PATH] = node.path
        span = attempt.journal.child(owner.span, name, attributes)
        frame = Frame(attempt, owner, node, span, task)
        if task is not owner.task:
            frame.branched = True
        attempt.enter(frame)
        return frame
