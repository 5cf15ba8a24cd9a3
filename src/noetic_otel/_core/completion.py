"""Ends a frame: its span, its entry, its receipt and the drops they cause go in one commit."""

from __future__ import annotations

import logging
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from noetic_otel._conventions import attrs, genai, names
from noetic_otel._conventions.span import MAX_ITEMS
from noetic_otel._core import doubt, edits, failures, lost_answers, settling, unparsed
from noetic_otel._core.attempt import OpenFrame
from noetic_otel._core.interface import Call, Scope
from noetic_otel._core.ledger_spans import note_drops
from noetic_otel._ledger import values
from noetic_otel._ledger.retention import LARGEST_ENTRY
from noetic_otel._steps.bookkeeping import names_drawn_id
from noetic_otel._steps.concurrency import is_cancellation
from noetic_otel._steps.live import ABANDONED, STOP
from noetic_otel._steps.signature import arguments_of
from noetic_otel._store import states
from noetic_otel._store.records import Entry, Start
from noetic_otel._store.states import StepState
from noetic_otel.errors import Halt, UsageError

log = logging.getLogger("noetic_otel")


class _Encoded(Struct):
    output: bytes | None
    effects: bytes = b""
    problem: str | None = None
    """Why no entry can be made of it."""


def complete(frame: OpenFrame, value: Any) -> None:
    """Record a step that returned. Raises ``Halt`` if its body only swallowed one."""
    call, start, attempt = frame.call, frame.node.start, frame.attempt
    assert call is not None and start is not None
    if frame.is_underway:
        return
    try:
        if frame.halted:
            raise Halt
        if frame.owned:
            _end_or_pass_on(frame, value)
        encoded = _encode(frame, call, value)
    except (Halt, UsageError) as error:
        fail(frame, error)
        raise
    attributes = frame.span.record.attributes
    with attempt.transaction:
        call.hooks.on_value(frame, value)
        if start.kind == genai.CHAT:
            failures.keep_before_fallback(frame)
            _warn_if_unpriced(frame)
        if (events := attempt.channels.events).drafts:
            events.end_draft(frame.path, STOP, "end_turn")
        skipped = _reason_to_skip(frame, call, encoded.output or b"")
        seconds = _leave(frame, completed=True)
        entry = None
        if encoded.output is not None:
            attributes[attrs.OUTPUT_DIGEST] = attempt.digest(encoded.output)
            if encoded.problem is None:
                entry = _entry(frame, call, start, encoded, seconds)
        if entry is not None and (start.guarded or (call.receipt and skipped is None)):
            start.receipt = replace(entry, seq=-1)
            attributes[attrs.LEDGER_RECEIPT] = True
            attempt.ledger.entries.cover_below(frame.node)
        elif start.guarded:
            attempt.waits.would_lose_work = True
        attempt.transaction.save_start(start, sync=start.guarded)
        if skipped is not None:
            states.end(start, skipped)
            attributes[attrs.LEDGER_SKIPPED] = skipped.value
            _end_unrecorded(frame, "skipped")
        elif entry is None:
            _refuse(frame, start, StepState.UNSERIALISABLE, {}, encoded.problem)
        elif (limit := attempt.ledger.retention.max_entry_bytes) and entry.size > limit:
            attributes[attrs.LEDGER_BYTES] = entry.size
            problem = f"its entry is {entry.size} bytes, over max_entry_bytes={limit:.0f}"
            details = {"bytes": entry.size, "limit": int(limit)}
            _refuse(frame, start, StepState.OVERSIZE, details, problem)
        else:
            _record(frame, start, entry)
        _let_go(frame)
    if frame.marker is not None and attempt.is_cut_off:
        log.warning(
            "%s had its effect, but this process has lost run %r, and may have stored no receipt."
            " If the run asks about it, do not answer with --rerun.",
            start.path, attempt.run.run_id,
        )  # fmt: skip
    attempt.announce(frame, call.step, start.path, "step_completed")


