"""Hands copies of runs to child processes, and answers their reads."""

from __future__ import annotations

import multiprocessing
import os
import signal
import subprocess
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Self

from noetic_otel._python import command_for
from noetic_otel._rehearsal import network
from noetic_otel._rehearsal.child import Done, Ready, Setup
from noetic_otel._rehearsal.copies import Copy
from noetic_otel._rehearsal.report import Rehearsal
from noetic_otel._rehearsal.system_calls import Refuser
from noetic_otel._store.protocol import Store
from noetic_otel.errors import UsageError

_MOST_CHILDREN = 4
_IMPORT_SECONDS = 120.0
_LONGEST_RUN_SECONDS = 600.0


class Child:
    """Its process starts with the first run, and again after a run has ended it."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self.workflows: set[str] = set()
        """Those that the code offers, once it has been imported."""
        self._started: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._refuser: Refuser | None = None
        self._doubt: str | None = None
        """Why the imports may have left the code other than a resume would find it."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def start(self) -> Connection:
        if self._started is not None:
            return self._started[1]
        link, theirs = multiprocessing.Pipe()
        with theirs:
            process = subprocess.Popen(
                command_for("noetic_otel._rehearsal.child", theirs.fileno()),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                # That also silences a provider which the application sets up as it is imported.
                env=os.environ | {"OTEL_SDK_DISABLED": "true"},
            )
        self._started = process, link
        answer: Ready | tuple[str, str, str]
        answer = "IMPORT_FAILED", "Importing the steps ended or hung their process.", ""
        try:
            link.send(self._setup)
            if link.poll(_IMPORT_SECONDS) and link.recv():
                self._refuser = Refuser(recv_handle(link))
            answer = link.recv() if link.poll(_IMPORT_SECONDS) else answer
        except (EOFError, OSError):
            pass
        if not isinstance(answer, Ready):
            self._stop()
            raise UsageError(*answer)
        self.workflows, imports = answer
        self._doubt = imports.doubt(self._refuser.refusals if self._refuser else ())
        if self._refuser is not None:
            self._refuser.begin()
        return link

    def rehearse(self, copy: Copy, store: Store) -> Done:
        """``store`` has whatever else the run reads."""
        link, run_id = self.start(), copy.run.run_id
        if self._doubt is not None:
            return _unknown(run_id, "blocked", self._doubt)._replace(exits=False)
        if (refuser := self._refuser) is not None:
            refuser.begin()
        done = self._converse(link, copy, store)
        if refuser and refuser.refusals:
            refusal = refuser.refusals[0]
            # The code may have caught the error, and then gone a way that a resume would not.
            if refusal.at < done.judged_at:
                done = _unknown(run_id, "blocked", network.blocked(refusal.words))
            done = done._replace(exits=True)
        if done.exits:
            self._stop()
        return done

    def _converse(self, link: Connection, copy: Copy, store: Store) -> Done:
        cause, words = "crashed", "The code between steps never let the rehearsal end."
        try:
            link.send(copy)
            while link.poll(self._setup.patience + _LONGEST_RUN_SECONDS):
                if isinstance(message := link.recv(), Done):
                    return message
                method, name = message
                link.send(getattr(store, method)(name))
        except (EOFError, OSError):
            words = "The code between steps ended its process."
            if self._stop() == -signal.SIGSYS:
                cause, words = "blocked", network.blocked("tried to reach the network")
        return _unknown(copy.run.run_id, cause, words)

    def _stop(self) -> int | None:
        """Gives the process's exit status."""
        started, self._started = self._started, None
        refuser, self._refuser = self._refuser, None
        if refuser is not None:
            refuser.close()
        if started is None:
            return None
        process, link = started
        process.kill()
        link.close()
        return process.wait()


def _unknown(run_id: str, cause: str, reason: str) -> Done:
    return Done(Rehearsal(run_id, "unknown", cause=cause, reason=reason), None, exits=True)


class Children:
    """Rehearses runs side by side, and gives their reports in order."""

    def __init__(self, setup: Setup, stack: ExitStack) -> None:
        self._setup, self._stack = setup, stack
        # It is left last, once the children's deaths have ended its threads' waits.
        self._threads = stack.enter_context(ThreadPoolExecutor(_MOST_CHILDREN))
        self._idle = [self._start()]
        self._busy: deque[tuple[Child, Future[Done]]] = deque()
        self.workflows = self._idle[0].workflows

    def widen(self) -> None:
        """One more than the cores, since each is idle while its next run is copied."""
        # A module that takes a port or a lock as it is imported can have only one process.
        with suppress(UsageError):
            for _ in range(min(os.cpu_count() or 1, _MOST_CHILDREN - 1)):
                self._idle.append(self._start())

    def rehearse(self, copy: Copy, store: Store) -> Iterator[Done]:
        """Begin this run, and give reports until a child is free for the next."""
        child = self._idle.pop()
        self._busy.append((child, self._threads.submit(child.rehearse, copy, store)))
        if not self._idle:
            yield self._next()

    def finish(self) -> Iterator[Done]:
        while self._busy:
            yield self._next()

    def _next(self) -> Done:
        child, future = self._busy.popleft()
        self._idle.append(child)
        return future.result()

    def _start(self) -> Child:
        child = self._stack.enter_context(Child(self._setup))
        child.start()
        return child
