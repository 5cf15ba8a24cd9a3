"""The options that pick runs, shared by ``runs``, ``advise`` and ``check``."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Annotated, get_args

import typer

from noetic_otel.cli.source import Source
from noetic_otel.cli.when import parse_time
from noetic_otel.errors import UsageError

if TYPE_CHECKING:
    from noetic_otel.rebuild import Run
    from noetic_otel.store.records import Run as Row

PANEL = "Which runs"

RunsArgument = Annotated[
    list[str] | None, typer.Argument(metavar="RUN...", help="Only these runs. Default: all.")
]
StatusOption = Annotated[
    list[str] | None,
    typer.Option(
        "--status",
        metavar="STATUS",
        help="Such as failed or paused. Repeatable.",
        rich_help_panel=PANEL,
    ),
]
NameOption = Annotated[
    str | None,
    typer.Option(
        "--name",
        metavar="PATTERN",
        help="The root step's id; `*` and `?` match anything.",
        rich_help_panel=PANEL,
    ),
]
SessionOption = Annotated[
    str | None,
    typer.Option(
        "--session", metavar="ID", help="The session or conversation.", rich_help_panel=PANEL
    ),
]
UntilOption = Annotated[
    str | None,
    typer.Option(
        "--until", metavar="WHEN", help="Only runs that had started by then.", rich_help_panel=PANEL
    ),
]


def select(
    source: Source,
    run_ids: Sequence[str] | None,
    statuses: Sequence[str] | None,
    name: str | None,
    session: str | None,
    until: str | None,
) -> Iterator[Run]:
    from noetic_otel.rebuild import Run
    from noetic_otel.store.records import RunStatus

    known = (*get_args(RunStatus), "unknown")
    allowed = [word for given in statuses or () for word in given.lower().split(",")]
    if wrong := [word for word in allowed if word not in known]:
        raise UsageError(
            "BAD_STATUS", f"No run has the status {wrong[0]!r}.", f"Use one of: {', '.join(known)}."
        )
    latest = None if until is None else parse_time(until, "--until")

    def wanted(run: Row | Run) -> bool:
        started = run.start_ns / 1e9 if isinstance(run, Run) else run.created_at
        return (
            (not allowed or run.status in allowed)
            and (name is None or run.name == name or fnmatchcase(run.name, name))
            and (session is None or run.session_id == session)
            and (latest is None or started <= latest)
        )

    if not run_ids:
        return source.runs(wanted)
    source.rereads = True
    return filter(wanted, map(source.run, dict.fromkeys(run_ids)))
