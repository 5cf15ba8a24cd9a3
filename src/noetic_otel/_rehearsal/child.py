"""The process in which users' code is imported and rehearsed, one run after another."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import Any, NamedTuple

import anyio

from noetic_otel._core.placement import ThisProcess
from noetic_otel._core.rehearsing import Rehearsing
from noetic_otel._rehearsal import background, imports, network, system_calls
from noetic_otel._rehearsal.copies import Copy, ListedDigester, Read, ScratchStore
from noetic_otel._rehearsal.observer import Observer, Obstacle
from noetic_otel._rehearsal.recorded import Recorded
from noetic_otel._rehearsal.report import Rehearsal
from noetic_otel._rehearsal.verdict import Judge
from noetic_otel._runtime import roots
from noetic_otel._runtime.activity import BLOCKED, WAITING, Survey
from noetic_otel._runtime.driving.driver import drive, drive_sync
from noetic_otel._runtime.engine import Engine
from noetic_otel._runtime.operating.control import resumed_call
from noetic_otel._runtime.runtime import Runtime
from noetic_otel._runtime.targets import is_same_code
from noetic_otel._steps.definition import Step, definition_of
from noetic_otel._store.database import Process
from noetic_otel._store.records import Run
from noetic_otel.errors import UsageError

_LOOK_SECONDS = 0.01
_IDLE_LOOKS = 10
"""A thread that has been woken looks idle until it is given a core."""
_UNWIND_SECONDS = 1.0
_NOT_FOR_ANOTHER_PROCESS = ("ARGUMENTS_NOT_STORED", "TURN_NEEDS_SESSION", "TURN_ENDED")
"""The program that made such a run may yet go on with it, so these are no refusals."""


class Setup(NamedTuple):
    load: Callable[[], Sequence[Step]]
    patience: float
    saves: bool
    """The copy comes back, with all else that the rehearsal read."""


class Ready(NamedTuple):
    workflows: set[str]
    imports: imports.Imports


class Done(NamedTuple):
    report: Rehearsal
    copy: Copy | None
    exits: bool
    """The run's code would not unwind, or may remember that the network was down. So
    the next run needs a new process."""
    judged_at: float = math.inf
    """By the monotonic clock. What the code did later, as it unwound, is no part of the report."""


def main(descriptor: int) -> None:
    link, lock = Connection(descriptor), threading.Lock()
    setup: Setup = link.recv()
    Process.is_rehearsing, Rehearsing.current = True, Rehearsing()
    logging.getLogger("noetic_otel").disabled = True
    watcher = imports.Watcher()
    background.follow(lambda: watcher.is_on)
    network.cut_off(functools.partial(_note_blocked, watcher))
    listener = system_calls.hold_connections()
    link.send(listener is not None)
    if listener is not None:
        send_handle(link, listener, os.getppid())
        os.close(listener)

    def read(method: str, name: str) -> Any:
        with lock:
            link.send((method, name))
            return link.recv()

    def finish(done: Done) -> None:
        with lock:
            link.send(done)

    try:
        importing = ThisProcess.is_importing.set(True)
        steps = setup.load()
        ThisProcess.is_importing.reset(importing)
        if listener is None:
            system_calls.die_at_connections()
        link.send(Ready(_workflows(steps), watcher.finish()))
        while True:
            _Stage(link.recv(), read, setup, finish).rehearse(steps)
    except UsageError as error:
        link.send((error.code, error.message, error.hint))
    except EOFError:
        pass
    # Users' exit handlers belong to a process that has done real work.
    os._exit(0)


def _workflows(steps: Sequence[Step]) -> set[str]:
    """The names that the runs of these steps have."""
    with Runtime(":memory:", signals=False) as runtime:
        makers = [make(Engine.of(runtime), steps) for make in roots.MAKERS]
    made = {name for maker in makers for name in maker.names.values()}
    return made | {definition_of(step).id for step in steps}


def _note_blocked(watcher: imports.Watcher, refusal: system_calls.Refusal) -> None:
    watcher.note(refusal)
    if isinstance(observer := Rehearsing.current, Observer) and not background.is_background():
        observer.saw_no_network = True
        observer.end(Obstacle("blocked", network.blocked(refusal.words)))


class _Stage:
    """One run's rehearsal: the attempt has the main thread, and another watches it."""

    def __init__(
        self, copy: Copy, read: Read, setup: Setup, finish: Callable[[Done], None]
    ) -> None:
        self._copy, self._setup, self._finish = copy, setup, finish
        self._store = ScratchStore(copy, read)
        self._runtime = Runtime(self._store, signals=False, shutdown_grace=0)
        self._engine = engine = Engine.of(self._runtime)
        # The watching thread here ends waits far sooner than the runtime's own would.
        engine.digest, engine.on_live = ListedDigester(copy), lambda: None
        run = copy.run
        self._observer = Observer(engine, run.run_id, Recorded(copy), run.status == "completed")
        self._observer.on_end = self._judge
        self._outcome: list[object] = []
        self._idle_looks = 0
        self._unwound = threading.Event()
        self._report = Rehearsal(run.run_id, "unknown")
        self._judged_at = math.inf

    def rehearse(self, steps: Sequence[Step]) -> None:
        Rehearsing.current = self._observer
        watcher = threading.Thread(target=self._watch, daemon=True)
        watcher.start()
        obstacle = None
        try:
            self._outcome.append([self._resume(steps)])
        except BaseException as error:
            if isinstance(error, UsageError) and error.code in _NOT_FOR_ANOTHER_PROCESS:
                obstacle = Obstacle(error.code, error.message)
            else:
                self._outcome.append(error)
        self._observer.end(obstacle)
        self._unwound.set()
        watcher.join()
        self._runtime.close()
        self._store.close()
        self._done(exits=self._observer.saw_no_network)

    def _resume(self, steps: Sequence[Step]) -> object:
        engine, run = self._engine, self._copy.run
        for maker in (make(engine, steps) for make in roots.MAKERS):
            if run.name not in maker.names.values():
                continue
            if run.status == "completed":
                raise UsageError(
                    "TURN_ENDED", "A session's turn that has ended is not rehearsed.", ""
                )
            job = maker.prepare(engine.stored(run.run_id))
            return job and anyio.run(job, functools.partial(drive, engine))
        return drive_sync(engine, *resumed_call(engine, run.run_id, _root_for(run, steps), False))

    def _judge(self) -> None:
        attempt, self._judged_at = self._observer.attempt, time.monotonic()
        with attempt.transaction if attempt else contextlib.nullcontext():
            self._report = Judge(self._observer, self._copy.run, self._outcome).report()

    def _done(self, *, exits: bool) -> None:
        copy = self._copy if self._setup.saves else None
        self._finish(Done(self._report, copy, exits, self._judged_at))

    def _watch(self) -> None:
        observer, calls, since = self._observer, 0, time.monotonic()
        while not observer.ended.wait(_LOOK_SECONDS):
            if calls != len(observer.seen):
                calls, since, self._idle_looks = len(observer.seen), time.monotonic(), 0
            elif time.monotonic() - since > self._setup.patience:
                words = f"The code called no step for {self._setup.patience:g} s."
                observer.end(Obstacle("timeout", words) if self._is_expectant() else None)
            else:
                self._end_vain_waits()
        if not self._unwound.wait(_UNWIND_SECONDS):
            self._done(exits=True)
            os._exit(0)

    def _is_expectant(self) -> bool:
        return self._observer.completed or self._observer.awaits_others()

    def _end_vain_waits(self) -> None:
        if (attempt := self._observer.attempt) is None:
            return
        expectant, activity = self._is_expectant(), Survey(attempt).activity()
        idle = activity is BLOCKED or (activity is WAITING and not expectant)
        self._idle_looks = self._idle_looks + 1 if idle else 0
        if not expectant and any(not seen.entered and seen.frame for seen in self._observer.seen):
            self._observer.end()
        elif self._idle_looks >= _IDLE_LOOKS:
            self._idle_looks = 0
            with attempt.transaction:
                freed = activity is BLOCKED and attempt.gate.look(is_active=False)
            if not freed:
                self._observer.end()


def _root_for(run: Run, steps: Sequence[Step]) -> Step | None:
    """As with ``resume --step``, a step that has moved to another module may stand in."""
    named = [step for step in steps if definition_of(step).id == run.name]
    same = (step for step in named if is_same_code(run, definition_of(step)))
    return next(same, named[0] if named else None)
