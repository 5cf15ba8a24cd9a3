"""How a wait for a timer, a message or a child is worded."""

from __future__ import annotations

from datetime import datetime

from noetic_otel import _clock as clock
from noetic_otel._cli.terminal import safe
from noetic_otel._units import duration


def awaited(kind: str, on: str | None) -> str:
    name = safe(on or "", 128)
    words = {"message": f"a message on {name}", "child": f"the run {name}", "start": "its start"}
    return words.get(kind, "a timer")


def deadline(until: float | None, *, relative: bool = True) -> str:
    if until is None:
        return "with no deadline"
    try:
        words = f"until {datetime.fromtimestamp(until).astimezone():%Y-%m-%d %H:%M:%S %Z}"
    except (ValueError, OverflowError, OSError):
        # A trace may come from anywhere.
        return "until a time out of range"
    left = until - clock.now()
    if not relative:
        return words
    return f"{words}, in {duration(left)}" if left > 0 else f"{words}, {duration(-left)} ago"
