"""Carries out what ``admission`` has decided, in the step's first commit."""

from __future__ import annotations

import time
from typing import Any, NoReturn

from msgspec import Struct

from noetic_otel._conventions import attrs, genai
from noetic_otel._core import (
    completion,
    doubt,
    edits,
    failures,
    marker,
    replay,
    requests,
    state,
    strands,
    unparsed,
)
from noetic_otel._core.admission import (
    Ask,
    Caller,
    Refuse,
    Replay,
    Reraise,
    Run,
    Wait,
    WaitFor,
    decide,
)
from noetic_otel._core.attempt import Marker, OpenFrame
from noetic_otel._core.interface import Call, Scope
from noetic_otel._core.ledger_spans import note_drops, step_attributes
from noetic_otel._core.matching import Match
from noetic_otel._core.rehearsing import Rehearsing
from noetic_otel._core.request_book import ABOUT_OTHERS, answer_of
from noetic_otel._ledger import identity, mutation
from noetic_otel._ledger.node import Node
from noetic_otel._ledger.retention import Dropped
from noetic_otel._store import states
from noetic_otel._store.records import Start
from noetic_otel.errors import RunFailure, StoreError

_KEPT_BYTES = 65_536
_ASK_MODELS = (genai.CHAT, genai.EXECUTE_TOOL)
"""Their arguments are copies of what a model was sent or wrote."""


class Served(Struct):
    """The call has its value, and no body is to run."""

    value: Any
    node: Node
    finished_at: float = 0.0


def admit(parent: OpenFrame, call: Call, caller: Caller) -> OpenFrame | Served | None:
    """An open frame whose body may run, or a value, or ``None`` if the caller must wait first."""
    attempt = parent.attempt
    fingerprint = identity.fingerprint(call.arguments.json)
    row = _row_for(parent, call, fingerprint)
    strand = None if caller.task is parent.task else strands.of(parent, caller.task, caller.job)
    with attempt.transaction:
        if strand is not None:
            row.place = strand.place
            if parent.node.unclaimed:
                attempt.gate.arrive(row.place)
        match decision := decide(parent, call, row, fingerprint, caller):
            case Run():
                frame = _open(parent, call, decision, caller)
                _start(frame, call, decision.match.row, decision.cause)
                return frame
            case Replay(match, prepared):
                node = replay.serve(parent, call, match.row, prepared)
                if strand is not None:
                    strand.called(node)
                unparsed.note_call(parent, call, node, is_replay=True)
                if node.has_effect or node.children:
                    doubt.note_replay(attempt, node, caller.job)
                return Served(prepared.value, node, prepared.entry.completed_at)
            case Ask():
                return _ask_first(parent, call, decision, caller)
            case Reraise(match, error, footprint):
                frame = _open(parent, call, Run(match), caller, counts=False)
                frame.span.record.attributes[attrs.ERROR_REPLAYED] = True
                footprint()
                completion.withhold(frame, error)
                failures.note_replay(frame)
                caller.failed_at = frame.history.row.failed_at
                raise error
            case Wait(reason, topic, due_turn):
                caller.due_turn = due_turn
                attempt.gate.hold(caller, reason, topic)
                if reason == "state":
                    _wake_if_written(parent, topic)
            case WaitFor(node):
                if not node.open:
                    attempt.cancel_strays(node, parent.guard)
            case Refuse():
                _refuse(parent, decision)
    return None


def admit_completion(root: OpenFrame, caller: Caller) -> bool:
    """Whether the run may complete; ``False`` if the caller must wait first. It may pause."""
    attempt = root.attempt
    with attempt.transaction:
        if attempt.stopped is not None or root.guard is not None:
            return True
        unmet = attempt.tree.unmet.in_the_way(root.node, None)
        if unmet and attempt.gate.may_hold(caller, "effects"):
            attempt.gate.hold(caller, "effects", unmet[-1])
            return False
        if not requests.ask_on_completion(root, unmet):
            raise root.halt()
        return True


