"""Builds the Typer app from the table of commands, and turns errors into messages."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Mapping, Sequence
from typing import Annotated

import typer

from noetic_otel._cli import terminal
from noetic_otel._cli.help import Command, Group
from noetic_otel.errors import NoeticError, UsageError

Commands = Mapping[str, tuple[str, str]]

BAD_USAGE = 2


def run(arguments: list[str], commands: Commands, groups: Sequence[str]) -> None:
    terminal.use_utf8()
    if arguments and arguments[0] in commands:
        commands = {arguments[0]: commands[arguments[0]]}
    elif arguments == ["--version"]:
        commands = {}
    try:
        build(commands, groups)(args=arguments, prog_name="noetic-otel")
    except UsageError as error:
        terminal.fail(error.message, error.hint, error.code)
        sys.exit(BAD_USAGE)
    except NoeticError as error:
        terminal.fail(str(error))
        sys.exit(BAD_USAGE)


def build(commands: Commands, groups: Sequence[str]) -> typer.Typer:
    app = typer.Typer(
        cls=Group,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_root)
    for name, (group, target) in sorted(commands.items(), key=lambda row: groups.index(row[1][0])):
        module, _, attribute = target.partition(":")
        command = getattr(importlib.import_module(f"noetic_otel._cli.{module}"), attribute)
        if isinstance(command, typer.Typer):
            for each in command.registered_commands:
                each.cls = Command
            app.add_typer(command, name=name, cls=Group, rich_help_panel=group)
        else:
            app.command(name, cls=Command, rich_help_panel=group)(command)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        terminal.write(f"noetic-otel {version('noetic-otel')}\n")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    """Run agents durably, and find out from their traces what really happened.

    Exit status: 0 fine, 1 findings, 2 bad usage or unreadable input, 3 incomplete trace.
    """
