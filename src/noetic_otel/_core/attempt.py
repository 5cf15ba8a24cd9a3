"""One attempt at a run, and its open frames: what the rest of the core works on."""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, cast
from weakref import WeakKeyDictionary

from noetic_otel._core import keys
from noetic_otel._core.capture import ValueCapture
from noetic_otel._core.footprint import Footprint, Sent
from noetic_otel._core.gate import Gate
from noetic_otel._core.host import Host
from noetic_otel._core.interface import Frame, Stop, current_frame
from noetic_otel._core.request_book import RequestBook
from noetic_otel._core.transaction import Transaction
from noetic_otel._core.wait_book import WaitBook
from noetic_otel._ledger.book import Ledger
from noetic_otel._ledger.effects import Send
from noetic_otel._ledger.identity import Digester
from noetic_otel._ledger.node import Node
from noetic_otel._ledger.retention import Retention
from noetic_otel._steps.definition import Definition
from noetic_otel._steps.inherited import Inherited
from noetic_otel._steps.live import EventFeed
from noetic_otel._steps.policy import Budget
from noetic_otel._store.protocol import Writer
from noetic_otel._store.records import Run, Snapshot
from noetic_otel._store.states import Before
from noetic_otel._telemetry.recording import RecordedSpan
from noetic_otel.errors import Halt, RunFailure


class Channels(Protocol):
    """What replay needs of the run's channels."""

    events: EventFeed

    def prepare_sends(self, frame: OpenFrame, sends: Sequence[Send]) -> Callable[[], None]:
        """Decode stored sends, and give the function that delivers them again."""

    def spend(self, message: Sent, /) -> None:
        """Note in the next commit that no resume may deliver this message again."""


class Owned(Protocol):
    """A step that is ``Underway``, as the frame that it ends with sees it."""

    def pass_to(self, owner: OpenFrame) -> None: ...

    def owner_ends(self) -> None: ...


class Waker(Protocol):
    def set_soon(self) -> None: ...


