"""``ui`` and ``report``."""

from __future__ import annotations

from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from noetic_otel import _clock as clock
from noetic_otel._cli import terminal
from noetic_otel._cli.export import write_whole
from noetic_otel._cli.listening import (
    AllowHostOption,
    HostOption,
    TokenOption,
    check_access,
    listen,
    url_of,
)
from noetic_otel._cli.options import RunArgument
from noetic_otel._cli.remarks import remarks
from noetic_otel._cli.source import Source, reads_runs
from noetic_otel._cli.why import as_json, explanation
from noetic_otel._conventions.wording import many
from noetic_otel._rebuild import explain
from noetic_otel._sources.files import find_files
from noetic_otel._units import format_bytes
from noetic_otel.errors import UsageError, missing_extra

if TYPE_CHECKING:
    from noetic_otel._viewer.run_sources import RunSource
    from noetic_otel._viewer.views import Why

_PORT = 8318
_OTLP_PORT = 4318


@reads_runs
def ui(
    source: Source,
    otlp: Annotated[
        bool, typer.Option("--otlp", help="Also receive spans over OTLP/HTTP, and keep them.")
    ] = False,
    received: Annotated[
        str | None,
        typer.Option(metavar="FOLDER", help="Where --otlp keeps spans. Default: .noetic/received."),
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(
            "--port",
            min=0,
            max=65535,
            metavar="PORT",
            help=f"Default: {_PORT}, or {_OTLP_PORT} with --otlp. 0 takes any free one.",
        ),
    ] = None,
    logs_from: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="Show the OTLP logs in this file or folder. Repeatable."),
    ] = None,
    open_page: Annotated[bool, typer.Option("--open", help="Open it in a browser.")] = False,
    host: HostOption = "127.0.0.1",
    token: TokenOption = None,
    allow_host: AllowHostOption = None,
) -> None:
    """Look at runs in a browser: timeline, conversation, ledger, audit and diff."""
    try:
        from noetic_otel._viewer.server import build_app, serve
    except ModuleNotFoundError as error:
        raise missing_extra("ui", "`noetic-otel ui`") from error
    from noetic_otel._viewer.catalogue import Catalogue, Logs
    from noetic_otel._viewer.received import ReceivedRuns

    if received is not None and not otlp:
        raise UsageError(
            "NOT_RECEIVING",
            "--received was given without --otlp.",
            "Add --otlp, or only read the folder with --from.",
        )
    check_access(host, token, allow_host or [])
    with ExitStack() as stack:
        run_sources = [(_run_source(source), _why(source))]
        for path in logs_from or ():
            find_files(path)
        wanted = (_OTLP_PORT if otlp else _PORT) if port is None else port
        # Exporters count on the port; a person can follow the address that is printed.
        listener = stack.enter_context(listen(host, wanted, or_any=port is None and not otlp))
        received_runs = None
        if otlp:
            from noetic_otel._store.privacy import DEFAULT_FOLDER, ignore_in_git

            folder = Path(received) if received else Path(DEFAULT_FOLDER, "received")
            received_runs = stack.enter_context(closing(ReceivedRuns(folder)))
            ignore_in_git(folder)
            run_sources.append((received_runs, _why(Source(origins=[str(folder)]))))
        names = [host, *(allow_host or ())]
        catalogue = Catalogue(run_sources, remarks, Logs(logs_from or (), source.add_logs))
        app = build_app(catalogue, received_runs, since=source.since, token=token, names=names)
        # So that the list is ready by the time that the page asks for it.
        catalogue.indexes.current(patience=0)
        url = url_of(listener)
        terminal.say("The viewer is at ", (url, "bold"))
        if received_runs:
            terminal.say(
                f"It receives OTLP at {url}v1/traces, and keeps it in {received_runs.label}"
            )
        if token:
            terminal.say("It asks for the token. Exporters send 'Authorization: Bearer TOKEN'.")
        terminal.say(("Press Ctrl-C to stop.", "dim"))
        if open_page:
            typer.launch(url)
        with suppress(KeyboardInterrupt):
            serve(app, listener)


@reads_runs
def report(
    source: Source,
    run_id: RunArgument = None,
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="The file to write; `-` prints.")
    ] = "run.html",
    against: Annotated[
        str | None, typer.Option(metavar="RUN", help="Add a comparison with this other run.")
    ] = None,
) -> None:
    """Write the viewer's page for one run as a single HTML file that works offline."""
    from noetic_otel._viewer.report import build_report

    source.refuse_as_output(output)
    source.rereads = against is not None
    run = source.run(run_id)
    other = None if against is None else source.run(against)
    # A report is passed on, so it says only what the spans do, and names no source.
    page = build_report(run, remarks, lambda it: as_json(explain(it, clock.now()), Source()), other)
    if output == "-":
        # The page says that it is UTF-8, whatever the terminal's encoding.
        try:
            typer.echo(page, nl=False)
        except OSError as error:
            terminal.stop_printing(error)
        return
    write_whole(Path(output), lambda file: file.write(page))
    spans = many(len(run.nodes), "span")
    terminal.say(f"Wrote run {run.run_id!r} to {output} ({spans}, {format_bytes(len(page))}).")
    terminal.say(("It holds all that the spans do, captured content included.", "dim"))


def _why(source: Source) -> Why:
    return lambda run: as_json(explanation(source, run, private=True), source)


def _run_source(source: Source) -> RunSource:
    from noetic_otel._viewer.run_sources import FetchedRuns, FiledRuns, StoredRuns, are_files

    if source.origins:
        source.logs = True
        return FiledRuns(source) if are_files(source.origins) else FetchedRuns(source)
    try:
        source.open_store()
    except UsageError as error:
        # The default store may be yet to come, but one that was named is more likely misspelt.
        if error.code != "STORE_NOT_FOUND" or source.store is not None:
            raise
    return StoredRuns(source)
