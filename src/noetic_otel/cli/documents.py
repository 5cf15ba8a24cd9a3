"""Workflow documents as roots of runs, and the commands ``workflow check`` and ``schema``."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple
from urllib.parse import parse_qsl, urlencode

import typer

from noetic_otel.cli import terminal, words
from noetic_otel.errors import UsageError

if TYPE_CHECKING:
    from noetic_otel.runtime.definition import Step
    from noetic_otel.workflow import Registry

_PANEL = "For a workflow document"
_SUFFIX = ".json"

RegistryOption = Annotated[
    str | None,
    typer.Option(
        "--registry",
        metavar="MODULE[:NAME]",
        help="The `Registry` of its tools, models and layers. NAME defaults to `registry`.",
        rich_help_panel=_PANEL,
    ),
]
AllowCodeOption = Annotated[
    bool, typer.Option("--allow-code", help="Let `run_code` nodes run.", rich_help_panel=_PANEL)
]
MaxDepthOption = Annotated[
    int | None,
    typer.Option(metavar="N", help="How deep nodes may nest. Default: 5.", rich_help_panel=_PANEL),
]


class Terms(NamedTuple):
    """How the caller wants a document run."""

    registry: str | None = None
    allow_code: bool = False
    max_depth: int | None = None


NO_TERMS = Terms()


def is_document(target: str) -> bool:
    return document_path(target).lower().endswith(_SUFFIX)


def document_path(target: str) -> str:
    """A stored origin has the registry and the depth after a ``?``."""
    path, mark, _ = target.rpartition("?")
    return path if mark and path.lower().endswith(_SUFFIX) else target


def load_document(target: str, terms: Terms, *, stored: str | None = None) -> tuple[Step, str]:
    """The step, and its origin. Leave to run code is never stored: the file may change."""
    from noetic_otel.workflow import workflow
    from noetic_otel.workflow.running import DEFAULT_DEPTH

    path, earlier = Path(document_path(target)), stored or target
    kept = dict(parse_qsl(earlier[len(document_path(earlier)) + 1 :]))
    depth = kept.get("max_depth", "")
    max_depth = terms.max_depth
    if max_depth is None:
        max_depth = int(depth) if depth.isdecimal() else DEFAULT_DEPTH
    registry, where = _registry(terms.registry or kept.get("registry"))
    step = workflow(path, registry, id=path.stem, allow_code=terms.allow_code, max_depth=max_depth)
    query = urlencode({"max_depth": max_depth} | ({"registry": where} if where else {}))
    return step, f"{os.path.abspath(path)}?{query}"


def _registry(target: str | None) -> tuple[Registry, str | None]:
    from noetic_otel.cli.steps import findable
    from noetic_otel.runtime.operating.targets import load_module, split_target
    from noetic_otel.workflow import Registry

    if target is None:
        return Registry(models=_hosted_model), None
    place, name = split_target(target)
    found = getattr(load_module(place), name or "registry", None)
    if not isinstance(found, Registry):
        raise UsageError(
            "INVALID_REGISTRY",
            f"{place} has no Registry named {name or 'registry'!r}.",
            "Write `registry = Registry(tools=[...], model=...)` there.",
        )
    return found, findable(target)


def _hosted_model(name: str) -> Any:
    from noetic_otel.models import AnthropicModel, OpenAIModel

    provider, _, model = name.partition("/")
    if make := {"openai": OpenAIModel, "anthropic": AnthropicModel}.get(provider):
        return make(model)
    raise UsageError(
        "UNKNOWN_MODEL_REFERENCE",
        f"The model {name!r} is not known.",
        "Write openai/NAME or anthropic/NAME, or give a --registry.",
    )


commands = typer.Typer(help="Check workflow documents, or print their JSON Schema.")


@commands.command()
def check(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A JSON workflow document.")],
    registry: RegistryOption = None,
    allow_code: AllowCodeOption = False,
    max_depth: MaxDepthOption = None,
) -> None:
    """Name the place of each fault in a document. No node runs."""
    from noetic_otel.workflow import read_document
    from noetic_otel.workflow.faults import DocumentError
    from noetic_otel.workflow.running import DEFAULT_DEPTH, Program, checked_options

    depth = DEFAULT_DEPTH if max_depth is None else max_depth
    known = checked_options(_registry(registry)[0], depth)
    try:
        program = Program(read_document(file), known, allow_code, depth)
    except DocumentError as error:
        for fault in error.faults:
            terminal.say((fault.code, "red"), f" {fault}", error=True)
        terminal.say(error.hint, error=True)
        raise typer.Exit(2) from None
    terminal.say(f"{file} is valid: {words.many(len(program.nodes), 'node')}.")


@commands.command()
def schema() -> None:
    """Print the JSON Schema of a workflow document."""
    from noetic_otel.workflow import document_schema

    terminal.say_json(document_schema())
