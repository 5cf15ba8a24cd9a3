"""Servers that count in UTF-16 may cut a character in two, between one piece and the next."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from noetic_otel._models import events as ev

_Piece = ev.TextDelta | ev.Thinking | ev.ToolCallInputDelta


def joined(text: str) -> str:
    """Each pair of halves as its character, and a half alone as U+FFFD."""
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def _joined_within(value: Any) -> Any:
    if isinstance(value, str):
        return value if value.isascii() else joined(value)
    if isinstance(value, dict):
        return {_joined_within(key): _joined_within(each) for key, each in value.items()}
    return [_joined_within(each) for each in value] if isinstance(value, list | tuple) else value


class Joiner:
    """Holds a first half back until the next piece of the same text."""

    def __init__(self) -> None:
        self._held: dict[tuple[type, str], _Piece] = {}

    def mend(self, event: ev.ModelEvent) -> Iterator[ev.ModelEvent]:
        """A malformed event passes as it is, for the caller to refuse."""
        if not isinstance(event, _Piece):
            if isinstance(event, ev.TextEnd | ev.ToolCallEnd | ev.Stop):
                yield from (replace(half, text="\ufffd") for half in self._held.values())
                self._held.clear()
            if isinstance(event, ev.ToolCallEnd):
                with contextlib.suppress(RecursionError):
                    event = replace(event, input=_joined_within(event.input))
            yield event
        elif isinstance(event.text, str) and (self._held or not event.text.isascii()):
            key = type(event), getattr(event, "call_id", "")
            held = self._held.pop(key, None)
            text = held.text + event.text if held else event.text
            if "\ud800" <= text[-1:] <= "\udbff" and getattr(event, "signature", None) is None:
                text, self._held[key] = text[:-1], replace(event, text=text[-1])
            yield replace(event, text=joined(text))
        else:
            yield event
