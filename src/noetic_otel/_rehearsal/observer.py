"""Follows one attempt, decides which bodies it may enter, and says when it has seen enough.

Whether a call is replayed, run or asked about is for the core's admission, as in any attempt.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

from noetic_otel._conventions import genai, names
from noetic_otel._core.attempt import Attempt, OpenFrame
from noetic_otel._core.doubt import decode_error
from noetic_otel._core.host import Host
from noetic_otel._core.interface import Call
from noetic_otel._core.rehearsing import Rehearsing
from noetic_otel._ledger import values
from noetic_otel._ledger.node import Node
from noetic_otel._rebuild.causes import EXPECTED
from noetic_otel._rehearsal.recorded import Recorded
from noetic_otel._store.states import REPLAYABLE, StepState


class Seen(NamedTuple):
    """A call that was admitted."""

    node: Node
    call: Call
    frame: OpenFrame | None = None
    """``None`` if it was served."""
    entered: bool = False


class Obstacle(NamedTuple):
    """What kept a rehearsal from going as far as a resume would."""

    cause: str
    words: str


class Observer(Rehearsing):
    def __init__(self, host: Host, run_id: str, recorded: Recorded, completed: bool) -> None:
        self.run_id, self.recorded, self.completed = run_id, recorded, completed
        self.attempt: Attempt | None = None
        self.seen: list[Seen] = []
        self.asked: dict[str, Node] = {}
        """By path, the calls whose bodies were withheld."""
        self.results: dict[str, bytes] = {}
        self.obstacle: Obstacle | None = None
        self.saw_no_network = False
        self.ended = threading.Event()
        self.on_end: Callable[[], None] = lambda: None
        self._host = host
        self._children: dict[Node, list[Node]] = {}
        """The tree as it was loaded. The attempt's own lets go of nodes as it goes."""
        self._ending = threading.RLock()

    def served(self, parent: OpenFrame, call: Call, node: Node) -> None:
        if self._follows(parent.attempt):
            self.seen.append(Seen(node, call))

    def enters(self, frame: OpenFrame) -> bool:
        call, node = frame.call, frame.node
        assert call is not None
        if not self._follows(frame.attempt):
            return False
        if call.step.kind in (names.WAIT, names.VALUE) and frame.rerun_cause in EXPECTED:
            # Its row says how it ends, and it does no work.
            return True
        if call.step.kind == names.WAIT and call.arguments.named["on"] is not None:
            # A run of format 1 made no step of a wait for a message or a child.
            return True
        harmless = call.step.idempotent and call.step.kind != genai.CHAT
        recorded = any(each.path in self.recorded.starts for each in self.steps_under(node))
        is_root = self.completed and frame.parent is frame.attempt.top
        entered = harmless and (recorded or (is_root and node.path in self.recorded.starts))
        if not entered and (error := self._error_of(node)) is not None:
            self.seen.append(Seen(node, call))
            raise error
        self.seen.append(Seen(node, call, frame, entered))
        return entered

    def withheld(self, frame: OpenFrame) -> None:
        if self._follows(frame.attempt):
            self.asked[frame.node.path] = frame.node

    def completed_with(self, frame: OpenFrame, value: object) -> None:
        if self.completed:
            with contextlib.suppress(values.Unserialisable):
                self.results[frame.node.path] = values.encode(value)

    def awaits_others(self) -> bool:
        return not self.ended.is_set() and next(self.unmet(), None) is not None

    def end(self, obstacle: Obstacle | None = None) -> None:
        """What unwinding does to the attempt comes after this, and so is no part of the result."""
        with self._ending:
            if not self.ended.is_set():
                self.obstacle = obstacle
                self.on_end()
                self.ended.set()
        if self.attempt is not None:
            self.attempt.interrupt(hard=True)

    def unmet(self) -> Iterator[Node]:
        """The outermost recorded steps that hold something of worth, and were not called."""
        stack = [self.attempt.top.node] if self.attempt else []
        while stack:
            node = stack.pop()
            if node.served or node.repeat:
                continue
            if node.claimed or node.start is None:
                stack.extend(reversed(self._children.get(node, ())))
            elif not _is_in_a_log(node) and any(map(self._matters, self.left_in(node))):
                yield node

    def left_in(self, node: Node) -> Iterator[Node]:
        """The step and those under it, but for any that a replay key has found from elsewhere."""
        stack = [node]
        while stack:
            below = stack.pop()
            if below.path in self.recorded.starts and not below.claimed:
                yield below
            if not below.claimed:
                stack.extend(self._children.get(below, ()))

    def steps_under(self, node: Node) -> Iterator[Node]:
        stack = list(self._children.get(node, ()))
        while stack:
            below = stack.pop()
            if below.start is not None:
                yield below
            stack.extend(self._children.get(below, ()))

    def is_finished_work(self, node: Node) -> bool:
        old = self.recorded.starts.get(node.path)
        if old is None or old.guarded or old.accounted:
            return False
        return old.state in REPLAYABLE and old.state is not StepState.DIVERGED

    def _error_of(self, node: Node) -> BaseException | None:
        """A completed run went on from its failures. Any other would try those steps again."""
        old = self.recorded.starts.get(node.path)
        if old is None or not self.completed:
            return None
        stored = old.error if old.guarded else old.state is StepState.FAILED and old.raised
        return decode_error(stored) if stored else None

    def _matters(self, node: Node) -> bool:
        old = self.recorded.starts[node.path]
        if node.cleared or node.path in self.recorded.left_behind:
            return False
        owed = (old.guarded and old.runs > 0) or (old.state is StepState.PAUSED and not old.runs)
        return self.is_finished_work(node) or (owed and not old.accounted)

    def _follows(self, attempt: Attempt) -> bool:
        if attempt.host is not self._host or attempt.run.run_id != self.run_id:
            self.end(Obstacle("blocked", "The code between steps started another run."))
        elif self.attempt is None:
            self.attempt, nodes = attempt, attempt.top.node.subtree()
            self._children = {node: list(node.children.values()) for node in nodes}
        return not self.ended.is_set()


def _is_in_a_log(node: Node) -> bool:
    """An agent that is under way has its replies in its log, and need not call for them."""
    start, parent = node.start, node.parent
    kept = start is not None and start.receipt is not None and not start.guarded
    return kept and node.keyed and parent is not None and parent.claimed
