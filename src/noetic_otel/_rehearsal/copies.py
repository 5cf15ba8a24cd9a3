"""A run's copy, and the store in memory on which it is rehearsed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from noetic_otel._conventions import genai
from noetic_otel._core.capture import stored_state
from noetic_otel._core.edits import prompts_in
from noetic_otel._ledger.identity import Digester, scope_owner
from noetic_otel._rehearsal.history import left_behind
from noetic_otel._store.protocol import Store
from noetic_otel._store.records import Commit, LogLine, Message, Run, Start
from noetic_otel._store.sql import SqlStore
from noetic_otel._store.sqlite import MEMORY, SqliteDatabase
from noetic_otel._store.states import FINISHED, StepState
from noetic_otel._stored_runs import load_run

Read = Callable[[str, str], Any]
"""Given the name of one of ``Store``'s reading methods and its argument, gives its result."""


class Copy(Struct):
    """All that a resume would read. This is also a fixture's format, so it may only gain fields."""

    run: Run
    rows: Commit
    messages: list[Message]
    key: bytes | None
    """Its digests' key. A fixture has ``seals`` instead, since the key guards other runs too."""
    seals: dict[str, str] = field(default_factory=dict)
    logs: dict[str, list[LogLine]] = field(default_factory=dict)
    values: dict[str, bytes | None] = field(default_factory=dict)
    runs: dict[str, Run | None] = field(default_factory=dict)
    """Like ``logs`` and ``values``: what lies outside the run, as far as its code has read it."""
    left_behind: list[str] = field(default_factory=list)
    """The calls that the run has already gone on without. Today's code is not to blame for them."""


def copy_of(store: Store, run: Run) -> Copy:
    """The run is not held, so that a live one goes on undisturbed."""
    rows = stored_state(store, run.run_id, store.snapshot(run.run_id))
    key = run.digest_key or store.digest_key
    if run.digest_key is not None:
        run = replace(run, arguments_digest=Digester(key).seal(run.arguments_fingerprint or b""))
    copy = Copy(replace(run, digest_key=None), rows, store.messages(run.run_id), key)
    if run.attempt > 1:
        copy.left_behind = left_behind(load_run(store, run), rows.starts)
    return copy


class ListedDigester(Digester):
    """Keeps a list of what it has sealed, which can stand in for its key."""

    def __init__(self, copy: Copy) -> None:
        super().__init__(copy.key or b"")
        self._seals = copy.seals

    def seal(self, fingerprint: bytes) -> str:
        return self._seals.setdefault(fingerprint.hex(), super().seal(fingerprint))


class ScratchStore(SqlStore):
    """Holds the copy as an interrupted run, and asks for anything else as it is first read."""

    def __init__(self, copy: Copy, read: Read) -> None:
        super().__init__(SqliteDatabase(MEMORY, "process", True))
        self._copy, self._read = copy, read
        self._fetched: set[tuple[str, str]] = set()
        run = replace(copy.run, status="interrupted", result=None, crashes=0)
        rows = _reopened(copy.rows) if copy.run.status == "completed" else copy.rows
        self.create_run(run)
        for message in copy.messages:
            self.send(run.run_id, message.channel, message.value, message.sent_at)
        writer = self.acquire(run.run_id)
        try:
            writer.commit(replace(rows, run=run))
        finally:
            writer.release()

    def get_run(self, run_id: str) -> Run | None:
        if run_id == self._copy.run.run_id:
            return super().get_run(run_id)
        if self._is_new("run", run_id) and run_id not in self._copy.runs:
            other = self._read("get_run", run_id)
            self._copy.runs[run_id] = other and replace(other, digest_key=None)
        other = self._copy.runs[run_id]
        if other is None or other.status in ("completed", "failed", "cancelled", "parked"):
            return other
        # A detached child seems to be at work elsewhere, so that its parent does not start it.
        return replace(other, status="running")

    def read_log(self, log: str, since: int = 0) -> list[LogLine]:
        if not log.startswith(f"run:{self._copy.run.run_id}:") and self._is_new("log", log):
            if log not in self._copy.logs:
                self._copy.logs[log] = self._read("read_log", log)
            if lines := self._copy.logs[log]:
                super().append_log(lines)
        return super().read_log(log, since)

    def append_log(self, lines: Sequence[LogLine], *, wakes: str | None = None) -> None:
        for line in lines:
            self.read_log(line.log, line.seq)
        super().append_log(lines)

    def get_value(self, name: str) -> bytes | None:
        if self._is_new("value", name) and super().get_value(name) is None:
            if name not in self._copy.values:
                self._copy.values[name] = self._read("get_value", name)
            self.put_value(name, self._copy.values[name])
        return super().get_value(name)

    def _is_new(self, kind: str, name: str) -> bool:
        new = (kind, name) not in self._fetched
        self._fetched.add((kind, name))
        return new


def _reopened(rows: Commit) -> Commit:
    """A completed run as if each step with children had been killed just before its end.

    The leaves, such as tools, are served whatever their code now is. An agent is left whole, so
    that the usual rule for an edited prompt applies to it.
    """
    parents = {scope_owner(start.parent) or start.parent for start in rows.starts}
    agents = {start.path for start in rows.starts if start.kind in genai.PROMPTED_KINDS}
    opened = {
        start.path
        for start in rows.starts
        if (start.path in parents or not start.parent)
        and start.state in FINISHED
        and not (start.guarded or start.receipt or start.path in agents)
    }
    starts = [
        replace(start, state=StepState.RUNNING) if start.path in opened else _gone_on_from(start)
        for start in rows.starts
    ]
    entries = [
        replace(entry, code=prompts_in(entry) if entry.path in agents else None)
        for entry in rows.entries
        if entry.path not in opened
    ]
    return replace(rows, starts=starts, entries=entries)


def _gone_on_from(start: Start) -> Start:
    """A side effect's caught error is raised again, as after a wait, and nobody is asked."""
    caught = start.guarded and start.runs and start.error and start.footprint is None
    return replace(start, footprint=b"") if caught else start
