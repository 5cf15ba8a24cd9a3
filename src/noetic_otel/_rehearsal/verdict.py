"""From what an observer saw, each step's fate and the run's verdict."""

from __future__ import annotations

from collections.abc import Iterator

from noetic_otel._conventions import genai
from noetic_otel._conventions.wording import some
from noetic_otel._core import edits
from noetic_otel._ledger.node import Node
from noetic_otel._rebuild import causes
from noetic_otel._rebuild.cost import Cost, total
from noetic_otel._rehearsal.observer import Observer, Seen
from noetic_otel._rehearsal.recorded import differences
from noetic_otel._rehearsal.report import Difference, Rehearsal, RehearsedStep, Verdict
from noetic_otel._runtime.targets import describe_error
from noetic_otel._steps.definition import find_step
from noetic_otel._store.records import Request, Run, Start
from noetic_otel._store.states import StepState
from noetic_otel.errors import UsageError

_LOST = ("repeated", "differs", "discarded")
_NO_ENTRY = ("evicted", "oversize", "unserialisable", "write_failed")


class Judge:
    """``outcome`` is what the root gave or raised, if it got that far."""

    def __init__(self, observer: Observer, run: Run, outcome: list[object]) -> None:
        self._observer, self._recorded, self._run = observer, observer.recorded, run
        self._outcome = outcome
        self._error = next((each for each in outcome if isinstance(each, BaseException)), None)
        self._unmet = dict.fromkeys(observer.unmet())
        self._words: dict[str, str] = {}
        """By path, what there is to say of a step besides its cause."""

    def report(self) -> Rehearsal:
        steps = [*map(self._admitted, self._observer.seen), *self._asked()]
        steps += map(self._left, self._unmet)
        lost = [step for step in steps if step.fate in _LOST]
        unreached = [step for step in steps if step.fate == "unreached"]
        verdict, cause, step, reason = self._verdict(steps, lost, unreached)
        cost, at_risk = (total(step.cost for step in group) for group in (lost, unreached))
        return Rehearsal(
            self._run.run_id, verdict, tuple(steps), cost, at_risk,
            cause=cause, path=step.path if step else None, reason=reason,
        )  # fmt: skip

    def _verdict(
        self, steps: list[RehearsedStep], lost: list[RehearsedStep], unreached: list[RehearsedStep]
    ) -> tuple[Verdict, str | None, RehearsedStep | None, str]:
        """What is certain comes before what is not known."""
        error, obstacle = self._error, self._observer.obstacle
        if isinstance(error, UsageError):
            return "refused", error.code, None, f"{error.message} {error.hint}".strip()
        for step in steps:
            if step.fate == "paused" and step.path in self._words:
                return "pauses", step.cause, step, self._words[step.path]
        if {step.fate for step in lost} == {"discarded"} and (retried := self._retried(steps)):
            words = (
                f"{retried.path} failed before it gave its value, and only the value is served. So"
                f" {lost[0].path} may be uncalled just because it came between the tries."
            )
            return "unknown", "failed", retried, words
        if lost:
            step = _innermost_of_first(lost)
            return "repeats", step.cause, step, self._words.get(step.path) or _why(step)
        if obstacle is not None:
            return "unknown", obstacle.cause, None, obstacle.words
        if error is not None and not self._is_expected(error, bool(unreached)):
            return (
                "unknown",
                "raised",
                None,
                f"The code between steps raised {describe_error(error)}.",
            )
        new = next((step for step in steps if step.fate in ("new", "paused")), None)
        if self._observer.completed and new is not None:
            words = f"The completed run has no value for {new.path}, which it would now run."
            return "unknown", new.cause or "new_work", new, words
        if unreached:
            where = f"new work at {new.path}" if new else "a wait"
            left = some([step.path for step in unreached], 3)
            words = f"The run comes to {where} before it has called {left}."
            return "unknown", "new_work" if new else "waits", new or unreached[0], words
        return "replays", None, None, ""

    def _retried(self, steps: list[RehearsedStep]) -> RehearsedStep | None:
        """A served step of a completed run, which its caller had to try more than once."""
        served = (step for step in steps if step.fate == "replayed" and self._observer.completed)
        for step in served:
            old = self._recorded.starts.get(step.path)
            if old and old.raised and old.state is not StepState.FAILED:
                return step
        return None

    def _is_expected(self, error: BaseException, unreached: bool) -> bool:
        """A pause or a wait is no surprise, nor is the error that the run last failed with."""
        attempt, stored = self._observer.attempt, self._run.error
        if attempt and attempt.stopped and attempt.stopped.outcome != "failed":
            return True
        return not unreached and stored is not None and stored[1] == type(error).__qualname__

    def _admitted(self, seen: Seen) -> RehearsedStep:
        node, frame = seen.node, seen.frame
        step = RehearsedStep(node.path, "replayed", step_id=seen.call.step.id)
        if frame is None:
            entry = self._recorded.entries.get(node.path)
            if entry is not None and edits.is_from_other_code(seen.call, entry):
                step.cause = "source_changed"
            return step
        step.fate, step.cause = "entered" if seen.entered else "new", frame.rerun_cause
        if self._observer.completed and not seen.entered and step.cause in _NO_ENTRY:
            # Nothing of a completed run will be repeated, but it cannot be tried without the value.
            return step
        if step.cause is not None and step.cause not in causes.EXPECTED:
            step.fate, step.cost = "repeated", self._recorded.cost([node.path])
            if step.cause == "code_changed" and seen.call.step.kind in genai.PROMPTED_KINDS:
                # Here, since the rehearsal may end before this agent has asked its model.
                below, left = self._observer.steps_under(node), self._recorded.left_behind
                step.cost += self._cost([each for each in below if each.path not in left])
        elif node.path not in self._recorded.starts:
            self._as_replacement(step, seen)
        elif seen.entered and self._observer.completed:
            step.cause = None
            self._compare_result(step, seen)
        return step

    def _as_replacement(self, step: RehearsedStep, seen: Seen) -> None:
        node, agent = seen.node, seen.frame and seen.frame.parent
        if agent and agent.rerun_cause == "code_changed" and seen.call.step.kind == genai.CHAT:
            step.fate, step.cause = "repeated", "code_changed"
            self._words[step.path] = (
                f"The agent {agent.node.path} has another prompt, model or tools, or a tool was"
                f" edited, so its conversation would be paid for again, from {step.path}."
            )
        elif (old := self._displaced(node)) is not None:
            left = list(self._observer.left_in(old))
            self._note_change(step, node, old, seen.call.arguments.json)
            if any(map(self._observer.is_finished_work, left)):
                step.fate, step.cost = "repeated", self._cost(left)
            if effects := [each.path for each in left if each.has_effect]:
                step.fate = "repeated"
                self._words[step.path] = (
                    f"{_why(step)} A person would then be asked about {some(effects, 3)}."
                )
        elif self._observer.completed:
            step.fate, step.cause = "differs", "new_call"
            self._words[step.path] = f"The recorded run never called {step.path}."

    def _displaced(self, node: Node) -> Node | None:
        """The uncalled step whose place a new call takes. As in an audit, equal input is first."""
        new = node.start
        assert new is not None
        alike = [
            (old, start)
            for old in self._unmet
            if (start := old.start) and start.step_id == new.step_id and old.parent is node.parent
            if not old.keyed or node.path.startswith(old.path)
        ]
        same = (old for old, start in alike if start.digest == new.digest)
        if (found := next(same, alike[0][0] if alike else None)) is not None:
            del self._unmet[found]
        return found

    def _note_change(self, step: RehearsedStep, node: Node, old: Node, arguments: bytes) -> None:
        before, now = self._recorded.starts[old.path], node.start
        assert now is not None
        step.replaces = old.path
        if before.digest != now.digest:
            step.differences = self._recorded.arguments(before, arguments)
        elif before.held not in (None, now.held):
            step.differences = (Difference("its closure or self", None, None),)
        if step.fate != "paused":
            same = _definition(before) == _definition(now)
            step.cause = "input_changed" if same else "definition_changed"

    def _compare_result(self, step: RehearsedStep, seen: Seen) -> None:
        assert seen.frame is not None and self._observer.attempt is not None
        attempt, entry = self._observer.attempt, self._recorded.entries.get(step.path)
        is_root = seen.frame.parent is attempt.top
        before = self._run.result if is_root else entry and entry.output
        if before and (now := self._observer.results.get(step.path)) and now != before:
            step.fate, step.cause = "differs", "result_changed"
            step.differences = differences("result", before, now)
            self._words[step.path] = f"{step.path} gives another result from the same values."

    def _asked(self) -> Iterator[RehearsedStep]:
        if (attempt := self._observer.attempt) is None:
            return
        waiting = {request.id: request for request in attempt.requests.unanswered()}
        for request_id in dict.fromkeys(attempt.requests.paused_for):
            if (request := waiting.get(request_id)) is not None:
                yield self._question(request, self._observer.asked.get(request.path))

    def _question(self, request: Request, node: Node | None) -> RehearsedStep:
        step = RehearsedStep(request.path, "paused", request.cause, request.step_id)
        is_new = node is not None and node.path not in self._recorded.starts
        if node is not None and is_new and (old := self._displaced(node)) is not None:
            self._note_change(step, node, old, request.arguments.encode())
        # To wait for an approval is what the program means to do, unless one is thereby lost.
        if request.kind != "approval":
            self._words[step.path] = _why_asked(request)
        elif step.replaces is not None:
            self._words[step.path] = (
                f"{step.path} is not the call that was put to a person as {step.replaces}, so it"
                " needs an approval of its own."
            )
        return step

    def _left(self, node: Node) -> RehearsedStep:
        assert node.start is not None
        left = list(self._observer.left_in(node))
        step = RehearsedStep(node.path, "unreached", None, node.start.step_id, self._cost(left))
        was = self._recorded.starts[node.path].state
        passed = was is not node.start.state is StepState.DIVERGED
        if renamed := self._renamed_to(node):
            self._words[step.path] = (
                f"Today's code has no step {step.step_id!r}, so {step.path} would be thrown away."
                f" If it was renamed to {renamed!r}, give that @step(id={step.step_id!r})."
            )
        if renamed or passed or (self._outcome and self._error is None):
            step.fate, step.cause = "discarded", "unclaimed"
        return step

    def _renamed_to(self, old: Node) -> str | None:
        """That no step has its id proves little alone, since one may be defined as a run goes."""
        assert old.start is not None
        if old.start.kind != "code" or find_step(old.start.step_id) is not None:
            return None
        new = (seen.node for seen in self._observer.seen if seen.frame and not seen.entered)
        starts = (node.start for node in new if node.parent is old.parent and node.start)
        return next((s.step_id for s in starts if s.digest == old.start.digest), None)

    def _cost(self, nodes: list[Node]) -> Cost:
        return self._recorded.cost(n.path for n in nodes if self._observer.is_finished_work(n))


def _innermost_of_first(lost: list[RehearsedStep]) -> RehearsedStep:
    """A step above an edited or differing one shares its fate, but is not the cause."""
    first = lost[0]
    for step in lost[1:]:
        if step.path.startswith(first.path) or (step.fate == "repeated" and "#key:" in step.path):
            first = step
    return first


def _definition(start: Start) -> tuple[str, str, str]:
    return start.kind, start.version, start.settings


def _why(step: RehearsedStep) -> str:
    if step.fate == "discarded":
        return f"{step.path} finished, and the run would go on without it."
    return f"{step.path} would run again. {causes.why(step.cause or '')}"


def _why_asked(request: Request) -> str:
    """The request's own words are for the person who must answer it."""
    if not request.unmet:
        return f"{request.path} may have had its effect already, so a person would be asked."
    return (
        f"The run would come to {request.path} while {some(list(request.unmet), 3)} from an earlier"
        " attempt is not accounted for, so a person would be asked."
    )
