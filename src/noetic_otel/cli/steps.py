"""From the command line's words to a root step and its arguments."""

from __future__ import annotations

import inspect
import os
import types
import typing
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from noetic_otel.cli.documents import NO_TERMS, Terms, is_document, load_document
from noetic_otel.errors import UsageError

if TYPE_CHECKING:
    from noetic_otel.runtime.definition import Step


def load_root(target: str, terms: Terms = NO_TERMS, stored: str | None = None) -> tuple[Step, str]:
    """The step that ``run``, ``resume`` and ``submit`` are given, and a name that finds it again
    from any folder. Every kind of file that can be run is told apart here."""
    from noetic_otel.runtime.operating import targets

    if is_document(target):
        return load_document(target, terms, stored=stored)
    if terms != NO_TERMS:
        raise UsageError(
            "INVALID_ARGUMENTS",
            f"--registry, --allow-code and --max-depth are for a document, and {target} is none.",
            "Leave them out, or name a .json file.",
        )
    return targets.load_step(target), findable(target)


def findable(target: str) -> str:
    from noetic_otel.runtime.operating import targets

    place, name = targets.split_target(target)
    beside = os.path.join(*place.split(".")) + ".py"
    if targets.is_file(place) or ("." not in place and os.path.isfile(place := beside)):
        return os.path.abspath(place) + (f":{name}" if name else "")
    return target


def parse_arguments(step: Step, texts: Sequence[str]) -> tuple[Any, ...]:
    """Each is JSON, and becomes the type that its parameter is annotated with."""
    from noetic_otel.runtime.definition import definition_of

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
    from noetic_otel.runtime.results import parse_as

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