def fail(frame: OpenFrame, error: BaseException) -> None:
    """End a step whose body raised."""
    call, start, attempt = frame.call, frame.node.start, frame.attempt
    assert call is not None and start is not None
    with attempt.transaction:
        if not frame.ended:
            frame.end_owned()
            states.end(start, StepState(_end_badly(frame, error)))
            start.failed_at = attempt.transaction.now() / 1e9
            failures.note_model(frame, error)
            if frame.marker is not None:
                start.error = doubt.encode_error(error) if start.state is StepState.FAILED else None
                attempt.tree.errors[start.path] = start
                if isinstance(error, call.step.no_effect_on):
                    states.had_no_effect(start, frame.marker.before)
                    frame.span.record.attributes[attrs.NO_EFFECT] = True
                else:
                    doubt.leave_in_doubt(frame, lost_answers.may_be_reworded(frame, error))
            if start.state is StepState.FAILED and not frame.halted:
                failures.note(frame, error)
                unparsed.note_failure(frame, error)
            _prepare_for_next_try(frame, call, start, error)
            attempt.transaction.save_start(start)
            attempt.transaction.commit(insist=start.guarded)
    attempt.channels.events.end_draft(frame.path, ABANDONED, "error")
    attempt.announce(frame, call.step, start.path, "step_failed")


def withhold(frame: OpenFrame, error: BaseException) -> None:
    """End a step whose body was not allowed to start."""
    start, attempt = frame.node.start, frame.attempt
    assert start is not None
    frame.span.record.attributes[attrs.STEP_RAN] = False
    states.withhold(start, StepState(_end_badly(frame, error)))
    if (
        frame.node.has_effect or (start.error and start.footprint is None)
    ) and not frame.node.keyed:
        attempt.tree.offer_again(frame.node, [start.digest])
    attempt.transaction.save_start(start)
    attempt.transaction.commit(insist=True)


def leave_scope(frame: OpenFrame, scope: Scope, error: BaseException | None) -> None:
    transaction = frame.attempt.transaction
    with transaction:
        frame.end_owned()
        failure = error or scope.handled
        if failure is None and not frame.halted:
            _leave(frame, completed=True)
            transaction.close_span(frame.span, "completed")
            _let_go(frame)
        else:
            _end_badly(frame, failure or Halt())
        if scope.settles and error is None:
            settling.settle(frame, scope.index)
        if failure is not None or not scope.followed:
            transaction.commit()


def abandon(frame: OpenFrame, error: BaseException) -> None:
    """End a step or scope whose task will never do so."""
    if frame.call is None:
        leave_scope(frame, Scope(0, ""), error)
    else:
        fail(frame, error)


def outcome_of(frame: OpenFrame, error: BaseException) -> str:
    stopped = frame.attempt.stopped
    if stopped is not None and (frame.halted or is_cancellation(error)):
        return stopped.outcome
    if is_cancellation(error) or isinstance(error, GeneratorExit):
        return "cancelled"
    return "interrupted" if isinstance(error, KeyboardInterrupt | SystemExit) else "failed"


def _warn_if_unpriced(frame: OpenFrame) -> None:
    attempt, attributes = frame.attempt, frame.span.record.attributes
    is_limited = attempt.budget is not None and attempt.budget.cost is not None
    if is_limited and attrs.COST not in attributes and not attempt.has_unpriced:
        attempt.has_unpriced = True
        log.warning(
            "The cost budget of run %r leaves out %s, whose price or usage is unknown. Give its"
            " model prices=, or limit the run's steps too. Later such calls are not logged.",
            attempt.run.run_id, frame.path,
        )  # fmt: skip


def _end_or_pass_on(frame: OpenFrame, value: Any) -> None:
    """A value with no encoding may be the very stream, which the step's caller will then read."""
    try:
        values.encode(value)
    except values.Unserialisable:
        if (heir := frame.open_ancestor()).parent is not None:
            owned, frame.owned = frame.owned, ()
            for each in owned:
                each.pass_to(heir)
    frame.end_owned()


def _prepare_for_next_try(frame: OpenFrame, call: Call, start: Start, error: BaseException) -> None:
    """The caller may catch the error, and make this call again or another in its place."""
    attempt, node = frame.attempt, frame.node
    attempt.left_by_tries.update(list(frame.footprint.writes))
    if frame.parent is attempt.top and start.state is StepState.FAILED:
        failures.forget(frame, error)
    if frame.is_stopping:
        return
    if not node.keyed:
        digests = {start.digest}
        if frame.footprint.arguments is not None:
            digests.add(attempt.digest(arguments_of(call.arguments.named).json))
        attempt.tree.offer_again(node, digests)
    if is_cancellation(error) and not frame.is_cancelled_by_us:
        doubt.unwind(attempt, node)


