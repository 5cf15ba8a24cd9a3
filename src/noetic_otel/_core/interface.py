"""The core as everything built on it sees it: a ``Frame``, and the calls that are made in one.

Combinators, agents, workflows and integrations use nothing else of a run. The frames of the
runtime's own process implement this, and so does what stands for one in a child process.
"""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

from noetic_otel._conventions.span import INTERNAL, Attributes
from noetic_otel._core.history import History
from noetic_otel._steps.concurrency import Signal
from noetic_otel._steps.definition import Definition, Step
from noetic_otel._steps.inherited import Inherited
from noetic_otel._steps.live import EventFeed
from noetic_otel._steps.policy import Retry
from noetic_otel._steps.signature import Arguments
from noetic_otel._store.protocol import Store
from noetic_otel._store.records import Decision, LogLine, Request, Run, Usage
from noetic_otel._telemetry.recording import RecordedSpan
from noetic_otel.errors import Halt, UsageError

T = TypeVar("T")


class Hooks:
    """Lets a kind of step join the commits that are made for it.

    Each runs inside the transaction, so what it stages is stored with that commit.
    """

    def on_request(self, frame: Frame, request: Request) -> None:
        """A new request is being filed."""

    def on_decision(self, frame: Frame, request: Request) -> None:
        """A request's answer is being applied for the first time."""

    def on_start(self, frame: Frame) -> None:
        """The body is about to run."""

    def on_value(self, frame: Frame, value: Any) -> None:
        """The step has completed with this value."""

    def value_for(self, frame: Frame, request: Request, default: Callable[[], Any]) -> Any:
        """The step's value when an answer stands in for its body.

        ``default`` gives a person's ``result``, and raises for a denial or an abandonment.
        """
        return default()


NO_HOOKS = Hooks()


@dataclass(slots=True)
class Call:
    """One call of a step."""

    step: Definition
    arguments: Arguments
    key: str | None = None
    durable: bool = True
    needs_approval: bool = False
    receipt: bool = False
    """Keep a receipt although the step is idempotent, so that retention cannot lose its value."""
    uncertain: bool = False
    """Something other than this run's ledger shows that its side effect has begun before."""
    settings: bytes | None = None
    """In place of the step's own fingerprint, where its children depend on the input."""
    subject: str | None = None
    """What the span's name ends with, if not the step's id."""
    span_kind: int = INTERNAL
    attributes: Attributes = field(default_factory=dict)
    """For the span of a step that runs. A replay does not get them."""
    hooks: Hooks = NO_HOOKS
    callers: tuple[int, ...] = ()
    """For a model's reply that is parsed only after it is recorded: ``unparsed.callers()``."""
    tool: Definition | None = None
    """For a model's tool call: the tool whose function gives its value."""

    @property
    def own_key(self) -> bool:
        """Its key, if any, is one that the runtime made from the call's place in an agent's log."""
        return self.step.kind != "code"


@dataclass
class Scope:
    """A numbered part of a combinator, such as a pass, with its own span and its own children."""

    index: int
    name: str
    """Of its span."""
    attributes: Attributes = field(default_factory=dict)
    isolated: bool = False
    """It works on a copy of the state."""
    settles: bool = False
    """Once it has ended no resume runs it again, and its rows go. See ``Frame.resume_settled``."""
    handled: Exception | None = None
    """Set this, inside the scope, to an error that fails it though its combinator goes on."""
    followed: bool = False
    """Set this if another scope opens at once, whose first commit can then serve both."""


class Stop(NamedTuple):
    """Why an attempt starts no further step."""

    error: BaseException
    """What ``Runtime.run`` raises."""
    outcome: str
    """Of the attempt, and of the spans that the stop unwinds."""
    hard: bool
    """Nothing can be written, so not even a side effect under way may start a step."""


class NextTry(NamedTuple):
    delay: float
    error_type: str
    """For the span's ``retry`` event."""
    afresh: bool = True
    """The frame's children will be called again, and served their receipts."""


AdjustTry = Callable[[Exception, NextTry], NextTry | None]
"""Given an error and what ``retry`` plans for it, gives what to do. ``None`` gives up."""


