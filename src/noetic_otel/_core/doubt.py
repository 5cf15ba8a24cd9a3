"""When a side effect is in doubt, and which questions therefore stand before a call.

Nothing else decides that. ``questions_for`` only reads; the other functions note new doubts.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from noetic_otel._core import keys, threads
from noetic_otel._core.attempt import Attempt, OpenFrame
from noetic_otel._core.history import any_call
from noetic_otel._core.interface import Call
from noetic_otel._core.matching import Match
from noetic_otel._core.request_book import ABOUT_OTHERS, answer_of, is_exact
from noetic_otel._ledger import values
from noetic_otel._ledger.node import Node
from noetic_otel._store.records import Request, Start
from noetic_otel._store.states import CUT_SHORT, FINISHED, StepState

MARKER = "marker"
"""In place of a cause: the question is about the call's own row, whose state gives the cause."""


class Question(NamedTuple):
    cause: str
    others: Sequence[Node] = ()
    """The earlier side effects that it names."""
    same_call: bool = False
    """The call is the one that failed, and so keeps that one's idempotency key."""
    answered: Request | None = None
    """The request, if it has been asked and answered already."""


def questions_for(
    parent: OpenFrame, call: Call, row: Start, match: Match, unmet: list[Node], branched: bool
) -> Iterator[Question]:
    """For a side effect that has no receipt to serve, in the order in which they are asked."""
    attempt, node = parent.attempt, match.node
    book, run = attempt.requests, attempt.run
    if node is not None and node.has_effect:
        yield Question(MARKER)
        return
    given = book.applied_to(node.path) if node else ()
    for request in [r for r in given if r.cause in ABOUT_OTHERS and answer_of(r) != "rerun"][-1:]:
        yield Question(request.cause, answered=request)
    if call.uncertain or run.doubtful or run.history_lost:
        yield Question(MARKER)
        return
    # Such an answer holds for its call even if another has since cleared what it was about.
    for request in book.stand_ins(row, branched=branched):
        if is_exact(request.subject) and answer_of(request) != "rerun":
            yield Question(request.cause, answered=request)
    if failed := _failure_before(attempt, parent.node, row, match.name):
        yield Question("repeated", [failed[0]], same_call=failed[1])
    above = (each.suspects for each in (node, parent.node, *parent.node.ancestors()) if each)
    if suspects := [effect for found in (match.suspects, *above) for effect in found]:
        yield Question("changed", list(dict.fromkeys(suspects + unmet)))
    elif unmet:
        owed = attempt.tree.unmet
        hidden = all(each not in owed or (each.start and each.start.unwound) for each in unmet)
        yield Question("abandoned" if hidden else "unmatched", unmet)
    else:
        # These cleared the way as the attempt opened, and the trace should say so.
        for request in book.unspent():
            if request.cause in ("unmatched", "abandoned") and answer_of(request) == "rerun":
                yield Question(request.cause, answered=request)


def cause_of_marker(frame: OpenFrame, start: Start) -> str:
    run = frame.attempt.run
    if start.receipt is not None and frame.ambiguous is not None:
        return "ambiguous"
    if (run.doubtful or run.history_lost) and not start.marked:
        return "unrecorded"
    if start.state in CUT_SHORT:
        return "interrupted"
    return "failed" if start.state is StepState.FAILED else "value_lost"


def leave_in_doubt(frame: OpenFrame, reworded: bool = False) -> None:
    """The frame's side effect may or may not have happened, so the next equal call must ask.

    With ``reworded``, the next call of its step must, whatever its arguments. The row goes with the
    step's last commit.
    """
    attempt, node = frame.attempt, frame.node
    assert node.start is not None and node.parent is not None and node.name is not None
    with attempt.transaction:
        equal, same = _lineages(attempt, node.parent, node.start, node.name)
        scope = any_call(attempt, node.start) if reworded else equal
        node.start.doubt = f"{scope} {same}"
        attempt.tree.doubts[scope] = node


def _failure_before(
    attempt: Attempt, parent: Node, row: Start, name: keys.Name
) -> tuple[Node, bool] | None:
    """The failed side effect that a new one may repeat, and whether it is the very same call."""
    if not (doubts := attempt.tree.doubts):
        return None
    equal, same = _lineages(attempt, parent, row, name)
    node = doubts.get(equal) or doubts.get(any_call(attempt, row))
    if node is None or node.start is None or node.start.doubt is None:
        return None
    return node, node.start.doubt.endswith(same)


def _lineages(attempt: Attempt, parent: Node, row: Start, name: keys.Name) -> tuple[str, str]:
    """Without what the calls held, and with it."""
    equal, same = (keys.lineage(parent, row, name, held=held) for held in (False, True))
    return attempt.digest(equal), attempt.digest(same)


def unwind(attempt: Attempt, node: Node) -> None:
    """A cancellation has kept the caller from hearing of the side effects that finished here."""
    with attempt.transaction:
        if attempt.stopped is None:
            effects = node.side_effects()
            attempt.tree.unwind(n for n in effects if n.start and n.start.state in FINISHED)


def abandoned_effects(attempt: Attempt, job: threads.Job | None) -> list[Node]:
    """What a thread did after its waiter gave up on it; for that thread, what was done instead."""
    found: list[Node] = []
    for other in threads.abandoned(attempt):
        if other is job:
            found += attempt.fallbacks.get(other, ())
        elif _began_since(job, other):
            found += (effect for node in other.effects for effect in node.side_effects())
    return [node for node in found if not (node.cleared or (node.start and node.start.accounted))]


def note_side_effect(frame: OpenFrame, job: threads.Job | None) -> None:
    """One has been admitted. What it was asked about must also stand in the way after a kill."""
    attempt = frame.attempt
    for other in threads.abandoned(attempt):
        if other is job:
            attempt.fallbacks.pop(other, None)
        elif _began_since(job, other):
            attempt.tree.unwind(effect for node in other.effects for effect in node.side_effects())
            other.effects.clear()
            attempt.fallbacks.setdefault(other, [frame.node])
    if job is not None:
        job.effects.append(frame.node)


def note_replay(attempt: Attempt, node: Node, job: threads.Job | None) -> None:
    """A receipt is as much in the way of an abandoned thread as the side effect itself was."""
    for other in threads.abandoned(attempt):
        if other is not job and _began_since(job, other) and (effects := node.side_effects()):
            attempt.fallbacks.setdefault(other, effects)
    if job is not None:
        job.effects.append(node)


def _began_since(job: threads.Job | None, other: threads.Job) -> bool:
    """Whether the caller is the one who gave up on the other job, or was started since."""
    return job is None or job is other.parent or job.submitted >= (other.abandoned or 0)


def encode_error(error: BaseException, *, partly: bool = False) -> bytes | None:
    """With ``partly``, ``None`` stands for a field with no encoding, such as an HTTP response."""
    fields = dict(vars(error))
    for name, value in fields.items() if partly else ():
        try:
            values.encode(value)
        except values.Unserialisable:
            fields[name] = None
    with contextlib.suppress(values.Unserialisable):
        return values.encode([type(error), error.args, fields])
    return None


def decode_error(encoded: bytes) -> BaseException | None:
    """As with a value, no constructor of the user's is called."""
    try:
        cls, args, fields = values.decode(encoded)
        if not issubclass(cls, Exception):
            return None
        error: Any = cls.__new__(cls, *args)
        error.args = args
        vars(error).update(fields)
    except (values.Undecodable, TypeError, ValueError):
        return None
    return error  # type: ignore[no-any-return]
