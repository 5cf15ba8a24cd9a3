"""The one path that every kind of step takes: admit it, run its tries, record how it ended.

It is written once, as generators that yield whatever may have to wait: a driver's method and its
arguments. The driver calls that, or awaits it, and sends the outcome back.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Generator
from types import TracebackType
from typing import Any

from noetic_otel._conventions import attrs, names
from noetic_otel._core import cuts
from noetic_otel._core.admission import Caller, still_open
from noetic_otel._core.attempt import OpenFrame, Try
from noetic_otel._core.completion import complete, fail
from noetic_otel._core.gate import POLL_SECONDS
from noetic_otel._core.interface import AdjustTry, Call, NextTry
from noetic_otel._core.rehearsing import Rehearsing
from noetic_otel._core.starting import Served, admit, admit_completion
from noetic_otel._core.turns import Moment, Turns
from noetic_otel._ledger.node import Node
from noetic_otel._steps.policy import Retry
from noetic_otel._store.states import CUT_SHORT, StepState
from noetic_otel._telemetry.failures import answer_facts, chain_of

Steps = Generator[tuple[Any, ...], Any, Any]
Body = Callable[[OpenFrame], Any]


class Driver(Caller):
    """How one kind of caller, a task or a thread, does what the generators yield."""

    node: Node
    """Of the call, once it has been admitted."""
    commit: Callable[..., Any]
    """Given a function that uses the store, and its arguments."""
    run_body: Callable[[OpenFrame, Body, float | None], Any]
    run_side_effect: Callable[[OpenFrame, Body, float | None], Any]
    sleep: Callable[[float], Any]
    wait: Callable[[OpenFrame], Any]
    """At the gate, or for a moment if the gate does not hold it."""
    wait_for_turn: Callable[[OpenFrame], Any]
    """The same for a call that has its value, which a cancellation must not take from it."""
    take_turn: Callable[[Turns, Moment, bool], Any]
    """Among a resume's replays."""
    linger: Callable[[OpenFrame, float, float], Any] | None = None
    """For a cancellation that came at this call before. Only a task can be cancelled."""
    thrown: tuple[BaseException, TracebackType | None] | None = None

    def remember(self, error: BaseException) -> BaseException:
        """It is about to be thrown into the generator."""
        self.thrown = error, error.__traceback__ and error.__traceback__.tb_next
        return error

    def original(self, raised: BaseException) -> BaseException:
        """Undo a generator's work: it lengthens tracebacks, and wraps a ``StopIteration``."""
        error, traceback = self.thrown or (None, None)
        wrapped = isinstance(error, StopIteration) and raised.__cause__ is error
        if error is not None and (raised is error or wrapped):
            return error.with_traceback(traceback)
        return raised


def run_step(parent: OpenFrame, call: Call, body: Body, driver: Driver) -> Steps:
    step, attempt = call.step, parent.attempt
    branched = parent.branched or driver.task is not parent.task
    turns = attempt.waits.turns if driver.can_wait else None
    try:
        while (frame := (yield driver.commit, admit, parent, call, driver)) is None:
            due_turn, driver.due_turn = driver.due_turn, None
            with turns.reserved(due_turn) if turns and due_turn else contextlib.nullcontext():
                yield driver.wait, parent
    except Exception:
        if turns and turns.is_needed and driver.failed_at:
            yield driver.take_turn, turns, Moment(driver.failed_at), branched
        raise
    driver.node = frame.node
    in_turn = branched and attempt.gate.keeps_order
    rehearsal = Rehearsing.current
    if type(frame) is Served:
        if rehearsal is not None:
            rehearsal.served(parent, call, frame.node)
        if in_turn and _holds_for_older(parent, driver, frame.finished_at):
            yield driver.wait_for_turn, parent
        if turns and turns.is_needed:
            yield driver.take_turn, turns, Moment(frame.finished_at or math.inf), branched
        return frame.value
    began, cut_after = time.monotonic(), None
    # A wait counts its own visits, and lingers before it takes a message.
    if step.kind != names.WAIT:
        frame.node.visits += 1
        cut_after = attempt.waits.cuts.stored.get((frame.path, frame.node.visits))
    try:
        if rehearsal is not None and not rehearsal.enters(frame):
            yield from _stand_by(frame, rehearsal, driver)
        if in_turn and _is_ahead(frame) and _holds_for_older(parent, driver):
            yield driver.wait, frame
        if frame.marker is not None:
            value = yield driver.run_side_effect, frame, body, step.timeout
        elif cut_after and driver.linger:
            try:
                value = yield from run_tries(frame, body, step.retry, step.timeout, driver)
            except Exception:
                yield driver.linger, frame, began, cut_after
                raise
            yield driver.linger, frame, began, cut_after
        elif step.retry is None:
            value = yield driver.run_body, frame, body, step.timeout
        else:
            value = yield from run_tries(frame, body, step.retry, step.timeout, driver)
        if parent is attempt.top and step.id == attempt.run.name:
            while not (yield driver.commit, admit_completion, frame, driver):
                yield driver.wait, frame
    except BaseException as error:
        yield driver.commit, fail, frame, driver.original(error)
        cuts.note(frame, (frame.path, frame.node.visits), began, error)
        raise
    yield driver.commit, complete, frame, value
    if rehearsal is not None:
        rehearsal.completed_with(frame, value)
    if turns and turns.is_needed and (turns.has_line or frame.rerun_cause) and _ends_anew(frame):
        yield driver.take_turn, turns, Moment(), branched
    return value


