"""Spans as an OTLP ``ExportTraceServiceRequest``.

The bytes are written directly. Building the generated message classes costs more than a whole
step's commits, whereas here most attributes recur, and each is encoded once for a batch. A test
holds the result equal to the official encoder's.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from noetic_otel.conventions.span import Span

_SMALL = [bytes([number]) for number in range(128)]
_TWO_BYTES = struct.Struct("BB").pack
_TIMES = struct.Struct("<BQBQ").pack
_FIXED64 = struct.Struct("<BQ").pack
_DOUBLE = struct.Struct("<Bd").pack
_SAMPLED = b"\x85\x01" + struct.pack("<I", 1)
_UINT64 = 2**64 - 1
_SPAN_ATTRIBUTE = b"\x4a"


def encode_request(spans: Sequence[Span]) -> bytes:
    groups: dict[int, tuple[Mapping[str, Any], dict[str, list[bytes]]]] = {}
    known: dict[tuple[str, object], bytes] = {}
    for span in spans:
        group = groups.get(id(span.resource))
        if group is None:
            group = groups[id(span.resource)] = (span.resource, {})
        group[1].setdefault(span.scope, []).append(_field(b"\x12", _span(span, known)))
    request = []
    for resource, scopes in groups.values():
        parts = [_field(b"\x0a", _attributes(b"\x0a", resource))]
        for scope, encoded in scopes.items():
            name = _field(b"\x0a", _text(b"\x0a", scope))
            parts.append(_field(b"\x12", name + b"".join(encoded)))
        request.append(_field(b"\x0a", b"".join(parts)))
    return b"".join(request)


def _span(span: Span, known: dict[tuple[str, object], bytes]) -> bytes:
    parts = [
        _place(span.trace_id, span.parent_id, span.name, span.kind),
        _field(b"\x12", bytes.fromhex(span.span_id)),
        _TIMES(0x39, span.start_ns & _UINT64, 0x41, span.end_ns & _UINT64),
    ]
    add = parts.append
    for pair in span.attributes.items():
        kind = type(pair[1])
        # Only these are remembered: True and 1.0 are equal to 1, and encode otherwise.
        if kind is str or kind is int:
            add(known.get(pair) or known.setdefault(pair, _attribute(_SPAN_ATTRIBUTE, *pair)))
        else:
            add(_attribute(_SPAN_ATTRIBUTE, *pair))
    if span.dropped:
        add(b"\x50" + _varint(span.dropped))
    for event in span.events:
        head = _FIXED64(0x09, event.time_ns & _UINT64) + _text(b"\x12", event.name)
        add(_field(b"\x5a", head + _attributes(b"\x1a", event.attributes)))
    for link in span.links:
        trace_id, span_id = bytes.fromhex(link.trace_id), bytes.fromhex(link.span_id)
        head = _field(b"\x0a", trace_id) + _field(b"\x12", span_id)
        add(_field(b"\x6a", head + _attributes(b"\x22", link.attributes)))
    if span.status or span.status_message:
        add(_field(b"\x7a", _text(b"\x12", span.status_message) + b"\x18" + _varint(span.status)))
    return b"".join(parts)


def _attributes(tag: bytes, attributes: Mapping[str, Any]) -> bytes:
    return b"".join([_attribute(tag, key, value) for key, value in attributes.items()])


def _attribute(tag: bytes, key: str, value: object) -> bytes:
    name, data = _key(key), _value(value)
    size = len(name) + 2 + len(data)
    if size < 128:
        return b"%b%c%b\x12%c%b" % (tag, size, name, len(data), data)
    return _field(tag, name + _field(b"\x12", data))


@lru_cache(maxsize=1024)
def _key(key: str) -> bytes:
    return _text(b"\x0a", str(key))


@lru_cache(maxsize=256)
def _place(trace_id: str, parent_id: str | None, name: str, kind: int) -> bytes:
    """The fields that a span has in common with its like siblings."""
    parent = _field(b"\x22", bytes.fromhex(parent_id)) if parent_id else b""
    head = _field(b"\x0a", bytes.fromhex(trace_id)) + parent + _text(b"\x2a", name)
    return head + b"\x30" + _varint(kind) + _SAMPLED


def _value(value: object) -> bytes:
    if isinstance(value, str):
        return _text(b"\x0a", value)
    if isinstance(value, bool):
        return b"\x10\x01" if value else b"\x10\x00"
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return b"\x18" + _varint(value & _UINT64)
    if isinstance(value, float):
        return _DOUBLE(0x21, value)
    if isinstance(value, bytes):
        return _field(b"\x3a", value)
    if isinstance(value, Mapping):
        return _field(b"\x32", _attributes(b"\x0a", value))
    if isinstance(value, Sequence):
        return _field(b"\x2a", b"".join([_field(b"\x0a", _value(item)) for item in value]))
    return b"" if value is None else _text(b"\x0a", str(value))


def _text(tag: bytes, text: str) -> bytes:
    data = text.encode("utf-8", "backslashreplace")
    size = len(data)
    return tag + (_SMALL[size] if size < 128 else _varint(size)) + data


def _field(tag: bytes, data: bytes) -> bytes:
    size = len(data)
    return tag + (_SMALL[size] if size < 128 else _varint(size)) + data


def _varint(number: int) -> bytes:
    if number < 128:
        return _SMALL[number]
    if number < 128 * 128:
        return _TWO_BYTES(number & 127 | 128, number >> 7)
    encoded = b""
    while number > 127:
        encoded += (number & 127 | 128).to_bytes()
        number >>= 7
    return encoded + _SMALL[number]