class Attempt:
    span: RecordedSpan
    top: OpenFrame
    """The frame above the root step. Its span is the attempt's."""

    def __init__(
        self,
        host: Host,
        writer: Writer,
        run: Run,
        snapshot: Snapshot,
        channels: Channels,
        budget: Budget | None,
    ) -> None:
        self.host, self.writer, self.run = host, writer, run
        self.channels, self.budget = channels, budget
        self.memory = host.memory
        self.digest = host.digest if run.digest_key is None else Digester(run.digest_key)
        self.ledger = Ledger(snapshot, run.attempt, Retention(*run.caps))
        self.tree = self.ledger.tree
        self.requests = RequestBook(snapshot.requests, self.tree)
        self.gate = Gate(self.tree)
        run.key_seed = run.key_seed or keys.seed_of(run, snapshot.starts, host.settings.namespace)
        run.history_lost &= not self.requests.vouches_for_history()
        self.followed_logs: set[str] = set()
        """Logs that others append to and a resume reads, which ``capture_values`` must carry."""
        self.store, capture = host.store, None
        if run.digest_key is not None and host.settings.keeps_capturing:
            capture = ValueCapture(host.store, run, snapshot, self.followed_logs)
            self.store = capture.watched_store()
        self.transaction = Transaction(
            writer, run, host.settings.content, changed=self.tree.changed, capture=capture,
            on_commit=host.export.committed, on_lease_lost=self._lose_lease, pause=self._pause,
        )  # fmt: skip
        self.stopped: Stop | None = None
        self.cancel_root: Callable[[], None] | None = None
        self.thread: object = None
        """The thread that drives it, which therefore cannot wait for it."""
        self.open: dict[OpenFrame, None] = {}
        self.waits = WaitBook()
        self.waiters: set[Waker] = set()
        """Tasks in waits that a stop must end."""
        self.on_end: list[Callable[[], None]] = [self.gate.wake_all]
        """Called once the attempt is closed. None may block or raise."""
        self.steps = 0
        self.has_repeated = False
        """Work that an earlier attempt finished has had to run again."""
        self.has_unpriced = False
        """A warning has said that the budget leaves out a model call."""
        self.left_by_tries: set[str] = set()
        """Keys of the state that a failed step or try has written."""
        self.borrowers: dict[int, dict[OpenFrame, None]] = {}
        """By the id of a mutable object, the open steps that have it in their arguments."""
        self.fallbacks: WeakKeyDictionary[object, list[Node]] = WeakKeyDictionary()
        """For a thread's job that its waiter gave up on, the side effect that began instead."""
        self.unparsed: deque[tuple[BaseException, Node | None]] = deque(maxlen=64)
        """The latest parse errors that failed a step, each with the reply that it was about."""
        self.warned_of_large_state = False

    def unique(self, text: str) -> str:
        """An id that is the same in every attempt, and differs between runs and stores."""
        return keys.unique(self.run, self.digest, text)

    def stop(
        self, error: BaseException, outcome: str, *, hard: bool = False, cancel: bool = False
    ) -> None:
        """Start no further step. With ``cancel``, also cancel those that are running.

        The first stop stands, except that a pause gives way, and a suspension even to that. This
        takes no lock, so a signal handler may call it.
        """
        if self.stopped is None or (
            self.is_pausing and outcome not in ("waiting", self.stopped.outcome)
        ):
            self.stopped = Stop(error, outcome, hard)
        elif hard:
            self.stopped = self.stopped._replace(hard=True)
        for signal in list(self.waiters):
            signal.set_soon()
        if cancel and self.cancel_root is not None:
            self.cancel_root()

    def interrupt(self, *, hard: bool = False) -> None:
        message = f"Run {self.run.run_id!r} was stopped by a shutdown. It can be resumed."
        self.stop(RunFailure("interrupted", message), "interrupted", hard=hard, cancel=True)

    def check_cancellation(self) -> None:
        """Stop if an operator has asked for that."""
        if (reason := self.store.cancel_reason(self.run.run_id)) is not None:
            self.stop(RunFailure("cancelled", reason), "cancelled", cancel=True)

    def _pause(self) -> str | None:
        outcome = self.stopped and self.stopped.outcome
        return outcome if outcome in ("paused", "waiting") else None

    def _lose_lease(self, error: RunFailure) -> None:
        self.stop(error, "failed", hard=True, cancel=True)

    @property
    def is_pausing(self) -> bool:
        """It stops for a person or to wait, and lets whatever is running finish."""
        return self.stopped is not None and self.stopped.outcome in ("paused", "waiting")

    @property
    def is_cut_off(self) -> bool:
        return self.stopped is not None and self.stopped.hard

    def enter(self, frame: OpenFrame) -> None:
        frame.node.open = True
        self.open[frame] = None
        parent = frame.parent
        while parent is not None:
            parent.open_below += 1
            parent = parent.parent

    def leave(self, frame: OpenFrame) -> None:
        frame.ended, frame.node.open = True, False
        del self.open[frame]
        parent = frame.parent
        while parent is not None:
            parent.open_below -= 1
            parent = parent.parent

    def open_under(self, node: Node) -> list[OpenFrame]:
        return [frame for frame in self.open if node in frame.node.ancestors()]

    def cancel_strays(self, node: Node, guard: OpenFrame | None = None) -> bool:
        """Cancel the steps that are open under the node, and say whether there are any.

        Nobody awaits them any more. A pause lets them finish, and a thread stops at its next step.
        Side effects go on, except ``guard``, which they are all in.
        """
        with self.transaction:
            for frame in [frame for frame in self.open if frame.node is node]:
                frame.end_owned()
            strays = self.open_under(node)
            for frame in () if self.is_pausing else reversed(strays):
                if frame.guard is guard and not frame.is_stray:
                    frame.is_stray = True
                    if isinstance(task := frame.task, asyncio.Task):
                        task.get_loop().call_soon_threadsafe(task.cancel)
        return bool(strays)

    def announce(self, within: Frame, step: Definition, path: str, type: str) -> None:
        data = {"step_id": step.id, "kind": step.kind, "path": path}
        agent = within.ambient.get("agent", self.run.name)
        self.channels.events.publish(agent, type, data, path, step.emit)


@dataclass(slots=True)
class Marker:
    """A side effect's start row has been written, and its body is about to run."""

    before: Before
    held_at: float
    """When the run was last known to be ours: by the wall clock, which counts a suspension too."""


