"""The commands that load a step's code: ``run``, ``resume`` and ``submit``."""

from __future__ import annotations

import contextlib
import math
import os
import shlex
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from noetic_otel._cli.operate import STILL_GOING, existing_runtime
from noetic_otel._cli.options import JsonOption, StoreOption, parse_labels, parse_time, store_flag
from noetic_otel._cli.requests import request_lines
from noetic_otel._cli.settings import Settings, takes_settings
from noetic_otel._cli.steps import (
    DocumentOptions,
    load_root,
    parse_arguments,
    takes_document_options,
)
from noetic_otel._cli.terminal import say, say_json, say_lines
from noetic_otel._telemetry.content import printable
from noetic_otel.errors import RunFailure, RunPaused, UsageError, kind_of

if TYPE_CHECKING:
    from noetic_otel._runtime.runtime import Runtime
    from noetic_otel._steps.definition import Step
    from noetic_otel._store.records import Run

PAUSED, FAILED, INTERRUPTED, TERMINATED = 4, 5, 130, 143
_NOT_FOUND = ("UNKNOWN_STEP", "UNKNOWN_MODULE", "WORKFLOW_NOT_READABLE")

StepArgument = Annotated[
    str,
    typer.Argument(
        metavar="STEP", help="`module:function`, `path/to/file.py:function` or `workflow.json`."
    ),
]
Arguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[JSON]...", help="The step's arguments, in order. A `str` needs no quotes."
    ),
]
RunIdOption = Annotated[
    str | None,
    typer.Option(
        "--run-id", metavar="ID", help="The run's id. An id that exists means that same run."
    ),
]
LabelOption = Annotated[
    list[str] | None,
    typer.Option("--label", metavar="NAME=VALUE", help="A label to group runs by. Repeatable."),
]
SessionOption = Annotated[
    str | None,
    typer.Option(
        "--session-id", metavar="ID", help="An id that groups related runs in their traces."
    ),
]


