"""A model call that belongs to no conversation, and so to no log."""

from __future__ import annotations

from typing import NamedTuple

from noetic_otel.agent import content
from noetic_otel.agent.metering import model_attributes
from noetic_otel.agent.stream import ask
from noetic_otel.conventions import genai
from noetic_otel.conventions.span import CLIENT, INTERNAL, Attributes
from noetic_otel.models.events import ModelEvent, TextDelta, ToolCallEnd
from noetic_otel.models.messages import Message
from noetic_otel.models.protocol import Model, ModelRequest
from noetic_otel.runtime.definition import NO_HOOKS, Call, Definition, Hooks
from noetic_otel.runtime.frame import Frame
from noetic_otel.runtime.signature import Arguments

CHAT = Definition("chat", genai.CHAT)
REFUSALS = ("refusal", "content_filter")


class Heard(NamedTuple):
    text: str
    stop: str
    called_tools: bool


def chat_call(
    step: Definition,
    arguments: Arguments,
    model: Model,
    key: str | None = None,
    attributes: Attributes | None = None,
    hooks: Hooks = NO_HOOKS,
) -> Call:
    # With a receipt, retention cannot make a resume pay for the call again.
    return Call(
        step,
        arguments,
        key,
        receipt=True,
        subject=model.name,
        span_kind=CLIENT if model.server else INTERNAL,
        attributes=model_attributes(model) | (attributes or {}),
        hooks=hooks,
    )


async def hear_out(
    frame: Frame,
    model: Model,
    request: ModelRequest,
    max_retries: int = 2,
    idle_timeout: float = 120.0,
) -> Heard:
    """Inside a ``chat`` step: ask, and give the whole reply."""
    pieces: list[str] = []
    called = False

    async def listen(event: ModelEvent) -> None:
        nonlocal called
        called |= isinstance(event, ToolCallEnd)
        if isinstance(event, TextDelta):
            pieces.append(event.text)

    capture = frame.attempt.journal.content.capture
    if capture:
        content.capture_request(frame.span, request, None, whole=True)
    stop = await ask(
        frame, model, request, listen, max_retries=max_retries, idle_timeout=idle_timeout
    )
    text = "".join(pieces).strip()
    if capture:
        content.capture_reply(frame.span, Message("assistant", text), stop.reason)
    return Heard(text, stop.reason, called)
