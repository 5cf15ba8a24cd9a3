"""``doctor``: why spans are not arriving or runs are not taken, and what to do about it."""

from __future__ import annotations

import os
import shutil
import time
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from msgspec import Struct

from noetic_otel._cli.options import JsonOption, StoreOption
from noetic_otel._cli.terminal import say, say_json
from noetic_otel._conventions.wording import many
from noetic_otel._telemetry.content import printable
from noetic_otel._units import format_bytes
from noetic_otel.errors import UsageError

if TYPE_CHECKING:
    from noetic_otel._runtime.roster import Untaken

PROBE = "noetic-otel doctor"
_STEPS = 2**40
_LOW_DISK_BYTES = 200_000_000
_NAMED_RUNS = 5
_UNTAKEN = {
    "no_worker": ("no worker is running", "Start one: `noetic-otel worker MODULE`."),
    "no_step": ("no live worker has {step}", "Give it to a worker, or cancel the runs."),
    "no_arguments": (
        "an argument is ignored or has no encoding, and so is not stored",
        "Make the same call with Runtime.run, or cancel the runs.",
    ),
    "refused": ("a worker has refused", ""),
}
_MARKS = {"ok": "green", "warning": "yellow", "problem": "bold red"}


class Check(Struct):
    name: str
    status: Literal["ok", "warning", "problem"]
    message: str
    fix: str = ""

    def __post_init__(self) -> None:
        self.message = printable(self.message)


