"""A conversation put together from its spans, across attempts and a session's turns.

One producer's model call holds all that was sent, and another's only what was new. Either way each
message comes once, and a stretch that no span holds is marked as such. Where nothing was captured,
the store may still have an agent's messages.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct

from noetic_otel._conventions import genai
from noetic_otel._conventions.span import Span
from noetic_otel._rebuild import Node, Run, conversation, tool_call
from noetic_otel._rebuild.content import Conversation, Message, Part
from noetic_otel._rebuild.failures import looks_like
from noetic_otel._rebuild.node import count
from noetic_otel._rebuild.refs import callers
from noetic_otel._stored_values import StoredValues

if TYPE_CHECKING:
    from noetic_otel._viewer.logged import LoggedCalls

_Place = tuple[int, str, int, float, str, int, str]
"""The fields that every entry has."""


class Entry(Struct, omit_defaults=True):
    type: Literal["message", "tool", "call", "missing"]
    """A ``call`` is a model call with no reply to show."""
    turn: int
    span: str
    attempt: int
    time: float
    """In milliseconds since the epoch."""
    agent: str
    depth: int
    """How many agents are around its own."""
    under: str
    """The path of the outermost agent."""
    role: str = ""
    parts: tuple[Part, ...] = ()
    name: str = ""
    state: str = ""
    arguments: str | None = None
    result: str | None = None
    error: dict[str, Any] | None = None
    count: int = 0


@dataclass
class _Thread:
    """What has been shown of one agent's exchange."""

    held: int = 0
    replies: int = 0
    seen: Counter[object] = field(default_factory=Counter)
    unanswered: Sequence[Message] = ()
    system: list[Message] = field(default_factory=list)
    tools: dict[str | None, Entry] = field(default_factory=dict)
    """Some providers number their calls, so two agents' ids may be equal."""
    results: dict[str, str] = field(default_factory=dict)
    """From the store, for the calls in the last reply."""


