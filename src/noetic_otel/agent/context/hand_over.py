"""The layers' side of a spawn or a parallel path: seed the child, and merge it back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from noetic_otel.agent.context.hooking import LayerContext, message_of
from noetic_otel.agent.context.layer import checked_layers
from noetic_otel.agent.context.opening import Opening
from noetic_otel.agent.context.stack import stack_of
from noetic_otel.agent.hooks import logger
from noetic_otel.conventions import context as conventions
from noetic_otel.runtime.frame import Frame

_OPENING = "context.opening"


class _HandOver:
    async def on_spawn(
        self, parent: Frame, child: Frame, kind: str, context: Sequence[Any] | None
    ) -> None:
        if context is not None:
            opening = Opening.of(child)
            child.ambient = {**child.ambient, _OPENING: opening}
            await opening.open(checked_layers(context), {}, inherit=False)
        stack = stack_of(child)
        for mounted in stack.having("on_spawn") if stack else ():
            await mounted.hear("on_spawn", LayerContext(mounted, child), kind)

    async def on_return(self, parent: Frame, child: Frame, value: Any) -> Any:
        theirs, ours = stack_of(child), stack_of(parent)
        for mounted in theirs.having("on_return") if theirs else ():
            id = mounted.layer.id
            # A layer that only the child has may change the result, but has no state to merge into.
            above = ours.find(id) if ours else None
            context, state = LayerContext(mounted, parent), mounted.cell.get(child)
            shared = above is not None and above.cell is mounted.cell
            heard = await mounted.call("on_return", context, state, value, keep=shared)
            if heard.error is not None:
                kind = type(heard.error).__qualname__
                logger.warning("The on_return hook of the layer %r failed with %s.", id, kind)
                found = {"layerId": id, "message": message_of(child, heard.error)}
                child.span.event(conventions.SUMMARY_FAILED, {"stepId": child.step_id, **found})
            elif heard.value is not None:
                value = heard.value
        return value

    async def on_end(self, child: Frame, error: BaseException | None) -> None:
        opening: Opening | None = child.ambient.get(_OPENING)
        if opening is not None and opening.frame is child:
            await opening.close(error)


HAND_OVER = _HandOver()
