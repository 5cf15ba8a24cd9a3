"""What a model call's span would have captured, read from its agent's log in the store."""

from __future__ import annotations

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile

from msgspec.structs import replace

from noetic_otel._agent import events as ev
from noetic_otel._agent.content import as_json, flat
from noetic_otel._agent.log import EventLog
from noetic_otel._agent.projection import Projection
from noetic_otel._conventions import genai
from noetic_otel._conventions.span import Attributes, Span
from noetic_otel._models.events import Stop
from noetic_otel._models.messages import Message
from noetic_otel._rebuild import Node, Run
from noetic_otel._rebuild.node import count
from noetic_otel._stored_values import StoredValues
from noetic_otel.errors import NoeticError

_KEY = re.compile(r":(\d+)\.\d+(?:\+(\d+))?$")
"""The end of a model call's path: which of its step's agent runs, the turn, and the try."""


@dataclass
class _Turn:
    sent: list[Message]
    """Since the model's last reply."""
    omitted: int
    replies: list[Message] = field(default_factory=list)
    """All but the last were sent back with guidance."""
    results: dict[str, str] = field(default_factory=dict)


_Runs = dict[tuple[str, str], list[list[_Turn]]]
"""By a run's id and a step's path, the turns of each agent run that the step opened."""


class LoggedCalls:
    """It reads each log once, though every turn of a session has the same one."""

    def __init__(self) -> None:
        self._logs: dict[str, _Runs] = {}

    def of(self, run: Run, call: Node, values: StoredValues) -> tuple[Span, dict[str, str]] | None:
        """The span with its messages, and by their ids the results of the calls in its reply."""
        place = count(call.span.attributes, genai.TURN)
        if not (place and (found := values.log_above(call))):
            return None
        agent, name = found
        if name not in self._logs:
            self._logs[name] = {}
            # A damaged log is one more reason to want to see the run.
            with suppress(NoeticError):
                self._logs[name] = _runs_in(EventLog.read(values.store, name))
        opened, key = self._logs[name].get((run.run_id, agent.path), []), _KEY.search(call.path)
        number, repeat = (int(key[1]), int(key[2] or 0)) if key else (1, 0)
        try:
            turn = opened[number - 1][place - 1]
        except IndexError:
            return None
        # A long key is replaced by its hash, which serves only where there is no choice.
        if not key and (len(opened) > 1 or len(turn.replies) > 1):
            return None
        said: Attributes = {
            genai.INPUT_MESSAGES: as_json(turn.sent),
            genai.MESSAGES_OMITTED: turn.omitted,
        }
        if call.outcome == "completed":
            said[genai.OUTPUT_MESSAGES] = as_json(turn.replies[repeat : repeat + 1])
        return replace(call.span, attributes=said), turn.results


def _runs_in(log: EventLog) -> _Runs:
    runs: _Runs = defaultdict(list)
    projection, turns, guided = Projection(), list[_Turn](), list[Message]()
    asked = False

    def end_turn(*replies: Message) -> None:
        nonlocal asked
        items = projection.all_items()
        # No call has shown the history that a conversation began with.
        fresh = takewhile(lambda it: not asked or it.message.role != "assistant", reversed(items))
        sent = [item.message for item in fresh][::-1]
        turns.append(_Turn(sent, len(items) - len(sent), [*guided, *replies]))
        guided.clear()
        asked = asked or bool(replies)

    for seq, event in enumerate(log):
        match event:
            case ev.RunOpened():
                runs[event.run_id, event.path].append(turns := [])
            case Stop() | ev.OutputAbandoned(reason="max_tokens" | "abort"):
                end_turn(projection.draft.message())
            case ev.OutputAbandoned(reason="guided"):
                guided.append(projection.draft.message())
            case ev.ToolResultLogged() if turns:
                call = log.progress.calls[event.invocation_seq]
                turns[-1].results.setdefault(call.call_id, flat(event.content))
            case ev.Terminal():
                # Here and at the log's end, for a call that got no reply.
                end_turn()
        projection.apply(seq, event)
    end_turn()
    return runs