def open_scope(owner: OpenFrame, scope: Scope, task: Any) -> OpenFrame:
    """Its span needs no commit of its own: its first child's follows at once."""
    attempt = owner.attempt
    with attempt.transaction:
        if owner.ended:
            raise owner.halt()
        node = attempt.tree.scope(owner.node, scope.index)
        scope.attributes[attrs.STEP_PATH] = node.path
        span = attempt.transaction.open_span(owner.span, scope.name, scope.attributes)
        frame = owner.child(node, span, task)
        if task is not owner.task:
            frame.branched = frame.forked = True
        attempt.enter(frame)
    if scope.isolated:
        state.isolate(frame)
    return frame


def _row_for(parent: OpenFrame, call: Call, fingerprint: bytes) -> Start:
    attempt, step = parent.attempt, call.step
    settings = step.fingerprint if call.settings is None else call.settings
    row = Start(
        "", parent.node.path, step.id, step.kind, step.version,
        attempt.digest.seal(fingerprint), attempt.digest.seal(settings) if settings else "",
        attempt.tree.epoch, attempt.run.attempt,
    )  # fmt: skip
    if not step.idempotent:
        row.guarded = True
        row.arguments = call.arguments.json[:_KEPT_BYTES].decode(errors="ignore")
    # What a root holds must never keep its run from resuming.
    held = call.arguments.held if parent.parent is not None else b""
    row.held = attempt.digest.seal(held) if held else ""
    return row


def _wake_if_written(parent: OpenFrame, topic: Any) -> None:
    """A write is not made inside the transaction, so one may have come since the decision."""
    if state.version_of(parent.shared.values.get(topic[0])) == topic[1]:
        parent.attempt.gate.notify(topic)


def _refuse(parent: OpenFrame, refusal: Refuse) -> NoReturn:
    attempt = parent.attempt
    if refusal.error is not None and not isinstance(refusal.error, RunFailure):
        raise refusal.error
    if refusal.error is not None:
        assert refusal.run is not None
        note_drops(attempt.span, "corrupt", _discard(parent, refusal.run), attempt.transaction)
        attempt.stop(refusal.error, "failed")
    raise parent.halt()


def _discard(parent: OpenFrame, run: Run) -> list[Dropped]:
    if run.unreadable is None or run.match.node is None:
        return []
    return replay.discard(parent.attempt, run.match.node, run.unreadable)


def _open(
    parent: OpenFrame, call: Call, run: Run, caller: Caller, *, counts: bool = True
) -> OpenFrame:
    attempt, step, match = parent.attempt, call.step, run.match
    attempt.has_repeated |= run.repeats_work
    corrupt = _discard(parent, run) if run.unreadable else None
    node = _claim(parent, call, match)
    if match.row.place is not None and (strand := strands.of(parent, caller.task, caller.job)):
        strand.called(node)
    attributes = step_attributes(call, match.row, node.path, attempt.digest)
    attributes.update(call.attributes)
    name = f"{step.span_prefix} {call.subject or step.id}"
    span = attempt.transaction.open_span(parent.span, name, attributes, call.span_kind)
    frame = parent.child(node, span, caller.task)
    frame.call = call
    if parent.parent is not None:
        if caller.task is not parent.task:
            frame.branched = frame.forked = frame.concurrent = True
            if call.arguments.opaque and call.key is None and frame.ambiguous is None:
                frame.ambiguous = parent.node
        if step.kind not in _ASK_MODELS and (watch := mutation.watch(call.arguments.named)):
            frame.footprint.arguments = watch
            for each in watch.objects:
                attempt.borrowers.setdefault(each, {})[frame] = None
    edits.note_call(parent, call)
    unparsed.note_call(parent, call, node)
    attempt.enter(frame)
    if corrupt:
        note_drops(span, "corrupt", corrupt, attempt.transaction)
    if match.row.guarded:
        frame.guard = frame
        if counts and not node.has_effect:
            doubt.note_side_effect(frame, caller.job)
        elif counts and caller.job is not None:
            caller.job.effects.append(node)
    return frame


