"""The one span type: what the runtime records, the store keeps and every source yields."""

from __future__ import annotations

from typing import Any, Final

from msgspec import Struct, field

Attributes = dict[str, Any]

INTERNAL: Final = 1
SERVER: Final = 2
CLIENT: Final = 3
PRODUCER: Final = 4
CONSUMER: Final = 5

UNSET: Final = 0
OK: Final = 1
ERROR: Final = 2

OTHER_FLAGS: Final = 0xFE
"""Of OTLP's ``flags``, those that ``Span.flags`` keeps."""

MAX_ITEMS: Final = 128
"""The SDK's default limit on a span's attributes and on its events."""
MAX_STRING_BYTES: Final = 2048
"""Tempo cuts longer strings, and leaves no mark."""


class Event(Struct, array_like=True, gc=False):
    """Something that happened at one moment in a span, with its attributes."""

    name: str
    time_ns: int
    attributes: Attributes = field(default_factory=dict)


class Link(Struct, array_like=True, gc=False):
    """A reference from a span to another one, which may be in another trace."""

    trace_id: str
    span_id: str
    attributes: Attributes = field(default_factory=dict)


class Span(Struct, array_like=True, gc=False):
    """Ids are lower-case hex; ``kind`` and ``status`` are OTLP's numbers.

    Stores keep the fields by position, so new ones go last and have a default.
    """

    trace_id: str
    span_id: str
    parent_id: str | None
    name: str
    start_ns: int
    end_ns: int
    attributes: Attributes = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    kind: int = INTERNAL
    status: int = UNSET
    status_message: str = ""
    scope: str = ""
    dropped: int = 0
    """How many attributes, events and links the producer says it left out."""
    resource: Attributes = field(default_factory=dict)
    private: Attributes | None = None
    """Exception text that stays in the run's own store, which gives it only when asked."""
    trace_state: str = ""
    """The W3C header."""
    flags: int = 0
    """The W3C trace flags other than ``sampled``, which any span that is exported has."""
