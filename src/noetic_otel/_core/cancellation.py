"""Sees a side effect through its caller's cancellation, and then gives the caller its value.

To raise the cancellation in place of that value would tell the caller that nothing happened.
"""

from __future__ import annotations

import asyncio
import contextlib
import sys
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar

import anyio

from noetic_otel._steps.concurrency import Shield, Uncancellable, being_cancelled, current_task

T = TypeVar("T")

PATIENCE_SECONDS = 10.0
"""How long a side effect may go on after its caller was cancelled."""


class _Postponed(NamedTuple):
    handle: asyncio.Handle
    cancellation: asyncio.CancelledError
    before: int
    on_raise: Callable[[], None]


_postponed: dict[Any, _Postponed] = {}


class CutOff(BaseException):
    """The side effect outlasted our patience, and was cancelled."""


class StepShield(Shield):
    """A shield whose cancellation can wait for the task's next ``await``."""

    __slots__ = ("_before", "_on_raise", "_task")

    def __init__(self, task: Any, offloads: bool = False) -> None:
        self._deferred, self.offloads = None, offloads
        self._task = task
        self._on_raise: Callable[[], None] | None = None
        self._before = 0
        """How many cancellations the task had been asked for before this one."""

    async def begin(self) -> None:
        """Raise any cancellation that is due. Once shielded, a side effect would not hear of it."""
        task = self._task
        if isinstance(task, asyncio.Task):
            if task.cancelling():
                await asyncio.sleep(0)
            self._before = task.cancelling()
        await anyio.lowlevel.checkpoint_if_cancelled()

    async def in_thread(self, work: Callable[..., T], *args: Any) -> T:
        self._take_postponed()
        return await super().in_thread(work, *args)

    async def run(self, work: Callable[[], Awaitable[T]]) -> T:
        self._take_postponed()
        return await super().run(work)

    def _take_postponed(self) -> None:
        """A wait for the store or for a turn is not the program's own, so it must wait on."""
        if (found := _postponed.pop(self._task, None)) is not None:
            found.handle.cancel()
            if self._task.cancelling() > found.before:
                self._deferred, self._before, self._on_raise = found[1:]

    async def outlast(self, work: Callable[[], Awaitable[T]], may_cut: Callable[[], bool]) -> T:
        """``run``; but once the caller has been cancelled for long enough, raise ``CutOff``."""
        if not isinstance(self._task, asyncio.Task):
            return await _outlast_on_trio(work, may_cut)
        task, cut = asyncio.ensure_future(work()), False
        if self._deferred is None:
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError as cancellation:
                self._deferred = cancellation
        while not task.done():
            await self._see_through(_ended_or_late(task))
            if not task.done() and may_cut():
                cut = task.cancel()
        if cut and (task.cancelled() or task.exception() is not None):
            raise CutOff
        return task.result()

    def release(self) -> None:
        if self._deferred is not None and self._on_raise is not None:
            self._on_raise()
        super().release()

    def postpone(self, on_raise: Callable[[], None]) -> None:
        """Raise the cancellation at the task's next wait, if it still stands then."""
        earlier = self._on_raise
        self._on_raise = on_raise if earlier is None else lambda: _both(earlier, on_raise)
        if self._deferred is not None:
            # This is called once the task has yielded, and before it is next resumed.
            due = self._deferred, self._before, self._on_raise
            handle = self._task.get_loop().call_soon(_cancel_again, self._task, *due)
            _postponed[self._task], self._deferred = _Postponed(handle, *due), None
        elif not isinstance(self._task, asyncio.Task) and being_cancelled():
            sys.modules["trio"].lowlevel.add_instrument(_NextWait(on_raise))

    def may_be_cancelled(self, *, side_effect: bool) -> bool:
        """On trio nothing is deferred, since a cancelled scope keeps on cancelling."""
        on_trio = not isinstance(self._task, asyncio.Task)
        return self._deferred is not None or (on_trio and side_effect)


def _cancel_again(
    task: Any, cancellation: asyncio.CancelledError, before: int, on_raise: Callable[[], None]
) -> None:
    _postponed.pop(task, None)
    if task.done() or task.cancelling() <= before:
        return
    on_raise()
    # A cancel scope goes on cancelling by itself, for as long as the task is inside it.
    if not str(cancellation).startswith("Cancelled via cancel scope"):
        task.uncancel()
        task.cancel(*cancellation.args[:1])


def _both(first: Callable[[], None], second: Callable[[], None]) -> None:
    first()
    second()


def _ended_or_late(task: asyncio.Future[Any]) -> Uncancellable:
    ended = Uncancellable()

    def end(_: object = None) -> None:
        timer.cancel()
        if not ended.done():
            ended.set_result(None)

    timer = task.get_loop().call_later(PATIENCE_SECONDS, end)
    task.add_done_callback(end)
    return ended


async def _outlast_on_trio(work: Callable[[], Awaitable[T]], may_cut: Callable[[], bool]) -> T:
    shielded, patience = anyio.CancelScope(shield=True), anyio.CancelScope(shield=True)
    ended = anyio.Event()
    values: list[T] = []
    errors: list[BaseException] = []

    async def watch() -> None:
        try:
            await ended.wait()
        except anyio.get_cancelled_exc_class():
            with patience:
                await anyio.sleep(PATIENCE_SECONDS)
                while not may_cut():
                    await anyio.sleep(PATIENCE_SECONDS)
                shielded.cancel()

    # The scope that was cancelled raises again at the task's next wait.
    with contextlib.suppress(anyio.get_cancelled_exc_class()):
        async with anyio.create_task_group() as group:
            group.start_soon(watch)
            try:
                with shielded:
                    values.append(await work())
            except BaseException as error:
                errors.append(error)
            ended.set()
            patience.cancel()
    if errors:
        raise errors[0]
    if not values:
        raise CutOff
    return values[0]


class _NextWait:
    """A trio instrument: tells whether the task's next wait is inside the cancelled scope."""

    def __init__(self, on_raise: Callable[[], None]) -> None:
        self._on_raise = on_raise
        self._task, self._info = current_task(), anyio.get_current_task()

    def after_task_step(self, task: Any) -> None:
        if task is self._task:
            sys.modules["trio"].lowlevel.remove_instrument(self)
            if task.coro.cr_frame is not None and self._info.has_pending_cancellation():
                self._on_raise()
