"""Inside a run, keeps a resume from adding a turn twice to a session of the OpenAI Agents SDK.

How many items the session held is a step's value. A later attempt sees only those, and then each
item that it would add again. Importing this module hooks the SDK's runner.
"""

from __future__ import annotations

import copy
import functools
import json
import sys
from typing import Any

from noetic_otel._core import CURRENT, Call, Frame
from noetic_otel._integrations.histories import refusal, was_used_before
from noetic_otel._integrations.rewritten_sessions import ALL, is_encrypted, is_rewritten, journalled
from noetic_otel._steps.definition import Definition
from noetic_otel._steps.signature import arguments_of
from noetic_otel.errors import UsageError

_LENGTH = Definition("session_length")


class _View:
    def __init__(self, frame: Frame, session: Any) -> None:
        self._frame, self._session = frame, session
        self._begun = False
        self._seen: int | None = None
        """How far this attempt has come, while an earlier one's items lie ahead."""

    async def _stored(self, options: dict[str, Any]) -> list[Any] | None:
        """All of the session's items, or ``None`` once this attempt has caught up."""
        if self._begun and self._seen is None:
            return None
        items: list[Any] = await self._session.get_items(ALL, **options)

        async def length(_: Frame) -> int:
            return len(items)

        used = False
        if not self._begun:
            used = was_used_before(self._frame, f"session {self._session.session_id}")
            named = arguments_of({"session_id": str(self._session.session_id)})
            self._seen = await self._frame.dispatch(Call(_LENGTH, named, receipt=True), length)
            self._begun = True
        assert self._seen is not None
        if self._seen > len(items) or (used and not items):
            raise self._refusal("has lost what it held", "Keep it in a file or a database.")
        if self._seen == len(items):
            self._seen = None
        return None if self._seen is None else items

    async def get_items(self, limit: int | None = None, **options: Any) -> Any:
        if (stored := await self._stored(options)) is None:
            return await self._session.get_items(limit, **options)
        if limit is None:
            limit = getattr(getattr(self._session, "session_settings", None), "limit", None)
        seen = stored[: self._seen]
        return seen if limit is None else seen[max(len(seen) - limit, 0) :]

    async def add_items(self, items: list[Any], **options: Any) -> None:
        if (stored := await self._stored(options)) is not None and self._seen is not None:
            there = stored[self._seen : self._seen + len(items)]
            if _text(there) != _text(items[: len(there)]):
                raise self._refusal(
                    "has other items where this run left off",
                    "Another run has added to it, or a tool that is no step gave another result."
                    " Send this input again in a new run.",
                )
            self._seen, items = self._seen + len(items), items[len(there) :]
        if items:
            await self._session.add_items(items, **options)

    async def pop_item(self, **options: Any) -> Any:
        if (stored := await self._stored(options)) is None:
            return await self._session.pop_item(**options)
        if not self._seen:
            return None
        self._seen -= 1
        return stored[self._seen]

    def _refusal(self, what: str, hint: str) -> UsageError:
        message = f"Session {self._session.session_id!r} {what}, so this run cannot resume."
        return refusal(message, hint)


def _text(items: list[Any]) -> str:
    return json.dumps(items, sort_keys=True, default=str)


def _viewed(frame: Frame, session: Any) -> Any:
    """A copy, since the SDK goes by a session's class and by its methods' signatures."""
    view, copied = _View(frame, session), copy.copy(session)
    for name in ("get_items", "add_items", "pop_item"):
        method = functools.wraps(getattr(session, name))(functools.partial(getattr(view, name)))
        setattr(copied, name, method)
    vars(copied)["noetic_original"] = session
    return copied


def _hooked(run: Any) -> Any:
    @functools.wraps(run)
    def running(*args: Any, **options: Any) -> Any:
        session, frame = options.get("session"), CURRENT.get()
        is_new = session is not None and not hasattr(session, "noetic_original")
        if frame and not frame.is_proxy and is_new:
            if not is_rewritten(session):
                options["session"] = _viewed(frame, session)
            elif not is_encrypted(session):
                options["session"] = journalled(frame, session)
        return run(*args, **options)

    return running


_runner = sys.modules["agents.run"].AgentRunner
_runner.run, _runner.run_streamed = _hooked(_runner.run), _hooked(_runner.run_streamed)