def _claim(parent: OpenFrame, call: Call, match: Match) -> Node:
    attempt, node = parent.attempt, match.node
    if node is None:
        match.row.checks = identity.argument_checks(call.arguments.json)
        node = attempt.tree.add(parent.node, match.row, call.step.escaped_id, match.key_path)
    else:
        if node.claimed:
            # It has come again, after a failure or by its key, and there is no entry to serve.
            attempt.tree.release(node)
            node.repeat |= node.start is not None and node.start.state not in states.FINISHED
        attempt.tree.claim(node, parent.node)
        if node.keyed:
            attempt.ledger.entries.moved(node)
    node.name = node.name or match.name
    node.suspects = match.suspects or node.suspects
    return node


def _ask_first(parent: OpenFrame, call: Call, ask: Ask, caller: Caller) -> OpenFrame | Served:
    """Start the step unless a person has yet to answer, or has given an answer in its place."""
    stopping, row = parent.is_stopping, ask.run.match.row
    frame = _open(parent, call, ask.run, caller)
    try:
        answers = requests.ask(frame, row, ask.questions)
    except StoreError as error:
        # The answer cannot be read, and no handler may carry the run past the question.
        frame.attempt.stop(error, "failed")
        answers = None
    try:
        if answers is None or stopping:
            raise frame.halt()
        requests.apply(frame, answers)
        if (answer := requests.stand_in(answers)) is None:
            again = any(answer_of(r) == "rerun" and r.cause not in ABOUT_OTHERS for r in answers)
            _start(frame, call, row, states.StepState.RESOLVED.value if again else ask.run.cause)
            return frame
        requests.account_for(frame, answer)
        frame.span.record.attributes[attrs.STEP_RAN] = False
        value = call.hooks.value_for(frame, answer, lambda: requests.value_of(call, answer))
    except BaseException as error:
        if Rehearsing.current is not None:
            Rehearsing.current.withheld(frame)
        if not frame.ended:
            completion.withhold(frame, error)
        raise
    completion.complete(frame, value)
    return Served(value, frame.node)


def _start(frame: OpenFrame, call: Call, row: Start, cause: str | None) -> None:
    """Commit the start row. For a side effect it is the marker, which must reach the disk."""
    attempt, start, attributes = frame.attempt, frame.node.start, frame.span.record.attributes
    assert start is not None
    epoch = attempt.tree.epoch
    if start is not row:
        if start.settings != row.settings:
            start.settings, start.reshaped, start.memo = row.settings, epoch, None
        start.kind, start.version = row.kind, row.version
        start.guarded, start.attempt, start.error = row.guarded, row.attempt, None
        start.place, start.failed_tries = row.place, 0
        if frame.node.keyed:
            start.digest, start.held = row.digest, None if start.held is None else row.held
            start.checks = identity.argument_checks(call.arguments.json)
        attempt.tree.lift_doubt(frame.node)
    before = states.Before(start.state, start.runs, start.marked, start.receipt)
    states.begin(start, epoch)
    frame.rerun_cause = cause
    # A call that only waited for its approval now runs for the first time.
    if cause is not None and (before.runs or cause != "paused"):
        attributes[attrs.RERUN_CAUSE] = cause
    attempt.steps += 1
    attempt.transaction.save_start(start, sync=start.guarded)
    if start.guarded:
        start.key = frame.idempotency_key
        start.arguments = row.arguments
        attributes[attrs.KEY_DIGEST] = attempt.digest(start.key.encode())
        frame.marker = Marker(before, time.time())
    call.hooks.on_start(frame)
    stored = attempt.transaction.commit(insist=start.guarded)
    if not stored and (start.guarded or attempt.is_cut_off):
        marker.take_back(frame, before)
    attempt.announce(frame, call.step, start.path, "step_started")
