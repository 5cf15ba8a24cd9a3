"""Has ``wait`` and ``as_completed`` give their futures in an order that a resume repeats.

``turns`` has the calls end in the same order. But these functions go through sets, whose order is
that of addresses, and a resume may find fewer futures done at once than there were before. So the
done ones are given in the order of their ends, which is the same however they are batched.
"""

from __future__ import annotations

import asyncio
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from noetic_otel._core import threads
from noetic_otel._core.interface import CURRENT
from noetic_otel._core.threads import wrap

_pools_futures = sys.modules["concurrent.futures._base"]


class OrderedSet(set[Any]):
    """Iterates and pops from the least key on."""

    def __init__(self, items: Iterable[Any] = (), key: Callable[[Any], float] = id) -> None:
        super().__init__(items)
        self._key = key
        self._to_pop: list[Any] = []

    def __iter__(self) -> Iterator[Any]:
        return iter(sorted(super().__iter__(), key=self._key))

    def pop(self) -> Any:
        while self:
            self._to_pop = self._to_pop or list(self)[::-1]
            if (first := self._to_pop.pop()) in self:
                self.remove(first)
                return first
        return super().pop()


def _end_of(future: object) -> float:
    timed = threads.job_of(future) or threads.times_of(future)
    return timed.ended if timed else math.inf


def _start_of(future: object) -> float:
    times = threads.times_of(future)
    return times.began if times else math.inf


@wrap(_pools_futures, "_yield_finished_futures")
def _in_order(yield_from_last: Any, finished: list[Any], *args: Any, **kwargs: Any) -> Any:
    """``as_completed`` ignores the order of those that ended before it was called."""
    if all(type(future) is threads.Future for future in finished):
        finished.sort(key=lambda future: -_end_of(future))
    return yield_from_last(finished, *args, **kwargs)


@wrap(_pools_futures.DoneAndNotDoneFutures, "__new__")
def _outcome_of_wait(new: Any, cls: type, done: Any, not_done: Any) -> Any:
    """This and not ``wait`` itself, which a program may have imported by its name before us."""
    if CURRENT.peek() is not None:
        done = OrderedSet(done, _end_of)
    return new(cls, done, not_done)


@wrap(asyncio.tasks, "_wait")
def _wait(wait: Any, futures: Any, *args: Any, **kwargs: Any) -> Any:
    waiting = wait(futures, *args, **kwargs)
    return waiting if len(futures) < 2 or CURRENT.peek() is None else _ordered(waiting, futures)


async def _ordered(waiting: Any, futures: Iterable[Any]) -> tuple[set[Any], set[Any]]:
    for future in futures:
        threads.time_future(future)
    await waiting
    # An end is noted by a callback, a round of the loop later.
    timed = [future for future in futures if threads.times_of(future)]
    while any(future.done() and _end_of(future) == math.inf for future in timed):
        await asyncio.sleep(0)
    done = {future for future in futures if future.done()}
    return OrderedSet(done, _end_of), OrderedSet(set(futures) - done, _start_of)


@wrap(asyncio, "as_completed")
def _as_completed(as_completed: Any, fs: Any, *args: Any, **kwargs: Any) -> Any:
    """It would start bare coroutines in any order, and so give them each other's strands."""
    in_run = CURRENT.peek() is not None and asyncio._get_running_loop() is not None
    if in_run and not (asyncio.isfuture(fs) or asyncio.iscoroutine(fs)):
        fs = [asyncio.ensure_future(each) for each in dict.fromkeys(fs)]
    return as_completed(fs, *args, **kwargs)
