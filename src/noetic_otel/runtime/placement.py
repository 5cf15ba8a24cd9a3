"""Which process a step's function runs in.

A child process runs users' functions and nothing else. Every step that they call is dispatched in
the runtime's process, as are their reads and writes of state, channels and spans. So a run keeps
one dispatch path and one writer. The machinery is in ``process``, which loads on first use.
"""

from __future__ import annotations

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar, cast

from noetic_otel.errors import UsageError
from noetic_otel.runtime.definition import Call, Definition, definition_of
from noetic_otel.runtime.dispatch import dispatch, dispatch_sync
from noetic_otel.runtime.frame import CURRENT, Frame

F = TypeVar("F", bound=Callable[..., Any])

PLACE = "place"
"""In a frame's ``ambient``: the process that the steps below it run in, or ``True`` if each is to
start its own. It is absent where they run in the runtime's."""


class ThisProcess:
    is_child = False
    is_importing = ContextVar("noetic_otel.importing", default=False)
    """It is a child, and is running the top level of the user's modules."""


class Work(NamedTuple):
    """One call of a code step's function."""

    step: Definition
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    choice: bool | None = None

    def run(self) -> Any:
        assert self.step.signature is not None
        return self.step.signature.function(*self.args, **self.kwargs)


class Proxy(ABC):
    """The current frame in a child process."""

    @abstractmethod
    def ask(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call the function in the runtime's process, inside the real frame."""

    @abstractmethod
    async def ask_async(self, function: Callable[..., Any], *args: Any) -> Any: ...

    @abstractmethod
    def dispatch_sync(self, call: Call, work: Work) -> Any:
        """Have the call dispatched in the runtime's process, and do its work here."""

    @abstractmethod
    async def dispatch(self, call: Call, work: Work) -> Any: ...


def forwarded(function: F) -> F:
    """Make a function that needs a real frame run in the runtime's process, whoever calls it."""

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        if ThisProcess.is_child and isinstance(frame := CURRENT.get(), Proxy):
            return await frame.ask_async(functools.partial(wrapper, *args, **kwargs))
        return await function(*args, **kwargs)

    def call_sync(*args: Any, **kwargs: Any) -> Any:
        if ThisProcess.is_child and isinstance(frame := CURRENT.get(), Proxy):
            return frame.ask(functools.partial(wrapper, *args, **kwargs))
        return function(*args, **kwargs)

    wrapper = call_async if inspect.iscoroutinefunction(function) else call_sync
    return cast(F, functools.wraps(function)(wrapper))


def in_subprocess(step: F, choice: bool = True) -> F:
    """The same code step or spawn, for a call that is to run in a child process, or not to.

    This beats the step's own ``subprocess``, and the runtime's.
    """
    definition = definition_of(step, "UNKNOWN_STEP")
    require_placement(choice)
    if definition.placed is None:
        raise UsageError(
            "INVALID_STEP_OPTIONS",
            f"The {definition.kind} step {definition.id!r} has no choice of process.",
            "Wrap it in a spawn, which has.",
        )
    variant = definition.placed(choice)
    variant.__dict__.update(__noetic_step__=definition, __noetic_choice__=choice)
    return cast(F, variant)


def require_placement(choice: object) -> None:
    if not isinstance(choice, bool | None):
        raise UsageError("INVALID_STEP_OPTIONS", f"subprocess is {choice!r}.", "Use True or False.")


def refuse_while_importing() -> None:
    if ThisProcess.is_importing.get():
        raise UsageError(
            "RUN_ON_IMPORT",
            "A subprocess imported a module to find its step, and the module started a run.",
            'Put that call under `if __name__ == "__main__":`.',
        )


async def dispatch_placed(parent: Frame, call: Call, work: Work) -> Any:
    if isinstance(parent, Proxy):
        if work.choice is None:
            return await parent.dispatch(call, work)
        return await parent.ask_async(_call_placed, work)

    async def body(frame: Frame) -> Any:
        if work.choice is False:
            _return_to_default(frame)
            return await work.run()
        return await within(frame, work.choice, lambda: frame.ambient[PLACE].run_async(frame, work))

    return await dispatch(parent, call, body)


def dispatch_placed_sync(parent: Frame, call: Call, work: Work) -> Any:
    if isinstance(parent, Proxy):
        if work.choice is None:
            return parent.dispatch_sync(call, work)
        return parent.ask(_call_placed, work)

    def body(frame: Frame) -> Any:
        if work.choice is False:
            _return_to_default(frame)
            return work.run()
        if not _starts_process(frame, work.choice):
            return frame.ambient[PLACE].run(frame, work)
        from noetic_otel.runtime.process.parent import hosting_sync

        with hosting_sync(frame) as process:
            return process.run(frame, work, stoppable=frame.guard is None)

    return dispatch_sync(parent, call, body)


async def within(frame: Frame, choice: bool | None, work: Callable[[], Awaitable[Any]]) -> Any:
    """Do the work with the steps below the frame placed as chosen."""
    if _starts_process(frame, choice):
        from noetic_otel.runtime.process.parent import hosting

        return await hosting(frame, work)
    if choice is False:
        _unplace(frame)
    return await work()


def _starts_process(frame: Frame, choice: bool | None) -> bool:
    return frame.ambient.get(PLACE) is True if choice is None else choice


def _unplace(frame: Frame) -> None:
    frame.ambient = {key: value for key, value in frame.ambient.items() if key != PLACE}


def _return_to_default(frame: Frame) -> None:
    """A code step's ``False`` is about its own function. What that calls follows the runtime."""
    _unplace(frame)
    if frame.attempt.runtime._subprocess:
        frame.ambient = {**frame.ambient, PLACE: True}


def _call_placed(work: Work) -> Any:
    assert work.step.placed is not None
    return work.step.placed(work.choice)(*work.args, **work.kwargs)
