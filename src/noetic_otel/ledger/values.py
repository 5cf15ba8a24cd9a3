"""Values as JSON that says what type each part was.

One form serves digests, outputs, state, messages and stored arguments. JSON's own types stand as
they are; anything else becomes ``{"$": tag, "v": content}``. A value is described only if it can
be rebuilt exactly, so nothing comes back as a list that went in as a tuple. Rebuilding sets fields
and calls no constructor of the user's, and nothing is ever pickled.
"""

from __future__ import annotations

import base64
import dataclasses
import functools
import math
import pathlib
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec

from noetic_otel.ledger import classes

_dump = msgspec.json.Encoder().encode
_load = msgspec.json.Decoder().decode


class Unserialisable(Exception):
    """The value has no exact encoding. The message names a type, never the value."""


class Undecodable(Exception):
    """Stored bytes do not give a value in this process."""


class Identified:
    """An object that cannot be stored, but that a name stands for as an argument."""

    def identity(self) -> Any:
        raise NotImplementedError


def encode(value: Any) -> bytes:
    return dump(describe(value))


def decode(data: bytes | msgspec.Raw) -> Any:
    try:
        plain = _load(data)
        return _revive(plain) if b'"$"' in bytes(data) else plain
    except Exception as error:
        cause = error if isinstance(error, LookupError) else type(error).__name__
        raise Undecodable(str(cause)) from error


def describe(value: Any, *, identities: bool = False) -> Any:
    """The value in JSON's types. With ``identities``, the result is for digests only."""
    try:
        return _describe(value, identities)
    except RecursionError:
        raise Unserialisable("it contains itself, or is nested too deeply") from None
    except Unserialisable:
        raise
    except Exception as error:
        raise Unserialisable(f"reading it raised {type(error).__name__}") from error


def dump(described: Any) -> bytes:
    try:
        return _dump(described)
    except (UnicodeEncodeError, RecursionError) as error:
        raise Unserialisable(f"JSON cannot hold it ({type(error).__name__})") from None


def _describe(value: Any, identities: bool) -> Any:
    cls = type(value)
    if cls is str or value is None or cls is bool:
        return value
    if cls is int:
        return value if -(2**63) <= value < 2**63 else {"$": "int", "v": hex(value)}
    if cls is float:
        return value if math.isfinite(value) else {"$": "float", "v": repr(value)}
    if cls is list:
        return [_describe(item, identities) for item in value]
    if cls is dict and "$" not in value and all(type(key) is str for key in value):
        return {key: _describe(item, identities) for key, item in value.items()}
    if cls in _MAPPINGS.values():
        pairs = [[_describe(k, identities), _describe(v, identities)] for k, v in value.items()]
        return {"$": cls.__name__, "v": pairs}
    if cls in _COLLECTIONS.values() and getattr(value, "maxlen", None) is None:
        items = [_describe(item, identities) for item in value]
        # A set's order changes from process to process.
        return {"$": cls.__name__, "v": sorted(items, key=dump) if cls in _SETS else items}
    if cls in _SCALARS:
        return {"$": cls.__name__, "v": _SCALARS[cls][0](value)}
    if isinstance(value, pathlib.PurePath) and cls.__name__ in _PATHS:
        return {"$": "path", "type": cls.__name__, "v": str(value)}
    if isinstance(value, type):
        return {"$": "class", "v": classes.name_of(value)}
    if identities:
        named = getattr(value, "__noetic_step__", value) if callable(value) else value
        if isinstance(named, Identified) and not hasattr(value, "__self__"):
            return {"$": "identity", "v": _describe(named.identity(), True)}
    return _describe_instance(value, identities)


def _describe_instance(value: Any, identities: bool) -> Any:
    cls: type = type(value)
    shape = _shape(cls)
    if shape is None:
        raise Unserialisable(f"{cls.__qualname__} has no encoding")
    try:
        content = _describe(_content(value, shape), identities)
    except Unserialisable:
        if shape != "model":
            raise
        shape, content = "validated", _validated(value)
    described = {"$": shape, "type": classes.name_of(cls), "v": content}
    if shape == "enum":
        # With auto(), a new member gives the others' values to their neighbours.
        described["name"] = value.name
    return described


@functools.lru_cache(maxsize=4096)
def _shape(cls: type) -> str | None:
    if issubclass(cls, Enum):
        return "enum"
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return "named"
    if issubclass(cls, list | dict | set | tuple | str | bytes | int | float | BaseException):
        return None
    if issubclass(cls, msgspec.Struct):
        return "struct"
    if dataclasses.is_dataclass(cls) or hasattr(cls, "__attrs_attrs__"):
        return "object"
    return "model" if hasattr(cls, "__pydantic_fields_set__") else None


def _field_names(cls: Any) -> list[str]:
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    if hasattr(cls, "__attrs_attrs__"):
        return [field.name for field in cls.__attrs_attrs__]
    return list(getattr(cls, "__struct_fields__", None) or getattr(cls, "model_fields", ()))


