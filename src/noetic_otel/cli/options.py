"""The options that commands share."""

from __future__ import annotations

import functools
import inspect
import shlex
from collections.abc import Callable
from typing import Annotated, Any, Concatenate, ParamSpec

import typer

from noetic_otel.cli.source import Source

P = ParamSpec("P")

_WHERE = "Where to read"

StoreOption = Annotated[
    str | None,
    typer.Option(
        "--store",
        metavar="STORE",
        help="A store's path or postgresql:// URL. Default: $NOETIC_STORE, then .noetic/store.db.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
RunArgument = Annotated[
    str | None,
    typer.Argument(metavar="RUN", help="A run id or trace id. Optional if there is only one."),
]
FromOption = Annotated[
    list[str] | None,
    typer.Option(
        "--from",
        metavar="SOURCE",
        help="A trace file, a folder, `-`, or a Jaeger or Tempo URL. Repeatable.",
        rich_help_panel=_WHERE,
    ),
]
SinceOption = Annotated[
    str | None,
    typer.Option(metavar="WHEN", help="How far back to search a server.", rich_help_panel=_WHERE),
]
HeaderOption = Annotated[
    list[str] | None,
    typer.Option(
        "--header",
        metavar="'NAME: VALUE'",
        help="A header for the server. Repeatable.",
        rich_help_panel=_WHERE,
    ),
]
TimeoutOption = Annotated[
    float,
    typer.Option(metavar="SECONDS", help="How long to wait for a server.", rich_help_panel=_WHERE),
]


def _source(
    store: Annotated[
        str | None,
        typer.Option(
            "--store",
            metavar="STORE",
            help="A store's path or postgresql:// URL."
            " Default: $NOETIC_STORE, then .noetic/store.db.",
            rich_help_panel=_WHERE,
        ),
    ] = None,
    origins: FromOption = None,
    since: Annotated[
        str | None,
        typer.Option(
            metavar="WHEN",
            help="How far back to look: 90m, 7d or 2026-01-31T09:00.",
            rich_help_panel=_WHERE,
        ),
    ] = None,
    headers: HeaderOption = None,
    timeout: TimeoutOption = 30.0,
) -> Source:
    return Source.from_options(store, origins or [], since, headers or [], timeout)


def reads_traces(command: Callable[Concatenate[Source, P], None]) -> Callable[..., None]:
    """Give a command the options that say where to read, as a ``Source`` in first place."""

    @functools.wraps(command)
    def closing(source: Source, /, *args: P.args, **options: P.kwargs) -> None:
        with source:
            command(source, *args, **options)

    return shares_options(closing, _source)


def shares_options(command: Callable[..., None], make: Callable[..., Any]) -> Callable[..., None]:
    """Add ``make``'s options to a command, which gets what ``make`` gives as its first argument."""
    shared = inspect.signature(make, eval_str=True).parameters
    own = list(inspect.signature(command, eval_str=True).parameters.values())[1:]

    @functools.wraps(command)
    def wrapper(*args: Any, **options: Any) -> None:
        command(make(**{name: options.pop(name) for name in shared}), *args, **options)

    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*own, *shared.values())]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def store_flag(store: str | None) -> str:
    """A URL may hold a password, so it is never echoed."""
    return "" if store is None else f" --store {'URL' if '://' in store else shlex.quote(store)}"
