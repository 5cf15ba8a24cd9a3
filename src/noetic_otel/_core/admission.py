"""Decides what a call is to be: replayed, run, asked about, kept waiting or refused.

``decide`` changes nothing, and ``starting`` carries its decision out. The rules are numbered as in
docs/architecture.md.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from msgspec import Struct

from noetic_otel._core import doubt, edits, failures, matching, replay, state, unparsed
from noetic_otel._core.attempt import TRY, OpenFrame
from noetic_otel._core.doubt import Question
from noetic_otel._core.gate import Reason, Waiter
from noetic_otel._core.interface import Call
from noetic_otel._core.matching import Match
from noetic_otel._core.request_book import approval_subject
from noetic_otel._core.threads import Job
from noetic_otel._ledger.node import Node
from noetic_otel._ledger.values import Undecodable
from noetic_otel._store.records import Start
from noetic_otel._store.states import FINISHED, REPLAYABLE, StepState
from noetic_otel.errors import RunFailure, UsageError

_LOST_WORK = {*REPLAYABLE, "evicted", "definition_changed", "code_changed", "state_changed"}
"""The causes for which finished work runs again."""


class Caller(Waiter):
    """The task or thread that makes a call."""

    task: object
    job: Job | None = None
    failed_at = 0.0
    """If it is given a stored error, when that was first raised."""
    due_turn: float | None = None
    """If it waits for the owner of an entry that it may be given, when that entry was made."""


class Replay(Struct):
    match: Match
    prepared: replay.Prepared


class Run(Struct):
    match: Match
    cause: str | None = None
    """Why it runs again, if it has run in an earlier attempt."""
    repeats_work: bool = False
    unreadable: Undecodable | None = None
    """What is wrong with its entry."""


class Ask(Struct):
    """It may run only once these are answered, and an answer may stand in for it."""

    run: Run
    questions: Sequence[Question]


class Reraise(Struct):
    """The run went on from this error before, and must take the same branch now."""

    match: Match
    error: BaseException
    footprint: Callable[[], object] = lambda: None


class Wait(Struct):
    reason: Reason
    topic: Hashable
    due_turn: float | None = None


class WaitFor(Struct):
    """The earlier instance of this call, or a step that it left behind, is still running."""

    node: Node


class Refuse(Struct):
    error: UsageError | RunFailure | None = None
    """Misuse, or a limit that stops the attempt. With neither, the attempt has stopped already."""
    run: Run | None = None


Decision = Replay | Run | Ask | Reraise | Wait | WaitFor | Refuse


def decide(
    parent: OpenFrame, call: Call, row: Start, fingerprint: bytes, caller: Caller
) -> Decision:
    """``row`` is the one that the call would get, and ``fingerprint`` that of its arguments."""
    attempt = parent.attempt
    stopping = attempt.stopped is not None and parent.is_stopping
    # 1. A stopped attempt starts nothing, but a pausing one still files its questions.
    if stopping and not (attempt.is_pausing and (call.needs_approval or row.guarded)):
        return Refuse()
    # 2. Misuse is refused.
    if misuse := _misuse(parent, call):
        return Refuse(misuse)
    match = matching.find(parent, call, row, fingerprint, caller.task)
    node, stale, unreadable = match.node, None, None
    if node is not None:
        entry = replay.servable(parent, call, node)
        # 3. One call does not run twice at once.
        if node.open or (node.claimed and not entry and node.children and attempt.open_under(node)):
            hopeless = not (node.open or caller.can_wait or attempt.stopped)
            return Refuse(still_open(node)) if hopeless else WaitFor(node)
        # 4. An entry or a receipt is replayed, unless the code or the state has changed under it.
        if entry is not None:
            if stopping:
                return Refuse()
            if (owner := _other_owner(node, row)) and _may_wait(parent, caller, "owner", owner):
                return Wait("owner", owner, entry.completed_at)
            earlier = entry.attempt < attempt.run.attempt and not node.served
            if earlier and edits.has_changed(call, entry):
                stale = "code_changed"
            elif node.start and entry.attempt <= node.start.unparsed_in:
                stale = unparsed.CAUSE
            elif earlier and not (node.repeat or call.receipt):
                for topic, follows in replay.out_of_step(parent, entry):
                    if follows.concurrent and _may_wait(parent, caller, "state", topic):
                        return Wait("state", topic)
                    stale = state.rerun_cause(topic[0]) if follows.was_read else stale
            try:
                if stale is None:
                    return Replay(match, replay.prepare(parent, call, match.row, node, entry))
            except Undecodable as error:
                unreadable = error
        # So is the failure of a harmless step, if the run went on from it into a wait.
        elif not stopping and (kept := failures.kept(parent, node)):
            return Reraise(match, *kept)
    begun = node is not None and node.has_effect
    if stopping and not begun and not call.needs_approval:
        return Refuse()
    # 5. A side effect is asked about if it has begun before, or may stand for one that has.
    questions: list[Question] = []
    if row.guarded:
        found = (_before_begun if begun else _before_new)(parent, call, match, caller)
        if not isinstance(found, list):
            return found
        branched = _is_branched(parent, caller)
        questions += doubt.questions_for(parent, call, match.row, match, found, branched)
    # 6. So is a call that needs approval.
    book = attempt.requests
    if call.needs_approval or (node and book and book.about(_approval_of(node, match))):
        questions.append(Question("approval"))
    # 7. strict=True and a budget stop the attempt.
    cause = None if node is None else _rerun_cause(node, call, row, stale, unreadable)
    earlier = node is not None or bool(parent.node.unclaimed)
    lost = _lost_work(parent, call, match, cause, caller) if earlier else None
    run = Run(match, cause, lost is not None, unreadable)
    if lost and attempt.host.settings.strict:
        message = f"{lost} Resume without strict=True to allow that."
        return Refuse(RunFailure("replay_refused", message, step_id=row.step_id, cause=cause), run)
    if attempt.budget and parent.guard is None and (over := _over_budget(parent, row.step_id)):
        return Refuse(over, run)
    # 8. Anything else runs.
    return Ask(run, questions) if questions or stopping else run


def _other_owner(node: Node, row: Start) -> int | None:
    """The place of another task or thread that made this call, and may yet come for its value."""
    place = node.start.place if node.start else None
    return None if node.keyed or node.claimed or place == row.place else place


def still_open(node: Node) -> UsageError:
    return UsageError(
        "STEP_STILL_OPEN",
        f"A try of {node.path} failed while a step that it called still runs.",
        "Make it an async def, which can wait for that step before it tries again.",
    )


def _misuse(parent: OpenFrame, call: Call) -> UsageError | None:
    step = call.step
    if parent.ended or ((tried := TRY.get()) and tried.ended and tried.frame is parent):
        return UsageError(
            "STEP_AFTER_PARENT",
            f"Step {step.id!r} was called after its parent, {parent.node.path}, had ended.",
            "Await every task that a step starts before it returns, or use a detached spawn.",
        )
    if step.idempotent and not call.needs_approval:
        return None
    if call.arguments.opaque and (call.key is None or call.needs_approval):
        name = call.arguments.opaque[0]
        return UsageError(
            "UNIDENTIFIABLE_CALL",
            f"Step {step.id!r} has a side effect or needs approval, but its argument {name!r}"
            " has no encoding, so one call cannot be told from another.",
            f"If {name!r} does not decide what the step does, add ignore=[{name!r}].",
        )
    workers = (frame.footprint.shares_queue for frame in parent.chain())
    if not step.idempotent and call.key is None and any(workers):
        return UsageError(
            "REPLAY_KEY_REQUIRED",
            f"Step {step.id!r} is not idempotent, and runs under workers that share a queue.",
            "They may swap messages on resume, so give the step a replay_key.",
        )
    return None


def _before_begun(
    parent: OpenFrame, call: Call, match: Match, caller: Caller
) -> list[Node] | Reraise | Wait:
    attempt, node = parent.attempt, match.node
    assert node is not None and node.start is not None
    start, book = node.start, attempt.requests
    caught = start.error is not None and not (node.claimed or node.repeat)
    if caught and book.went_on_from(start, made_more=len(attempt.tree.unmet) > 1):
        return _reraise(match) or []
    # A pause would keep concurrent steps from filing their own questions in this attempt.
    beside_others = attempt.tree.unfinished_effects > 1 and _is_branched(parent, caller)
    waits = beside_others and not book.has_answer_about(start)
    return Wait("questions", None) if waits and _may_wait(parent, caller, "questions") else []


def _before_new(
    parent: OpenFrame, call: Call, match: Match, caller: Caller
) -> list[Node] | Reraise | Wait | Refuse:
    """The earlier side effects in its way, once concurrent steps have had their chance."""
    attempt, row, above = parent.attempt, match.row, parent.ambiguous or parent.node
    unmet, named = attempt.tree.unmet, call.key is not None and not call.own_key
    abandoned = doubt.abandoned_effects(attempt, caller.job)
    if not unmet or (obstacle := unmet.obstacle(above, row, named=named)) is None:
        return abandoned
    if parent.is_stopping:
        # Its own call can no longer start, so it may not be in the way at all.
        return Refuse()
    if again := _reraise(match):
        return again
    answered = attempt.requests.stand_ins(row, branched=_is_branched(parent, caller))
    if not answered and _may_wait(parent, caller, "effects"):
        return Wait("effects", obstacle)
    if not caller.can_wait and obstacle is attempt.top.node and _is_elsewhere(parent):
        return abandoned
    return list(dict.fromkeys(unmet.in_the_way(above, row, named=named) + abandoned))


def _reraise(match: Match) -> Reraise | None:
    stored = match.node and match.node.start and match.node.start.error
    error = doubt.decode_error(stored) if stored else None
    return None if error is None else Reraise(match, error)


def _may_wait(parent: OpenFrame, caller: Caller, reason: Reason, topic: Hashable = None) -> bool:
    return parent.attempt.stopped is None and parent.attempt.gate.may_hold(caller, reason, topic)


def _is_branched(parent: OpenFrame, caller: Caller) -> bool:
    return parent.branched or (caller.task is not parent.task and parent.parent is not None)


def _is_elsewhere(parent: OpenFrame) -> bool:
    """Whether all that is unmet belongs to concurrent steps other than the caller's.

    A ``def`` step on an event loop's thread cannot wait for those, since they would wait for it.
    """
    tree = parent.attempt.tree
    branch = next((frame.node for frame in parent.chain() if frame.forked), None)
    if branch is None or parent.ambiguous or tree.unmet.any_below(branch):
        return False
    if branch.start is None or branch.start.born <= tree.first_effect_by:
        return True
    ours = {branch, *branch.ancestors()}
    return all(
        any(above.open and above not in ours for above in effect.ancestors())
        for effect in tree.unmet.within(tree.top)
    )


def _approval_of(node: Node, match: Match) -> str:
    return approval_subject(node.path, match.row.digest)


def _rerun_cause(
    node: Node, call: Call, row: Start, stale: str | None, unreadable: Undecodable | None
) -> str | None:
    start = node.start
    assert start is not None
    if node.repeat or (node.claimed and start.state not in FINISHED):
        return None
    if stale or (unreadable and not (start.guarded and start.receipt)):
        return stale or StepState.CORRUPT.value
    if not call.durable and start.state in REPLAYABLE:
        return StepState.NOT_DURABLE.value
    if start.state is not StepState.RECORDED:
        return start.state.value
    if start.version != row.version:
        return "definition_changed"
    return "evicted" if node.entry is None else StepState.UNSERIALISABLE.value


def _lost_work(
    parent: OpenFrame, call: Call, match: Match, cause: str | None, caller: Caller
) -> str | None:
    """Words for the finished work that the call would do again, while that is still news."""
    attempt = parent.attempt
    if not call.step.idempotent or (attempt.has_repeated and not attempt.host.settings.strict):
        return None
    if match.node is not None and cause in _LOST_WORK:
        return f"{match.node.path} finished in an earlier attempt, and would run again: {cause}."
    if match.node is None and parent.node.unclaimed:
        # Beside concurrent calls, only equal arguments show which one this call replaces.
        digest = None if caller.task is parent.task else match.row.digest
        if sibling := attempt.tree.finished_sibling(parent.node, match.row, digest):
            return f"This call differs from {sibling.path}, which finished earlier."
    return None


def _over_budget(parent: OpenFrame, step_id: str) -> RunFailure | None:
    attempt = parent.attempt
    assert attempt.budget is not None
    spent = (
        ("cost", attempt.budget.cost, attempt.top.usage.cost_usd or 0.0),
        ("steps", attempt.budget.steps, attempt.steps + 1),
        ("duration", attempt.budget.duration, attempt.top.elapsed),
    )
    for field, limit, actual in spent:
        if limit is not None and actual > limit:
            message = f"The run's {field} is {actual:g}, over its budget of {limit:g}."
            details = {"field": field, "limit": limit, "actual": actual}
            return RunFailure("budget_exceeded", message, step_id=step_id, **details)
    return None
