"""Questions for a person: which call each answer binds to, and what it then means.

An answer binds to a *subject*:

- an approval, to the call's path and the digest of its arguments;
- an answer about a marker, to the path and to which of its runs is in doubt;
- an answer at an unmatched call, to the side effect that is in the way. In a concurrent branch it
  binds to the call's parent and digest too, and it always serves one call only.
"""

from __future__ import annotations

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from noetic_otel.conventions import attrs, names
from noetic_otel.errors import RunFailure, RunPaused
from noetic_otel.ledger.tree import Node
from noetic_otel.runtime import results
from noetic_otel.runtime.definition import Call
from noetic_otel.runtime.frame import Frame
from noetic_otel.store.records import Decision, Request, RequestKind, Run, Start

_QUESTIONS = {
    "approval": "{step} needs approval before it runs.",
    "interrupted": "{step} began in attempt {attempt} and never ended. It may have had its effect.",
    "failed": "{step} failed in attempt {attempt}. It may have had its effect first.",
    "value_lost": "{step} had its effect in attempt {attempt}, but its value cannot be replayed.",
    "ambiguous": "{step} had its effect in attempt {attempt}, under a concurrent step whose"
    " arguments have no encoding. That may have been for another call than this one.",
    "unrecorded": "{step} may have had its effect in another run: one that this was restored or"
    " forked from, or a detached child that was started with another input.",
    "unmatched": "This call of {step} is new, but the one at {other} from attempt {attempt} has"
    " not been made again. They may stand for the same effect.",
}
_MAY_WAKE = (
    " That attempt's {process} fell silent, and is not known to be dead. It could still make the"
    " call, so stop it before you look."
)


class RequestBook:
    """A run's requests, by subject."""

    def __init__(self, stored: Iterable[Request]) -> None:
        self._by_subject: dict[str, list[Request]] = {}
        self._applied: dict[str, list[Request]] = {}
        for request in sorted(stored, key=lambda request: request.created_at):
            self.add(request)
            if request.applied_to is not None:
                self.mark_applied(request, request.applied_to)

    def __bool__(self) -> bool:
        return bool(self._by_subject)

    def add(self, request: Request) -> None:
        self._by_subject.setdefault(request.subject, []).append(request)

    def mark_applied(self, request: Request, path: str) -> None:
        request.applied_to = path
        self._applied.setdefault(path, []).append(request)

    def about(self, subject: str) -> list[Request]:
        return self._by_subject.get(subject, [])

    def applied_to(self, path: str) -> list[Request]:
        return self._applied.get(path, [])

    def unanswered(self) -> list[Request]:
        return [r for found in self._by_subject.values() for r in found if r.decision is None]


@dataclass
class Ruling:
    answers: list[Request] = field(default_factory=list)
    waits: bool = False

    @property
    def stands_in(self) -> Request | None:
        """The answer, if any, that takes the place of the step's body."""
        return next((r for r in self.answers if _answer(r) not in ("approved", "rerun")), None)

    @property
    def repeats(self) -> bool:
        return any(_answer(r) == "rerun" and r.cause != "unmatched" for r in self.answers)


def _answer(request: Request) -> str:
    assert request.decision is not None
    return request.decision.answer


def rule(frame: Frame, call: Call, row: Start, blocker: Node | None) -> Ruling:
    """Find the answers that the call needs. If one is missing, ask, and pause the attempt."""
    ruling = Ruling()
    if row.guarded and (doubt := _doubt(frame, call, row, blocker)) is not None:
        if not _answered(frame, doubt, ruling):
            return ruling
        if ruling.stands_in is not None:
            return ruling
    subject = f"approval {frame.node.path} {row.digest}"
    if call.needs_approval or frame.attempt.requests.about(subject):
        _answered(frame, _ask(frame, call, "approval", subject, "approval", row), ruling)
    return ruling


def _doubt(frame: Frame, call: Call, row: Start, blocker: Node | None) -> Request | None:
    start, path = frame.node.start, frame.node.path
    assert start is not None
    if (call.uncertain or frame.attempt.run.doubtful) and start.runs == 0:
        start.runs, start.fate = 1, "interrupted"
    if start.runs > 0:
        if start.receipt is not None and frame.ambiguous is not None:
            cause = "ambiguous"
        elif frame.attempt.run.doubtful and not start.marked:
            cause = "unrecorded"
        elif start.fate in ("interrupted", "paused", "cancelled"):
            cause = "interrupted"
        else:
            cause = "failed" if start.fate == "failed" else "value_lost"
        return _ask(frame, call, "uncertain", f"marker {path} {start.runs}", cause, start)
    for earlier in frame.attempt.requests.applied_to(path):
        if earlier.cause == "unmatched":
            return earlier
    if blocker is None or blocker.start is None:
        return None
    subject = f"unmatched {blocker.path} {blocker.start.runs}"
    if frame.branched:
        subject += f" {row.parent} {row.digest}"
    return _ask(frame, call, "uncertain", subject, "unmatched", blocker.start)


