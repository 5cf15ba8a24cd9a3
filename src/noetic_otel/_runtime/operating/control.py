"""Acts on a stored run by its id: cancel it, hand it back to the workers, or rebuild its call."""

from __future__ import annotations

import time
from typing import Any

from msgspec.structs import replace

from noetic_otel._ledger import values
from noetic_otel._runtime.driving.attempts import close_attempt, is_over, open_attempt
from noetic_otel._runtime.driving.driver import has_same_arguments
from noetic_otel._runtime.driving.recovery import holding, recover
from noetic_otel._runtime.engine import Engine
from noetic_otel._runtime.launch import launched
from noetic_otel._runtime.operating.decisions import current_user, require_reason
from noetic_otel._runtime.targets import home_of, is_same_code, located, origin_of
from noetic_otel._steps.checks import require_amount
from noetic_otel._steps.definition import Definition, Step, definition_of, find_step
from noetic_otel._store.records import Commit, Run, RunStatus
from noetic_otel.errors import Halt, RunFailure, StoreError, UsageError

StoredCall = tuple[Step, tuple[Any, ...], Run]

_POLL_SECONDS = 0.05


def cancel(engine: Engine, run_id: str, reason: str | None, timeout: float) -> RunStatus:
    require_reason(reason)
    require_amount("timeout", timeout)
    store, deadline = engine.store, time.monotonic() + timeout
    if is_over(run := engine.stored(run_id)):
        return run.status
    store.request_cancel(run_id, reason or f"It was cancelled by {current_user()}.")
    if (attempt := engine.live.get(run_id)) and (first := store.cancel_reason(run_id)):
        attempt.stop(RunFailure("cancelled", first), "cancelled", cancel=True)
    while True:
        try:
            return _cancel_idle(engine, run_id)
        except UsageError as error:
            if error.code != "RUN_IN_USE":
                raise
        if time.monotonic() >= deadline:
            return "running"
        time.sleep(_POLL_SECONDS)


def _cancel_idle(engine: Engine, run_id: str) -> RunStatus:
    """A run with no process gets one more attempt, which runs nothing and tells the trace."""
    store = engine.store
    writer = store.acquire(run_id)
    try:
        run = recover(store, writer, engine.export.committed)
        if is_over(run) or store.cancel_reason(run_id) is None:
            store.request_cancel(run_id, None)
            writer.release()
            return run.status
    except BaseException:
        writer.release()
        raise
    attempt = open_attempt(engine, run_id, None, held=(writer, run))
    if isinstance(error := close_attempt(attempt, None, Halt()), StoreError):
        raise error
    return attempt.run.status


def resumed_call(engine: Engine, run_id: str, step: Step | None, unpark: bool) -> StoredCall:
    """The call of a resume that someone asked for, which also lifts an operator's cancellation."""
    run = engine.stored(run_id)
    if run.status == "completed":
        # None of its code will run, so neither that nor its arguments need exist any more.
        return _root_of(run, step) if step else _nothing, (), run
    step = _root_of(run, step)
    # With no stored arguments it is the same call that will resume it, once that is let through.
    args = () if run.arguments is None else call_of(engine, run, step)[1]
    moved = None if is_same_code(run, definition_of(step)) else definition_of(step)
    if unpark or moved or run.is_cancelled or engine.store.cancel_reason(run_id) is not None:
        run = reopen(engine, run_id, unpark=unpark, moved=moved)
    require_arguments(run)
    return launched(engine.store, run, step), args, located(run, step)


def _nothing() -> None:
    """Stands for the root of a completed run."""


def reopen(
    engine: Engine,
    run_id: str,
    *,
    unpark: bool,
    queue: bool = False,
    moved: Definition | None = None,
) -> Run:
    """Lift the run's cancellation. Also forget its crashes, queue it, or note where its root is."""
    with holding(engine.store, engine.stored(run_id).run_id) as writer:
        run = replace(recover(engine.store, writer, engine.export.committed))
        if run.status == "completed":
            return run
        if run.is_cancelled:
            run.error = None
        if unpark:
            run.crashes, run.crash_path = 0, None
            run.status = "interrupted" if run.status == "parked" else run.status
        if moved is not None and moved.signature is not None:
            run.module, run.target = home_of(moved), moved.signature.target
            run.origin = origin_of(moved)
        if queue:
            require_arguments(run)
            if run.status == "parked":
                raise UsageError(
                    "RUN_PARKED",
                    f"Run {run_id!r} is parked: it died {run.crashes} times at {run.crash_path}.",
                    "Mend the cause, then unpark it as you queue it.",
                )
            run.status, run.submitted, run.updated_at = "queued", True, time.time()
            run.caps = engine.caps_for(run)
        engine.store.request_cancel(run_id, None)
        writer.commit(Commit(run=run))
        return run


def call_of(engine: Engine, run: Run, step: Step | None) -> StoredCall:
    """The step and arguments that a stored run was started with. Nothing is imported."""
    step = _root_of(run, step)
    try:
        args = tuple(values.decode(require_arguments(run)))
        call = engine.describe(step, args, run.run_id)
    except (values.Undecodable, TypeError) as error:
        problem = str(error)
    else:
        if has_same_arguments(engine, run, call, step, args):
            return step, args, located(run, step)
        problem = f"the parameters of {run.name!r}, or their defaults, have changed"
    raise UsageError(
        "RUN_ARGUMENTS_CHANGED",
        f"The stored arguments of run {run.run_id!r} do not fit today's code: {problem}.",
        "Resume it with the code that started it, or cancel it.",
    )


def _root_of(run: Run, step: Step | None) -> Step:
    # A method's `self` is among the stored arguments.
    step = getattr(step, "__func__", step)
    # Any module may have a `main`, and another's must not carry this run on.
    if step is None and (found := find_step(run.name)) is not None:
        step = found if is_same_code(run, definition_of(found)) else None
    if step is None or definition_of(step, "UNKNOWN_STEP").id != run.name:
        where = f", which is {run.target}" if run.target else ""
        raise UsageError(
            "UNKNOWN_STEP",
            f"Run {run.run_id!r} needs the step {run.name!r}{where}.",
            "Import its module, or name that very step.",
        )
    return step


def require_arguments(run: Run) -> bytes:
    if run.arguments is None:
        raise UsageError(
            "ARGUMENTS_NOT_STORED",
            f"An argument of run {run.run_id!r} is ignored or has no encoding, so it is not stored"
            " and no other process can make the call.",
            "Call Runtime.run with the arguments, or build that one inside the step.",
        )
    return run.arguments
