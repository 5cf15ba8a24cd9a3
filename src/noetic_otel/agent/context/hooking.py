"""Calls a layer's hooks: each under its timeout, and with its changes kept only if it succeeds."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import anyio
import anyio.to_thread

from noetic_otel.agent.context import asides
from noetic_otel.agent.context.cells import Cell, Whose, encode
from noetic_otel.agent.context.layer import Layer
from noetic_otel.agent.hooks import logger
from noetic_otel.agent.settings import checked_model
from noetic_otel.conventions import context as conventions
from noetic_otel.runtime.dispatch import resolve
from noetic_otel.runtime.frame import Frame, current_frame

if TYPE_CHECKING:
    from noetic_otel.agent.tools import Tool
    from noetic_otel.models.messages import Message
    from noetic_otel.models.protocol import Model


class LayerContext:
    """What a hook or a layer's function is given."""

    def __init__(
        self,
        mounted: Mounted,
        frame: Frame | None,
        *,
        budget: int | None = None,
        messages: Sequence[Message] = (),
        tools: Sequence[Tool] = (),
    ) -> None:
        self.layer_id = mounted.layer.id
        self.state: Any = mounted.cell.get(frame)
        """The layer's JSON, or ``None``. Change or assign it: it is kept if the hook succeeds."""
        self.thread_id = mounted.whose.thread_id
        self.resource_id = mounted.whose.resource_id
        self.budget = budget
        """In ``recall``, the tokens that the layer may use."""
        self.messages = tuple(messages)
        """The conversation so far, in the hooks around a model call."""
        self.tools = tuple(tools)
        """In ``recall``, the tools that the model is offered."""
        self._mounted = mounted
        self._frame = frame
        self._before = encode(self.state)
        self._again = False

    def recall_again(self) -> None:
        """Drop a cached recall. Inside ``recall``, have it called again, up to three times."""
        self._again = True

    async def ask(self, model: Model, prompt: str, *, instructions: str | None = None) -> str:
        """Ask a model outside the conversation, as a step with its own span and usage."""
        frame = current_frame(f"A model call by the layer {self.layer_id!r}")
        return await asides.ask(frame, checked_model(model), prompt, instructions)


class Heard(NamedTuple):
    value: Any = None
    changed: bool = False
    again: bool = False
    error: Exception | None = None


@dataclass(frozen=True, eq=False)
class Mounted:
    """A layer in force, with its state."""

    layer: Layer
    cell: Cell
    whose: Whose

    def has(self, hook: str) -> bool:
        return hook in self.layer._hooks

    async def call(
        self,
        hook: str,
        context: LayerContext,
        *arguments: Any,
        check: Callable[[Any], Any] | None = None,
        keep: bool = True,
    ) -> Heard:
        """``check`` turns the hook's answer into a value, or raises if it makes no sense."""
        limit = self.layer._timeouts[hook]
        try:
            with anyio.move_on_after(limit) as clock:
                value = await call_function(self.layer._hooks[hook], context, *arguments)
            if clock.cancelled_caught:
                raise TimeoutError(f"It took more than {limit:g} s.")
            value = check(value) if check else value
            changed = encode(context.state) != context._before
        except Exception as error:
            return Heard(error=error)
        if changed and keep:
            self.cell.set(context._frame, context.state)
        return Heard(value, changed, context._again)

    async def hear(
        self,
        hook: str,
        context: LayerContext,
        *arguments: Any,
        check: Callable[[Any], Any] | None = None,
        keep: bool = True,
    ) -> Heard:
        """``call``, with a failure traced."""
        heard = await self.call(hook, context, *arguments, check=check, keep=keep)
        if heard.error is not None:
            self.trace_failure(context._frame, hook, heard.error)
        return heard

    def trace_failure(self, frame: Frame | None, hook: str, error: Exception) -> None:
        kind = type(error).__qualname__
        logger.warning("The %s hook of the layer %r failed with %s.", hook, self.layer.id, kind)
        logger.debug("Its traceback follows.", exc_info=error)
        if frame is not None:
            found = {"layerId": self.layer.id, "hook": hook, "message": message_of(frame, error)}
            frame.span.event(conventions.HOOK_FAILED, found)
            attributes = frame.span.record.attributes
            attributes[conventions.HOOK_FAILURES] = attributes.get(conventions.HOOK_FAILURES, 0) + 1


def message_of(frame: Frame, error: Exception) -> str:
    """An exception's text is content."""
    kind = type(error).__qualname__
    text = frame.attempt.journal.content.scrub("exception.message", str(error))
    return f"{kind}: {text[:500]}" if text else kind


async def call_function(function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    """A ``def`` gets a thread, which a timeout can leave behind: it holds only a copy of state."""
    if inspect.iscoroutinefunction(function):
        return await function(*arguments, **named)
    answer = await anyio.to_thread.run_sync(
        lambda: function(*arguments, **named), abandon_on_cancel=True
    )
    return await resolve(answer)
