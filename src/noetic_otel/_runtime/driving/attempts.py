"""How an attempt opens and closes: its span, and what the run's row then says."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import time
from typing import Any, cast

from msgspec.structs import replace

from noetic_otel import _clock as clock
from noetic_otel._channels.port import port_of
from noetic_otel._conventions import attrs, digests, failures, labels, names
from noetic_otel._conventions.span import Attributes, Link
from noetic_otel._core import completion
from noetic_otel._core.attempt import Attempt
from noetic_otel._core.deadlines import forget_timeouts
from noetic_otel._core.ledger_spans import note_drops, total_attributes
from noetic_otel._core.local_frame import LocalFrame
from noetic_otel._core.placement import PLACE
from noetic_otel._core.waits import prepare_to_wake, wait_attributes
from noetic_otel._ledger import values
from noetic_otel._ledger.exposure import Exposure, LedgerStats, stats_of
from noetic_otel._ledger.retention import LARGEST_ENTRY
from noetic_otel._runtime.driving.propagation import place_in_trace
from noetic_otel._runtime.driving.recovery import recover
from noetic_otel._runtime.driving.suspension import leave_word
from noetic_otel._runtime.engine import Engine
from noetic_otel._runtime.motion import moving
from noetic_otel._steps.concurrency import current_task
from noetic_otel._steps.policy import Budget
from noetic_otel._store.protocol import Writer
from noetic_otel._store.records import Decision, Run, RunStatus, Snapshot, Tally, Wait
from noetic_otel._telemetry.failures import chain_of, facts
from noetic_otel.errors import Halt, RunFailure, RunPaused, StoreError, StoreUnavailable, kind_of

log = logging.getLogger("noetic_otel")


def open_attempt(
    engine: Engine,
    run_id: str,
    budget: Budget | None,
    held: tuple[Writer, Run] | None = None,
    call: Run | None = None,
) -> Attempt:
    """``held`` is the run's writer and its recovered row, if the caller has them already.

    ``call`` says where the code is that makes the attempt, which the run remembers.
    """
    store = engine.store
    writer = held[0] if held else store.acquire(run_id)
    try:
        run = held[1] if held else recover(store, writer, engine.export.committed)
        if run.status == "parked" and run.crashes and not held:
            raise _parked(run)
        if run.is_cancelled and not held:
            raise _cancelled(run)
        if call is not None and run.status != "completed":
            run = replace(run, origin=call.origin, target=call.target)
        attempt = _open(engine, writer, replace(run, attempt=run.attempt + 1), budget)
    except BaseException:
        writer.release()
        raise
    return attempt


def _open(engine: Engine, writer: Writer, run: Run, budget: Budget | None) -> Attempt:
    store = engine.store
    # The commit that raises a run's attempt to 1 comes before any of its ledger.
    first = run.attempt == 1
    snapshot = Snapshot([], [], Tally(), [], [], []) if first else store.snapshot(run.run_id)
    run.caps = engine.caps_for(run)
    port = engine.ports.of(run.run_id)
    port.is_workers = run.run_id in engine.worked
    eager = port.is_workers or run.submitted
    writer = engine.publishing.writer_for(writer, run, port.events, eager=eager)
    attempt = Attempt(engine, writer, run, snapshot, port, budget)
    if not first:
        prepare_to_wake(attempt, functools.partial(moving, attempt))
    transaction, ledger = attempt.transaction, attempt.ledger
    trace_id, parent_id, links = place_in_trace(engine, run)
    run.life_signs = engine.life_signs.name
    attempt.span = span = transaction.open_attempt_span(
        f"{names.ATTEMPT} {run.name}",
        trace_id,
        parent_id,
        run_attributes(run) | {attrs.OPERATION: names.ATTEMPT},
    )
    span.record.links.extend(Link(*link) for link in links)
    attempt.top = LocalFrame(attempt, None, ledger.tree.top, span, None)
    if engine.settings.subprocess:
        attempt.top.ambient = {PLACE: True}
    run.last_span = trace_id, span.record.span_id
    run.first_span = run.first_span or run.last_span
    completed = run.status == "completed"
    run.status, run.updated_at, run.error = (
        run.status if completed else "running",
        time.time(),
        None,
    )

    start = transaction.add_span(span, f"{names.ATTEMPT_START} {run.name}", _loaded(attempt))
    for stored, _ in ledger.unreadable:
        log.warning(
            "Entry %d of run %r is corrupt; its step will run again.", stored.seq, run.run_id
        )
    note_drops(start, "corrupt", ledger.unreadable, transaction)
    if first:
        _trace_delayed_start(attempt)
    transaction.save_run(engine.export.resource)
    if completed:
        return attempt
    reason = store.cancel_reason(run.run_id)
    if not attempt.transaction.commit():
        assert transaction.failure is not None
        raise transaction.failure
    if reason is not None:
        attempt.stop(RunFailure("cancelled", reason), "cancelled")
    elif run.crashes >= engine.settings.max_crashes:
        span.record.attributes[attrs.PARKED] = True
        attempt.stop(_parked(run), "failed")
    return attempt


def _trace_delayed_start(attempt: Attempt) -> None:
    """A run has no spans before its first attempt, which therefore tells of this wait."""
    run, now = attempt.run, clock.now()
    if run.wake_at is not None and run.wake_at <= now:
        found = wait_attributes(Wait("timer", None, run.created_at, run.wake_at))
        found[attrs.WAIT_SECONDS] = max(0.0, now - run.created_at)
        found[attrs.WAIT_ENDED_BY] = "deadline"
        attempt.transaction.add_span(attempt.span, f"{names.WAIT} start", found)


def _parked(run: Run) -> RunFailure:
    return RunFailure(
        "parked",
        f"Run {run.run_id!r} died {run.crashes} times in a row at {run.crash_path}. Mend the"
        f" cause, then: noetic-otel resume {run.run_id} --unpark",
        path=run.crash_path,
    )


def _cancelled(run: Run) -> RunFailure:
    reason = run.error[2].removesuffix(".") if run.error else ""
    return RunFailure(
        "cancelled",
        f"{reason}. Run {run.run_id!r} stays cancelled until: noetic-otel resume {run.run_id}",
    )


def run_attributes(run: Run) -> Attributes:
    known = {
        attrs.SESSION_ID: run.session_id,
        attrs.CONVERSATION_ID: run.session_id,
        attrs.RESOURCE_ID: run.resource_id,
        attrs.PARENT_RUN: run.parent_run,
        **{labels.PREFIX + name: value for name, value in run.labels.items()},
        attrs.CRON_ID: run.cron,
    }
    return {name: value for name, value in known.items() if value is not None}


def _loaded(attempt: Attempt) -> Attributes:
    ledger = attempt.ledger
    caps = {
        attrs.MAX_ENTRIES: ledger.retention.max_entries,
        attrs.MAX_ENTRY_BYTES: ledger.retention.max_entry_bytes,
    }
    return {
        **run_attributes(attempt.run),
        **{name: int(cap) for name, cap in caps.items() if cap and cap < 2**63},
        attrs.STRICT: attempt.host.settings.strict,
        digests.KEY_ID: attempt.digest.key_id,
        attrs.LOADED: len(ledger.entries),
        attrs.NEXT_SEQ: ledger.tally.recorded,
    }


def end_strays(attempt: Attempt, error: BaseException | None) -> bool:
    """Cancel the steps that outlive the root, and say whether any is still open."""
    if not attempt.open:
        return False
    with attempt.transaction:
        for frame in reversed(list(attempt.open)):
            task = frame.task
            is_task = isinstance(task, asyncio.Task)
            if task is current_task() or (is_task and task.get_loop().is_closed()):
                # Only an interrupt in the midst of our own bookkeeping leaves such a frame open.
                completion.abandon(frame, error or asyncio.CancelledError())
        return attempt.cancel_strays(attempt.top.node)


def close_attempt(
    attempt: Attempt, value: Any, error: BaseException | None, *, shutdown: bool = False
) -> BaseException | None:
    """End the attempt, and give what ``run`` should raise.

    ``shutdown`` says that ``error`` is how the end of an event loop or a server reached it.
    """
    run, transaction = attempt.run, attempt.transaction
    try:
        if attempt.is_pausing:
            # Nobody would be left to hear of a cancellation that the watcher has not yet seen.
            with contextlib.suppress(StoreError):
                attempt.check_cancellation()
        stopped = attempt.stopped
        if stopped is not None and (error is not None or stopped.hard or attempt.top.halted):
            interrupt = isinstance(error, KeyboardInterrupt | SystemExit)
            outcome = "interrupted" if interrupt else stopped.outcome
            error = error if interrupt else stopped.error
        elif shutdown:
            outcome = "interrupted"
        else:
            outcome = "completed" if error is None else completion.outcome_of(attempt.top, error)
        if outcome == "paused":
            error = RunPaused(run.run_id, list(dict.fromkeys(attempt.requests.paused_for)))
        if isinstance(error, Halt):
            error = RunFailure("step_failed", "A step passed on the stop of another run.")
        leave_word(attempt, outcome)
        with transaction:
            if outcome == "failed" and error is not None and stopped is None:
                forget_timeouts(attempt, error)
            if (warnings := port_of(attempt).warnings) is not None:
                warnings.flush(final=True)
            if outcome == "interrupted":
                _note_interruption(attempt, error)
            _conclude(attempt, outcome, value, error)
            told = attempt.is_cut_off and error is not None
            if not attempt.transaction.commit(insist=True) and not told:
                error = _unstored(attempt, outcome, error)
    finally:
        attempt.top.ended = True
        transaction.seal()
        if port_of(attempt).attempt in (attempt, None):
            port_of(attempt).close()
        attempt.writer.release()
    if is_over(run) and transaction.failure is None:
        # Only after the release: a cancellation that comes later finds the run idle and ended.
        with contextlib.suppress(StoreError):
            if attempt.store.cancel_reason(run.run_id) is not None:
                attempt.store.request_cancel(run.run_id, None)
    return error


def _note_interruption(attempt: Attempt, error: BaseException | None) -> None:
    """A deploy, a library's ``sys.exit`` and a kill each call for something else."""
    found, stopped = attempt.span.record.attributes, attempt.stopped
    # A signal stops the attempt first, and only then raises in the step.
    if isinstance(error, SystemExit) and (stopped is None or stopped.outcome != "interrupted"):
        found[failures.INTERRUPTED_BY] = "exit"
        if frames := facts(chain_of(error)).get(failures.FRAMES):
            found[failures.FRAMES] = frames
    else:
        found[failures.INTERRUPTED_BY] = "shutdown"


