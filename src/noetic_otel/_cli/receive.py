"""``receive``."""

from __future__ import annotations

import re
import time
from contextlib import closing, suppress
from typing import Annotated

import typer

from noetic_otel._cli import terminal
from noetic_otel._cli.listening import (
    AllowHostOption,
    HostOption,
    TokenOption,
    check_access,
    listen,
    url_of,
)
from noetic_otel._cli.options import parse_time
from noetic_otel._index import on_postgres
from noetic_otel.errors import UsageError, missing_extra


def receive(
    index: Annotated[
        str,
        typer.Option(
            "--index", metavar="URL", envvar="NOETIC_INDEX", help="The index's postgresql:// URL."
        ),
    ],
    keep: Annotated[
        str, typer.Option(metavar="AGE", help="How long an idle run stays: 30d, or `forever`.")
    ] = "90d",
    content: Annotated[
        bool, typer.Option("--content", help="Keep prompts and all other content too.")
    ] = False,
    port: Annotated[
        int,
        typer.Option(
            "--port",
            min=0,
            max=65535,
            metavar="PORT",
            help="The port to listen on. 0 takes any free one.",
        ),
    ] = 4319,
    host: HostOption = "127.0.0.1",
    token: TokenOption = None,
    allow_host: AllowHostOption = None,
) -> None:
    """Receive spans over OTLP/HTTP, and keep an index of them in PostgreSQL.

    A request is acknowledged once its spans are on the server's disk. Any number of receivers may
    feed one index.
    """
    try:
        from noetic_otel._viewer.index_server import build_app, building
        from noetic_otel._viewer.server import serve
    except ModuleNotFoundError as error:
        raise missing_extra("ui", "`noetic-otel receive`") from error

    seconds = _age(keep)
    check_access(host, token, allow_host or [])
    with closing(on_postgres(index, content=content)) as opened, listen(host, port) as listener:
        opened.prepare()
        with building(opened, seconds) as wake:
            app = build_app(opened, wake, token=token, names=[host, *(allow_host or ())])
            terminal.say("Receiving OTLP at ", (f"{url_of(listener)}v1/traces", "bold"))
            terminal.say(f"The index is {opened.label}. ", ("Press Ctrl-C to stop.", "dim"))
            with suppress(KeyboardInterrupt):
                serve(app, listener)


def _age(text: str) -> float | None:
    text = text.strip().lower()
    if text == "forever":
        return None
    if not re.fullmatch(r"\d{1,9}(\.\d+)?[hdw]", text) or not float(text[:-1]):
        raise UsageError(
            "BAD_AGE", f"--keep got {text!r}.", "Give hours, days or weeks (12h, 30d), or forever."
        )
    return time.time() - parse_time(text, "--keep")
