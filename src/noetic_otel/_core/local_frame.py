"""``Frame``, in the runtime's own process."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from typing import Any, TypeVar

import anyio

from noetic_otel._core import drivers, lifecycle, marker, requests, settling, state
from noetic_otel._core.attempt import OpenFrame
from noetic_otel._core.completion import leave_scope, outcome_of
from noetic_otel._core.drivers import AsyncDriver, Inside
from noetic_otel._core.footprint import NO_USAGE
from noetic_otel._core.history import History
from noetic_otel._core.interface import AdjustTry, Frame, Requests, Scope, Staging, State, Stop
from noetic_otel._core.keys import idempotency_key
from noetic_otel._core.starting import open_scope
from noetic_otel._steps.concurrency import Shield, Signal, current_task
from noetic_otel._steps.definition import Step, definition_of, is_async
from noetic_otel._steps.live import EventFeed
from noetic_otel._steps.policy import Retry
from noetic_otel._store.protocol import Store
from noetic_otel._store.records import Decision, Run, Usage

T = TypeVar("T")


class LocalFrame(OpenFrame):
    dispatch = drivers.dispatch
    dispatch_sync = drivers.dispatch_sync
    outcome_of = outcome_of

    @property
    def run(self) -> Run:
        return self.attempt.run

    @property
    def path(self) -> str:
        return self.node.path

    @property
    def idempotency_key(self) -> str:
        return idempotency_key(self.attempt.run, self.attempt.digest, self.node)

    @property
    def usage(self) -> Usage:
        return self.footprint.usage

    @property
    def elapsed(self) -> float:
        open_for = self.attempt.transaction.now() - self.span.record.start_ns
        return open_for / 1e9 + self.footprint.saved_seconds

    @property
    def stopped(self) -> Stop | None:
        return self.attempt.stopped

    @property
    def state(self) -> State:
        return state.FrameState(self)

    @property
    def history(self) -> History:
        return History(self.attempt, self.node, self.rerun_cause)

    @property
    def requests(self) -> Requests:
        return requests.FrameRequests(self)

    @property
    def staging(self) -> Staging:
        return self.attempt.transaction

    @property
    def store(self) -> Store:
        return self.attempt.store

    async def invoke(self, step: Callable[..., Any], *args: Any) -> Any:
        if is_async(step):
            return await step(*args)

        def in_thread() -> Any:
            task, self.task = self.task, current_task()
            try:
                marker.confirm(self)
                return step(*args)
            finally:
                self.task = task

        return await anyio.to_thread.run_sync(in_thread)

    @contextlib.asynccontextmanager
    async def scope(self, scope: Scope) -> AsyncIterator[Frame]:
        shield = Shield(self.attempt.store.remote)
        use_store = self.attempt.waits.use_store
        frame = await use_store(shield.call, open_scope, self, scope, current_task())
        error: BaseException | None = None
        try:
            shield.release()
            with Inside(frame):
                yield frame
        except BaseException as raised:
            error = raised
            shield.offloads &= not isinstance(error, GeneratorExit)
            raise
        finally:
            await use_store(shield.call, leave_scope, frame, scope, error)
            shield.release()

    @contextlib.contextmanager
    def entered(self, *, isolated: bool = False) -> Iterator[Frame]:
        frame = self.child(self.node, self.span, self.task) if isolated else self
        if isolated:
            state.isolate(frame)
        try:
            with Inside(frame):
                yield frame
        finally:
            if isolated:
                frame.ended = True
                self.footprint.child_seconds += frame.footprint.child_seconds

    async def run_tries(
        self,
        body: Callable[[Frame], Awaitable[T]],
        retry: Retry | None,
        timeout: float | None,
        adjust: AdjustTry,
    ) -> T:
        driver = AsyncDriver(self)
        value: T = await driver.drive(
            lifecycle.run_tries(self, body, retry, timeout, driver, adjust)
        )
        return value

    async def try_again(self, index: int) -> None:
        driver = AsyncDriver(self)
        await driver.drive(lifecycle.begin_try(self, driver, index))

    def resume_settled(self) -> int:
        return settling.resume(self)

    def may_start(self, step: Step | None = None) -> bool:
        # A step that may file a request is worth calling even once the run has paused.
        asks = step is not None and self.attempt.is_pausing and definition_of(step).asks
        if self.is_stopping and not asks:
            self.halt()
            return False
        return True

    def on_attempt_end(self, callback: Callable[[], None]) -> None:
        self.attempt.on_end.append(callback)

    def join_session(self, queue_log: str, feed: EventFeed) -> None:
        self.attempt.channels.events.relay = feed
        self.attempt.followed_logs.add(queue_log)

    @contextlib.contextmanager
    def waiting(self, signal: Signal) -> Iterator[None]:
        self.attempt.waiters.add(signal)
        try:
            if self.attempt.stopped is not None:
                signal.set()
            yield
        finally:
            self.attempt.waiters.discard(signal)

    async def offload(self, work: Callable[..., T], *args: Any) -> T:
        shield = Shield(self.attempt.store.remote)
        result = await self.attempt.waits.use_store(shield.call, work, *args)
        shield.release()
        return result

    async def ask_live(self, question: str, seconds: float, gone: Callable[[], bool]) -> Decision:
        return await requests.ask_live(self, question, seconds, gone)

    def add_usage(self, usage: Usage, *, replayed: bool = False) -> None:
        with self.attempt.memory:
            for frame in self.chain():
                frame.footprint.usage += usage
            owner = None if replayed else next((f.footprint for f in self.chain() if f.call), None)
            if owner is not None:
                owner.own_usage = (owner.own_usage or NO_USAGE) + usage

    def emit(self, type: str, data: Mapping[str, Any]) -> None:
        step = next((frame.call.step for frame in self.chain() if frame.call), None)
        agent = self.ambient.get("agent", self.attempt.run.name)
        wanted = step.emit if step else True
        self.attempt.channels.events.publish(agent, type, data, self.path, wanted, output=True)
