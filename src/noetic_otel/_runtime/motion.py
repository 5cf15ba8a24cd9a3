"""Which of a resumed attempt's threads have yet to come to rest, for ``_core/turns.py``.

It is asked at every turn, so unlike a ``Survey`` it looks at no task, and sees a wake-up at once.
"""

from __future__ import annotations

import itertools
import sys
import threading
from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from operator import attrgetter
from types import FrameType

from noetic_otel._core import threads
from noetic_otel._core.attempt import Attempt
from noetic_otel._runtime import stacks
from noetic_otel._runtime.stacks import name_of
from noetic_otel._telemetry.user_code import is_users

_MOST_QUEUED = 100
_AT_REST = (
    "threading:Thread.join", "threading:Thread._wait_for", "noetic_otel._core.waits:_Event.wait",
    "concurrent.futures.thread:_worker", "multiprocessing.pool:worker",
    "trio._core._thread_cache:WorkerThread._work",
)  # fmt: skip
_ON_THE_WAY = (
    "noetic_otel.",
    "threading:",
    "queue:",
    "contextlib:",
    "asyncio.",
    "selectors:",
    *threads.POOLS,
)
_LOOP_WAITS = ("selectors:", "asyncio.windows_events:", "asyncio.runners:Runner.run", "trio._core.")


def moving(attempt: Attempt, at_rest: Collection[int], also: int | None) -> dict[Hashable, bool]:
    """``also`` may have ended its job, and not yet told whoever waits for that."""
    starting, ours = _handed_out(attempt, at_rest, also)
    found = dict.fromkeys(starting, True)
    if judged := ours.difference(at_rest, [None]):
        with stacks.reading():
            tops = sys._current_frames()
            seen = {each: tops[each] for each in judged - _at_new_work(attempt) if each in tops}
            resting = {each for each, top in seen.items() if _rests(top, tops)}
            # One may have gone on meanwhile, or have handed out more work before it came to rest.
            later = sys._current_frames()
        starting, ours_now = _handed_out(attempt, at_rest, also)
        found |= dict.fromkeys([*starting, *(ours_now - ours)], True)
        for each, top in seen.items():
            if each not in resting or later.get(each) is not top:
                found[each] = each in resting or name_of(top).startswith(_ON_THE_WAY)
    return found


def _handed_out(
    attempt: Attempt, at_rest: Collection[int], also: int | None
) -> tuple[list[Hashable], set[int | None]]:
    """The work that a thread is about to begin, and the threads that have some and may move.

    Hundreds of threads may be in line, so no loop in Python goes over those.
    """
    starting: list[Hashable] = ["starting"] if threads.starting(attempt) else []
    queued = {job.pool for job in itertools.islice(threads.queued(attempt), _MOST_QUEUED)}
    root = attempt.top.task if isinstance(attempt.top.task, threading.Thread) else attempt.thread
    running, ours = threads.running.copy(), {also}
    for ident in running.keys() - at_rest:
        if _is_for(attempt, running[ident]):
            ours.add(ident)
        else:
            ours.discard(ident)
    busy = Counter(map(attrgetter("pool"), running.values()))
    starting += (pool for pool in queued if busy[pool] < pool._max_workers)  # noqa: SLF001
    for job, count in Counter(filter(attrgetter("is_spreading"), running.values())).items():
        if job.is_spreading and _is_for(attempt, job) and job.is_spreading(count):
            starting.append(job)
    return starting, {*ours, getattr(root, "ident", None)}


def _is_for(attempt: Attempt, work: threads.Job | threads.Loan) -> bool:
    job = work.job if isinstance(work, threads.Loan) else work
    return job is not None and getattr(job.frame, "attempt", None) is attempt


def _at_new_work(attempt: Attempt) -> set[int | None]:
    """The threads whose step has nothing under it to replay. Only a root forgets its children."""
    innermost = {frame.task: frame for frame in list(attempt.open)}
    return {
        task.ident
        for task, frame in innermost.items()
        if isinstance(task, threading.Thread) and frame.keeps_children and not frame.node.children
    }


def _rests(top: FrameType, tops: Mapping[int, FrameType]) -> bool:
    name = name_of(top)
    if name == "threading:Condition.wait":
        return not stacks.is_woken(top)
    if name.startswith("threading:Thread.") and name.startswith(_AT_REST):
        return top.f_locals["self"].ident in tops
    if name.startswith(_AT_REST):
        return True
    if name.startswith(_LOOP_WAITS) and (loop := stacks.loop_in(stacks.of_thread(top))):
        if hasattr(loop, "runq"):
            return name.endswith(".get_events") and not (loop.runq or loop.entry_queue.queue)
        # uvloop waits in no frame of its own, and hides what is ready.
        ready = getattr(loop, "_ready", None)
        return ready is None or (name.endswith((".select", "._poll")) and not ready)
    # Our own locks are soon free, and may be held by another run.
    call = stacks.builtin_call(top.f_code, top.f_lasti)[-1:] if is_users(top) else ()
    return call in (("with",), ("acquire",), ("get",))