def _content(value: Any, shape: str) -> Any:
    if shape == "enum":
        return value.value
    if shape == "named":
        return value._asdict()
    cls = type(value)
    own = getattr(value, "__dict__", {})
    fields = {name: getattr(value, name) for name in _field_names(cls)}
    # What __post_init__ added is part of the value; what a property cached is not.
    fields |= {
        name: item
        for name, item in own.items()
        if name not in fields
        and name != "__orig_class__"
        and not isinstance(getattr(cls, name, None), functools.cached_property)
    }
    if shape != "model":
        return fields
    unset = sorted(fields.keys() - value.__pydantic_fields_set__)
    return [fields, unset, value.__pydantic_extra__, value.__pydantic_private__]


def _validated(model: Any) -> str:
    """For a Pydantic model with field types of its own (URLs, say), Pydantic's JSON, if exact."""
    try:
        text = str(model.model_dump_json(round_trip=True, by_alias=True, warnings=False))
        if type(model).model_validate_json(text) == model:
            return text
    except Exception:
        pass
    raise Unserialisable(f"a field of {type(model).__qualname__} has no encoding")


def _revive(plain: Any) -> Any:
    if type(plain) is list:
        return [_revive(item) for item in plain]
    if type(plain) is not dict:
        return plain
    if "$" not in plain:
        return {key: _revive(item) for key, item in plain.items()}
    tag, content = plain["$"], _revive(plain["v"])
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(content))
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](content)
    if tag in _READERS:
        return _READERS[tag](content)
    if tag == "path":
        return _PATHS[plain["type"]](content)
    value = _revive_instance(tag, classes.find(plain["type"]), content)
    if tag == "enum" and plain.get("name", value.name) != value.name:
        raise LookupError(f"the members of {type(value).__qualname__} have other values now")
    return value


def _revive_instance(shape: str, cls: Any, content: Any) -> Any:
    if _shape(cls) != ("model" if shape == "validated" else shape):
        raise LookupError(f"{cls.__qualname__} is no longer the kind of class it was")
    if shape == "enum":
        return cls(content)
    if shape == "named":
        return cls._make(content[name] for name in cls._fields)
    if shape == "validated":
        return cls.model_validate_json(content)
    fields = content[0] if shape == "model" else content
    if missing := [name for name in _field_names(cls) if name not in fields]:
        raise LookupError(f"{cls.__qualname__} has gained the field {missing[0]}")
    if shape == "struct":
        # A struct cannot be made without its __post_init__, so undo what that changes.
        value = cls(**fields)
        for name, item in fields.items():
            if getattr(value, name) is not item:
                msgspec.structs.force_setattr(value, name, item)
        return value
    value = object.__new__(cls)
    if shape == "model":
        _, unset, extra, private = content
        state = {
            "__dict__": fields,
            "__pydantic_fields_set__": (fields.keys() - unset) | set(extra or ()),
            "__pydantic_extra__": extra,
            "__pydantic_private__": private,
        }
        value.__setstate__(state)
        return value
    for name, item in fields.items():
        object.__setattr__(value, name, item)
    return value


def _write_moment(moment: datetime | time) -> list[Any]:
    zone = moment.tzinfo
    if isinstance(zone, ZoneInfo) and zone.key:
        return [moment.replace(tzinfo=None).isoformat(), zone.key, moment.fold]
    # Other libraries' zones are taken only if they are plain offsets, with no rules to lose.
    if zone is not None and not isinstance(zone, timezone) and zone.utcoffset(None) is None:
        raise Unserialisable(f"the time zone {type(zone).__qualname__} has no encoding")
    return [moment.isoformat(), None, moment.fold]


def _read_moment(cls: Any, content: list[Any]) -> Any:
    text, zone, fold = content
    moment = cls.fromisoformat(text).replace(fold=fold)
    return moment.replace(tzinfo=ZoneInfo(zone)) if zone else moment


def _write_bytes(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()


_SETS = (set, frozenset)
_MAPPINGS: dict[str, Any] = {cls.__name__: cls for cls in (dict, OrderedDict, Counter)}
_COLLECTIONS: dict[str, Any] = {cls.__name__: cls for cls in (tuple, deque, *_SETS)}
_PATHS = {
    name: getattr(pathlib, name)
    for name in ("PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath")
}
_SCALARS: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    bytes: (_write_bytes, base64.b64decode),
    bytearray: (_write_bytes, lambda text: bytearray(base64.b64decode(text))),
    datetime: (_write_moment, functools.partial(_read_moment, datetime)),
    time: (_write_moment, functools.partial(_read_moment, time)),
    date: (date.isoformat, date.fromisoformat),
    timedelta: (lambda d: [d.days, d.seconds, d.microseconds], lambda parts: timedelta(*parts)),
    Decimal: (str, Decimal),
    UUID: (str, UUID),
    complex: (repr, complex),
    range: (lambda r: [r.start, r.stop, r.step], lambda parts: range(*parts)),
}
_READERS: dict[str, Callable[[Any], Any]] = {
    "int": lambda text: int(text, 16),
    "float": float,
    "class": classes.find,
} | {cls.__name__: read for cls, (_, read) in _SCALARS.items()}