def _encode(frame: OpenFrame, call: Call, value: Any) -> _Encoded:
    signature, footprint, output = call.step.signature, frame.footprint, None
    try:
        output = values.encode(value)
        if signature is not None and not isinstance(value, signature.result_classes):
            raise values.Unserialisable(
                f"it returned a {type(value).__qualname__}, which its annotation does not allow"
            )
        if call.arguments.opaque and call.key is None:
            name = call.arguments.opaque[0]
            raise values.Unserialisable(
                f"its argument {name!r} has no encoding (if that does not decide the result, add"
                f" ignore=[{name!r}])"
            )
        effects = b""
        if footprint.arguments is not None or not footprint.is_empty:
            effects = _encode_footprint(frame, call, value)
    except values.Unserialisable as error:
        return _Encoded(output, problem=str(error))
    if (size := len(output) + len(effects)) > LARGEST_ENTRY and call.durable:
        cap = frame.attempt.ledger.retention.max_entry_bytes
        if not (cap and size > cap and call.step.idempotent and not call.receipt):
            raise UsageError(
                "VALUE_TOO_LARGE",
                f"Step {call.step.id!r} gave {size:,} bytes to store, and the limit is"
                f" {LARGEST_ENTRY:,}.",
                "Write the data to a file or a bucket, and return its name.",
            )
    return _Encoded(output, effects)


def _encode_footprint(frame: OpenFrame, call: Call, value: Any) -> bytes:
    attempt, footprint = frame.attempt, frame.footprint
    changes = footprint.arguments.changes(value) if footprint.arguments else None
    if changes is not None and changes.objects:
        with attempt.transaction:
            for each in () if footprint.shares_arguments else changes.objects:
                for other in attempt.borrowers.get(each, ()):
                    if not (other.contains(frame) or frame.contains(other)):
                        footprint.shares_arguments = other.footprint.shares_arguments = True
        if footprint.shares_arguments:
            raise values.Unserialisable(
                "an argument changed while a concurrent step had it too (return the change instead)"
            )
    if footprint.accesses is not None and footprint.accesses.interleaved and not call.receipt:
        raise values.Unserialisable(
            "it and a concurrent step took turns to change the state's"
            f" {footprint.accesses.interleaved!r} (give each a key of its own)"
        )
    with attempt.memory:
        return footprint.encode(changes.data if changes else b"")


def _reason_to_skip(frame: OpenFrame, call: Call, output: bytes) -> StepState | None:
    if not call.durable or names_drawn_id(output, call.arguments.json, call.arguments.named):
        return StepState.NOT_DURABLE
    if frame.footprint.received:
        return StepState.RECEIVED
    return StepState.DESCENDANT_OPEN if frame.open_below else None


def _entry(frame: OpenFrame, call: Call, start: Start, encoded: _Encoded, seconds: float) -> Entry:
    attempt, record, signature = frame.attempt, frame.span.record, call.step.signature
    assert encoded.output is not None
    return Entry(
        attempt.ledger.tally.recorded, start.path, start.step_id, start.kind, start.version,
        start.digest, record.attributes[attrs.OUTPUT_DIGEST], signature.source if signature else "",
        encoded.output, encoded.effects, round(seconds + frame.footprint.saved_seconds, 6),
        record.start_ns / 1e9 + seconds, attempt.run.attempt, record.trace_id, record.span_id,
        edits.code_of(frame, call),
    )  # fmt: skip