def _ask(
    frame: Frame, call: Call, kind: RequestKind, subject: str, cause: str, about: Start
) -> Request:
    """The request that stands for this subject, filed now if there is none."""
    attempt, step = frame.attempt, call.step
    earlier = attempt.requests.about(subject)
    if earlier:
        latest = earlier[-1]
        spent = latest.applied_to is not None and cause == "unmatched"
        spent = spent or _no_longer_fits(call, latest)
        if not spent and not (latest.decision and latest.decision.answer == "withdrawn"):
            if latest.decision is None and latest.path != frame.node.path:
                latest.path, latest.arguments = frame.node.path, call.arguments.json.decode()
                attempt.journal.pending.requests.append(latest)
            return latest
    now, signature = time.time(), step.signature
    expiry = step.approval_expiry if kind == "approval" else None
    request = Request(
        id=attempt.unique(f"{subject} {len(earlier)}")[:12],
        run_id=attempt.run.run_id,
        kind=kind,
        path=frame.node.path,
        step_id=step.id,
        cause=cause,
        question=_question(cause, step.id, about, attempt.run),
        arguments=call.arguments.json.decode(),
        created_at=now,
        expires_at=None if expiry is None else now + expiry,
        subject=subject,
        target=signature.target if signature else None,
    )
    if kind == "uncertain":
        request.idempotency_key = attempt.unique(about.path)
        request.result_schema = results.schema_of(signature.returns) if signature else None
    attempt.requests.add(request)
    attempt.journal.pending.requests.append(request)
    attempt.journal.pending.sync = True
    call.hooks.on_request(frame, request)
    return request


def _question(cause: str, step_id: str, about: Start, run: Run) -> str:
    question = _QUESTIONS[cause].format(step=step_id, attempt=about.attempt, other=about.path)
    process = dict(run.silent).get(about.attempt)
    if process and cause in ("interrupted", "unmatched") and about.fate == "interrupted":
        question += _MAY_WAKE.format(process=process)
    return question


def _no_longer_fits(call: Call, request: Request) -> bool:
    """A schema cannot hold all of a type's rules. An answer cannot be changed, so ask again."""
    decision = request.decision
    if decision is None or decision.answer != "result" or call.step.kind != "code":
        return False
    try:
        results.parse(decision.value or b"null", call.step.signature)
    except msgspec.MsgspecError:
        return True
    return False


def _answered(frame: Frame, request: Request, ruling: Ruling) -> bool:
    attempt, now = frame.attempt, time.time()
    if request.decision is None:
        if request.expires_at is not None and request.expires_at <= now:
            settle(frame, request, Decision("expired", "expiry", request.expires_at))
        elif (stored := attempt.store.get_request(request.id)) is not None:
            request.decision = stored.decision
    if request.decision is not None and request.decision.answer != "withdrawn":
        ruling.answers.append(request)
        return True
    ruling.waits = True
    _describe(frame, request, now)
    frame.span.event(
        names.PAUSED, {"request": request.id, "kind": request.kind, "cause": request.cause}
    )
    attempt.waits_for.append(request.id)
    attempt.stop(RunPaused(attempt.run.run_id, ()), "paused")
    return False


def settle(frame: Frame, request: Request, decision: Decision) -> None:
    """Close a request on the run's own behalf. If a person answered first, that answer stands."""
    attempt = frame.attempt
    with attempt.journal.lock:
        attempt.commit(insist=True)
        attempt.store.decide(request.id, decision)
        stored = attempt.store.get_request(request.id)
        request.decision = (stored and stored.decision) or decision


def _describe(frame: Frame, request: Request, until: float) -> float:
    waited = round(max(0.0, until - request.created_at), 3)
    frame.span.record.attributes.update(
        {
            attrs.REQUEST_ID: request.id,
            attrs.REQUEST_KIND: request.kind,
            attrs.REQUEST_WAITED: waited,
        }
    )
    return waited


def apply(frame: Frame, ruling: Ruling) -> None:
    """Trace each answer that is used for the first time, and spend it."""
    attempt, call = frame.attempt, frame.call
    assert call is not None
    for request in ruling.answers:
        decision = request.decision
        if request.applied_to is not None or decision is None:
            continue
        attempt.requests.mark_applied(request, frame.node.path)
        attempt.journal.pending.requests.append(request)
        event = {
            "request": request.id,
            "kind": request.kind,
            "answer": decision.answer,
            "by": decision.by,
            "waited_seconds": _describe(frame, request, decision.at),
        }
        if decision.reason and (reason := attempt.journal.content.scrub("reason", decision.reason)):
            event["reason"] = reason
        frame.span.record.attributes[attrs.REQUEST_ANSWER] = decision.answer
        frame.span.event(names.RESOLVED, event)
        call.hooks.on_decision(frame, request)


def value_of(call: Call, request: Request) -> Any:
    """What the step gives its caller when this answer stands in for its body."""
    decision, step = request.decision, call.step
    assert decision is not None
    if decision.answer == "result":
        try:
            return results.parse(decision.value or b"null", step.signature)
        except msgspec.MsgspecError as error:
            message = f"The result that {decision.by} gave does not fit its type: {error}"
            raise RunFailure("step_failed", message, step_id=step.id) from None
    if decision.answer == "expired":
        message = "Nobody approved it in time."
    else:
        message = f"It was {decision.answer} by {decision.by}"
        message += f": {decision.reason}" if decision.reason else "."
    kind = "abandoned" if decision.answer == "abandoned" else "approval_denied"
    raise RunFailure(kind, message, step_id=step.id, by=decision.by, reason=decision.reason)


def account_for(frame: Frame, request: Request, blocker: Node | None) -> None:
    """A given result says that the effect happened, and that this call stands for it."""
    start, attempt = frame.node.start, frame.attempt
    assert start is not None
    if _answer(request) != "result":
        return
    attempt.ledger.tree.claim_below(frame.node)
    start.runs += 1
    start.attempt, start.marked = attempt.run.attempt, attempt.ledger.tree.epoch
    if request.cause != "unmatched":
        frame.span.record.attributes[attrs.RERUN_CAUSE] = "resolved"
    elif blocker is not None and blocker.start is not None:
        blocker.start.accounted = True
        attempt.journal.pending.starts.append(blocker.start)