class State(Protocol):
    """The run's state as one frame sees it. Values are encoded, and ``None`` is no value."""

    @property
    def identity(self) -> int:
        """Equal for frames that share their state."""

    def read(self, key: str) -> bytes | None: ...

    def write(self, key: str, value: bytes | None) -> None: ...

    def keys(self) -> list[str]: ...

    def written(self) -> Mapping[str, bytes | None]:
        """The net writes made under the frame so far."""

    def drop_overwritten(self, ended: Mapping[str, bytes | None]) -> None:
        """Forget its writes that one of these, by siblings that have ended, has since replaced."""


class Staging(Protocol):
    """What can be added to the attempt's next commit. All of one ``with`` is stored together."""

    def __enter__(self) -> object: ...

    def __exit__(self, kind: Any, error: Any, traceback: Any, /) -> None: ...

    @property
    def unstored_lines(self) -> Sequence[LogLine]: ...

    def append_lines(self, lines: Iterable[LogLine]) -> None: ...

    def put_values(self, values: Mapping[str, bytes | None]) -> None: ...

    def save_span(self, span: RecordedSpan) -> None: ...

    def add_chunks(self, span: RecordedSpan, name: str, data: bytes) -> None: ...

    def checkpoint(self, span: RecordedSpan) -> None:
        """Commit now, with this open span as it stands."""


class Requests(Protocol):
    """The run's questions for a person, and the doubts about this call that lead to one."""

    def unanswered(self) -> list[Request]: ...

    @property
    def paused_for(self) -> Sequence[str]:
        """The ids of those that have paused this attempt."""

    def settle(self, request_id: str, decision: Decision) -> Decision:
        """Close one, of any run. If a person answered first, this gives that answer."""

    def withdraw_live(self) -> None:
        """Close the live ones that a killed attempt left under this step. Their askers are dead."""

    def leave_in_doubt(self, *, reworded: bool) -> None:
        """It may have had its effect, so an equal call must ask; with ``reworded``, any call."""

    def pause_in_doubt(self) -> None:
        """Its answer is lost, and no caller may go on without knowing."""

    def had_no_effect(self) -> None:
        """It is failing before its side effect has begun, so a resume need not ask about it."""


