"""OpenAI's messages and items, which LangChain can write too, in the conventions' shape."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import msgspec


def plain(value: Any) -> Any:
    return value.model_dump(warnings=False) if hasattr(value, "model_dump") else value


def message_of(item: Any) -> dict[str, Any]:
    item = {"role": "user", "content": item} if isinstance(item, str) else plain(item)
    kind = item.get("type")
    if item.get("role") == "tool" or kind == "function_call_output":
        call_id = item.get("tool_call_id") or item.get("call_id")
        return {"role": "tool", "parts": [result(call_id, item.get("content", item.get("output")))]}
    if kind == "function_call":
        parts = [call(item["call_id"], item["name"], item["arguments"])]
        return {"role": "assistant", "parts": parts}
    role = item.get("role", "assistant")
    return {"role": "system" if role == "developer" else role, "parts": list(_parts(item))}


def _parts(message: dict[str, Any]) -> Iterator[dict[str, Any]]:
    content = message.get("content") or []
    for block in [content] if isinstance(content, str) else map(plain, content):
        if isinstance(block, str) or "text" in block:
            yield text(block if isinstance(block, str) else block["text"])
        else:
            yield {"type": block.get("type", "unknown")}
    for each in map(plain, message.get("tool_calls") or ()):
        if function := each.get("function"):
            yield call(each.get("id"), function["name"], function["arguments"])


def text(content: str) -> dict[str, Any]:
    return {"type": "text", "content": content}


def call(call_id: str | None, name: str, arguments: Any) -> dict[str, Any]:
    try:
        parsed = msgspec.json.decode(arguments) if isinstance(arguments, str) else arguments
    except msgspec.DecodeError:
        parsed = arguments
    return {"type": "tool_call", "id": call_id, "name": name, "arguments": parsed}


def result(call_id: str | None, response: Any) -> dict[str, Any]:
    return {"type": "tool_call_response", "id": call_id, "response": response}
