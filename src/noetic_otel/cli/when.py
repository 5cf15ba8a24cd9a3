"""Times as people type them."""

from __future__ import annotations

import re
import time
from datetime import datetime

from noetic_otel.errors import UsageError

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


def parse_time(text: str, option: str) -> float:
    """Seconds since the epoch, from an age such as ``90m`` or an ISO 8601 time (local if bare)."""
    if age := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([smhdw])", text.strip()):
        return max(0.0, time.time() - float(age[1]) * _UNITS[age[2]])
    try:
        return datetime.fromisoformat(text.strip()).timestamp()
    except (ValueError, OverflowError, OSError):
        raise UsageError(
            "BAD_TIME",
            f"{option} got {text!r}, which is not a time.",
            "Give an age such as 90m or 7d, or a date such as 2026-01-31T09:00:00Z.",
        ) from None
