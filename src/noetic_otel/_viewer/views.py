"""All that the page can ask about one run. The answers are ``rebuild``'s, put in shape."""

from __future__ import annotations

import secrets
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import msgspec

from noetic_otel._conventions import genai, logs
from noetic_otel._conventions.span import Attributes
from noetic_otel._index.content import left_out
from noetic_otel._rebuild import (
    Node,
    Run,
    audit_run,
    conversation,
    declared_workflows,
    diff_runs,
    summarise,
    tool_call,
)
from noetic_otel._rebuild.effects import effects_of
from noetic_otel._rebuild.failures import defined_at, failure_of, has_failed
from noetic_otel._rebuild.node import count
from noetic_otel._stored_values import StoredValues
from noetic_otel._viewer.exchange import Exchange, is_only_usage
from noetic_otel._viewer.history import History
from noetic_otel._viewer.span_text import CHUNK, Fields, error_of, fields_of, log_line, unescaped
from noetic_otel._viewer.timeline import Remarks, Timeline
from noetic_otel.errors import UsageError

_MOST_LOGS = 200
_OF_WHY = ("lines", "next", "stops", "troubles")

Why = Callable[[Run], dict[str, Any]]
"""What ``why --json`` prints."""


class RunView:
    def __init__(
        self, run: Run, remarks: Remarks, why: Why, values: StoredValues | None = None
    ) -> None:
        self.run, self._remarks, self._why, self.values = run, remarks, why, values
        self.version = secrets.token_hex(8)
        self._timeline = Timeline(run, time.time_ns())
        self._last_resource: tuple[Attributes, Fields] = {}, []

    @property
    def keys(self) -> list[str]:
        return self._timeline.keys

    @cached_property
    def history(self) -> History:
        return History(self.run, self.keys)

    def overview(self) -> dict[str, Any]:
        run, timeline = self.run, self._timeline
        audit = audit_run(run)
        attempts = [
            msgspec.structs.asdict(attempt)
            | {"start": timeline.time(attempt.start_ns), "stop": timeline.time(attempt.end_ns)}
            for attempt in run.attempts
        ]
        return {
            "summary": summarise(run),
            # A store holds a live attempt's own span, still open. Elsewhere its absence is a gap.
            "live": run.live and all(gap.first is None for gap in run.gaps),
            "origin": timeline.origin_ns / 1e6,
            "attempts": attempts,
            "audit": audit,
            "anomalies": run.anomalies,
            "unpriced_calls": run.unpriced_calls,
            "rows": timeline.rows(audit, self._remarks),
            "holes": list(timeline.holes()),
            "workflows": declared_workflows(run),
            "talks": any(
                role in ("model", "tool") and not is_only_usage(node)
                for node, role in zip(run.nodes, run.roles, strict=True)
            ),
            "effects": len({it.path for it in run.nodes if it.kind and not it.idempotent}),
        }

    def why(self) -> dict[str, Any]:
        found = self._why(self.run)
        return {name: found[name] for name in _OF_WHY}

    def effects(self) -> list[dict[str, Any]]:
        listed = list(effects_of(self.run))
        if listed and self.values:
            self.values.add_to(listed)
        # Where its body last ran or, if it never did, where it was last called.
        steps = sorted((it for it in self.run.nodes if it.kind), key=lambda it: it.ran)
        keys = {node.path: self.keys[node.index] for node in steps}
        return [msgspec.structs.asdict(it) | {"span": keys[it.path]} for it in listed]

    def exchange(self, earlier: Mapping[str, RunView]) -> dict[str, Any]:
        """``earlier`` has the session's turns before this one, by their keys."""
        exchange, turns = Exchange(), [*earlier.items(), (None, self)]
        for _, view in turns:
            exchange.add_turn(view.run, view.keys, error_of, view.values)
        return {
            "turns": [{"run": view.run.run_id, "key": key} for key, view in turns],
            "entries": exchange.entries,
            "stored": exchange.stored,
        }

    def compare(self, other: RunView, attempt_a: int | None, attempt_b: int | None) -> Any:
        """With ``other`` on the left. To a diff, a tool that gave an error has completed."""
        diff = diff_runs(other.run, self.run, attempt_a=attempt_a, attempt_b=attempt_b)
        return msgspec.structs.asdict(diff) | {"failed": sorted({*other._failed, *self._failed})}

    def find(self, words: str) -> list[str]:
        wanted = words.lower()
        return [key for key, text in self.texts.items() if wanted in text]

    @cached_property
    def texts(self) -> dict[str, str]:
        """What was captured of each span, in lower case."""
        found = (("\n".join(self._captured(it)).lower(), it.index) for it in self.run.nodes)
        return {self.keys[index]: text for text, index in found if text}

    def _captured(self, node: Node) -> Iterator[str]:
        content = [it for it in left_out(node.span) if not CHUNK.fullmatch(it[1])]
        yield from (unescaped(value) for _, _, value in content)
        if failure := failure_of(node.span):
            yield from (failure.message, failure.traceback)
        if self.values:
            values = self.values.of(node)
            yield from filter(None, (values.input, values.output))

    @cached_property
    def _failed(self) -> list[str]:
        return [node.span.span_id for node in self.run.nodes if has_failed(self._origin(node).span)]

    def _origin(self, node: Node) -> Node:
        return (node.outcome == "replayed" and self.run.producer(node)) or node

    def _logs(self, node: Node) -> dict[str, Any] | None:
        """The latest records of the span and of all under it."""
        first, end = (bisect_left(self._logged, at) for at in (node.index, node.end))
        nodes = (self.run.nodes[index] for index in self._logged[first:end])
        records = [
            (event, it) for it in nodes for event in it.span.events if event.name == logs.LOG
        ]
        latest = sorted(records, key=lambda pair: pair[0].time_ns)[-_MOST_LOGS:]
        lines = [log_line(event, it if it is not node else None) for event, it in latest]
        return {"count": len(records), "lines": lines} if lines else None

    @cached_property
    def _logged(self) -> list[int]:
        nodes = self.run.nodes
        return [it.index for it in nodes if any(e.name == logs.LOG for e in it.span.events)]

    def details(self, key: str) -> dict[str, Any]:
        if (index := self._indexes.get(key)) is None:
            raise UsageError(
                "UNKNOWN_SPAN", f"This run has no span {key!r}.", "Pick one from the timeline."
            )
        node = self.run.nodes[index]
        span = node.span
        found = {
            "trace_id": span.trace_id,
            "span_id": span.span_id,
            "parent_id": span.parent_id,
            "path": node.path,
            "scope": span.scope,
            "spent": self.run.cost(node),
            "saved": self.run.saved(node) if node.outcome == "replayed" else None,
            "error": error_of(self._origin(node)),
            "logs": self._logs(node),
            "defined": (place := defined_at(span)) and str(place),
            "values": self.values and msgspec.to_builtins(self.values.of(node)),
            "conversation": conversation(span),
            "messages_omitted": count(span.attributes, genai.MESSAGES_OMITTED),
            "tool": tool_call(span),
            "attributes": fields_of(span.attributes),
            "events": [
                (self._timeline.time(event.time_ns), event.name, fields_of(event.attributes))
                for event in sorted(span.events, key=lambda event: event.time_ns)
                if event.name != logs.LOG
            ],
            "links": [(link.trace_id, link.span_id) for link in span.links],
            "resource": self._resource(span.resource),
        }
        return {name: value for name, value in found.items() if value}

    def _resource(self, resource: Attributes) -> Fields:
        last = self._last_resource
        if resource != last[0]:
            last = self._last_resource = resource, fields_of(resource)
        return last[1]

    @cached_property
    def _indexes(self) -> dict[str, int]:
        return {key: index for index, key in enumerate(self.keys)}
