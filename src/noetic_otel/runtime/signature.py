"""What the ledger needs to know of a Python function: its arguments, result type and source."""

from __future__ import annotations

import functools
import inspect
import linecache
import types
import typing
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from noetic_otel.errors import UsageError
from noetic_otel.ledger import classes, identity, values

_PLAIN = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_DEF = ("def ", "async def ")


class Arguments(NamedTuple):
    json: bytes
    opaque: tuple[str, ...] = ()
    """The names of those with no encoding. In ``json``, their type's name stands for them."""


def arguments_of(named: Mapping[str, Any], lenient: Collection[str] = ()) -> Arguments:
    """Describe a call's arguments for its digest. Those in ``lenient`` never count as opaque."""
    try:
        return Arguments(values.dump(values.describe(named, identities=True)))
    except values.Unserialisable:
        pass
    described, opaque = {}, []
    for name, value in named.items():
        try:
            described[name] = values.describe(value, identities=True)
            values.dump(described[name])
        except values.Unserialisable:
            described[name] = {"$": "opaque", "v": type(value).__qualname__}
            if name not in lenient:
                opaque.append(name)
    return Arguments(values.dump(described), tuple(opaque))


class Signature:
    def __init__(self, function: Callable[..., Any], ignore: Collection[str] = ()) -> None:
        self.function = function
        self._signature = inspect.signature(function)
        parameters = self._signature.parameters
        self._ignore = frozenset([ignore] if isinstance(ignore, str) else ignore)
        self._rest = next((p.name for p in parameters.values() if p.kind is p.VAR_KEYWORD), None)
        if self._rest is None and (unknown := sorted(self._ignore - parameters.keys())):
            raise UsageError(
                "INVALID_STEP_OPTIONS",
                f"ignore= names {unknown[0]!r}, which is not a parameter.",
                f"Choose from: {', '.join(parameters) or '(none)'}.",
            )
        simple = not self._ignore and all(p.kind in _PLAIN for p in parameters.values())
        self._names = tuple(parameters) if simple else None

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """The same for every way of spelling one call. Raises ``TypeError`` as the call would."""
        if self._names is not None and not kwargs and len(args) == len(self._names):
            return arguments_of(dict(zip(self._names, args, strict=True)))
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{getattr(self.function, '__name__', 'step')}(): {error}") from None
        given = set(bound.arguments)
        bound.apply_defaults()
        named = {name: value for name, value in bound.arguments.items() if name not in self._ignore}
        if self._rest in named:
            rest = named[self._rest].items()
            named[self._rest] = {name: value for name, value in rest if name not in self._ignore}
        # A default is the same at every call, so it needs no encoding.
        return arguments_of(named, lenient=named.keys() - given)

    def ignored(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The values that ``arguments`` leaves out."""
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        named: dict[str, Any] = {}
        for name, value in bound.arguments.items():
            whole, kind = name in self._ignore, self._signature.parameters[name].kind
            # Each call has a tuple and a dict of its own for these, whatever is in them.
            if name == self._rest:
                named |= {key: each for key, each in value.items() if whole or key in self._ignore}
            elif whole and kind is inspect.Parameter.VAR_POSITIONAL:
                named |= {str(index): each for index, each in enumerate(value)}
            elif whole:
                named[name] = value
        return named

    def passes_ignored(self, args: tuple[Any, ...]) -> bool:
        return bool(self._ignore & self._signature.bind(*args).arguments.keys())

    @functools.cached_property
    def returns(self) -> Any:
        """The return annotation, or ``Any`` if there is none that can be resolved."""
        annotation = self._signature.return_annotation
        if annotation is inspect.Signature.empty:
            return Any
        holder = types.SimpleNamespace(__annotations__={"return": annotation})
        scope = getattr(inspect.unwrap(self.function), "__globals__", {})
        try:
            resolved = typing.get_type_hints(holder, scope)["return"]
        except Exception:
            return Any
        classes.remember(resolved)
        return resolved

    @functools.cached_property
    def result_classes(self) -> tuple[type, ...]:
        """A result that is none of these belies the annotation, and is not replayed."""
        return tuple(outer_classes(self.returns))

    @functools.cached_property
    def source(self) -> str:
        return source_hash(self.function)

    @functools.cached_property
    def target(self) -> str | None:
        """``module:function``, if another process could import it by that name."""
        name = getattr(self.function, "__qualname__", "<")
        return None if "<" in name else f"{classes.module_name(self.function.__module__)}:{name}"


def outer_classes(annotation: Any) -> Iterator[type]:
    origin = typing.get_origin(annotation)
    if origin in (typing.Union, types.UnionType):
        for member in typing.get_args(annotation):
            yield from outer_classes(member)
        return
    cls = origin or annotation
    if typing.is_typeddict(cls) or hasattr(cls, "__required_keys__"):
        yield dict
    elif cls is float or cls is complex:
        yield from (cls, float, int)
    elif cls is Any or not isinstance(cls, type) or getattr(cls, "_is_protocol", False):
        yield object
    else:
        yield cls


def source_hash(function: Callable[..., Any]) -> str:
    """A hash of the function's text, or of its bytecode where there is no text."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return ""
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 : _last_line(code)]
    # Decorators are left out: their options are compared where they matter.
    first = next((n for n, line in enumerate(lines) if line.lstrip().startswith(_DEF)), 0)
    if text := inspect.cleandoc("\n" + "".join(lines[first:])):
        return identity.fingerprint(text.encode(errors="replace")).hex()[:12]
    constants = [c for c in code.co_consts if not isinstance(c, types.CodeType | frozenset)]
    compiled = code.co_code + ascii([constants, code.co_names]).encode()
    return identity.fingerprint(compiled).hex()[:12]


def _last_line(code: types.CodeType) -> int:
    return max((end or 0 for _, end, _, _ in code.co_positions()), default=0)
