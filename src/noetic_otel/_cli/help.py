"""Help that can be read at any width.

Typer's own tables give each spelling and type a column, which leaves a few words to a line for the
meaning, and cuts long names short.
"""

from __future__ import annotations

import inspect
from collections import defaultdict
from typing import Any

from typer.core import TyperCommand, TyperGroup

_WIDEST_NAME = 24


class Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = (it for it in self.params if it.param_type_name == "argument")
        return ["[OPTIONS]", *map(_argument, arguments)]

    def format_help(self, ctx: Any, formatter: Any) -> None:
        _write(self, ctx, formatter, {})


class Group(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        sections: defaultdict[str, list[tuple[str, str]]] = defaultdict(list)
        for name, command in self.commands.items():
            summary = _paragraphs(command)[0]
            sections[_section(command, "Commands")].append((name, summary))
        _write(self, ctx, formatter, sections)


def _write(command: Any, ctx: Any, formatter: Any, more: dict[str, list[tuple[str, str]]]) -> None:
    command.format_usage(ctx, formatter)
    for paragraph in _paragraphs(command):
        formatter.write_paragraph()
        with formatter.indentation():
            formatter.write_text(paragraph)
    sections = defaultdict[str, list[tuple[str, str]]](list, Arguments=[], Options=[])
    for parameter in command.get_params(ctx):
        if parameter.hidden:
            continue
        if parameter.param_type_name == "argument":
            sections["Arguments"].append((_argument(parameter), parameter.help or ""))
        else:
            sections[_section(parameter, "Options")].append(_option(parameter))
    for title, rows in {**sections, **more}.items():
        if rows:
            with formatter.section(title):
                formatter.write_dl(rows, col_max=_WIDEST_NAME)


def _paragraphs(command: Any) -> list[str]:
    return [" ".join(it.split()) for it in inspect.cleandoc(command.help or "").split("\n\n")]


def _section(item: Any, default: str) -> str:
    return item.rich_help_panel if isinstance(item.rich_help_panel, str) else default


def _argument(parameter: Any) -> str:
    name: str = (parameter.metavar or parameter.name.upper()).removesuffix("...")
    if name.startswith("["):
        return str(parameter.metavar)
    more = "..." if parameter.nargs == -1 else ""
    return f"{name}{more}" if parameter.required else f"[{name}]{more}"


def _option(parameter: Any) -> tuple[str, str]:
    name = ", ".join([*sorted(parameter.opts, key=len), *parameter.secondary_opts])
    meaning, default = parameter.help or "", parameter.default
    if not parameter.is_flag:
        name += f" {parameter.metavar or parameter.name.upper()}"
        if parameter.required:
            meaning += " Required."
        elif parameter.show_default and isinstance(default, str | int | float) and default != "":
            meaning += f" Default: {default:{'g' * isinstance(default, float)}}."
    return name, meaning
