"""What the ledger needs to know of a Python function: its arguments, result type and source."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import linecache
import types
import typing
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from noetic_otel._conventions import failures
from noetic_otel._conventions.span import Attributes
from noetic_otel._ledger import classes, fields, identity, values
from noetic_otel._steps import bookkeeping, code, held
from noetic_otel._telemetry import user_code
from noetic_otel._telemetry.content import printable
from noetic_otel.errors import UsageError

_PLAIN = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_DEF = ("def ", "async def ")
_NOTHING: Mapping[str, Any] = {}
_NARROW = bookkeeping.Writer(identities=True, narrow=True)
_WIDE = bookkeeping.Writer(identities=True)
_MOST_FORMS = 96
_Gain = tuple[type | None, str]
"""A class and its field, or ``None`` and a parameter."""


class Arguments(NamedTuple):
    json: bytes
    opaque: tuple[str, ...] = ()
    """The names of those with no encoding. In ``json``, their type's name stands for them."""
    held: bytes = b""
    """An unkeyed fingerprint of the immutable values in the function's closure and ``self``."""
    named: Mapping[str, Any] = _NOTHING
    """The values that ``json`` describes."""
    defaulted: tuple[str, ...] = ()
    """The names of those that the call left at their defaults."""


def arguments_of(named: Mapping[str, Any], defaulted: tuple[str, ...] = ()) -> Arguments:
    """Describe a call's arguments for its digest."""
    try:
        return Arguments(values.dump(_NARROW.describe(named)), (), b"", named, defaulted)
    except values.Unserialisable:
        described, opaque = _describe_each(named, defaulted, _NARROW, _WIDE)
        return Arguments(values.dump(described), opaque, b"", named, defaulted)


def _describe_each(
    named: Mapping[str, Any], defaulted: Collection[str], *writers: values.Writer
) -> tuple[dict[str, Any], tuple[str, ...]]:
    described, opaque = {}, []
    for name, value in named.items():
        # A default is the same at every call, so it needs no encoding.
        for writer in writers[:1] if name in defaulted else writers:
            with contextlib.suppress(values.Unserialisable):
                described[name] = writer.describe(value)
                values.dump(described[name])
                break
        else:
            described[name] = {"$": "opaque", "v": type(value).__qualname__}
            if name not in defaulted:
                opaque.append(name)
    return described, tuple(opaque)


class _Earlier(values.Writer):
    """Describes records without some of their fields, and notes which hold their defaults."""

    def __init__(self, without: Collection[_Gain], at_default: Any, *, narrow: bool) -> None:
        super().__init__(identities=True, narrow=narrow)
        self._without, self._at_default = without, at_default

    def fields_of(self, record: Any) -> dict[str, Any]:
        cls: type = type(record)
        return self._kept(cls, super().fields_of(record), fields.names(cls))

    def private_of(self, model: Any) -> Any:
        private = super().private_of(model)
        return private and (self._kept(type(model), private, fields.private(type(model))) or None)

    def _kept(self, cls: type, own: dict[str, Any], declared: Collection[str]) -> dict[str, Any]:
        for name in declared if self._at_default is not None else ():
            if name in own and self._at_default.get((cls, name), True):
                self._at_default[cls, name] = _alike(own[name], fields.default(cls, name))
        return {name: item for name, item in own.items() if (cls, name) not in self._without}


def _alike(value: Any, default: Any) -> bool:
    try:
        if default is fields.MISSING or type(value) is not type(default):
            return False
        return value is default or _WIDE.describe(value) == _WIDE.describe(default)
    except values.Unserialisable:
        return False


