"""Steps by name: ``module:function`` or ``path/to/file.py:function``."""

from __future__ import annotations

import importlib
import os
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from noetic_otel._ledger.classes import importable_name, module_name
from noetic_otel._steps.definition import Definition, Step, definition_of, is_step
from noetic_otel._store.records import Run
from noetic_otel.errors import UsageError

_FORMS = "Name it as module:function or path/to/file.py:function."

ORIGINS: WeakKeyDictionary[Definition, str] = WeakKeyDictionary()
"""Of each root that a command has loaded, a name that finds it again from any folder."""
DOCUMENTS: WeakKeyDictionary[Definition, str] = WeakKeyDictionary()
"""The file of each workflow. That alone is no origin, as it lacks the registry."""


def split_target(target: str) -> tuple[str, str]:
    place, colon, name = target.rpartition(":")
    named = colon and all(part.isidentifier() for part in name.split(".")) and name[-3:] != ".py"
    return (place, name) if named else (target, "")


def is_file(place: str) -> bool:
    return place.endswith(".py") or os.sep in place


def load_step(target: str) -> Step:
    """With no function named, the module's only step, or else its ``main``."""
    place, name = split_target(target)
    module = load_module(place)
    steps = _steps_in(module)
    if not name and len(steps) == 1:
        return next(iter(steps.values()))
    found: object = module
    for part in (name or "main").split("."):
        found = getattr(found, part, None)
    if found is None or not (name or is_step(found)):
        problem = f"has no {name!r}" if name else "does not say which step to run"
        hint = f"Its steps are: {', '.join(steps)}." if steps else "Decorate a function with @step."
        raise UsageError("UNKNOWN_STEP", f"{place} {problem}.", f"{hint} {_FORMS}")
    definition_of(found, "UNKNOWN_STEP")
    return found  # type: ignore[return-value]


def load_steps(targets: Iterable[str]) -> list[Step]:
    """Each names one step, or a module for all its steps."""
    steps: list[Step] = []
    for target in targets:
        named = split_target(target)[1]
        steps += [load_step(target)] if named else offered_steps(load_module(target)).values()
    return steps


def load_module(place: str) -> ModuleType:
    """A file gets the name that it has as a script, so that its classes keep theirs in a store."""
    file, folder, name = None, Path.cwd(), place
    if is_file(place):
        if not (os.path.isfile(place) and place.endswith(".py")):
            raise UsageError("UNKNOWN_MODULE", f"{place} is no Python file.", _FORMS)
        file = Path(place).resolve()
        folder, name = file.parent, file.stem
        while (folder / "__init__.py").exists() and folder != folder.parent:
            folder, name = folder.parent, f"{folder.name}.{name}"
    if not all(name.split(".")):
        raise UsageError("UNKNOWN_MODULE", f"{place!r} names no module.", _FORMS)
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(importable_name(name))
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            message = f"No module {name!r} is installed, or in {folder}."
            raise UsageError("UNKNOWN_MODULE", message, _FORMS) from None
        raise UsageError(
            "IMPORT_FAILED",
            f"Importing {place} raised {describe_error(error)}.",
            'Code that should run only as a script belongs under `if __name__ == "__main__":`.',
        ) from error
    if file is not None and Path(getattr(module, "__file__", None) or "").resolve() != file:
        raise UsageError(
            "UNKNOWN_MODULE", f"Another module is already called {name!r}.", f"Rename {place}."
        )
    return module


def describe_error(error: BaseException) -> str:
    """Its type and text, and the innermost line that raised it outside this package."""
    ours = str(Path(__file__).parents[1])
    frames = traceback.extract_tb(error.__traceback__)
    lines = [line for line in frames if not line.filename.startswith((ours, "<frozen"))]
    where = f" ({lines[-1].filename}, line {lines[-1].lineno})" if lines else ""
    return f"{type(error).__qualname__}: {error}".removesuffix(": ") + where


def offered_steps(steps: ModuleType | Iterable[Step]) -> dict[str, Step]:
    """By id. A module offers the steps that it has at its top level, imported ones included."""
    listed: Any = _steps_in(steps).values() if isinstance(steps, ModuleType) else steps
    offered: dict[str, Step] = {}
    for step in [listed] if callable(listed) else listed:
        step_id = definition_of(step, "UNKNOWN_STEP").id
        if offered.setdefault(step_id, step) is not step:
            raise UsageError(
                "DUPLICATE_STEP_ID",
                f"Two of the worker's steps have the id {step_id!r}.",
                "Give one another with @step(id=...), or name only the steps that start runs.",
            )
    if not offered:
        raise UsageError(
            "UNKNOWN_STEP", "The worker was given no step.", "Decorate a function with @step."
        )
    return offered


def is_same_code(run: Run, definition: Definition) -> bool:
    return is_same_module(module_of(run), home_of(definition))


def is_same_module(one: str | None, other: str | None) -> bool:
    """One file may be run or imported both with and without its packages' names."""
    # A notebook or a prompt has no name to go by.
    if one in (None, "__main__") or other in (None, "__main__"):
        return True
    return f".{one}".endswith(f".{other}") or f".{other}".endswith(f".{one}")


def module_of(run: Run) -> str | None:
    """Format 1 has only the target."""
    return run.module or (run.target and run.target.partition(":")[0])


def home_of(definition: Definition) -> str | None:
    """The module or script of the step's function, if it is a user's function."""
    signature = definition.signature
    module = signature and getattr(signature.function, "__module__", None)
    return module_name(module) if module and not module.startswith("noetic_otel.") else None


def origin_of(definition: Definition) -> str | None:
    """Where the step's file is, if it is a script, which its name alone would not find."""
    if definition in ORIGINS:
        return ORIGINS[definition]
    signature = definition.signature
    if signature is None or signature.target is None:
        return None
    module = sys.modules.get(signature.function.__module__)
    file = getattr(module, "__file__", None)
    if not file or getattr(module, "__package__", None):
        return None
    return f"{os.path.abspath(file)}:{signature.target.partition(':')[2]}"


def located(run: Run, step: Step) -> Run:
    """The run as ``step`` is about to run it. The place of an older release must not stay."""
    definition = definition_of(step)
    origin = origin_of(definition)
    if run.origin not in (None, origin) and definition not in ORIGINS:
        origin = _same_name_here(run.origin or "", definition) or origin
    target = definition.signature.target if definition.signature else None
    return replace(run, origin=origin, target=target or run.target)


def _same_name_here(origin: str, definition: Definition) -> str | None:
    """An agent or a combinator does not know its module, but the name that found it may again."""
    if definition in DOCUMENTS:
        return origin if origin.rpartition("?")[0] == DOCUMENTS[definition] else None
    place, name = split_target(origin)
    stem = Path(place).stem if is_file(place) else place.rpartition(".")[2]
    for key, module in sys.modules.copy().items():
        if module_name(key).rpartition(".")[2] != stem:
            continue
        steps = _steps_in(module) if getattr(module, "__file__", None) else {}
        found = steps.get(name or (next(iter(steps)) if len(steps) == 1 else "main"))
        if found and definition_of(found) is definition and module.__file__:
            here = os.path.abspath(module.__file__) if is_file(place) else module_name(key)
            return here + origin.removeprefix(place)
    return None


def _steps_in(module: ModuleType) -> dict[str, Step]:
    return {name: value for name, value in vars(module).items() if is_step(value)}
