"""Sessions of the Agents SDK that compact their items, or whose items OpenAI rewrites and keeps.

What such a session held earlier cannot be read from it later. So each read and write is a step.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Awaitable, Callable
from typing import Any

from noetic_otel._core import Call, Frame
from noetic_otel._integrations.histories import last_used, refusal, was_used_before
from noetic_otel._steps.definition import Definition
from noetic_otel._steps.signature import arguments_of

ALL = 2**31 - 1
"""With no limit, a session applies the one in its settings."""
_STEPS = {
    "get_items": Definition("session_read"),
    "add_items": Definition("session_add"),
    "pop_item": Definition("session_pop"),
    "run_compaction": Definition("session_compaction"),
}


class _Journal:
    def __init__(self, frame: Frame, session: Any) -> None:
        self._frame, self._session = frame, session
        self._begun = False
        self._expected: str | None = None
        """After a replay, the digest of what the session should hold."""

    async def do(self, name: str, *args: Any, **options: Any) -> Any:
        work = functools.partial(getattr(self._session, name), *args, **options)
        added = args[0] if name == "add_items" else None
        lost, was_live = self._may_be_lost(), False

        async def body(frame: Frame) -> dict[str, Any]:
            nonlocal was_live
            was_live, before = True, await self._items()
            if lost and not before:
                raise self._refusal("has lost what it held", "Keep it in a file or a database.")
            if self._expected in (None, self._digest(before)):
                value = await work()
            elif frame.history.row.runs > 1 and self._was_written(name, before, added):
                value = None
            else:
                hint = "Another run has changed it. Send this input again in a new run."
                raise self._refusal("does not hold what this run left in it", hint)
            after = before if name == "get_items" else await self._items()
            is_compacted = name == "run_compaction" and after != before
            return {
                "value": after if is_compacted else value,
                "states": [self._expected or self._digest(before), self._digest(after)],
                "id": self._session.session_id,
            }

        named = arguments_of({"session": self._name, "items": added})
        made = await self._frame.dispatch(Call(_STEPS[name], named, receipt=True), body)
        self._expected = None if was_live else made["states"][1]
        if not was_live:
            await self._restore(name, made, work)
        return None if name == "run_compaction" else made["value"]

    @property
    def _name(self) -> str:
        """A conversation at OpenAI may get its id only when it is first read."""
        return str(vars(self._session).get("session_id", "at OpenAI"))

    def _may_be_lost(self) -> bool:
        """Whether the run's last use of it was in a step that has replayed."""
        if self._begun:
            return False
        self._begun, name = True, f"session {self._name}"
        earlier = last_used(self._frame, name)
        return was_used_before(self._frame, name) and earlier != self._frame.run.attempt

    def _was_written(self, name: str, items: list[Any], added: list[Any] | None) -> bool:
        """By an attempt that was killed before it could record that."""
        if added is not None:
            return self._digest(items[: len(items) - len(added)]) == self._expected
        return name == "run_compaction"

    async def _restore(
        self, name: str, made: dict[str, Any], work: Callable[[], Awaitable[Any]]
    ) -> None:
        """A session that the program has made anew must be brought to the same point."""
        if vars(self._session).get("_session_id", "") is None:
            self._session.session_id = made["id"]
        before, after = made["states"]
        if before == after or self._digest(await self._items()) != before:
            return
        if name == "run_compaction":
            await self._session.clear_session()
            await self._session.add_items(made["value"] or [])
        else:
            await work()

    async def _items(self) -> list[Any]:
        return list(
            await getattr(self._session, "underlying_session", self._session).get_items(ALL)
        )

    def _digest(self, items: list[Any]) -> str:
        return self._frame.history.digest(json.dumps(items, sort_keys=True, default=str).encode())

    def _refusal(self, what: str, hint: str) -> Exception:
        return refusal(f"Session {self._name!r} {what}, so this run cannot resume.", hint)


def is_rewritten(session: Any) -> bool:
    return any(hasattr(session, name) for name in ("run_compaction", "_openai_client"))


def is_encrypted(session: Any) -> bool:
    """Its items must not come into the store in the clear."""
    inner = getattr(session, "underlying_session", None)
    return "Encrypted" in type(session).__name__ or (inner is not None and is_encrypted(inner))


def journalled(frame: Frame, session: Any) -> Any:
    """Another face of it: the SDK goes by its class, and by counters that its methods move."""
    face: Any = object.__new__(_subclass(type(session)))  # type: ignore[arg-type]
    face.__dict__, face.noetic_original = vars(session), session
    face.noetic_journal = _Journal(frame, session)
    return face


@functools.cache
def _subclass(base: type) -> type:
    def recorded(name: str) -> Any:
        @functools.wraps(getattr(base, name))
        async def method(self: Any, *args: Any, **options: Any) -> Any:
            return await self.noetic_journal.do(name, *args, **options)

        return method

    methods = {name: recorded(name) for name in _STEPS if hasattr(base, name)}
    return type(
        base.__name__, (base,), methods | {"__slots__": ("noetic_original", "noetic_journal")}
    )
