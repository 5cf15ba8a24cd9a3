"""Reads the providers' replies for their usage, their text, and whether they are whole."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from noetic_otel._agent.content import text_part
from noetic_otel._conventions import genai
from noetic_otel._integrations import wire
from noetic_otel._integrations.chat import ReplyFailed, token_usage, whole_number
from noetic_otel._models.events import TextDelta, Thinking, TokenUsage
from noetic_otel._models.surrogates import joined

Deltas = Iterator[TextDelta | Thinking]
Json = dict[str, Any]


def at(holder: Any, *path: str) -> Any:
    for name in path:
        holder = holder.get(name) if isinstance(holder, dict) else None
    return holder


class Format:
    """One reply, taken in as the events of a stream or as one document."""

    operation: str = genai.CHAT
    output_type: str | None = None
    has_list_price = True
    """Not where tokens of text, sound and images have different prices."""
    may_be_plain = False
    """The reply need not be JSON."""
    has_last_event = False
    """If not, a stream that is closing is whole once it ends in good order."""

    usage = TokenUsage()
    reason: object = None
    id: object = None
    model: object = None
    closing = False
    """The model has said all."""
    done = False
    is_empty = False
    """It lacks the part that would hold an answer, as when a gateway had none to give."""
    error: ReplyFailed | None = None

    def __init__(self, request: Json) -> None:
        self._text: list[str] = []
        self._calls: dict[Any, list[Any]] = {}

    def take(self, event: Json) -> Sequence[TextDelta | Thinking]:
        if event.get("error") or event.get("type") == "error":
            self._fail(event.get("error") or event)
        deltas = [each for each in self._read(event) if each.text and type(each.text) is str]
        self._text += [each.text for each in deltas if isinstance(each, TextDelta)]
        return deltas

    def parts(self) -> list[Json]:
        said = joined("".join(self._text))
        return [text_part(said)] * bool(said) + [wire.call(*call) for call in self._calls.values()]

    def _read(self, event: Json) -> Deltas:
        raise NotImplementedError

    def _fail(self, error: Any) -> None:
        self.error, self.done = self.error or ReplyFailed.reported(error), True


def _openai_usage(holder: Json, read: str, written: str) -> TokenUsage:
    usage, tier = holder["usage"], holder.get("service_tier")
    asked, said, total = (whole_number(at(usage, f"{n}_tokens")) for n in (read, written, "total"))
    if asked is not None and said is not None and total is not None:
        # Gemini and xAI have the reasoning only in the total.
        said = max(said, total - asked)
    counts = token_usage(
        asked,
        said,
        at(usage, f"{read}_tokens_details", "cached_tokens"),
        at(usage, f"{read}_tokens_details", "cache_write_tokens"),
        at(usage, f"{written}_tokens_details", "reasoning_tokens"),
    )
    return replace(counts, tier=tier if isinstance(tier, str) else None)


class Completions(Format):
    is_empty = True

    def __init__(self, request: Json) -> None:
        super().__init__(request)
        self._unfinished = whole_number(request.get("n")) or 1

    def _read(self, event: Json) -> Deltas:
        self.id, self.model = event.get("id") or self.id, event.get("model") or self.model
        if event.get("usage"):
            self.usage = _openai_usage(event, "prompt", "completion")
        for choice in event.get("choices") or ():
            self.is_empty = False
            if reason := choice.get("finish_reason"):
                self._unfinished -= 1
                self.closing = self._unfinished <= 0
            # So a gateway tells of a provider that failed after the status was sent.
            if choice.get("error") or reason == "error":
                self._fail(choice.get("error"))
            if choice.get("index"):
                continue
            self.reason = reason or self.reason
            said = choice.get("delta") or choice.get("message") or {}
            yield Thinking(said.get("reasoning_content") or said.get("reasoning") or "")
            yield TextDelta(said.get("content") or choice.get("text") or "")
            for number, piece in enumerate(said.get("tool_calls") or ()):
                opening = [piece.get("id"), at(piece, "function", "name"), ""]
                call = self._calls.setdefault(piece.get("index", number), opening)
                call[2] += at(piece, "function", "arguments") or ""


class Responses(Format):
    _output: Sequence[Json] = ()

    def _read(self, event: Json) -> Deltas:
        kind = event.get("type") or ""
        if kind == "response.output_text.delta":
            yield TextDelta(event["delta"])
        elif kind in ("response.reasoning_text.delta", "response.reasoning_summary_text.delta"):
            yield Thinking(event["delta"])
        if kind not in ("", "response.completed", "response.incomplete", "response.failed"):
            return
        response = event.get("response") or event
        self.closing = self.done = True
        self.id, self.model, self.reason = map(response.get, ("id", "model", "status"))
        self._output = response.get("output") or ()
        if response.get("usage"):
            self.usage = _openai_usage(response, "input", "output")
        if kind == "response.failed" or self.reason in ("failed", "cancelled"):
            self._fail(response.get("error") or {"code": self.reason})

    def parts(self) -> list[Json]:
        return [part for item in self._output for part in wire.message_of(item)["parts"]]


class Messages(Format):
    """Anthropic's."""

    has_last_event = True

    def __init__(self, request: Json) -> None:
        super().__init__(request)
        self._counts: Json = {}

    def _read(self, event: Json) -> Deltas:
        match event.get("type"):
            case "message_start":
                self.id, self.model = at(event, "message", "id"), at(event, "message", "model")
                # Its count of the output is a token or two, and not yet the reply's.
                self._count((at(event, "message", "usage") or {}) | {"output_tokens": None})
            case "content_block_start":
                yield from self._block(event["index"], event["content_block"], "")
            case "content_block_delta":
                delta = event["delta"]
                yield TextDelta(delta.get("text", ""))
                yield Thinking(delta.get("thinking", ""))
                if event["index"] in self._calls:
                    self._calls[event["index"]][2] += delta.get("partial_json", "")
            case "message_delta":
                self.reason = at(event, "delta", "stop_reason") or self.reason
                self.closing = bool(self.reason)
                self._count(event.get("usage") or {})
            case "message_stop":
                self.closing = self.done = True
            case "message" | None:
                self.id, self.model, self.reason = map(event.get, ("id", "model", "stop_reason"))
                self._count(event.get("usage") or {})
                for index, block in enumerate(event.get("content") or ()):
                    yield from self._block(index, block, block.get("input"))

    def _block(self, index: int, block: Json, arguments: Any) -> Deltas:
        if block.get("type") == "tool_use":
            self._calls[index] = [block.get("id"), block.get("name"), arguments]
        yield TextDelta(block.get("text", ""))

    def _count(self, usage: Json) -> None:
        counts = self._counts
        counts |= {name: figure for name, figure in usage.items() if figure is not None}
        names = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
        fresh, read, written = (whole_number(counts.get(name)) for name in names)
        self.usage = replace(
            token_usage(
                None if fresh is None else fresh + (read or 0) + (written or 0),
                counts.get("output_tokens"),
                read,
                written,
                at(counts, "output_tokens_details", "thinking_tokens"),
            ),
            cache_write_1h=whole_number(at(counts, "cache_creation", "ephemeral_1h_input_tokens")),
            tier="fast" if counts.get("speed") == "fast" else None,
        )


