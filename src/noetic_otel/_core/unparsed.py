"""Has a resume ask again for a model's reply that the run failed to parse.

Another library's reply is recorded before its caller reads it. Replayed, one that does not parse
would fail every resume. The error's own document tells which reply it was about, or else its
traceback does. A reply still stands if the run went on from the error, or if a side effect was made
from it, because a resume must then take the same course.
"""

from __future__ import annotations

import contextlib
import json
import re
import shlex
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

from noetic_otel._conventions import genai
from noetic_otel._core.attempt import Attempt, OpenFrame
from noetic_otel._core.interface import Call
from noetic_otel._ledger import identity, values
from noetic_otel._ledger.node import Node
from noetic_otel._store.records import Entry, Start
from noetic_otel._store.states import FINISHED
from noetic_otel.errors import StoreError

CAUSE = "unparsed"
reply_readers: list[Callable[[Any], list[str]]] = []
"""Each gives the texts and tool arguments in a stored reply, and raises if it is another's."""
_TELLING_LENGTH = 8
"""A shorter document is a reply's only if it is all of one."""
_SPELLING = re.compile(r"\\+(u[0-9a-fA-F]{4}|[nrt])|[^!#-\[\]-~]")
"""What differs as a text is quoted or written again as JSON."""
_MOST_CALLERS = 10_000
_PARSE_ERRORS = {
    ("json", "JSONDecodeError"),
    ("msgspec", "DecodeError"),
    ("pydantic_core", "ValidationError"),
    ("openai", "LengthFinishReasonError"),
    ("openai", "ContentFilterFinishReasonError"),
    ("langchain_core", "OutputParserException"),
    ("langchain", "StructuredOutputError"),
    ("pydantic_ai", "UnexpectedModelBehavior"),
    ("agents", "ModelBehaviorError"),
    ("litellm", "JSONSchemaValidationError"),
}


def callers() -> tuple[int, ...]:
    """The function calls under way, by which a traceback tells one concurrent reply from others."""
    stack = traceback.walk_stack(sys._getframe(1))
    return tuple(_name(frame) for frame, _ in stack)


def _name(frame: FrameType) -> int:
    """To hold the frame itself would keep its locals alive, such as a stream that was left."""
    return hash((id(frame), id(frame.f_code)))


def note_call(parent: OpenFrame, call: Call, node: Node, *, is_replay: bool = False) -> None:
    if call.callers:
        replies = parent.replies
        if replies is None or len(replies) > _MOST_CALLERS:
            replies = parent.replies = {}
        replies.update(dict.fromkeys((None, *call.callers), node))
    elif not call.step.idempotent or (is_replay and node.children):
        for frame in parent.chain():
            if frame.replies and (not call.step.idempotent or node.side_effects()):
                frame.replies = None


def note_failure(frame: OpenFrame, error: BaseException) -> None:
    """Only the step that raised a parse error can have been reading its own replies."""
    attempt, replies = frame.attempt, frame.replies or {}
    for each in _parse_errors(error):
        known = [reply for earlier, reply in attempt.unparsed if earlier is each]
        if not known:
            inward = [_name(passed) for passed, _ in traceback.walk_tb(each.__traceback__)]
            nearest = next((name for name in reversed(inward) if name in replies), None)
            known = [replies.get(nearest)]
            attempt.unparsed.append((each, known[0]))
        if frame.parent is attempt.top:
            with contextlib.suppress(StoreError):
                _blame(attempt, each, known[0], error)


