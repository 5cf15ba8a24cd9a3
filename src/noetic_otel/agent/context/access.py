"""How steps and tools reach the layers that are in force."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from noetic_otel.agent.context.budget import Limits
from noetic_otel.agent.context.cells import encode
from noetic_otel.agent.context.hooking import LayerContext, Mounted, call_function
from noetic_otel.agent.context.stack import stack_of
from noetic_otel.agent.context.view import Assembly
from noetic_otel.agent.permissions import Deny, Ruling
from noetic_otel.agent.tools import Tool, ToolOptions, tool
from noetic_otel.errors import UsageError
from noetic_otel.models.messages import Message
from noetic_otel.models.protocol import ModelRequest
from noetic_otel.runtime.frame import Frame, current_frame
from noetic_otel.runtime.placement import forwarded


class LayerHandle:
    """A layer as a step sees it: ``state``, and its data and functions as attributes."""

    __slots__ = ("_id", "_names")

    def __init__(self, id: str) -> None:
        self._id = id
        self._names = _names(id)

    @property
    def state(self) -> Any:
        """A copy. To change it, assign it again; ``None`` clears it."""
        return _read(self._id, None)

    @state.setter
    def state(self, value: Any) -> None:
        _write(self._id, value)

    def __getattr__(self, name: str) -> Any:
        data, functions = self._names
        if name in functions:
            return functools.partial(_call, self._id, name)
        if name in data:
            return _read(self._id, name)
        known = ", ".join(["state", *data, *functions])
        raise AttributeError(f"The layer {self._id!r} has no {name!r}. It has: {known}.")


def current_layer(id: str) -> LayerHandle:
    """The layer with this id that is in force for the calling step. Await its functions."""
    return LayerHandle(id)


@forwarded
def _names(id: str) -> tuple[list[str], list[str]]:
    layer = _mounted(current_frame("current_layer()"), id).layer
    return list(layer._data), list(layer._tools)


@forwarded
def _read(id: str, datum: str | None) -> Any:
    mounted = _mounted(frame := current_frame("A layer's state"), id)
    state = mounted.cell.get(frame)
    return state if datum is None else mounted.layer._data[datum](state)


@forwarded
def _write(id: str, value: Any) -> None:
    _mounted(frame := current_frame("A layer's state"), id).cell.set(frame, value)


@forwarded
async def _call(id: str, name: str, /, *arguments: Any, **named: Any) -> Any:
    layer = _mounted(current_frame("A layer's function"), id).layer
    return await layer._tools[name](*arguments, **named)


def _mounted(frame: Frame, id: str) -> Mounted:
    stack = stack_of(frame)
    if stack is None or (mounted := stack.find(id)) is None:
        known = ", ".join(each.layer.id for each in stack.layers) if stack else ""
        raise UsageError(
            "INVALID_LAYER",
            f"No layer {id!r} is in force here. Those that are: {known or '(none)'}.",
            "Run the step under with_context, with that layer.",
        )
    return mounted


def function_tool(layer_id: str, function: Callable[..., Any], options: ToolOptions) -> Tool:
    declared = inspect.signature(function) if callable(function) else None
    if declared is None or not declared.parameters:
        raise UsageError(
            "INVALID_LAYER",
            f"The layer {layer_id!r} provides {function!r}.",
            "Give a function whose first parameter takes the LayerContext.",
        )

    @functools.wraps(function)
    async def handler(**arguments: Any) -> Any:
        frame = current_frame(f"A function of the layer {layer_id!r}")
        mounted = _mounted(frame, layer_id)
        context = LayerContext(mounted, frame)
        value = await call_function(function, context, **arguments)
        if encode(context.state) != context._before:
            mounted.cell.set(frame, context.state)
        return value

    rest = list(declared.parameters.values())[1:]
    handler.__signature__ = declared.replace(parameters=rest)  # type: ignore[attr-defined]
    name = options.get("name") or function.__name__
    merged: ToolOptions = {"idempotent": True, **options, "name": f"{layer_id}/{name}"}
    return tool(handler, **merged)


async def recall_view(
    frame: Frame, history: Sequence[Message] = (), *, max_tokens: int = 8_000
) -> tuple[Message, ...]:
    """The layers' items and then ``history``, within a budget. No state changes."""
    stack, limits = stack_of(frame), Limits(max_tokens, 0)
    request = ModelRequest(tuple(history))
    assembly = Assembly(stack.layers if stack else (), limits, frame, request, keep=False)
    return (await assembly.build(None)).messages


async def tell_decision(frame: Frame, decision: Mapping[str, Any]) -> None:
    """Call inside the deciding step, so that what the layers learn replays with it."""
    stack = stack_of(frame)
    for mounted in stack.having("on_decision") if stack else ():
        await mounted.hear("on_decision", LayerContext(mounted, frame), copy.deepcopy(decision))


async def veto(frame: Frame, name: str, input: dict[str, Any]) -> Ruling | None:
    """The first layer's denial of a call that is made outside the kernel, if there is one."""
    stack = stack_of(frame)
    for policy in stack.policies if stack else ():
        if isinstance(answer := await policy.check(name, input), Deny):
            return Ruling("deny", policy.name, answer.reason)
    return None