def _record(frame: OpenFrame, start: Start, entry: Entry) -> None:
    attempt, span = frame.attempt, frame.span
    ledger, transaction, attributes = attempt.ledger, attempt.transaction, span.record.attributes
    if len(span.record.events) > MAX_ITEMS // 2:
        transaction.spill(span)
    before = transaction.savepoint(span)
    recording = ledger.record(frame.node, entry, frame.open_ancestor().node)
    states.end(start, StepState.RECORDED)
    if start.receipt is not None:
        start.receipt.seq = entry.seq
    attributes[attrs.LEDGER_OUTCOME] = "recorded"
    attributes[attrs.LEDGER_SEQ] = entry.seq
    attributes[attrs.LEDGER_BYTES] = entry.size
    attributes[attrs.LEDGER_ENTRIES] = len(ledger.entries)
    transaction.save_entry(entry, ledger.tally)
    if recording.replaced is not None:
        transaction.drop_entries([recording.replaced.seq])
    if recording.evicted:
        note_drops(span, "evicted", recording.evicted, transaction)
    transaction.close_span(span, "completed")
    if transaction.commit(insist=start.guarded):
        ledger.confirm(recording)
        return

    # The entry and its evictions never happened. The span will say so with the next commit.
    transaction.roll_back(before)
    ledger.undo(recording)
    for name in (attrs.LEDGER_SEQ, attrs.LEDGER_EVICTED, attrs.LEDGER_EVICTED_EXPOSED):
        attributes.pop(name, None)
    if start.receipt is not None:
        start.receipt.seq = -1
    states.end(start, StepState.WRITE_FAILED)
    span.event(names.DROP, {"reason": "write_failed", "bytes": entry.size})
    if not attempt.is_cut_off:
        log.warning("The entry of %s could not be written; %s.", start.path, _consequence(start))
    _end_unrecorded(frame, "write_failed")


def _refuse(
    frame: OpenFrame, start: Start, state: StepState, details: dict[str, int], problem: str | None
) -> None:
    attempt, reason = frame.attempt, state.value
    states.end(start, state)
    frame.span.event(names.DROP, {"reason": reason, **details})
    if attempt.ledger.refuse(reason) == 1:
        log.warning(
            "%s was not recorded, because %s; %s. Later %s drops of this run are in the trace, but"
            " are not logged.",
            start.path, problem, _consequence(start), reason,
        )  # fmt: skip
    attempt.transaction.save_entry(None, attempt.ledger.tally)
    _end_unrecorded(frame, reason)


def _consequence(start: Start) -> str:
    if not start.parent:
        return "a later call of the run gets its result only if that can be stored"
    if start.receipt is not None:
        return "its receipt will serve a resume"
    return "a resume will ask a person" if start.guarded else "it will run again on resume"


def _end_unrecorded(frame: OpenFrame, outcome: str) -> None:
    attempt, attributes = frame.attempt, frame.span.record.attributes
    attributes[attrs.LEDGER_OUTCOME] = outcome
    attributes[attrs.LEDGER_ENTRIES] = len(attempt.ledger.entries)
    attempt.transaction.close_span(frame.span, "completed")
    attempt.transaction.commit(insist=frame.guard is frame)


def _end_badly(frame: OpenFrame, error: BaseException) -> str:
    attempt, outcome = frame.attempt, outcome_of(frame, error)
    _leave(frame, completed=False)
    if outcome == "failed":
        frame.span.fail(attempt.stopped.error if frame.halted and attempt.stopped else error)
    attempt.transaction.close_span(frame.span, outcome)
    _let_go(frame, failed=True)
    return outcome


def _leave(frame: OpenFrame, *, completed: bool) -> float:
    """Take the frame off the open ones, account for its time, and give the seconds it took."""
    attempt, node, parent, footprint = frame.attempt, frame.node, frame.parent, frame.footprint
    assert parent is not None
    attempt.leave(frame)
    for each in footprint.arguments.objects if footprint.arguments else ():
        del (others := attempt.borrowers[each])[frame]
        if not others:
            del attempt.borrowers[each]
    frame.span.ends_at = attempt.transaction.now()
    seconds = (frame.span.ends_at - frame.span.record.start_ns) / 1e9
    if node.start is None:
        parent.footprint.child_seconds += footprint.child_seconds
    else:
        parent.footprint.child_seconds += seconds
        node.start.own_seconds = max(0.0, seconds - footprint.child_seconds)
        node.start.own_usage = footprint.own_usage
    if node.children and (completed or attempt.stopped is None):
        diverged = attempt.ledger.leave(node, completed=completed)
        note_drops(frame.span, "diverged", diverged, attempt.transaction)
    return seconds


def _let_go(frame: OpenFrame, *, failed: bool = False) -> None:
    """Hand the entries under it to an ancestor, and drop its node unless that may come again."""
    ledger, parent = frame.attempt.ledger, frame.parent
    assert parent is not None
    if frame.node.below:
        ledger.entries.hand_up(frame.node, frame.open_ancestor().node)
    if not (parent.keeps_children or (failed and frame.call is None)):
        ledger.tree.forget(frame.node)
