"""Acts on a stored run by its id: cancel it, hand it back to the workers, or rebuild its call."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from noetic_otel.errors import Halt, RunFailure, UsageError
from noetic_otel.ledger import values
from noetic_otel.runtime.checks import require_amount
from noetic_otel.runtime.definition import Step, definition_of, find_step
from noetic_otel.runtime.driving.lifecycle import close_attempt, open_attempt
from noetic_otel.runtime.driving.recovery import holding, recover
from noetic_otel.runtime.operating.decisions import current_user, require_reason
from noetic_otel.runtime.operating.targets import is_same_code
from noetic_otel.store.records import Commit, Run, RunStatus

if TYPE_CHECKING:
    from noetic_otel.runtime.core import Runtime

_POLL_SECONDS = 0.05


def cancel(runtime: Runtime, run_id: str, reason: str | None, timeout: float) -> RunStatus:
    require_reason(reason)
    require_amount("timeout", timeout)
    store, deadline = runtime._store, time.monotonic() + timeout
    if _is_over(runtime, run := runtime._stored(run_id)):
        return run.status
    store.request_cancel(run_id, reason or f"It was cancelled by {current_user()}.")
    if (attempt := runtime._live.get(run_id)) and (first := store.cancel_reason(run_id)):
        attempt.stop(RunFailure("cancelled", first), "cancelled", cancel=True)
    while True:
        try:
            return _cancel_idle(runtime, run_id)
        except UsageError as error:
            if error.code != "RUN_IN_USE":
                raise
        if time.monotonic() >= deadline:
            return "running"
        time.sleep(_POLL_SECONDS)


def _is_over(runtime: Runtime, run: Run) -> bool:
    """A failed run may have left a question open, which only a cancellation withdraws."""
    if run.status == "failed":
        return not runtime._store.pending(run.run_id)
    return run.status in ("completed", "cancelled")


def _cancel_idle(runtime: Runtime, run_id: str) -> RunStatus:
    """A run with no process gets one more attempt, which runs nothing and tells the trace."""
    store = runtime._store
    writer = store.acquire(run_id)
    try:
        run = recover(store, writer, runtime._export.committed)
        if _is_over(runtime, run) or store.cancel_reason(run_id) is None:
            store.request_cancel(run_id, None)
            writer.release()
            return run.status
    except BaseException:
        writer.release()
        raise
    attempt = open_attempt(runtime, run_id, None, held=(writer, run))
    close_attempt(attempt, None, Halt())
    return attempt.run.status


def reopen(runtime: Runtime, run_id: str, *, unpark: bool, queue: bool) -> None:
    """Forget the run's crashes, or put it in the workers' queue, or both."""
    with holding(runtime._store, runtime._stored(run_id).run_id) as writer:
        run = replace(recover(runtime._store, writer, runtime._export.committed))
        if unpark:
            run.crashes, run.crash_path = 0, None
            run.status = "interrupted" if run.status == "parked" else run.status
        if queue:
            require_arguments(run)
            if run.status == "parked":
                raise UsageError(
                    "RUN_PARKED",
                    f"Run {run_id!r} is parked: it died {run.crashes} times at {run.crash_path}.",
                    "Mend the cause, then unpark it as you queue it.",
                )
            run.status, run.submitted, run.updated_at = "queued", True, time.time()
        writer.commit(Commit(run=run))


def call_of(runtime: Runtime, run: Run, step: Step | None) -> tuple[Step, tuple[Any, ...], Run]:
    """The step and arguments that a stored run was started with. Nothing is imported."""
    # Any module may have a `main`, and another's must not carry this run on.
    if step is None and (found := find_step(run.name)) is not None:
        step = found if is_same_code(run.target, definition_of(found)) else None
    if step is None or definition_of(step, "UNKNOWN_STEP").id != run.name:
        where = f", which is {run.target}" if run.target else ""
        raise UsageError(
            "UNKNOWN_STEP",
            f"Run {run.run_id!r} needs the step {run.name!r}{where}.",
            "Import its module, or name that very step.",
        )
    try:
        args = tuple(values.decode(require_arguments(run)))
        return step, args, runtime._describe(step, args, run.run_id)
    except (values.Undecodable, TypeError) as error:
        raise UsageError(
            "RUN_ARGUMENTS_CHANGED",
            f"The stored arguments of run {run.run_id!r} do not fit today's code: {error}.",
            "Resume it with the code that started it, or cancel it.",
        ) from None


def require_arguments(run: Run) -> bytes:
    if run.arguments is None:
        raise UsageError(
            "ARGUMENTS_NOT_STORED",
            f"An argument of run {run.run_id!r} is ignored or has no encoding, so it is not stored"
            " and no other process can make the call.",
            "Call Runtime.run with the arguments, or build that one inside the step.",
        )
    return run.arguments