class Frame(ABC):
    """An open step or scope. The one above the root step has no parent, and the attempt's span."""

    parent: Frame | None
    call: Call | None = None
    """``None`` for a scope, and for the frame above the root."""
    span: RecordedSpan
    ambient: Mapping[str, Any]
    """What descendants inherit but the ledger does not keep. Replace it; never change it."""
    isolated = False
    """It works on a copy of its parent's state."""
    halted = False
    """A stop has unwound something inside it, so whatever it returns is not its result."""
    ended = False
    is_proxy = False
    """It stands, in a child process, for a frame of the runtime's. See ``forward``."""

    @property
    @abstractmethod
    def run(self) -> Run: ...

    @property
    @abstractmethod
    def path(self) -> str: ...

    @property
    @abstractmethod
    def idempotency_key(self) -> str: ...

    @property
    @abstractmethod
    def usage(self) -> Usage:
        """Of all under it, replayed work included."""

    @property
    @abstractmethod
    def elapsed(self) -> float:
        """Seconds since it opened, plus those that its replayed steps once took."""

    @property
    @abstractmethod
    def stopped(self) -> Stop | None: ...

    @property
    @abstractmethod
    def state(self) -> State: ...

    @property
    @abstractmethod
    def history(self) -> History:
        """What the ledger knows of this step, and of those under it."""

    @property
    @abstractmethod
    def requests(self) -> Requests: ...

    @property
    @abstractmethod
    def staging(self) -> Staging: ...

    @property
    @abstractmethod
    def store(self) -> Store:
        """For reading, and for what is written outside the attempt's commits."""

    @abstractmethod
    async def dispatch(self, call: Call, body: Callable[[Frame], Awaitable[T]]) -> T:
        """Make a call under this frame: replay it, ask about it, or run ``body`` and record it."""

    @abstractmethod
    def dispatch_sync(self, call: Call, body: Callable[[Frame], T]) -> T: ...

    @abstractmethod
    async def invoke(self, step: Callable[..., Any], *args: Any) -> Any:
        """Call a child as if from the frame's own task. A ``def`` runs in a thread."""

    @abstractmethod
    def scope(self, scope: Scope) -> AbstractAsyncContextManager[Frame]:
        """Open a part of this step, and make it the current frame."""

    @abstractmethod
    def entered(self, *, isolated: bool = False) -> AbstractContextManager[Frame]:
        """Make this the current frame; or a second one on its span, with a copy of its state."""

    @abstractmethod
    async def run_tries(
        self,
        body: Callable[[Frame], Awaitable[T]],
        retry: Retry | None,
        timeout: float | None,
        adjust: AdjustTry,
    ) -> T:
        """Run ``body`` in this frame as a step's own is run under ``retry`` and ``timeout``."""

    @abstractmethod
    async def try_again(self, index: int) -> None:
        """Let a scope that failed be opened again. Its side effects will get their receipts."""

    @abstractmethod
    def resume_settled(self) -> int:
        """Apply what its settled scopes did in earlier attempts, and give the last one's index."""

    @abstractmethod
    def may_start(self, step: Step | None = None) -> bool:
        """Whether new work, or this step, may start under it. If not, it is now ``halted``."""

    @abstractmethod
    def halt(self) -> Halt:
        """Once the attempt has stopped: the exception that unwinds this frame."""

    @abstractmethod
    def outcome_of(self, error: BaseException) -> str:
        """What its span would say if it ended with this error."""

    @abstractmethod
    def on_attempt_end(self, callback: Callable[[], None]) -> None:
        """The callback may neither block nor raise."""

    @abstractmethod
    def join_session(self, queue_log: str, feed: EventFeed) -> None:
        """Relay the attempt's live events, and capture a log that others append to."""

    @abstractmethod
    def waiting(self, signal: Signal) -> AbstractContextManager[None]:
        """For a wait on the signal, which is also set when the attempt stops."""

    @abstractmethod
    async def offload(self, work: Callable[..., T], *args: Any) -> T:
        """Do something that uses the store, in a thread if the store is across a network."""

    @abstractmethod
    async def ask_live(self, question: str, seconds: float, gone: Callable[[], bool]) -> Decision:
        """Ask for approval of this call and wait, with no pause. ``gone()`` withdraws it."""

    @abstractmethod
    def add_usage(self, usage: Usage, *, replayed: bool = False) -> None: ...

    @abstractmethod
    def emit(self, type: str, data: Mapping[str, Any]) -> None:
        """Publish a live event, named ``{agent}:{type}``."""

    def forward(self, function: Callable[[], T]) -> T:
        """Call the function in the runtime's own process, inside this frame."""
        return function()

    async def forward_async(self, function: Callable[[], Awaitable[T]]) -> T:
        return await function()

    async def checkpoint(self) -> None:
        """Commit what has been staged, with this frame's span as it stands."""
        await self.offload(self.staging.checkpoint, self.span)

    def chain(self) -> Iterator[Frame]:
        frame: Frame | None = self
        while frame is not None:
            yield frame
            frame = frame.parent

    @property
    def top(self) -> Frame:
        """The frame above the root, of which each attempt has one."""
        *_, top = self.chain()
        return top

    @property
    def step_id(self) -> str | None:
        return next((frame.call.step.id for frame in self.chain() if frame.call), None)

    def may_handle(self, error: Exception) -> bool:
        """Retries, ``on_error`` and ``settle`` leave misuse and a stopping attempt alone."""
        if isinstance(error, ExceptionGroup):
            return not self.halted and error.subgroup(UsageError) is None
        return not self.halted and not isinstance(error, UsageError)


CURRENT: Inherited[Frame] = Inherited("noetic_otel.frame")


def current_frame(what: str = "This") -> Frame:
    frame = CURRENT.get()
    if frame is None:
        raise UsageError(
            "NO_ACTIVE_RUN",
            f"{what} needs a run, and none is active here.",
            "Call it under Runtime.run. A thread leaves the run when the step that started it"
            " ends.",
        )
    return frame


async def resolve(value: Any) -> Any:
    """The result of a callback that may be ``def`` or ``async def``."""
    return await value if inspect.isawaitable(value) else value
