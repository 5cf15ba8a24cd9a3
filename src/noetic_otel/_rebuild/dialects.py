"""How other frameworks spell what the GenAI conventions say. The preferred spelling comes first.

These are read and never written, so they are not among the names that ``conventions`` declares.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Literal, TypeVar

from msgspec.structs import astuple

from noetic_otel._conventions import attrs
from noetic_otel._conventions.span import Attributes, Span
from noetic_otel._rebuild.cost import NO_USAGE, Usage
from noetic_otel._rebuild.node import amount, count, text

T = TypeVar("T")
Role = Literal["model", "tool", "agent", "other"]

_INPUT = (
    attrs.INPUT_TOKENS,
    "gen_ai.usage.prompt_tokens",
    "llm.token_count.prompt",
    "llm.usage.prompt_tokens",
    "ai.usage.inputTokens",
    "ai.usage.promptTokens",
    "gen_ai.aggregated_usage.input_tokens",
)
_OUTPUT = (
    attrs.OUTPUT_TOKENS,
    "gen_ai.usage.completion_tokens",
    "llm.token_count.completion",
    "llm.usage.completion_tokens",
    "ai.usage.outputTokens",
    "ai.usage.completionTokens",
    "gen_ai.aggregated_usage.output_tokens",
)
_CACHE_READ = (
    attrs.CACHE_READ_TOKENS,
    "gen_ai.usage.cache_read_input_tokens",
    "gen_ai.usage.cached_input_tokens",
    "llm.token_count.prompt_details.cache_read",
)
_CACHE_WRITE = (
    attrs.CACHE_WRITE_TOKENS,
    "gen_ai.usage.cache_write.input_tokens",
    "gen_ai.usage.cache_creation_input_tokens",
    "gen_ai.usage.cache_write_tokens",
    "llm.token_count.prompt_details.cache_write",
)
_COST = (attrs.COST, "gen_ai.cost", "gen_ai.usage.cost", "llm.cost.total", "operation.cost")
_TYPE = "span.type"
"""Claude Code's and Monocle's word for a span. Both give usage under the provider's own names."""
USAGE_KEYS = frozenset((*_INPUT, *_OUTPUT, *_CACHE_READ, *_CACHE_WRITE, *_COST, _TYPE))
"""A span with none of these reports no usage."""
_BARE = (
    ("prompt_tokens", "input_tokens"),
    ("completion_tokens", "output_tokens"),
    ("cache_read_tokens", "cache_read_input_tokens", "cached_tokens", "cached_input_tokens"),
    ("cache_creation_tokens", "cache_creation_input_tokens"),
)
_MONOCLE_PROVIDER = "entity.1.type"
_TOKEN_COUNT = re.compile(
    r"(?<![a-z])(input|output|prompt|completion|total)[._]?token(s|[._]?count)$"
    r"|tokens?([._]count)?[._](input|output|prompt|completion|total)$",
    re.IGNORECASE,
)

_NAMES_A_MODEL = (attrs.MODEL, "gen_ai.response.model", "llm.model_name", "embedding.model_name")
MODEL = (*_NAMES_A_MODEL, "entity.2.name")
TOOL = (
    "gen_ai.tool.name",
    "tool.name",
    "ai.toolCall.name",
    "traceloop.entity.name",
    "tool_name",
    "entity.1.name",
)
SESSION = (
    attrs.SESSION_ID,
    attrs.CONVERSATION_ID,
    "session.id",
    "traceloop.association.properties.session_id",
)
AGENT = ("gen_ai.agent.name", "agent.name", "agent_name")
RESPONSE_ID = "gen_ai.response.id"