def _blame(attempt: Attempt, cause: BaseException, last: Node | None, error: BaseException) -> None:
    """From the store, since the nodes of finished steps are not kept in memory."""
    documents = _documents(cause)
    if last is None and not documents:
        return
    snapshot = attempt.store.snapshot(attempt.run.run_id)
    rows = {start.path: start for start in snapshot.starts}
    quoted = [
        entry
        for entry in snapshot.entries
        if entry.kind == genai.CHAT
        and (row := rows.get(entry.path))
        and not row.orphaned
        and entry.attempt > row.unparsed_in
        and _holds(entry, documents)
    ]
    path = last.path if last else None
    found = max(quoted, key=lambda entry: (entry.path == path, entry.completed_at), default=None)
    line = list(_rows_above(rows, found.path if found else path))
    effect = next((row for row in line if row.guarded and row.state in FINISHED), None)
    if found is not None and effect is None:
        effect = next((row for row in rows.values() if _was_made_from(row, found)), None)
    if effect is not None:
        error.add_note(_way_out(attempt.run.run_id, line[0], effect, is_inside=effect in line))
        return
    for row in line:
        if row.state in FINISHED:
            row.unparsed_in = attempt.run.attempt
            attempt.transaction.save_start(row)


def _way_out(run_id: str, reply: Start, effect: Start, *, is_inside: bool) -> str:
    fork = f"noetic-otel fork {shlex.quote(run_id)} --at"
    other = (
        f"give that step another result with: {fork} {shlex.quote(effect.path)} --result JSON"
        if is_inside
        else f"ask anew with: {fork} {shlex.quote(reply.path)}"
    )
    return (
        f"The model's reply at {reply.path} replays on every resume, because the side effect"
        f" {effect.path} rests on it. Mend the code that reads it and resume, or {other}"
    )


def _rows_above(rows: dict[str, Start], path: str | None) -> Iterator[Start]:
    """The row at the path comes first. There is none once its tick is settled."""
    while row := rows.get(path or ""):
        yield row
        path = row.parent if row.parent in rows else identity.scope_owner(row.parent)


def _documents(error: BaseException) -> list[str]:
    """What it says that it could not read."""
    found = [getattr(error, name, None) for name in ("doc", "llm_output", "raw_response")]
    if type(error).__module__.startswith("pydantic_core"):
        for each in error.errors():  # type: ignore[attr-defined]
            given, field = each["input"], each["loc"][-1] if each["loc"] else None
            with contextlib.suppress(TypeError, ValueError):
                if isinstance(field, str) and each["type"] != "missing":
                    given = json.dumps({field: given})[1:-1]
                found.append(given if isinstance(given, str) else json.dumps(given))
    return [_squeezed(text) for text in found if isinstance(text, str)]


def _squeezed(text: str) -> str:
    return _SPELLING.sub("", text)


def _texts(entry: Entry) -> list[str]:
    for read in reply_readers:
        with contextlib.suppress(Exception):
            return [_squeezed(text) for text in read(values.decode(entry.output))]
    return []


def _holds(entry: Entry, documents: list[str]) -> bool:
    return any(
        document == text or (len(document) >= _TELLING_LENGTH and document in text)
        for text in (_texts(entry) if documents else ())
        for document in documents
    )


def _was_made_from(effect: Start, reply: Entry) -> bool:
    if not (effect.guarded and effect.runs and effect.arguments):
        return False
    if effect.receipt is not None and effect.receipt.completed_at < reply.completed_at:
        return False
    arguments = _squeezed(effect.arguments)
    return any(text and text in arguments for text in _texts(reply))


def _parse_errors(error: BaseException) -> Iterator[BaseException]:
    seen, stack = set(), [error]
    while stack:
        if id(each := stack.pop()) not in seen:
            seen.add(id(each))
            names = {(c.__module__.partition(".")[0], c.__name__) for c in type(each).__mro__}
            if names & _PARSE_ERRORS:
                yield each
            else:
                stack += behind(each)


def behind(error: BaseException) -> Sequence[BaseException]:
    """The errors that it stands for."""
    if isinstance(error, BaseExceptionGroup):
        return error.exceptions
    if error.__cause__ is not None:
        return [error.__cause__]
    # A handler that only rewords an error raises its own itself. Any other has gone on from it.
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    caught = error.__context__
    where = caught.__traceback__ if caught is not None else None
    return [caught] if caught is not None and where and where.tb_frame in frames[-1:] else []
