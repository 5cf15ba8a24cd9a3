"""Tells equal calls of concurrent tasks and threads apart, so that each replays its own value.

A strand is one task, or one piece of work in a thread, that a step has started. Its *place* is its
latest call, or at first the order in which it was started. A row keeps its caller's place. That
only chooses among equal rows, since work may well be shared out in another way on a resume.
"""

from __future__ import annotations

import functools
import zlib
from collections import Counter
from contextvars import Context, ContextVar
from typing import Any
from weakref import WeakKeyDictionary

from noetic_otel._core.attempt import TRY, OpenFrame
from noetic_otel._core.interface import Frame
from noetic_otel._ledger.node import Node
from noetic_otel._store.states import StepState

_STRAND = "_noetic_strand"
_IN_CONTEXT: ContextVar[Strand | None] = ContextVar("noetic_otel.strand")
"""For a trio task, which takes no new attribute."""
_started: WeakKeyDictionary[object, Counter[str]] = WeakKeyDictionary()
"""How many strands each step, or each try of one, has started from each function."""


class Strand:
    def __init__(self, frame: Frame, name: str) -> None:
        self.frame, self._name = frame, name
        self._latest: Node | None = None
        self._started: Counter[str] = Counter()

    @property
    def place(self) -> int:
        return zlib.crc32(self._where().encode(errors="replace"))

    def called(self, node: Node) -> None:
        self._name, self._latest = self._where(), node
        self._started.clear()

    def next_name(self, work: str) -> str:
        self._started[work] += 1
        return f"{self._where()} {work} {self._started[work]}"

    def _where(self) -> str:
        node = self._latest
        # A call that fails is often made again, which a resume need not do.
        if node is None or node.start is None or node.start.state is StepState.FAILED:
            return self._name
        return node.path


def of(frame: Frame, task: object, job: object) -> Strand | None:
    """``None`` for the step's own task, and for one whose start was not seen."""
    for holder in (task, job):
        if (strand := _held_by(holder)) is not None:
            return strand if strand.frame is frame else None
    return None


def begin(frame: Frame, starter: Strand | None, work: Any) -> Strand | None:
    """Each function is counted apart, since libraries start tasks of their own at any time."""
    if not isinstance(frame, OpenFrame):
        return None
    while isinstance(work, functools.partial):
        work = work.func
    label = str(getattr(work, "__qualname__", ""))
    if starter is not None:
        return Strand(frame, starter.next_name(label))
    tried = TRY.peek()
    started = _started.setdefault(tried if tried and tried.frame is frame else frame, Counter())
    started[label] += 1
    return Strand(frame, f"{frame.path} {label} {started[label]}")


def give(holder: Any, strand: Strand | None) -> None:
    try:
        setattr(holder, _STRAND, strand)
    except AttributeError:
        holder.context.run(_IN_CONTEXT.set, strand)


def _held_by(holder: object) -> Strand | None:
    strand: Strand | None = getattr(holder, _STRAND, None)
    if strand is None and isinstance(context := getattr(holder, "context", None), Context):
        return context.get(_IN_CONTEXT)
    return strand
