"""Messages in the shapes of the GenAI conventions, for spans with content capture on."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from noetic_otel._conventions import genai
from noetic_otel._core import Frame
from noetic_otel._models.messages import Content, Message, Text, blocks_of
from noetic_otel._models.protocol import ModelRequest
from noetic_otel._models.schema import to_json

_FINISH_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "max_tokens": "length",
    "tool_use": "tool_call",
    "function_call": "tool_call",
    "refusal": "content_filter",
    "content_filter": "content_filter",
}


def capture_request(
    frame: Frame, request: ModelRequest, previous: ModelRequest | None, *, whole: bool
) -> None:
    """Leave out what earlier spans hold, or a trace would grow with the square of its turns."""
    if not frame.span.content.capture:
        return
    span, messages = frame.span, request.messages
    if whole:
        previous = None
    else:
        seen = len(messages)
        while seen and messages[seen - 1].role != "assistant":
            seen -= 1
        if seen:
            span.record.attributes[genai.MESSAGES_OMITTED] = seen
        messages = messages[seen:]
    span.set_content(genai.INPUT_MESSAGES, as_json(messages))
    if request.system_prompt and (not previous or previous.system_prompt != request.system_prompt):
        span.set_content(genai.INSTRUCTIONS, to_json(list(_blocks(request.system_prompt))))
    if request.tools and (not previous or previous.tools != request.tools):
        definitions = [
            {
                "type": "function",
                "name": t.name,
                "description": t.description,
                "parameters": t.schema,
            }
            for t in request.tools
        ]
        span.set_content(genai.TOOL_DEFINITIONS, to_json(definitions))


def capture_reply(frame: Frame, reply: Message, reason: str | None) -> None:
    if frame.span.content.capture:
        message = {**_message(reply), "finish_reason": _FINISH_REASONS.get(reason or "", "error")}
        frame.span.set_content(genai.OUTPUT_MESSAGES, to_json([message]))


def as_json(messages: Iterable[Message]) -> str:
    return to_json([_message(each) for each in messages])


def flat(content: Content) -> str:
    return content if isinstance(content, str) else to_json(list(_blocks(content)))


def text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "content": text}


def call_part(call_id: str | None, name: str, arguments: Any) -> dict[str, Any]:
    return {"type": "tool_call", "id": call_id, "name": name, "arguments": arguments}


def result_part(call_id: str | None, response: Any) -> dict[str, Any]:
    return {"type": "tool_call_response", "id": call_id, "response": response}


def _message(message: Message) -> dict[str, Any]:
    content = message.content
    if message.role == "tool":
        response = content if isinstance(content, str) else list(_blocks(content))
        return {"role": "tool", "parts": [result_part(message.call_id, response)]}
    parts = [
        *([{"type": "reasoning", "content": message.reasoning}] if message.reasoning else []),
        *_blocks(content),
        *(call_part(call.call_id, call.name, call.input) for call in message.tool_calls),
    ]
    return {"role": message.role, "parts": parts}


def _blocks(content: Content) -> Iterator[dict[str, Any]]:
    for block in blocks_of(content):
        if isinstance(block, Text):
            yield text_part(block.text)
        elif block.url:
            yield {"type": "uri", "modality": "image", "uri": block.url}
        else:
            blob = {"type": "blob", "modality": "image", "mime_type": block.media_type}
            yield {**blob, "content": block.data}