def run_tries(
    frame: OpenFrame,
    body: Body,
    retry: Retry | None,
    timeout: float | None,
    driver: Driver,
    adjust: AdjustTry = lambda error, planned: planned,
) -> Steps:
    for number in itertools.count(1):
        try:
            with Try(frame):
                return (yield driver.run_body, frame, body, timeout)
        except Exception as error:
            if retry is None or number >= retry.max_attempts or not frame.may_handle(error):
                raise
            plan = adjust(error, NextTry(retry.delay(number), type(error).__qualname__))
            if plan is None:
                raise
            answer = answer_facts(chain_of(error))
        event = {"try": number, attrs.ERROR_TYPE: plan.error_type, "delay": plan.delay}
        frame.span.event(names.RETRY, event | answer)
        yield driver.commit, frame.attempt.transaction.checkpoint, frame.span
        yield driver.sleep, plan.delay
        if plan.afresh:
            yield from begin_try(frame, driver)
        elif frame.is_stopping:
            raise frame.halt()


def begin_try(frame: OpenFrame, driver: Driver, scope: int | None = None) -> Steps:
    """Have the frame's children, or one scope's, run afresh and be served their receipts."""
    attempt = frame.attempt
    # What a failed try left running, as `gather` does, a new one would repeat.
    while frame.open_below and attempt.cancel_strays(frame.node, frame.guard):
        if not driver.can_wait:
            raise still_open(frame.node)
        yield driver.sleep, POLL_SECONDS
    if frame.is_stopping:
        raise frame.halt()
    with attempt.transaction:
        attempt.left_by_tries.update(list(frame.footprint.writes))
        attempt.tree.release(frame.node, scope)


def _stand_by(frame: OpenFrame, rehearsal: Rehearsing, driver: Driver) -> Steps:
    """A rehearsal ends at new work, once concurrent steps have got as far as they can."""
    attempt = frame.attempt
    if frame.branched and driver.can_wait and not attempt.stopped and rehearsal.awaits_others():
        attempt.gate.hold(driver, "new_work", frame)
        yield driver.wait, frame
    rehearsal.end()
    attempt.interrupt(hard=True)
    raise frame.halt()


def _holds_for_older(parent: OpenFrame, driver: Driver, moment: float = math.inf) -> bool:
    """Keep to the order of the earlier attempt. The next call may be one that cannot wait."""
    with parent.attempt.transaction:
        return driver.can_wait and parent.attempt.gate.hold_for_older(driver, moment)


def _ends_anew(frame: OpenFrame) -> bool:
    """Whether no earlier attempt had its value, so that it must come after all that had theirs."""
    assert frame.call is not None
    if frame.node.repeat or frame.call.step.kind == names.WAIT or frame.attempt.stopped:
        return False
    return frame.rerun_cause is None or frame.rerun_cause in (*CUT_SHORT, StepState.FAILED)


def _is_ahead(frame: OpenFrame) -> bool:
    """Whether it is work that no earlier attempt got past, and that meets no side effect."""
    new = frame.marker is None and frame.rerun_cause in (None, "interrupted")
    return new and not frame.attempt.tree.unmet.any_below(frame.node)
