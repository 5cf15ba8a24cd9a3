"""Serves a call from an entry or a receipt, and does again what the entry's footprint holds."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from noetic_otel._conventions import attrs, names
from noetic_otel._conventions.span import Link
from noetic_otel._core import edits
from noetic_otel._core.attempt import Attempt, OpenFrame
from noetic_otel._core.interface import Call
from noetic_otel._core.ledger_spans import shown_source, step_attributes
from noetic_otel._core.state import FrameState, version_of
from noetic_otel._ledger import effects, mutation, values
from noetic_otel._ledger.node import Node
from noetic_otel._ledger.retention import Dropped
from noetic_otel._store.records import Entry, Start, Usage
from noetic_otel._store.states import FINISHED, StepState

log = logging.getLogger("noetic_otel")


class Prepared(NamedTuple):
    """An entry that has been decoded, and can now be served without fail."""

    node: Node
    entry: Entry
    value: Any
    apply: Callable[[], Usage | None] | None
    change_arguments: Callable[[], None] | None


def servable(parent: OpenFrame, call: Call, node: Node) -> Entry | None:
    start, step = node.start, call.step
    assert start is not None
    if not call.durable or (call.arguments.opaque and call.key is None):
        return None
    if start.kind == names.WAIT and start.state is not StepState.RECORDED:
        # Its entry is an earlier try's, and would cut this one's sleep short.
        return None
    # A harmless step's receipt stands against retention, not against a retry.
    kept = start.version == step.version and (node.keyed or not node.repeat)
    if start.receipt is not None and (start.guarded or kept):
        inherited = start.receipt.attempt < parent.attempt.run.attempt and not node.keyed
        doubted = start.guarded and inherited and parent.ambiguous is not None
        return None if doubted and not parent.attempt.requests.vouches_for(start) else start.receipt
    if start.guarded and start.state not in FINISHED:
        # A person had it run again, so an older entry no longer says what happened.
        return None
    entry = node.entry
    if entry is not None and (entry.version == step.version or not step.idempotent):
        return entry
    return None


def out_of_step(parent: OpenFrame, entry: Entry) -> list[tuple[tuple[str, str], effects.Follows]]:
    """The keys of the state that no longer hold what the entry's writes replaced."""
    follows: dict[str, effects.Follows] = {}
    if b'"follows"' in entry.effects:
        with contextlib.suppress(values.Undecodable):
            follows = effects.decode(entry.effects).follows
    return [
        ((key, earlier.version), earlier)
        for key, earlier in follows.items()
        if version_of(parent.shared.values.get(key)) != earlier.version
    ]


def prepare(parent: OpenFrame, call: Call, row: Start, node: Node, entry: Entry) -> Prepared:
    """Changes nothing. Raises ``Undecodable`` if the entry is of no use here."""
    signature = call.step.signature
    # Reading the annotation also makes known the classes that the value may name.
    expected = (object,) if signature is None else signature.result_classes
    stored = effects.decode(entry.effects) if entry.effects else None
    change_arguments = None
    if stored is None or not len(stored.arguments):
        value = values.decode(entry.output)
    elif node.keyed and node.start is not None and node.start.digest != row.digest:
        raise values.Undecodable("it changed its arguments, and these are others")
    else:
        changes = bytes(stored.arguments)
        value, change_arguments = mutation.prepare(call.arguments.named, changes, entry.output)
    if not isinstance(value, expected):
        raise values.Undecodable(f"it holds a {type(value).__qualname__}, not the annotated type")
    apply = prepare_effects(parent, stored) if stored else None
    return Prepared(node, entry, value, apply, change_arguments)


def prepare_effects(frame: OpenFrame, stored: effects.Effects) -> Callable[[], Usage | None]:
    """Decode stored effects, and give the function that applies them all under the frame."""
    send_again = frame.attempt.channels.prepare_sends(frame, stored.sends)

    def apply() -> Usage | None:
        state = FrameState(frame)
        for key, earlier in stored.follows.items():
            if earlier.was_read:
                state.read(key)
        contended = {key for key, earlier in stored.follows.items() if earlier.concurrent}
        for key in stored.deleted:
            state.write(key, None, concurrent=key in contended)
        for key, value in stored.state.items():
            state.write(key, bytes(value), concurrent=key in contended)
        send_again()
        if stored.usage is not None:
            frame.add_usage(stored.usage, replayed=True)
        return stored.usage

    return apply


def serve(parent: OpenFrame, call: Call, row: Start, prepared: Prepared) -> Node:
    attempt, (node, entry, _, apply, change_arguments) = parent.attempt, prepared
    attempt.tree.claim(node, parent.node)
    attempt.tree.claim_below(node)
    edits.note_call(parent, call, entry)
    if change_arguments is not None:
        change_arguments()
    if node.keyed:
        node.called_as = row.digest, row.held
        attempt.ledger.entries.moved(node)
    elif not parent.keeps_children:
        attempt.tree.forget(node)
    usage = apply() if apply else None
    for frame in parent.chain():
        frame.footprint.saved_seconds += entry.seconds
    attempt.steps += 1
    trace(parent, call, row, node.path, entry, usage)
    attempt.transaction.commit()
    attempt.announce(parent, call.step, node.path, "step_replayed")
    return node


def trace(
    parent: OpenFrame, call: Call, row: Start, path: str, entry: Entry | None, usage: Usage | None
) -> dict[str, Any]:
    """Add a ``replay`` span, and give its attributes. Only a completed root can have no entry."""
    attempt = parent.attempt
    attributes = step_attributes(call, row, path, attempt.digest)
    name = f"{names.REPLAY} {row.step_id}"
    span = attempt.transaction.add_span(parent.span, name, attributes, "replayed")
    event = {"path": path, "attempt": (entry or row).attempt}
    if entry is not None:
        attributes[attrs.OUTPUT_DIGEST] = entry.output_digest
        attributes[attrs.SAVED_SECONDS] = 0.0 if row.kind == names.WAIT else entry.seconds
        if edits.is_from_other_code(call, entry):
            source = entry.source or (entry.code or {}).get("") or "unknown"
            attributes[attrs.REPLAY_SOURCE] = shown_source(row, source, attempt.digest)
        if entry.seq >= 0:
            attributes[attrs.REPLAY_SEQ] = event["seq"] = entry.seq
        span.record.links.append(Link(entry.trace_id, entry.span_id))
    if usage is not None:
        saved = (
            (attrs.SAVED_INPUT, usage.input_tokens),
            (attrs.SAVED_OUTPUT, usage.output_tokens),
            (attrs.SAVED_COST, usage.cost_usd),
        )
        attributes.update((name, figure) for name, figure in saved if figure is not None)
    span.event(names.REPLAYED, event)
    return attributes


def discard(attempt: Attempt, node: Node, error: values.Undecodable) -> list[Dropped]:
    """Give up on an entry. A receipt stays: a person decides, and the code may yet be mended."""
    log.warning("The stored value of %s cannot be replayed: %s.", node.path, error)
    start = node.start
    assert start is not None
    if start.receipt is not None and start.guarded:
        return []
    start.receipt = None
    return attempt.ledger.drop_corrupt(node)
