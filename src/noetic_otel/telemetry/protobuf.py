"""Spans as an OTLP ``ExportTraceServiceRequest``.

The bytes are written directly. Building the generated message classes costs more than a whole
step's commits, whereas here most attributes recur, and each is encoded once for a batch. A test
holds the result equal to the official encoder's.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from typing import Any

from noetic_otel.conventions.span import Span

_SMALL = [bytes([number]) for number in range(128)]
_TIMES = struct.Struct("<BQBQ").pack
_FIXED64 = struct.Struct("<BQ").pack
_DOUBLE = struct.Struct("<Bd").pack
_SAMPLED = b"\x85\x01" + struct.pack("<I", 1)
_UINT64 = 2**64 - 1
_SPAN_ATTRIBUTE = b"\x4a"


def encode_request(spans: Sequence[Span]) -> bytes:
    groups: dict[int, tuple[Mapping[str, Any], dict[str, list[bytes]]]] = {}
    known: dict[tuple[str, type, object], bytes] = {}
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


def _span(span: Span, known: dict[tuple[str, type, object], bytes]) -> bytes:
    parts = [
        _field(b"\x0a", bytes.fromhex(span.trace_id)),
        _field(b"\x12", bytes.fromhex(span.span_id)),
        _field(b"\x22", bytes.fromhex(span.parent_id)) if span.parent_id else b"",
        _text(b"\x2a", span.name),
        b"\x30",
        _varint(span.kind),
        _TIMES(0x39, span.start_ns & _UINT64, 0x41, span.end_ns & _UINT64),
        _SAMPLED,
    ]
    add = parts.append
    for key, value in span.attributes.items():
        kind = type(value)
        if kind is str or kind is int:
            encoded = known.get((key, kind, value))
            if encoded is None:
                encoded = known[key, kind, value] = _attribute(_SPAN_ATTRIBUTE, key, value)
            add(encoded)
        else:
            add(_attribute(_SPAN_ATTRIBUTE, key, value))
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
    return _field(tag, _text(b"\x0a", str(key)) + _field(b"\x12", _value(value)))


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
    encoded = b""
    while number > 127:
        encoded += (number & 127 | 128).to_bytes()
        number >>= 7
    return encoded + _SMALL[number]