def earlier_forms(arguments: Arguments) -> Iterator[bytes]:
    """The other ``json`` that this call may have been stored with, the likeliest first.

    The function may have gained parameters since, or an argument's class fields, which the call
    leaves at their defaults. Or format 1 may have had no encoding for an argument.
    """
    named, defaulted = arguments.named, arguments.defaulted
    if not named or (not defaulted and b'"$"' not in arguments.json):
        return
    widened = b'"$":"defaultdict"' in arguments.json or b'"maxlen":' in arguments.json

    def forms(without: Collection[_Gain], at_default: Any = None) -> Iterator[bytes]:
        kept = {name: value for name, value in named.items() if (None, name) not in without}
        writers = [_Earlier(without, at_default, narrow=narrow) for narrow in (True, False)]
        for count in (2, 1) if widened else (2,):
            yield values.dump(_describe_each(kept, defaulted, *writers[:count])[0])

    at_default: dict[_Gain, bool] = {(None, name): True for name in defaulted}
    first = list(forms((), at_default))
    choices = _choices([gain for gain, holds in at_default.items() if holds])
    seen = {identity.fingerprint(arguments.json)}
    for form in itertools.chain(first, itertools.chain.from_iterable(map(forms, choices))):
        if (mark := identity.fingerprint(form)) not in seen:
            seen.add(mark)
            yield form


def _choices(gains: list[_Gain]) -> Iterable[frozenset[_Gain]]:
    """Which may be new. Most are added at the end of their class or function, and few at once."""
    newest_first: dict[type | None, list[_Gain]] = {}
    for gain in gains:
        newest_first.setdefault(gain[0], []).insert(0, gain)
    sizes = range(1, len(gains) + 1)
    at_ends = (
        [gain for owner in set(owners) for gain in newest_first[owner][: owners.count(owner)]]
        for size in sizes
        for owners in itertools.combinations_with_replacement(newest_first, size)
    )
    anywhere = (each for size in sizes for each in itertools.combinations(gains[::-1], size))
    half = _MOST_FORMS // 2
    chosen = [*itertools.islice(at_ends, half), gains, *itertools.islice(anywhere, half - 1)]
    return dict.fromkeys(frozenset(each) for each in chosen if each)


