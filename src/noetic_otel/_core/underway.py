"""A step whose caller does its work piece by piece, as it reads a stream.

The caller may walk away at any piece and say nothing. So such a step ends with its owner, the
frame that called it, unless somebody is waiting for a piece at that moment.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, cast

from noetic_otel._core import completion, cuts
from noetic_otel._core.attempt import OpenFrame
from noetic_otel._core.drivers import Inside
from noetic_otel._core.interface import Call, Frame
from noetic_otel._steps.concurrency import current_task


class Abandoned(GeneratorExit):
    """Its caller stopped before the end."""


class Underway:
    """Once ``begin`` has given it, the step is open until ``complete``, ``fail`` or ``abandon``.

    Those three use the store, so a task calls them through ``frame.offload``.
    """

    frame: Frame

    def __init__(self, on_end: Callable[[BaseException | None], None]) -> None:
        """``on_end`` is called once, inside the step's last commit."""
        self._on_end = on_end
        self._attended, self._outlives_owner, self._dropped = True, False, False

    def begin_sync(self, parent: Frame, call: Call) -> Any:
        """Give itself if the work is to be done, and otherwise the value that is replayed."""
        self._end_dropped(parent)
        with self._dropped_on_error():
            return parent.dispatch_sync(call, self._open)

    async def begin(self, parent: Frame, call: Call) -> Any:
        async def body(frame: Frame) -> Underway:
            return self._open(frame)

        if isinstance(parent, OpenFrame) and parent.owned:
            await parent.offload(self._end_dropped, parent)
        with self._dropped_on_error():
            return await parent.dispatch(call, body)

    @contextlib.contextmanager
    def attended(self) -> Iterator[None]:
        """Around each wait for a piece."""
        self._attended, self._frame.task = True, current_task()
        with contextlib.nullcontext() if self.frame.ended else Inside(self.frame):
            yield

    def may_leave(self) -> bool:
        """Whether control may go back to the caller. If not, nothing else would end the step."""
        # Each side sets its own flag before it reads the other's, so one of them sees both.
        self._attended = False
        return not self._outlives_owner

    def complete(self, value: Any) -> None:
        self._end(None, lambda: completion.complete(self._frame, value))

    def fail(self, error: BaseException) -> None:
        def record() -> None:
            frame = self._frame
            completion.fail(frame, error)
            cuts.note(frame, (frame.path, frame.node.visits), self._began, error)

        self._end(error, record)

    def abandon(self) -> None:
        self.fail(Abandoned())

    def drop(self) -> None:
        """Have it abandoned soon. The collector may call this, whatever locks its thread holds."""
        self._dropped = True

    def pass_to(self, owner: OpenFrame) -> None:
        with owner.attempt.transaction:
            self._owner, owner.owned = owner, (*owner.owned, self)

    def owner_ends(self) -> None:
        self._outlives_owner = True
        if self._dropped or not self._attended:
            self.abandon()

    def _open(self, frame: Frame) -> Underway:
        self.frame = self._frame = cast(OpenFrame, frame)
        assert self._frame.parent is not None
        self._frame.is_underway, self._began = True, time.monotonic()
        self.pass_to(self._frame.parent)
        return self

    def _end(self, error: BaseException | None, record: Callable[[], None]) -> None:
        with self._frame.attempt.transaction:
            self._owner.owned = tuple(each for each in self._owner.owned if each is not self)
            if not self.frame.ended:
                self._frame.is_underway = False
                self._on_end(error)
                record()

    @contextlib.contextmanager
    def _dropped_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.drop()
            raise

    @staticmethod
    def _end_dropped(parent: Frame) -> None:
        for each in parent.owned if isinstance(parent, OpenFrame) else ():
            if isinstance(each, Underway) and each._dropped:  # noqa: SLF001
                each.abandon()
