"""Whether nothing but the end of a durable wait can let a run get on.

A run that is wrongly found idle sleeps until that wait ends. So unlike a ``Survey``, this also
looks for work and results that are on their way: on a busy machine, a task or thread that has been
woken may look blocked for any length of time.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import gc
import logging
import math
from collections import deque
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from noetic_otel._core import threads
from noetic_otel._runtime import stacks
from noetic_otel._runtime.activity import BLOCKED, WAITING, WORKING, Activity, Survey
from noetic_otel._runtime.stacks import Stack, name_of

log = logging.getLogger("noetic_otel")

_BLOCKED_SLEEP = "noetic_otel._core.waits:_Event.wait"
# The second is for one of the run's own steps to send or to receive.
_IDLE_WAITS = (
    "noetic_otel._core.waits:OpenWait.until",
    "noetic_otel._channels.channel:Channel._wait",
)


class IdleSurvey(Survey):
    def is_idle(self) -> bool:
        """From the second time on, only if everything is where it was."""
        before, self._places, self._timed = set(self._places), [], set()
        try:
            with stacks.reading():
                found = max(self._look(), default=WORKING)
            if threads.is_handing_over(self._attempt):
                return False
        except Exception:
            log.debug("Run %r could not be surveyed.", self._attempt.run.run_id, exc_info=True)
            return False
        return found is BLOCKED and not self._timed and before in (set(), set(self._places))

    def _loop(self, loop: Any, stack: Stack, *args: Any) -> Iterator[Activity]:
        yield from super()._loop(loop, stack, *args)
        if isinstance(loop, asyncio.AbstractEventLoop):
            yield WORKING if any(map(self._frame_in, _callbacks(loop, stack))) else BLOCKED

    def _thread(self, stack: Stack) -> Activity:
        if name_of(stack[0]) == _BLOCKED_SLEEP:
            self._places.append(stack[0].f_locals["self"])
            return BLOCKED
        join = stacks.find(stack[:5], "noetic_otel._core.threads:_join")
        is_over = join is not None and join.f_locals["thread"].ident not in threads.running
        return WORKING if is_over or stacks.is_woken(stack[0]) else super()._thread(stack)

    def _jobs(self, handles: Iterable[Any], *, timed: bool = False) -> Activity:
        futures = [each for each in handles if isinstance(each, concurrent.futures.Future)]
        jobs = [threads.job_of(each) for each in futures if not each.done()]
        if futures and (not jobs or any(job and job.ended < math.inf for job in jobs)):
            return WORKING
        return super()._jobs(handles, timed=timed)

    def _at_lock(self, caller: FrameType | None, *, timed: bool) -> Activity:
        at_ours = caller is not None and name_of(caller) in _IDLE_WAITS
        return BLOCKED if at_ours and not timed else WAITING


def _callbacks(loop: Any, stack: Stack) -> Iterator[contextvars.Context]:
    """The contexts of those that the loop is running or about to, and of uvloop's timers."""
    if hasattr(loop, "_ready"):
        running = stacks.find(stack, "asyncio.events:Handle._run")
        handles = [*([running.f_locals["self"]] if running else ()), *list(loop._ready)]  # noqa: SLF001
    else:
        # uvloop shows its handles only to the collector.
        lists = (list(held) for held in gc.get_referents(loop) if type(held) in (set, deque))
        handles = [it for held in lists for it in held if type(it).__name__.endswith("Handle")]
    return (held for held in gc.get_referents(*handles) if type(held) is contextvars.Context)
