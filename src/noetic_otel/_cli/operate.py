"""The commands that answer and stop runs. None of them loads a run's code."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from noetic_otel._cli.options import JsonOption, StoreOption, store_flag
from noetic_otel._cli.requests import request_lines
from noetic_otel._cli.terminal import Line, say, say_json, say_lines
from noetic_otel._cli.waits import awaited, deadline
from noetic_otel._conventions.wording import many

if TYPE_CHECKING:
    from noetic_otel._runtime.operating.operations import StoreOperations
    from noetic_otel._runtime.operating.waiting import Waiting
    from noetic_otel._runtime.runtime import Runtime

STILL_GOING = 6
_WAITS_SHOWN = 10

RequestArgument = Annotated[
    str, typer.Argument(metavar="ID", help="A request's id, from `noetic-otel pending`.")
]
ByOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="Who decides. Default: your user name.")
]
ReasonOption = Annotated[
    str | None, typer.Option(metavar="TEXT", help="The reason, which is kept with the decision.")
]


def pending(
    run_id: Annotated[
        str | None, typer.Argument(metavar="RUN", help="List only what this run waits for.")
    ] = None,
    only_waits: Annotated[
        bool, typer.Option("--waits", help="List every wait for a timer, a message or a child.")
    ] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """List what waits for a person, and then the next few timers, messages and children."""
    from noetic_otel._runtime.operating.decisions import has_expired

    with open_operations(store) as operations:
        if run_id is not None:
            operations.stored(run_id)
        waits = operations.waits(run_id) if only_waits or not as_json else []
        requests = operations.pending(run_id)
        lapsed = sorted({r.run_id for r in operations.store.pending(run_id) if has_expired(r)})
    if as_json:
        say_json(waits if only_waits else requests)
        return
    if only_waits:
        say_lines(map(_wait_line, waits) if waits else [["No run waits."]])
        return
    for request in requests:
        say_lines([*request_lines(request, store), []])
    count = len(requests)
    nothing = "Nothing waits for a person." if waits else "Nothing is pending."
    say(f"{many(count, 'request')} wait{'s' * (count == 1)}." if count else nothing)
    for expired in lapsed:
        say(
            f"A request of {expired} has expired, which counts as a denial. ", _next(expired, store)
        )
    if waits:
        runs = many(len({wait.run_id for wait in waits}), "run waits", "runs wait")
        say_lines([[], [f"{runs} for something else:"], *map(_wait_line, waits[:_WAITS_SHOWN])])
    if len(waits) > _WAITS_SHOWN:
        say((f"These are the next {_WAITS_SHOWN}. --waits lists them all.", "dim"))


def _wait_line(wait: Waiting) -> Line:
    return [
        (wait.run_id, "bold"),
        f"  {awaited(wait.kind, wait.on)}  ",
        (deadline(wait.until), "dim"),
    ]


def approve(
    request_id: RequestArgument,
    by: ByOption = None,
    reason: ReasonOption = None,
    store: StoreOption = None,
) -> None:
    """Let a step that needs approval run, with the arguments that `pending` shows."""
    with open_operations(store) as operations:
        operations.approve(request_id, by=by, reason=reason)
        _confirm(operations, request_id, "Approved", store)


def deny(
    request_id: RequestArgument,
    by: ByOption = None,
    reason: ReasonOption = None,
    store: StoreOption = None,
) -> None:
    """Refuse a step that needs approval. Its call fails as `approval_denied`."""
    with open_operations(store) as operations:
        operations.deny(request_id, by=by, reason=reason)
        _confirm(operations, request_id, "Denied", store)


def resolve(
    request_id: RequestArgument,
    rerun: Annotated[
        bool, typer.Option("--rerun", help="It did not happen: run it, under the same key.")
    ] = False,
    abandon: Annotated[
        bool, typer.Option("--abandon", help="Do not run it: its call fails as `abandoned`.")
    ] = False,
    result: Annotated[
        str | None, typer.Option(metavar="JSON", help="It happened, and gave this value.")
    ] = None,
    by: ByOption = None,
    reason: ReasonOption = None,
    store: StoreOption = None,
) -> None:
    """Say what became of a side effect that may have happened.

    First look in the system that the step writes to. An answer cannot be taken back.
    """
    given: Any = msgspec.UNSET if result is None else msgspec.Raw(os.fsencode(result))
    with open_operations(store) as operations:
        operations.resolve(
            request_id, rerun=rerun, abandon=abandon, result=given, by=by, reason=reason
        )
        _confirm(operations, request_id, "Resolved", store)


def cancel(
    run_id: Annotated[str, typer.Argument(metavar="RUN", help="The run's id.")],
    reason: ReasonOption = None,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long to wait for a live run to stop.")
    ] = 10.0,
    store: StoreOption = None,
) -> None:
    """Cancel a run that has not completed, and withdraw its requests, until `resume`.

    A side effect under way is left to finish. Exit status 6: the run is still stopping.
    """
    from noetic_otel._runtime.engine import Engine

    with existing_runtime(store) as runtime:
        before = Engine.of(runtime).stored(run_id)
        status = runtime.cancel(run_id, reason=reason, timeout=timeout)
    if status == "running":
        say(f"Run {run_id} has been told, and stops when its present step allows.")
        raise typer.Exit(STILL_GOING)
    if status == "cancelled" and not before.is_cancelled:
        say(f"Cancelled run {run_id}.")
    else:
        say(f"Run {run_id} had already ended: {status}.")


@contextmanager
def existing_runtime(location: str | None, **options: Any) -> Iterator[Runtime]:
    """A mistyped path is an error here, not a new, empty store."""
    from noetic_otel._runtime.runtime import Runtime
    from noetic_otel._store import open_store

    durability = options.pop("durability", "process")
    store = open_store(location, durability=durability, create=False)
    with closing(store), Runtime(store, **options) as runtime:
        yield runtime


@contextmanager
def open_operations(location: str | None) -> Iterator[StoreOperations]:
    from noetic_otel._runtime.driving.recovery import open_recovered
    from noetic_otel._runtime.operating.operations import StoreOperations

    with closing(open_recovered(location)) as store:
        yield StoreOperations(store)


def _confirm(operations: StoreOperations, request_id: str, verb: str, store: str | None) -> None:
    request = operations.store.get_request(request_id)
    assert request is not None
    say(f"{verb} {request.step_id} in run {request.run_id}.")
    if others := operations.pending(request.run_id):
        say(f"The run also waits for {', '.join(other.id for other in others)}.")
    else:
        say(_next(request.run_id, store))


def _next(run_id: str, store: str | None) -> str:
    return f"A worker will go on, or: noetic-otel resume {shlex.quote(run_id)}{store_flag(store)}"
