"""The moment between a side effect's start marker and its body.

A process that freezes there may lose its run to another, whose operator finds no trace of the
effect and has it run again. So after a stall, the lease is checked once more.
"""

from __future__ import annotations

import math
import time
from dataclasses import dataclass
from typing import NoReturn

from noetic_otel.runtime import completion
from noetic_otel.runtime.frame import Frame
from noetic_otel.store.records import Entry

_MAX_CONFIRMATIONS = 5
"""Where every commit takes half a lease, there would otherwise be no end of them."""

Unmarked = tuple[str, int, int, Entry | None]
"""A start row's ``fate``, ``runs``, ``marked`` and ``receipt``, before its body was to start."""


@dataclass(slots=True)
class Marker:
    before: Unmarked
    held_at: float
    """When the run was last known to be ours: by the wall clock, which counts a suspension too."""


def confirm(frame: Frame) -> None:
    """Call this after any wait, just before the body. It raises ``Halt`` if that must not run."""
    for _ in range(_MAX_CONFIRMATIONS):
        if not _is_in_doubt(frame):
            return
        _check_token(frame)


async def confirm_async(frame: Frame) -> None:
    for _ in range(_MAX_CONFIRMATIONS):
        if not _is_in_doubt(frame):
            return
        await frame.off_loop(_check_token, frame)


def take_back(frame: Frame, before: Unmarked) -> NoReturn:
    """Stop at a failed commit. The body never began, and a later commit must store that."""
    attempt, start = frame.attempt, frame.node.start
    assert start is not None
    if (failure := attempt.journal.failure) is not None:
        attempt.stop(failure, "failed", hard=True)
    start.fate, start.runs, start.marked, start.receipt = before
    halt = frame.halt()
    completion.withhold(frame, halt)
    raise halt


def _is_in_doubt(frame: Frame) -> bool:
    if frame.marker is None:
        return False
    # The storage protocol does not ask a back end for this, since not all have leases.
    lease: float = getattr(frame.attempt.runtime._store, "lease_seconds", math.inf)
    return frame.attempt.is_cut_off or abs(time.time() - frame.marker.held_at) > lease / 2


def _check_token(frame: Frame) -> None:
    """Any commit checks the fencing token."""
    marker, attempt = frame.marker, frame.attempt
    assert marker is not None
    with attempt.journal.lock:
        marker.held_at = time.time()
        if attempt.is_cut_off or not attempt.commit(insist=True):
            take_back(frame, marker.before)