def _unstored(attempt: Attempt, outcome: str, error: BaseException | None) -> BaseException | None:
    """The store does not know how the attempt ended, so its caller must not rely on that."""
    failure, run_id = attempt.transaction.failure, attempt.run.run_id
    if isinstance(failure, StoreError):
        failure = StoreError(
            failure.code,
            f"Run {run_id!r} ended as {outcome}, but that could not be stored, nor"
            f" {attempt.transaction.unstored_spans} spans. {failure.message}",
            f"{failure.hint} Then resume it: work that the store lacks will run again.",
        )
    if failure is None or not isinstance(error, Exception | None):
        # An exit or a cancellation must go on unwinding.
        log.error("The end of run %r could not be stored. It will read as interrupted.", run_id)
        return error
    failure.__cause__ = error
    return failure


def is_over(run: Run) -> bool:
    """Neither a worker nor the same call will run any more of it."""
    return run.status == "completed" or run.is_cancelled


def _conclude(attempt: Attempt, outcome: str, value: Any, error: BaseException | None) -> None:
    run, span, transaction, ledger = attempt.run, attempt.span, attempt.transaction, attempt.ledger
    parked = attrs.PARKED in span.record.attributes
    ran = run.status != "completed"
    run.usage = attempt.top.usage if ran else run.usage
    span.record.attributes.update(total_attributes(_stats(attempt, outcome)))
    if outcome == "completed" and ran:
        diverged = ledger.leave(ledger.tree.top, completed=True)
        note_drops(span, "diverged", diverged, transaction)
        span.record.attributes[attrs.TOTAL_HELD] = len(ledger.entries)
        _report_orphans(attempt)
        run.result = None
        with contextlib.suppress(values.Unserialisable):
            result = values.encode(value)
            run.result = result if len(result) <= LARGEST_ENTRY else None
    elif error is not None and outcome in ("failed", "cancelled"):
        kind = kind_of(error)
        run.error = kind, type(error).__qualname__, _text_of(error)
        if outcome == "failed":
            span.fail(error)
        elif kind == "cancelled":
            reason = transaction.content.scrub("reason", run.error[2])
            span.event(names.CANCELLED, {"reason": reason} if reason else {})
    if outcome == "completed" or (outcome == "cancelled" and attempt.stopped):
        for request in attempt.requests.unanswered():
            request.decision = Decision("withdrawn", "the run's end", time.time())
            transaction.save_request(request)
    if not parked and outcome != "interrupted":
        run.crashes, run.crash_path = 0, None
    run.status = "parked" if parked else cast(RunStatus, outcome)
    if isinstance(error, StoreUnavailable):
        # The run is not at fault, so a worker should take it up again.
        run.status = "interrupted"
    run.updated_at = time.time()
    transaction.save_run()
    transaction.close_span(span, outcome)


def _text_of(error: BaseException) -> str:
    try:
        text = error.message if isinstance(error, RunFailure) else str(error)
    except Exception:
        text = ""
    return text[:2000].encode(errors="replace").decode()


def _stats(attempt: Attempt, outcome: str) -> LedgerStats:
    ledger, tally, exposure = attempt.ledger, attempt.ledger.tally, Exposure()
    if outcome != "completed" and attempt.transaction.commit(insist=True):
        with contextlib.suppress(StoreError):
            exposure = stats_of(attempt.store.snapshot(attempt.run.run_id)).exposure
    return LedgerStats(
        tally.recorded, tally.dropped_oversize, tally.dropped_unserialisable, tally.evicted,
        len(ledger.entries), exposure,
    )  # fmt: skip


def _report_orphans(attempt: Attempt) -> None:
    for node in attempt.ledger.tree.effects.values():
        if (start := node.start) is not None and not start.accounted:
            event = {"path": start.path, "attempt": start.attempt, "step_id": start.step_id}
            attempt.span.event(names.ORPHANED, event)
