"""The inputs and outputs that a store holds for its own purposes, found by span.

They are for whoever can read the store anyway, and go into no export or report.
"""

from __future__ import annotations

import contextlib
import re
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec import Struct

from noetic_otel._conventions import attrs, genai
from noetic_otel._ledger.readable import readable
from noetic_otel._rebuild import Node, Run
from noetic_otel._rebuild.effects import Answer, Effect, moment
from noetic_otel._rebuild.node import text
from noetic_otel.errors import NoeticError

if TYPE_CHECKING:
    from noetic_otel._store.protocol import Store
    from noetic_otel._store.records import Entry, Snapshot, Start

_SHOWN_BYTES = 20_000
_GENERATION = re.compile(r"(~\d+)?:[\d.+]+$")


class Values(Struct, frozen=True, omit_defaults=True):
    """As plain JSON, which may be cut short. Nothing is decoded, so no code of the user's runs."""

    input: str | None = None
    output: str | None = None


class StoredValues:
    """It reads the ledger and each agent's log once, when first asked."""

    def __init__(self, store: Store, run: Run) -> None:
        self.store, self._run = store, run
        self._row = store.get_run(run.run_id)
        self._tool_inputs: dict[str, dict[str, str]] = {}
        self._logs_found: dict[str, bool] = {}

    @property
    def of_run(self) -> Values:
        row = self._row
        return Values(_shown(row.arguments), _shown(row.result)) if row else Values()

    def of(self, node: Node) -> Values:
        if self._row is None or not (node.kind or node.seq == 0):
            return Values()
        if node.seq == 0:
            return self.of_run if node.outcome == "completed" else Values(self.of_run.input)
        # A damaged ledger or log is one more reason to want to see the run.
        with contextlib.suppress(NoeticError):
            entry = self._entries.get((node.path, node.output_digest))
            return Values(self._input(node), _shown(entry.output) if entry else None)
        return Values()

    def add_to(self, listed: list[Effect]) -> None:
        """The side effects' content, and the answers that no attempt has used yet."""
        snapshot, by_path = self._snapshot, {effect.path: effect for effect in listed}
        for start in snapshot.starts:
            if effect := by_path.get(start.path):
                effect.arguments, effect.idempotency_key = start.arguments, start.key
                effect.result = start.receipt.output.decode() if start.receipt else None
        for request in snapshot.requests:
            if (effect := by_path.get(request.applied_to or request.path)) is None:
                continue
            answer = next((each for each in effect.answers if each.request_id == request.id), None)
            if answer is None:
                effect.answers.append(answer := Answer(request.id, request.kind))
            if decision := request.decision:
                answer.answer, answer.by, answer.reason = (
                    decision.answer,
                    decision.by,
                    decision.reason,
                )
                answer.at = moment(decision.at)
            if request.path == effect.path:
                effect.arguments = request.arguments or effect.arguments
        for effect in by_path.values():
            effect.arguments = effect.arguments and readable(effect.arguments)
            effect.result = effect.result and readable(effect.result)

    def _input(self, node: Node) -> str | None:
        if not node.above:
            return self.of_run.input
        if node.kind == genai.EXECUTE_TOOL and (given := self._from_log(node)):
            return given
        if asked := self._requests.get(text(node.span.attributes, attrs.REQUEST_ID)):
            return readable(asked)[:_SHOWN_BYTES]
        # Another call may have taken this path since.
        start = self._starts.get(node.path)
        given = start.arguments if start and start.digest == node.input_digest else None
        return given and readable(given)

    def log_above(self, call: Node) -> tuple[Node, str] | None:
        """If the step above a call is an agent: that step, and the name of its log."""
        caller = call
        while caller.parent >= 0 and (caller is call or not caller.kind):
            caller = self._run.nodes[caller.parent]
        if caller.kind not in genai.PROMPTED_KINDS:
            return None
        log = text(caller.span.attributes, genai.AGENT_LOG) or self._log_of_open(caller, call)
        return (caller, log) if log else None

    def _log_of_open(self, agent: Node, call: Node) -> str | None:
        """A span that is live or was killed has not named its log."""
        from noetic_otel._agent.sessions.thread import log_name

        first = f"run:{self._run.run_id}:{agent.path}"
        if not self._has_log(first):
            return self._run.session_id and log_name(self._run.session_id)
        if not self._has_log(f"{first}~2"):
            return first
        # The call's key says which conversation it is of, unless it was too long to keep.
        key = _GENERATION.search(call.path)
        return key and first + (key[1] or "")

    def _has_log(self, name: str) -> bool:
        if name not in self._logs_found:
            self._logs_found[name] = bool(self.store.read_log(name))
        return self._logs_found[name]

    def _from_log(self, tool: Node) -> str | None:
        """What the model wrote."""
        if (found := self.log_above(tool)) is None:
            return None
        if (log := found[1]) not in self._tool_inputs:
            self._tool_inputs[log] = self._read_tool_inputs(log)
        return self._tool_inputs[log].get(tool.input_digest)

    def _read_tool_inputs(self, log: str) -> dict[str, str]:
        """By digest, since a provider may give two calls one id."""
        from noetic_otel._agent.log import EventLog
        from noetic_otel._ledger.identity import Digester
        from noetic_otel._models.events import ToolCallEnd
        from noetic_otel._steps.signature import arguments_of

        assert self._row is not None
        digest = Digester(self._row.digest_key or self.store.digest_key)
        events = EventLog.read(self.store, log)
        inputs = (
            arguments_of(it.input).json
            for it in events
            if isinstance(it, ToolCallEnd) and it.input is not None
        )
        return {digest(json): _shown(json) or "" for json in inputs}

    @cached_property
    def _snapshot(self) -> Snapshot:
        return self.store.snapshot(self._run.run_id)

    @cached_property
    def _starts(self) -> dict[str, Start]:
        return {start.path: start for start in self._snapshot.starts}

    @cached_property
    def _entries(self) -> dict[tuple[str, str], Entry]:
        receipts = [start.receipt for start in self._snapshot.starts if start.receipt]
        return {(it.path, it.output_digest): it for it in (*receipts, *self._snapshot.entries)}

    @cached_property
    def _requests(self) -> dict[str, str]:
        return {request.id: request.arguments for request in self._snapshot.requests}


def _shown(encoded: bytes | None) -> str | None:
    if encoded is None:
        return None
    # The tags go first, since JSON that is cut short cannot be read.
    plain = readable(encoded.decode(errors="ignore")).encode()
    return plain[:_SHOWN_BYTES].decode(errors="ignore") + "…" * (len(plain) > _SHOWN_BYTES)