class Contents(Format):
    """Gemini's."""

    def _read(self, event: Json) -> Deltas:
        self.id = event.get("responseId") or self.id
        self.model = event.get("modelVersion") or self.model
        first, *_ = event.get("candidates") or [{}]
        if reason := first.get("finishReason") or at(event, "promptFeedback", "blockReason"):
            self.reason, self.closing = reason, True
        if usage := event.get("usageMetadata"):
            names = ("prompt", "toolUsePrompt", "candidates", "thoughts")
            asked, tools, said, thought = (usage.get(f"{name}TokenCount") or 0 for name in names)
            self.usage = token_usage(
                asked + tools,
                said + thought if self.closing else None,
                usage.get("cachedContentTokenCount"),
                None,
                usage.get("thoughtsTokenCount"),
            )
        for part in at(first, "content", "parts") or ():
            yield (Thinking if part.get("thought") else TextDelta)(part.get("text", ""))
            if call := part.get("functionCall"):
                self._calls[len(self._calls)] = [call.get("id"), call["name"], call.get("args")]


class Interactions(Format):
    """Gemini's, for conversations that Google keeps."""

    def _read(self, event: Json) -> Deltas:
        kind = event.get("event_type")
        if kind == "step.delta" and at(event, "delta", "type") == "text":
            yield TextDelta(event["delta"]["text"])
        if kind not in (None, "interaction.completed"):
            return
        whole = event.get("interaction") or event
        self.closing = True
        self.id, self.model, self.reason = map(whole.get, ("id", "model", "status"))
        if usage := whole.get("usage"):
            names = ("input", "tool_use", "output", "thought", "cached")
            asked, tools, said, thought, cached = (usage.get(f"total_{n}_tokens") for n in names)
            sums = (asked or 0) + (tools or 0), (said or 0) + (thought or 0)
            self.usage = token_usage(*sums, cached, None, thought)
        if self.reason in ("failed", "cancelled"):
            self._fail({"code": self.reason})
        for step in () if self._text else whole.get("steps") or ():
            if step.get("type") == "function_call":
                self._calls[len(self._calls)] = [*map(step.get, ("id", "name", "arguments"))]
            for part in step.get("content") or () if step.get("type") == "model_output" else ():
                yield TextDelta(part.get("text", ""))


def document(data: bytes) -> Json | None:
    try:
        found = json.loads(data)
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) else None