class SharedState:
    """The run's state, or a branch's copy of it."""

    def __init__(self, values: Mapping[str, bytes]) -> None:
        self.values = dict(values)
        self.contended: set[str] = set()
        """The keys whose latest value is from a concurrent step."""


class OpenFrame(Frame):
    """A frame's data, in the runtime's own process. ``LocalFrame`` adds the operations."""

    parent: OpenFrame | None

    # Most frames never change these, so the class holds the defaults.
    forked = False
    """It runs beside its parent, rather than in its parent's task."""
    is_stray = False
    """Nobody awaits it any more, and it has been cancelled."""
    open_below = 0
    is_underway = False
    """Its body has returned, and its caller goes on with the work."""
    owned: tuple[Owned, ...] = ()
    marker: Marker | None = None
    rerun_cause: str | None = None
    replies: dict[int | None, Node] | None = None
    """Since its last side effect, each caller's latest model call; under ``None``, anyone's."""

    def __init__(
        self, attempt: Attempt, parent: OpenFrame | None, node: Node, span: RecordedSpan, task: Any
    ) -> None:
        self.attempt = attempt
        self.parent = parent
        self.node = node
        self.span = span
        self.task = task
        self.footprint = Footprint()
        self.ambient = parent.ambient if parent else {}
        self.shared: SharedState = parent.shared if parent else SharedState(attempt.run.state)
        self.concurrent: bool = parent is not None and parent.concurrent
        """It runs beside other steps that share its state."""
        self.branched: bool = parent is not None and parent.branched
        """It or an ancestor is ``forked``."""
        self.guard: OpenFrame | None = parent.guard if parent else None
        """The nearest step, itself included, that is not idempotent."""
        self.ambiguous: Node | None = parent.ambiguous if parent else None
        """The node above a concurrent ancestor whose arguments do not tell it from its siblings."""

    def child(self, node: Node, span: RecordedSpan, task: Any) -> OpenFrame:
        return type(self)(self.attempt, self, node, span, task)

    def chain(self) -> Iterator[OpenFrame]:
        return cast("Iterator[OpenFrame]", super().chain())

    def contains(self, other: OpenFrame | None) -> bool:
        return other is not None and any(frame is self for frame in other.chain())

    def end_owned(self) -> None:
        for each in self.owned:
            each.owner_ends()

    def open_ancestor(self) -> OpenFrame:
        above = self.parent
        while above is not None and above.ended:
            above = above.parent
        return above or self.attempt.top

    @property
    def keeps_children(self) -> bool:
        """Whether it may be tried again, and so needs the nodes of its finished children."""
        if self.parent is None or self.parent.parent is not None:
            return self.parent is not None
        return self.call is not None and (self.call.step.retry is not None or self.node.keyed)

    @property
    def is_stopping(self) -> bool:
        """A side effect under way may call its steps: left half done, it would be uncertain."""
        if self.attempt.stopped is None:
            return False
        return self.guard is None or self.guard.halted or self.attempt.is_cut_off

    @property
    def is_cancelled_by_us(self) -> bool:
        """By a race, a failed path or a new try, each of which knows what may have happened."""
        return any(frame.is_stray or frame.node.cancels for frame in self.chain())

    def halt(self) -> Halt:
        """The exception that unwinds this frame, whose ancestors now cannot be recorded."""
        for frame in self.chain():
            frame.halted = True
        return Halt()


def open_frame(what: str) -> OpenFrame:
    """The current frame, for code that has been forwarded to the runtime's own process."""
    return cast(OpenFrame, current_frame(what))


class Try:
    """One try of a step that has a ``retry``. The tasks that it starts inherit it."""

    def __init__(self, frame: OpenFrame) -> None:
        self.frame = frame
        self.ended = False

    def __enter__(self) -> None:
        self._token = TRY.set(self)

    def __exit__(self, *_: object) -> None:
        self.ended = True
        # The collector closes an abandoned coroutine in whatever context it happens to run in.
        with contextlib.suppress(ValueError):
            TRY.reset(self._token)


TRY: Inherited[Try] = Inherited("noetic_otel.try")