class Exchange:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.stored = False
        """Whether any message came from the store."""
        self._turn = -1
        self._threads: defaultdict[str, _Thread] = defaultdict(_Thread)
        self._asked: set[str | None] = set()
        self._tools: dict[str | None, Entry] = {}

    def add_turn(
        self,
        run: Run,
        keys: Sequence[str],
        error_of: Callable[[Node], dict[str, Any] | None],
        values: StoredValues | None,
    ) -> None:
        self._turn += 1
        names, agents = callers(run), list[Node]()
        talks = {
            node.index: talk
            for node, role in zip(run.nodes, run.roles, strict=True)
            if role in ("model", "agent") and (talk := conversation(node.span))
        }
        inside_call = 0
        for node, role in zip(run.nodes, run.roles, strict=True):
            while agents and agents[-1].end <= node.index:
                agents.pop()
            if role == "other" or node.seq == 0 or (role == "model" and node.index < inside_call):
                continue
            if role == "model" and is_only_usage(node) and node.index not in talks:
                continue
            if role == "agent":
                agents.append(node)
            agent = agents[-1] if agents else None
            place = self._turn, keys[node.index], node.attempt, node.span.start_ns / 1e6
            under = agents[0].path if agents and agents[0].kind == genai.INVOKE_AGENT else ""
            at = (*place, names[agent.index] if agent else "", max(0, len(agents) - 1), under)
            thread = self._threads[(agent.path or names[agent.index]) if agent else ""]
            if role == "tool":
                if not _repeats_its_parent(run, node):
                    self._add_tool(thread, node, Entry("tool", *at, error=error_of(node)), values)
                continue
            # Another library may report the same call again, and an agent all of its calls.
            holder = next((it for it in range(node.index, node.end) if it in talks), None)
            if role == "agent":
                below = range(node.index + 1, node.end)
                if holder == node.index and not any(it in talks for it in below):
                    self._add_talk(thread, node.span, talks[holder], at)
                continue
            inside_call = node.end
            talk = None if holder is None else talks[holder]
            if holder is not None:
                self._add_talk(thread, run.nodes[holder].span, talks[holder], at)
            elif values and node.kind and (logged := self._logged.of(run, node, values)):
                span, thread.results = logged
                if talk := conversation(span):
                    self.stored = True
                    self._add_talk(thread, span, talk, at)
            if (state := looks_like(node)) != "completed" or not (talk and talk.output):
                name, error = node.span.name, error_of(node)
                self.entries.append(Entry("call", *at, name=name, state=state, error=error))

    @cached_property
    def _logged(self) -> LoggedCalls:
        from noetic_otel._viewer.logged import LoggedCalls

        return LoggedCalls()

    def _add_tool(
        self, thread: _Thread, node: Node, entry: Entry, values: StoredValues | None
    ) -> None:
        call = tool_call(node.span)
        assert call is not None
        entry.name, entry.state, entry.result = call.name, looks_like(node), call.result
        if call.call_id is None or call.call_id not in self._asked:
            entry.arguments = call.arguments
            if values and call.arguments is None:
                entry.arguments = values.of(node).input
        if call.result is None and call.call_id and node.outcome == "completed":
            entry.result = thread.results.get(call.call_id)
        self._tools[call.call_id] = thread.tools[call.call_id] = entry
        self.entries.append(entry)

    def _add_talk(self, thread: _Thread, span: Span, talk: Conversation, at: _Place) -> None:
        system = [it for it in talk.input if it.role == "system"]
        sent = [it for it in talk.input if it.role != "system"]
        omitted = count(span.attributes, genai.MESSAGES_OMITTED) or 0
        if system and system != thread.system:
            thread.system = system
            # Instructions that stand apart are none of the messages that a span counts.
            thread.held += len(system) * (genai.INSTRUCTIONS not in span.attributes)
            for message in system:
                self._show(thread, message, at)
        if omitted > thread.held:
            self.entries.append(Entry("missing", *at, count=omitted - thread.held))
            thread.held = omitted

        cut = max((n for n, it in enumerate(sent, 1) if it.role == "assistant"), default=0)
        fresh = sent[cut:]
        # A call that failed or was killed is made again with the same messages.
        same = len(thread.unanswered) if fresh[: len(thread.unanswered)] == thread.unanswered else 0
        for message in (*_unseen(thread, sent[:cut]), *fresh[same:], *talk.output):
            thread.held += 1
            thread.replies += message.role == "assistant"
            thread.seen[_gist(message)] += 1
            self._show(thread, message, at)
        thread.unanswered = () if talk.output else fresh

    def _show(self, thread: _Thread, message: Message, at: _Place) -> None:
        parts = []
        for part in message.parts:
            if part.type == "tool_call":
                self._asked.add(part.call_id)
                self._tools.pop(part.call_id, None)
                thread.tools.pop(part.call_id, None)
            # Another library's tool span may stand outside the agent that asked for it.
            tool = part.call_id and (
                thread.tools.get(part.call_id) or self._tools.get(part.call_id)
            )
            if part.type == "tool_call_response" and tool:
                # What the model was told counts, should a hook have changed it.
                tool.result = part.text
            else:
                parts.append(part)
        if parts or not message.parts:
            self.entries.append(Entry("message", *at, role=message.role, parts=tuple(parts)))


def is_only_usage(node: Node) -> bool:
    """Whether it is what a step reported of a call that it made by other means."""
    return node.seq is not None and not node.kind and node.usage is not None


def _unseen(thread: _Thread, history: list[Message]) -> list[Message]:
    """A reply may be sent back in another form than it came in, so replies go by their number."""
    found, met, replies = [], Counter[object](), 0
    for message in history:
        met[gist := _gist(message)] += 1
        replies += message.role == "assistant"
        known = message.role == "assistant" and replies <= thread.replies
        if not known and met[gist] > thread.seen[gist]:
            found.append(message)
    return found


def _gist(message: Message) -> object:
    return message.role, tuple((part.type, part.text) for part in message.parts)


def _repeats_its_parent(run: Run, tool: Node) -> bool:
    if tool.seq is not None or tool.parent < 0:
        return False
    own, above = tool_call(tool.span), tool_call(run.nodes[tool.parent].span)
    return bool(own and above and own.name == above.name)