@takes_settings
@takes_document_options
def run(
    document: DocumentOptions,
    settings: Settings,
    target: StepArgument,
    arguments: Arguments = None,
    run_id: RunIdOption = None,
    session_id: SessionOption = None,
    label: LabelOption = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run a step durably, and print its result as JSON.

    Exit status: 0 completed, 2 bad usage, 4 paused, 5 failed, 130 or 143 interrupted.
    """
    from noetic_otel._runtime.driving.driver import drive_sync
    from noetic_otel._runtime.engine import Engine
    from noetic_otel._runtime.runtime import Runtime

    step = load_root(target, document)
    args = parse_arguments(step, arguments or [])
    with Runtime(store, **settings) as runtime:
        call = (engine := Engine.of(runtime)).describe(
            step, args, run_id, session_id, None, parse_labels(label)
        )
        _inherit_context(call)
        _report(runtime, call.run_id, lambda: drive_sync(engine, step, args, call), store, as_json)


@takes_settings
@takes_document_options
def resume(
    document: DocumentOptions,
    settings: Settings,
    run_id: Annotated[str, typer.Argument(metavar="RUN", help="The run's id.")],
    target: Annotated[
        str | None,
        typer.Option("--step", metavar="STEP", help="Where its step is now, if it has moved."),
    ] = None,
    unpark: Annotated[
        bool, typer.Option("--unpark", help="Forget the crashes for which it was parked.")
    ] = False,
    queue: Annotated[
        bool, typer.Option("--queue", help="Leave it to a worker, and do not run it here.")
    ] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Resume a run, even a cancelled one, with its stored arguments. This imports its module.

    Exit status: 0 completed, 2 bad usage, 4 paused, 5 failed, 130 or 143 interrupted.
    """
    from noetic_otel._runtime.engine import Engine

    with existing_runtime(store, **settings) as runtime:
        stored = Engine.of(runtime).stored(run_id)
        if queue:
            done = runtime.requeue(run_id, unpark=unpark).status == "completed"
            _report_queued(run_id, "completed" if done else "queued", as_json)
            return
        try:
            step = _stored_root(stored, target, document)
        except UsageError:
            # A completed run needs its code only for the classes that its result may name.
            if stored.status != "completed" or target is not None:
                raise
            step = None
        _report(
            runtime,
            run_id,
            lambda: runtime.resume_sync(run_id, step, unpark=unpark),
            store,
            as_json,
        )


def _stored_root(run: Run, target: str | None, document: DocumentOptions) -> Step:
    from noetic_otel._runtime.targets import is_file, split_target

    place = split_target(run.origin or "")[0]
    moved = run.target and is_file(place) and not os.path.exists(place)
    target = target or (None if moved else run.origin) or run.target
    if target is None:
        raise UsageError(
            "UNKNOWN_STEP",
            f"The store does not say where the step {run.name!r} is.",
            "It is a session's turn: open the session, or add --queue to leave it to a worker."
            if run.session_id and run.name.endswith(".turn")
            else "Add --step module:name.",
        )
    try:
        return load_root(target, document, run.origin)
    except UsageError as error:
        hint = "Say where the step is with --step." if error.code in _NOT_FOUND else error.hint
        raise UsageError(error.code, error.message, hint) from None


@takes_document_options
def submit(
    document: DocumentOptions,
    target: StepArgument,
    arguments: Arguments = None,
    run_id: RunIdOption = None,
    session_id: SessionOption = None,
    label: LabelOption = None,
    at: Annotated[
        str | None, typer.Option(metavar="TIME", help="Start then: 3d from now, or an ISO time.")
    ] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Wait for the result.")] = False,
    timeout: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="Wait for the result, for at most this long."),
    ] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Queue a run for a worker, and print its id. It joins the trace in `$TRACEPARENT`.

    With `--wait`, the exit status is that of `run`, or 6 if the time runs out.
    """
    from noetic_otel._runtime.engine import Engine
    from noetic_otel._runtime.operating import submission
    from noetic_otel._runtime.runtime import Runtime
    from noetic_otel._steps.checks import require_amount

    limit = math.inf if timeout is None else timeout
    require_amount("--timeout", limit)
    delay = None if at is None else parse_time(at, "--at", ahead=True) - time.time()
    step = load_root(target, document)
    args = parse_arguments(step, arguments or [])
    with Runtime(store) as runtime:
        call = (engine := Engine.of(runtime)).describe(
            step, args, run_id, session_id, None, parse_labels(label)
        )
        _inherit_context(call)
        submission.put_off(engine, call, None, delay)
        submission.submit(engine, step, args, call)
        submitted = submission.Submitted[Any](runtime, call.run_id)
        if wait or timeout is not None:
            result = submitted.result_sync
            _report(runtime, call.run_id, lambda: result(limit), store, as_json, watching=True)
        else:
            _report_queued(call.run_id, submitted.status, as_json)


def _inherit_context(call: Run) -> None:
    from noetic_otel._runtime.driving.propagation import remember_caller

    names = ("traceparent", "tracestate", "baggage")
    remember_caller(call, {name: os.environ.get(name.upper(), "").strip() for name in names})


def _report_queued(run_id: str, status: str, as_json: bool) -> None:
    if as_json:
        say_json({"run_id": run_id, "status": status})
    else:
        say(run_id)


def _report(
    runtime: Runtime,
    run_id: str,
    work: Callable[[], Any],
    store: str | None,
    as_json: bool,
    *,
    watching: bool = False,
) -> None:
    """The result goes to standard output, and everything else to standard error."""
    from noetic_otel._runtime.operating.submission import Submitted
    from noetic_otel._runtime.targets import describe_error

    again = f"noetic-otel resume {shlex.quote(run_id)}{store_flag(store)}"
    report: dict[str, Any] = {"run_id": run_id}
    try:
        with contextlib.redirect_stdout(sys.stderr):
            report["result"], exit_status = _as_json(work()), 0
        say(f"Run {run_id} ", ("completed", "green"), ".", error=True)
    except RunPaused:
        report["pending"], exit_status = runtime.pending(run_id), PAUSED
        for request in report["pending"]:
            say_lines([*request_lines(request, store), []], error=True)
        then = "." if watching else f". Answer, then: {again}"
        say(f"Run {run_id} is ", ("paused", "yellow"), then, error=True)
    except (KeyboardInterrupt, SystemExit) as stop:
        then = "goes on." if watching else f"was interrupted. To go on: {again}"
        say(f"Run {run_id} {then}", error=True)
        exit_status = INTERRUPTED
        if isinstance(stop, SystemExit):
            # A status that a step chose could be taken for one of ours.
            exit_status = TERMINATED if stop.code == TERMINATED else FAILED
    except UsageError:
        raise
    except Exception as error:
        if watching and isinstance(error, TimeoutError):
            exit_status = STILL_GOING
            say(str(error), " Is a worker running?", error=True)
        else:
            kind = kind_of(error)
            text = str(error) if isinstance(error, RunFailure) else describe_error(error)
            report["error"], exit_status = {"kind": kind, "message": printable(text)}, FAILED
            say(f"Run {run_id} ", ("did not complete", "red"), f": {text}", error=True)
    if as_json:
        say_json(report | {"status": Submitted(runtime, run_id).status})
    elif "result" in report:
        say_json(report["result"])
    if exit_status:
        raise typer.Exit(exit_status)


def _as_json(value: Any) -> Any:
    def plain(part: Any) -> Any:
        return part.model_dump(mode="json") if hasattr(part, "model_dump") else str(part)

    try:
        return msgspec.Raw(msgspec.json.encode(value, enc_hook=plain))
    except (TypeError, ValueError, RecursionError):
        return repr(value)