_ROLE_KEYS = (attrs.OPERATION, "openinference.span.kind", "llm.request.type", "traceloop.span.kind")
KEYS = frozenset(
    (*USAGE_KEYS, *MODEL, *TOOL, *SESSION, *AGENT, RESPONSE_ID, *_ROLE_KEYS, _MONOCLE_PROVIDER)
)
"""All that is read here. The index keeps these, so none may be content."""
_WORDS: dict[Role, str] = {
    "model": "chat generate_content text_completion embeddings realtime_inference llm embedding"
    " completion llm.call call_llm decide.call claude_code.llm_request llm_request inference"
    " inference.framework inference.modelapi embedding.modelapi",
    "tool": "execute_tool tool tool.call ai.toolcall claude_code.tool agentic.tool.invocation",
    "agent": "invoke_agent invoke_workflow invoke_runner agent workflow workflow.run spawn"
    " claude_code.interaction agentic.invocation agentic.turn",
}
_ROLES = {word: role for role, words in _WORDS.items() for word in words.split()}


def role(span: Span) -> Role:
    """Whether the span is a model call, a tool call or an agent, in any dialect."""
    found = span.attributes
    if attrs.SPAN_SEQ in found:
        # A Collector may rename spans, and the runtime's own say what they are.
        replayed = found.get(attrs.OUTCOME) == "replayed"
        word = text(found, attrs.OPERATION) or ("" if replayed else text(found, attrs.STEP_KIND))
        if word and text(found, attrs.STEP_KIND) == "chat":
            return "model"
    else:
        word = _word(span)
    return _ROLES.get(word.lower(), "other")


def _word(span: Span) -> str:
    kind = text(span.attributes, _TYPE)
    known = kind if kind in _ROLES else span.name.partition(" ")[0]
    return first_text(span.attributes, _ROLE_KEYS) or known


def embeds(span: Span) -> bool:
    return _word(span).lower().startswith("embedding")


def resembles_a_call(span: Span) -> bool:
    """In a dialect that is not known here: it names a model, or counts tokens."""
    found = span.attributes
    if role(span) != "other":
        return False
    keys = (key for holder in (found, *(e.attributes for e in span.events)) for key in holder)
    return bool(first_text(found, _NAMES_A_MODEL)) or any(map(_counts_tokens, keys))


@lru_cache(maxsize=4096)
def _counts_tokens(key: str) -> bool:
    return bool(_TOKEN_COUNT.search(key[-40:])) and "max" not in key.lower()


def has_unreadable_count(attributes: Attributes) -> bool:
    return any(
        any(key in attributes for key in keys) and _first(attributes, keys, count) is None
        for keys in (_INPUT, _OUTPUT)
    )


def reported_usage(span: Span) -> Usage | None:
    attributes = span.attributes
    usage = Usage(
        _first(attributes, _INPUT, count),
        _first(attributes, _OUTPUT, count),
        _first(attributes, _CACHE_READ, count),
        _first(attributes, _CACHE_WRITE, count),
        _first(attributes, _COST, amount),
    )
    if _TYPE in attributes and role(span) != "other":
        pairs = zip(astuple(usage), astuple(_bare_usage(span)), strict=True)
        usage = Usage(*(bare if standard is None else standard for standard, bare in pairs))
    return None if usage == NO_USAGE else usage


def _bare_usage(span: Span) -> Usage:
    """Claude Code has it among the attributes, and Monocle in an event."""
    found = dict(span.attributes) if role(span) == "model" else {}
    for event in span.events:
        if event.name == "metadata":
            found |= event.attributes
    given, output, read, written = (_first(found, keys, count) for keys in _BARE)
    # Anthropic's count of input leaves out cached tokens, which the conventions include.
    by_anthropic = found.get(_MONOCLE_PROVIDER) == "inference.anthropic"
    apart = (by_anthropic and "cache_read_input_tokens" in found) or not any(
        key in found for key in ("prompt_tokens", "cached_tokens", "cached_input_tokens")
    )
    if given is not None and apart:
        given += (read or 0) + (written or 0)
    return Usage(given, output, read, written, amount(found, "cost_usd"))


def first_text(attributes: Attributes, keys: tuple[str, ...]) -> str:
    return _first(attributes, keys, lambda found, key: text(found, key) or None) or ""


def _first(
    attributes: Attributes, keys: tuple[str, ...], read: Callable[[Attributes, str], T | None]
) -> T | None:
    for key in keys:
        if key in attributes and (value := read(attributes, key)) is not None:
            return value
    return None