def doctor(
    store: StoreOption = None,
    endpoint: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="The endpoint to check. Default: the OTEL_EXPORTER_OTLP_* variables.",
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Check the store, its workers, the sampler, the endpoint and the backlog; send a probe span.

    Run it in your program's environment. It exits with 1 if it finds a problem.
    """
    sending = list(_check_endpoint(endpoint))
    exporting = sending[-1].status != "warning"
    checks = [*_check_store(store, exporting), _check_sampler(), *sending]
    healthy = all(check.status != "problem" for check in checks)
    if as_json:
        say_json({"ok": healthy, "checks": checks})
    else:
        for check in checks:
            say((f"{check.status:9}", _MARKS[check.status]), f"{check.name:10}", check.message)
            if check.fix:
                say(" " * 19, check.fix)
    if not healthy:
        raise typer.Exit(1)


def _check_store(location: str | None, exporting: bool) -> Iterator[Check]:
    from noetic_otel._runtime.roster import untaken_runs
    from noetic_otel._store import open_sql_store
    from noetic_otel._telemetry.export import UNCONFIRMED_AT

    try:
        with closing(open_sql_store(location, create=False)) as store:
            counts, taken = store.counts(), store.database.size()
            with store.database.write() as query:
                query("UPDATE noetic_meta SET version = version")
            unconfirmed = store.get_value(UNCONFIRMED_AT)
            stuck = len(store.abandoned()), len(store.list_runs(["parked"]))
            untaken = untaken_runs(store)
    except UsageError as error:
        if error.code == "STORE_NOT_FOUND":
            yield Check("store", "warning", error.message, "The first run will make it.")
        else:
            yield Check("store", "problem", error.message, error.hint)
        return
    runs = f"{counts.running:,} running, {counts.queued:,} queued, {counts.waiting:,} paused"
    yield Check(
        "store", "ok", f"{store.location} is writable and takes {format_bytes(taken)}: {runs}."
    )
    if not store.remote:
        free = shutil.disk_usage(os.path.expanduser(store.location)).free
        if free < _LOW_DISK_BYTES:
            yield Check(
                "disk", "warning", f"Only {format_bytes(free)} is free.", "See `noetic-otel prune`."
            )
    for count, state in zip(stuck, ("left by a dead process", "parked"), strict=True):
        if count:
            yield Check(
                "runs", "warning", f"{many(count, 'run')} {state}.", "See `noetic-otel runs`."
            )
    yield from _check_workers(untaken)
    unsent = many(counts.unsent, "span")
    if counts.unsent and exporting:
        fix = "A live runtime with a working endpoint or provider sends them, as does the next one."
        yield Check("backlog", "warning", f"{unsent} not yet sent.", fix)
    elif counts.unsent:
        yield Check(
            "backlog", "ok", f"{unsent} stored, to be sent once there is an endpoint or a provider."
        )
    elif not unconfirmed:
        yield Check("backlog", "ok", "Nothing waits to be sent.")
    if unconfirmed:
        message = (
            "Some spans are unconfirmed: they went into your provider's processors, and no"
            f" exporter gave a result for them (last at {unconfirmed.decode()})."
        )
        fix = "A processor that filters does that. Otherwise, send through a SpanExporter."
        yield Check("backlog", "warning", message, fix)
    if counts.refused:
        message = f"Endpoints have refused {many(counts.refused, 'span')} for good."
        fix = "Your program's log says why; `noetic-otel export RUN --endpoint URL` sends again."
        yield Check("backlog", "warning", message, fix)


def _check_workers(untaken: list[Untaken]) -> Iterator[Check]:
    groups: dict[tuple[str, str, str], list[str]] = {}
    for run in untaken:
        detail = run.detail.replace(repr(run.run_id), "this id")
        groups.setdefault((run.name, run.reason, detail), []).append(run.run_id)
    for (name, reason, detail), run_ids in groups.items():
        why, fix = _UNTAKEN[reason]
        agent = name.removesuffix(".turn")
        why = why.format(step=f"the step {name!r}" if agent == name else f"the agent {agent!r}")
        more = f" and {len(run_ids) - _NAMED_RUNS:,} more" * (len(run_ids) > _NAMED_RUNS)
        runs = f"{many(len(run_ids), 'run')} of {name} ({', '.join(run_ids[:_NAMED_RUNS])}{more})"
        yield Check(
            "workers", "warning", f"Nobody can take {runs}: {why}.", printable(fix or detail)
        )


def _check_sampler() -> Check:
    from noetic_otel._telemetry.endpoint import sdk_disabled
    from noetic_otel._telemetry.export import environment_sampler

    if sdk_disabled():
        message = "OTEL_SDK_DISABLED is true, so no run is exported."
        return Check("sampler", "problem", message, "Unset it.")
    sampler = environment_sampler()
    name = os.environ.get("OTEL_TRACES_SAMPLER") or "the default"
    # Every standard sampler keeps the trace ids below some bound, and this finds it.
    dropped_from = bisect_left(
        range(_STEPS),
        True,
        key=lambda n: not sampler.should_sample(None, n << 24, "run").decision.is_sampled(),
    )
    kept = dropped_from / _STEPS
    fix = "Unset OTEL_TRACES_SAMPLER to export all. The store keeps every run either way."
    if kept == 1:
        unless = " unless its caller's trace is unsampled" * name.startswith(("the", "parent"))
        return Check("sampler", "ok", f"Every run is exported{unless}.")
    if kept == 0:
        return Check("sampler", "problem", f"The sampler is off ({name}): no run is exported.", fix)
    return Check(
        "sampler", "warning", f"About {kept * 100:.3g}% of runs are exported ({name}).", fix
    )


def _check_endpoint(given: str | None) -> Iterator[Check]:
    from noetic_otel._conventions import names
    from noetic_otel._conventions.span import Span
    from noetic_otel._telemetry.delivery import send_spans
    from noetic_otel._telemetry.endpoint import HTTP_PORT, find_endpoint, otlp_turned_off
    from noetic_otel._telemetry.export import default_resource

    try:
        endpoint = find_endpoint(given)
        if endpoint is None:
            why, fix = "No endpoint is set", (
                f"Set OTEL_EXPORTER_OTLP_ENDPOINT, to http://localhost:{HTTP_PORT} for example."
            )  # fmt: skip
            if otlp_turned_off():
                why, fix = "OTEL_TRACES_EXPORTER does not name otlp", "Unset it."
            yield Check("endpoint", "warning", f"{why}, so spans stay in the store.", fix)
            return
        now, resource = time.time_ns(), default_resource()
        ids = os.urandom(16).hex(), os.urandom(8).hex()
        probe = Span(*ids, None, PROBE, now, now + 1000, scope=names.SCOPE, resource=resource)
        sent = send_spans([probe], endpoint, idle_timeout=0)
    except UsageError as error:
        yield Check("endpoint", "problem", error.message, error.hint)
        return
    if sent.refused:
        message = f"{endpoint} refused the probe span ({sent.reason})."
        yield Check("endpoint", "problem", message, "Check the Collector's own log.")
        return
    service = resource["service.name"]
    if service.startswith("unknown_service"):
        yield Check("service", "warning", f"Spans are from {service}.", "Set OTEL_SERVICE_NAME.")
    yield Check("endpoint", "ok", f"{endpoint} took a probe span: look for trace {probe.trace_id}.")
