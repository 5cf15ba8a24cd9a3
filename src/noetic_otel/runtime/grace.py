"""The short wait in which concurrent steps can claim their receipts before a call is judged."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from noetic_otel.runtime.frame import Frame

POLL_SECONDS = 0.01
QUIET_SECONDS = 0.5
# A step that looks busy may itself be waiting for the caller, on a lock that we cannot see.
LONGEST_SECONDS = 30.0


class Grace:
    __slots__ = ("_began", "_quiet_since", "_spans", "allowed")

    def __init__(self, allowed: bool = True) -> None:
        self.allowed = allowed
        self._began: float | None = None

    @property
    def ran_out(self) -> bool:
        return self._began is not None and not self.allowed

    def lasts(self, caller: Frame) -> bool:
        """Whether to wait on. Only time in which no other step works is counted."""
        if not self.allowed:
            return False
        attempt = caller.attempt
        now, spans = time.monotonic(), attempt.journal.span_count
        if self._began is None:
            self._began = self._quiet_since = now
        elif spans != self._spans or attempt.is_working(caller):
            self._quiet_since = now
        self._spans: int = spans
        self.allowed = (
            now - self._quiet_since < QUIET_SECONDS and now - self._began < LONGEST_SECONDS
        )
        return self.allowed
