"""The runtime's side of a child process: start it, do what it asks, and see that it ends."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any
from weakref import WeakValueDictionary

import anyio

from noetic_otel._core.attempt import OpenFrame
from noetic_otel._core.drivers import dispatch, dispatch_sync
from noetic_otel._core.placement import PLACE, Work
from noetic_otel._core.process import wire
from noetic_otel._core.process.calls import CallFacts, FrameFacts, Kept
from noetic_otel._core.process.copies import Replayed, Side
from noetic_otel._core.process.link import CLOSED, Link, Message
from noetic_otel._ledger.values import Undecodable
from noetic_otel._python import command_for
from noetic_otel._steps.concurrency import Shield, current_task
from noetic_otel._telemetry.nesting import carried_over
from noetic_otel.errors import RunFailure, UsageError

GRACE_SECONDS = 1.0
"""How long a child gets to unwind once cancelled, and again to exit, before it is killed."""
_POLL_SECONDS = 0.25


async def hosting(frame: OpenFrame, work: Callable[[], Awaitable[Any]]) -> Any:
    """Do the work with a new process for the steps below the frame.

    It has a task of its own, so that this one is free to kill a child that ignores cancellation.
    """
    backend = "asyncio" if asyncio._get_running_loop() else "trio"
    value, error, done, shield = None, None, anyio.Event(), Shield()

    async def run() -> None:
        nonlocal value, error
        task, frame.task = frame.task, current_task()
        try:
            value = await work()
        except BaseException as raised:
            error = raised
        frame.task = task
        done.set()

    with _placed(frame, backend) as process:
        async with anyio.create_task_group() as group:
            group.start_soon(process.link.serve)
            group.start_soon(run)
            try:
                await done.wait()
            finally:
                group.cancel_scope.cancel()
                await shield.in_thread(process.close)
    shield.release()
    if error is not None:
        raise error
    return value


def run_hosted(frame: OpenFrame, work: Work) -> Any:
    with _placed(frame, "asyncio") as process:
        server = threading.Thread(target=anyio.run, args=(process.link.serve,), daemon=True)
        server.start()
        try:
            return process.run(frame, work, stoppable=frame.guard is None)
        finally:
            process.close()
            server.join()


@contextlib.contextmanager
def _placed(frame: OpenFrame, backend: str) -> Iterator[Subprocess]:
    if os.name != "posix":
        raise UsageError(
            "SUBPROCESS_UNSUPPORTED", "subprocess needs Linux or macOS.", "Run the step in process."
        )
    ambient, process = frame.ambient, Subprocess(frame, backend)
    frame.ambient = {**ambient, PLACE: process}
    try:
        yield process
    finally:
        frame.ambient = ambient


class Subprocess:
    def __init__(self, host: OpenFrame, backend: str) -> None:
        ours, theirs = socket.socketpair()
        for end in (ours, theirs):
            end.setblocking(True)
        self.link = Link(Connection(ours.detach()), self._prepare, self._lost)
        self._host = host
        self._outer = host.ambient.get(PLACE)
        self._frames: WeakValueDictionary[int, OpenFrame] = WeakValueDictionary()
        self._numbers = itertools.count()
        self._side_effects: set[OpenFrame] = set()
        self._process: subprocess.Popen[bytes] | None = None
        self._fate = "could not be started"
        self.dismissed = False
        self._reader = threading.Thread(
            target=self._keep, args=(theirs,), name="noetic-subprocess", daemon=True
        )
        self._reader.start()
        with contextlib.suppress(OSError):
            self.link.connection.send((os.getpid(), backend, sys.argv, wire.where_main_is()))

    def run(self, frame: OpenFrame, work: Work, *, stoppable: bool = False) -> Any:
        with self._running(frame, wire.dump(work)) as ask:
            return self.link.ask(ask, meanwhile=self._check_cancelled if stoppable else None)

    async def run_async(self, frame: OpenFrame, work: Work) -> Any:
        with self._running(frame, wire.dump(work)) as ask:
            return await self.link.ask_async(ask)

    def close(self) -> None:
        """End the process. A side effect under way is waited for: cut off, it would be in doubt."""
        deadline = time.monotonic() + GRACE_SECONDS
        while self._side_effects or (self.link.waiting and time.monotonic() < deadline):
            time.sleep(0.005)
        self.dismissed = True
        if not self.link.waiting:
            self.link.send(CLOSED)
            self._reader.join(GRACE_SECONDS)
        while self._reader.is_alive():
            self._kill()
            self._reader.join(_POLL_SECONDS)
        self.link.connection.close()
        if self._process is not None:
            self._host.attempt.transaction.lose_process(self._process.pid)

    def _check_cancelled(self) -> None:
        """A ``def`` has no task to cancel, but its process can be ended all the same."""
        stopped = self._host.attempt.stopped
        if stopped is not None and stopped.outcome in ("cancelled", "interrupted"):
            raise self._host.halt()
        if isinstance(self._outer, Subprocess) and self._outer.dismissed:
            raise asyncio.CancelledError
        # It raises RuntimeError on a thread that no task waits for.
        with contextlib.suppress(RuntimeError):
            anyio.from_thread.check_cancelled()

    def _kill(self) -> None:
        if self._process is not None and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def _keep(self, theirs: socket.socket) -> None:
        """Linux kills the child when the thread that started it ends, so this one starts it."""
        try:
            with theirs:
                # In a session of its own, Ctrl-C reaches the child only as a cancellation.
                process = self._process = subprocess.Popen(
                    command_for("noetic_otel._core.process.child", theirs.fileno()),
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            self._read(process)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
            self._kill()
            code = process.wait()
            self._fate = (
                f"was killed by {_signal_name(-code)}" if code < 0 else f"exited with status {code}"
            )
        except OSError as error:
            self._fate = f"could not be started: {error.strerror}"
        finally:
            self.link.close()

    def _read(self, process: subprocess.Popen[bytes]) -> None:
        connection = self.link.connection
        with contextlib.suppress(EOFError, OSError):
            while True:
                if connection.poll(_POLL_SECONDS):
                    self.link.route(connection.recv())
                elif process.poll() is not None:
                    # Something that it forked still holds the socket open.
                    return

    def _lost(self) -> BaseException:
        if self.dismissed:
            return asyncio.CancelledError()
        return RunFailure(
            "step_failed",
            f"Its subprocess {self._fate}.",
            step_id=self._host.step_id,
            returncode=self._process.returncode if self._process else None,
        )

    @contextlib.contextmanager
    def _running(
        self, frame: OpenFrame, payload: bytes = b"", within: int | None = None
    ) -> Iterator[Message]:
        number = next(self._numbers)
        self._frames[number] = frame
        if frame.guard is frame and frame is not self._host:
            self._side_effects.add(frame)
        try:
            yield Message("ask", 0, payload, FrameFacts.of(number, frame), within=within)
        finally:
            self._side_effects.discard(frame)

    @contextlib.contextmanager
    def _prepare(self, message: Message) -> Iterator[Callable[[], Any]]:
        number, own_task, line, baggage = message.frame
        frame = self._frames.get(number)
        if frame is None:
            raise UsageError(
                "STEP_AFTER_PARENT",
                "A task in a subprocess used the run after its step had ended.",
                "Await every task that a step starts before it returns.",
            )
        function = wire.load(message.payload)
        if isinstance(function, CallFacts):
            serve = self._dispatch if message.awaited else self._dispatch_sync
            function = functools.partial(serve, frame, function, message.number)
        # Whether a call comes from its parent's own task decides how it is matched on resume.
        task = frame.task
        if own_task:
            frame.task = current_task()
        try:
            with frame.entered(), carried_over(frame.span, line, baggage):
                yield function
        finally:
            if own_task:
                frame.task = task

    def _dispatch_sync(self, parent: OpenFrame, facts: CallFacts, number: int) -> Any:
        outcome = _Outcome(side := Side.copied(facts.copies))

        def body(frame: OpenFrame) -> Any:
            with self._running(frame, within=number) as ask, outcome.watch():
                return outcome.take(self.link.ask(ask))

        with outcome.unless_its_own():
            return outcome.answer(dispatch_sync(parent, facts.call(side), body))
        return Kept()

    async def _dispatch(self, parent: OpenFrame, facts: CallFacts, number: int) -> Any:
        outcome = _Outcome(side := Side.copied(facts.copies))

        async def body(frame: OpenFrame) -> Any:
            with self._running(frame, within=number) as ask, outcome.watch():
                return outcome.take(await self.link.ask_async(ask))

        with outcome.unless_its_own():
            return outcome.answer(await dispatch(parent, facts.call(side), body))
        return Kept()


class _Outcome:
    """How a function in the child last ended. What it gave or raised need not cross back."""

    def __init__(self, side: Side) -> None:
        self._side = side
        self._last: object = self

    def take(self, reply: tuple[str, bytes, bytes | None]) -> Any:
        name, pickled, changes = reply
        try:
            self._last = self._side.follow(wire.load(pickled), changes)
        except (UsageError, Undecodable):
            # The ledger finds no encoding for this, and says so under the real type's name.
            self._last = type(name, (), {})()
        return self._last

    def answer(self, value: Any) -> Any:
        if value is self._last:
            return Kept()
        changes = self._side.changes(value) if self._last is self else None
        return Replayed(value, changes) if changes else value

    @contextlib.contextmanager
    def watch(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._last = error
            raise

    @contextlib.contextmanager
    def unless_its_own(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if error is not self._last:
                raise


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
