"""Stops an agent run from outside, in good order."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import anyio

from noetic_otel.runtime.concurrency import loop_caller


class Abort:
    """Pass one to an agent, and call ``abort`` from any task or thread.

    A model's stream or a wait to retry ends at once. Tools that have started are seen through.
    """

    def __init__(self) -> None:
        self.aborted = False
        self._listeners: list[Callable[[], None]] = []

    def abort(self) -> None:
        self.aborted = True
        for listener in tuple(self._listeners):
            listener()

    @contextlib.contextmanager
    def _cutting(self) -> Iterator[None]:
        with anyio.CancelScope() as scope:
            on_loop = loop_caller()

            def cut() -> None:
                on_loop(scope.cancel)

            self._listeners.append(cut)
            try:
                if self.aborted:
                    scope.cancel()
                yield
            finally:
                self._listeners.remove(cut)