class Signature:
    def __init__(self, function: Callable[..., Any], ignore: Collection[str] = ()) -> None:
        self.function = function
        self._signature = inspect.signature(function)
        parameters = self._signature.parameters
        self.ignore = frozenset([ignore] if isinstance(ignore, str) else ignore)
        self._rest = next((p.name for p in parameters.values() if p.kind is p.VAR_KEYWORD), None)
        self._inner = code.innermost(function)
        self.place = _place_of(self._inner)
        """Where the function is defined, as a span's attributes. Empty for our own code."""
        self._hasher = code.hasher(self._inner)
        self._holds = held.may_hold(function)
        self._held = held.Reader(function, self.ignore)
        first = next(iter(parameters), None)
        self._self = first if first in ("self", "cls") else None
        self._of_self = {name[5:] for name in self.ignore if name.startswith("self.")}
        if self._rest is None and (unknown := self.ignore - parameters.keys()):
            closed = held.names(function)
            roots = closed | {self._self}
            if unknown := frozenset(n for n in unknown if n.partition(".")[0] not in roots):
                raise UsageError(
                    "INVALID_STEP_OPTIONS",
                    f"ignore= names {min(unknown)!r}, which is not a parameter, a variable of the"
                    " closure or an attribute of self.",
                    f"Choose from: {', '.join([*parameters, *sorted(closed)]) or '(none)'}.",
                )
        simple = not self.ignore and all(p.kind in _PLAIN for p in parameters.values())
        self._names = tuple(parameters) if simple else None

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """The same for every way of spelling one call. Raises ``TypeError`` as the call would."""
        names = None if kwargs or self._supplied else self._names
        if names is not None and len(args) == len(names):
            described = arguments_of(dict(zip(names, args, strict=True)))
        else:
            described = self._bind(args, kwargs)
        owner = None
        # Where the digest has the whole of `self`, there is nothing to add.
        if (name := self._self) and (
            name not in described.named or name in described.opaque or self._of_self
        ):
            owner = args[0] if args else kwargs.get(name)
        if owner is None and not self._holds:
            return described
        mark = self._held.fingerprint(owner)
        return described._replace(held=mark) if mark else described

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{getattr(self.function, '__name__', 'step')}(): {error}") from None
        given = set(bound.arguments)
        bound.apply_defaults()
        named = {name: value for name, value in bound.arguments.items() if name not in self.ignore}
        if self._rest in named:
            rest = named[self._rest].items()
            named[self._rest] = {name: value for name, value in rest if name not in self.ignore}
        # These do not tell one call from another, but what the step changes in them must replay.
        watched = {
            name: getattr(value, part, None) if part else value
            for name, part in self._supplied.items()
            if (value := named.pop(name, None)) is not None and part is not None
        }
        described = self._describe(named, tuple(name for name in named if name not in given))
        return described._replace(named={**described.named, **watched}) if watched else described

    @functools.cached_property
    def _supplied(self) -> dict[str, str | None]:
        return bookkeeping.supplied(self.function, self._signature)

    def _describe(self, named: dict[str, Any], defaulted: tuple[str, ...]) -> Arguments:
        if not self._of_self or "self" not in named:
            return arguments_of(named, defaulted)
        # A record counts by its other fields. Any other object counts by what it holds.
        owner = named.pop("self")
        cls: type = type(owner)
        if not fields.shape(cls):
            return arguments_of(named, defaulted)
        others = {n: v for n, v in fields.attributes(owner).items() if n not in self._of_self}
        described = arguments_of({"self": others} | named, defaulted)
        return described._replace(named={"self": owner} | named)

    def ignored(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The values that ``arguments`` leaves out."""
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        named: dict[str, Any] = {}
        for name, value in bound.arguments.items():
            whole, kind = name in self.ignore, self._signature.parameters[name].kind
            # Each call has a tuple and a dict of its own for these, whatever is in them.
            if name == self._rest:
                named |= {key: each for key, each in value.items() if whole or key in self.ignore}
            elif whole and kind is inspect.Parameter.VAR_POSITIONAL:
                named |= {str(index): each for index, each in enumerate(value)}
            elif whole:
                named[name] = value
        return named

    def passes_ignored(self, args: tuple[Any, ...]) -> bool:
        return bool(self.ignore & self._signature.bind(*args).arguments.keys())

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
    def code(self) -> str:
        """A hash that comments, layout and Python's version leave alone. Empty for our own code."""
        return self._hasher()

    @functools.cached_property
    def name(self) -> str:
        """``module:qualname`` of the function that ``code`` describes."""
        if self._inner is not None:
            return code.name_of(self._inner)
        module = classes.module_name(getattr(self.function, "__module__", None) or "builtins")
        return f"{module}:{getattr(self.function, '__qualname__', '')}"

    @functools.cached_property
    def target(self) -> str | None:
        """``module:function``, if another process could import it by that name."""
        name = getattr(self.function, "__qualname__", "<")
        return None if "<" in name else f"{classes.module_name(self.function.__module__)}:{name}"


def _place_of(function: types.FunctionType | None) -> Attributes:
    if function is None or code.is_ours(function.__code__):
        return {}
    user_code.has_steps(str(function.__globals__.get("__name__")))
    return {
        failures.FUNCTION: printable(code.name_of(function).replace(":", ".")),
        failures.FILE: printable(function.__code__.co_filename),
        failures.LINE: function.__code__.co_firstlineno,
    }


def place_of_builder() -> Attributes:
    """The user's line that builds an agent or a combinator, which has no function of theirs."""
    frame = inspect.currentframe()
    while frame is not None and code.is_ours(frame.f_code):
        if frame.f_code.co_flags & inspect.CO_COROUTINE:
            # One of our steps builds it as it runs, and whoever awaits that did not.
            return {}
        frame = frame.f_back
    if frame is None or not user_code.is_users(frame):
        return {}
    module = classes.module_name(frame.f_globals.get("__name__") or "__main__")
    name = f"{module}.{frame.f_code.co_qualname}".removesuffix(".<module>")
    return {
        failures.FUNCTION: printable(name),
        failures.FILE: printable(frame.f_code.co_filename),
        failures.LINE: frame.f_lineno,
    }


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
