"""A child with its own state and an empty conversation."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from noetic_otel.conventions import names
from noetic_otel.errors import RunFailure, UsageError
from noetic_otel.flow.hand_over import CONVERSATION_PREFIXES, hand_over_of
from noetic_otel.runtime.current import private_state
from noetic_otel.runtime.definition import Definition, Step, definition_of
from noetic_otel.runtime.dispatch import Inside, invoke, is_async
from noetic_otel.runtime.frame import Frame
from noetic_otel.runtime.step import AsyncStep, combinator

MAX_DEPTH = 64
_DEPTH = "spawn.depth"


class _Spawn:
    def __call__(
        self,
        id: str,
        child: Step,
        *,
        timeout: float | None = None,
        context: Sequence[Any] | None = None,
    ) -> AsyncStep:
        """A step that runs ``child`` on a copy of the run's state, with an empty conversation.

        The child shares the run's channels and ledger, and its usage counts even if it fails.

        Args:
            timeout: Seconds after which the child is cancelled and ``step_timeout`` is raised.
            context: Layers for the child, in place of those that it would inherit.
        """
        definition_of(child)
        layers = _layers(id, context)
        if timeout is not None and not is_async(child):
            raise UsageError(
                "INVALID_STEP_OPTIONS",
                f"Spawn {id!r} has a timeout, but its child is a def, which cannot be stopped.",
                "Make the child an async def.",
            )

        async def body(frame: Frame, input: Any) -> Any:
            hand_over = hand_over_of(frame, layers)
            with _child_of(frame) as inner:
                if hand_over is not None:
                    await hand_over.on_spawn(frame, inner, "spawn", layers)
                value = await invoke(inner, child, input)
            if hand_over is None or frame.halted:
                return value
            return await hand_over.on_return(frame, inner, value)

        settings = None if layers is None else [layer.id for layer in layers]
        definition = Definition(
            id, names.SPAWN, timeout=timeout, children=(child,), settings=settings
        )
        return combinator(definition, body)


spawn = _Spawn()


def _layers(id: str, context: Sequence[Any] | None) -> tuple[Any, ...] | None:
    if context is None:
        return None
    if not isinstance(context, list | tuple) or not all(
        hasattr(layer, "__noetic_hand_over__") for layer in context
    ):
        raise UsageError(
            "INVALID_LAYER",
            f"The context of spawn {id!r} is not a list of layers.",
            "Give a list of context layers, or [] for none.",
        )
    return tuple(context)


def _next_depth(frame: Frame) -> int:
    depth: int = frame.ambient.get(_DEPTH, 0) + 1
    if depth >= MAX_DEPTH:
        message = f"Spawns are nested {depth} deep, which is the limit."
        raise RunFailure("step_failed", message, step_id=frame.step_id, limit=MAX_DEPTH)
    return depth


@contextlib.contextmanager
def _child_of(frame: Frame) -> Iterator[Frame]:
    """A second frame on the spawn's own node and span, which holds the child's state.

    The spawn's frame keeps the parent's, so that what a hand-over merges back is its effect.
    """
    inner = Frame(frame.attempt, frame, frame.node, frame.span, frame.task)
    inner.ambient = {**frame.ambient, _DEPTH: _next_depth(frame)}
    inner.isolate()
    try:
        with frame.idle(), Inside(inner):
            private = private_state(inner)
            for key in [key for key in private if key.startswith(CONVERSATION_PREFIXES)]:
                del private[key]
            yield inner
    finally:
        inner.ended = True
        frame.child_seconds += inner.child_seconds
