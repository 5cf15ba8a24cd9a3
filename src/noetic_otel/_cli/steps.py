"""From the command line's words to a root step and its arguments."""

from __future__ import annotations

import inspect
import os
import types
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import parse_qsl, urlencode

import msgspec

from noetic_otel._cli.options import option_group, panel
from noetic_otel.errors import UsageError

if TYPE_CHECKING:
    from noetic_otel._steps.definition import Step
    from noetic_otel._workflow import Registry

_SUFFIX = ".json"
_option = panel("For a workflow document")


@dataclass(frozen=True)
class DocumentOptions:
    registry: Annotated[
        str | None,
        _option(
            "--registry",
            "The `Registry` of its tools, models and layers. NAME defaults to `registry`.",
            "MODULE[:NAME]",
        ),
    ] = None
    allow_code: Annotated[bool, _option("--allow-code", "Let `run_code` nodes run.")] = False
    max_depth: Annotated[
        int | None, _option("--max-depth", "How deep nodes may nest. Default: 5.", "N")
    ] = None


takes_document_options = option_group(DocumentOptions)


def load_root(target: str, document: DocumentOptions, stored: str | None = None) -> Step:
    """The step that ``run``, ``resume`` and ``submit`` are given, whose runs will remember where
    it is. Every kind of file that can be run is told apart here."""
    from noetic_otel._runtime import targets
    from noetic_otel._steps.definition import definition_of

    if is_document(target):
        step, origin = _load_document(target, document, stored)
    elif document != DocumentOptions():
        raise UsageError(
            "INVALID_ARGUMENTS",
            f"--registry, --allow-code and --max-depth are for a document, and {target} is none.",
            "Leave them out, or name a .json file.",
        )
    else:
        step, origin = targets.load_step(target), _absolute(target)
    targets.ORIGINS[definition_of(step)] = origin
    return step


def load_roots(targets: Sequence[str], document: DocumentOptions) -> list[Step]:
    """Each target is a document, one step, or a module for all its steps."""
    from noetic_otel._runtime.targets import load_steps

    documents = [load_root(target, document) for target in targets if is_document(target)]
    return documents + load_steps([target for target in targets if not is_document(target)])


def is_document(target: str) -> bool:
    return _document_path(target).lower().endswith(_SUFFIX)


def _document_path(target: str) -> str:
    """A stored origin has the registry and the depth after a ``?``."""
    path, mark, _ = target.rpartition("?")
    return path if mark and path.lower().endswith(_SUFFIX) else target


def _load_document(target: str, document: DocumentOptions, stored: str | None) -> tuple[Step, str]:
    """The step, and its origin. --allow-code is never stored, as the file may change."""
    from noetic_otel._workflow import workflow
    from noetic_otel._workflow.running import DEFAULT_DEPTH

    path, earlier = Path(_document_path(target)), stored or target
    kept = dict(parse_qsl(earlier[len(_document_path(earlier)) + 1 :]))
    depth = kept.get("max_depth", "")
    max_depth = document.max_depth
    if max_depth is None:
        max_depth = int(depth) if depth.isdecimal() else DEFAULT_DEPTH
    named = document.registry or _moved_along(kept.get("registry"), earlier, path)
    registry, where = load_registry(named)
    step = workflow(
        path, registry, id=path.stem, allow_code=document.allow_code, max_depth=max_depth
    )
    query = urlencode({"max_depth": max_depth} | ({"registry": where} if where else {}))
    return step, f"{os.path.abspath(path)}?{query}"


def _moved_along(registry: str | None, earlier: str, document: Path) -> str | None:
    """A document in a new release takes that release's copy of its registry, if it has one."""
    from noetic_otel._runtime.targets import split_target

    if registry is None or not os.path.isabs(registry):
        return registry
    relative = os.path.relpath(registry, os.path.dirname(_document_path(earlier)))
    moved = os.path.abspath(document.parent / relative)
    return moved if os.path.isfile(split_target(moved)[0]) else registry


def load_registry(target: str | None) -> tuple[Registry, str | None]:
    from noetic_otel._runtime.targets import load_module, split_target
    from noetic_otel._workflow import Registry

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
    return found, _absolute(target)


def _hosted_model(name: str) -> Any:
    from noetic_otel._models import AnthropicModel, OpenAIModel

    provider, _, model = name.partition("/")
    if make := {"openai": OpenAIModel, "anthropic": AnthropicModel}.get(provider):
        return make(model)
    raise UsageError(
        "UNKNOWN_MODEL_REFERENCE",
        f"The model {name!r} is not known.",
        "Write openai/NAME or anthropic/NAME, or give a --registry.",
    )


def _absolute(target: str) -> str:
    from noetic_otel._runtime import targets

    place, name = targets.split_target(target)
    beside = os.path.join(*place.split(".")) + ".py"
    if targets.is_file(place) or ("." not in place and os.path.isfile(place := beside)):
        return os.path.abspath(place) + (f":{name}" if name else "")
    return target


def parse_arguments(step: Step, texts: Sequence[str]) -> tuple[Any, ...]:
    """Each is JSON, and becomes the type that its parameter is annotated with."""
    from noetic_otel._steps.definition import definition_of

    definition = definition_of(step)
    function = definition.signature.function if definition.signature else step
    signature = inspect.signature(function)
    try:
        bound = signature.bind(*texts).arguments
    except TypeError as error:
        raise UsageError(
            "INVALID_ARGUMENTS",
            f"{definition.id}({', '.join(signature.parameters)}) cannot be called so: {error}.",
            "Give one JSON value for each positional parameter.",
        ) from None
    scope = getattr(inspect.unwrap(function), "__globals__", {})
    parsed = []
    for name, given in bound.items():
        annotation = _resolve(signature.parameters[name].annotation, scope)
        for text in given if isinstance(given, tuple) else (given,):
            parsed.append(_parse(name, text, annotation))
    return tuple(parsed)


def _resolve(annotation: Any, scope: dict[str, Any]) -> Any:
    if annotation is inspect.Parameter.empty:
        return Any
    holder = types.SimpleNamespace(__annotations__={"it": annotation})
    try:
        return typing.get_type_hints(holder, scope, include_extras=True)["it"]
    except Exception:
        return Any


def _parse(name: str, text: str, annotation: Any) -> Any:
    """Text that is not meant as JSON stands for a string, as a date, a path or a name would."""
    from noetic_otel._steps.results import parse_as

    readings = [os.fsencode(text)]
    if annotation is str or not text.lstrip().startswith(("{", "[", '"')):
        readings.append(msgspec.json.encode(readings[0].decode(errors="replace")))
    problems: list[Exception] = []
    for json in readings:
        try:
            return parse_as(json, annotation)
        except (msgspec.MsgspecError, ValueError, RecursionError) as error:
            problems.append(error)
    problem = next((p for p in problems if isinstance(p, msgspec.ValidationError)), problems[0])
    raise UsageError(
        "INVALID_ARGUMENTS",
        f"The argument {name!r} does not fit: {str(problem)[:500]}.",
        "Give JSON of the type that the step's annotation names.",
    )
