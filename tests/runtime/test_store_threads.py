"""The threads in which async steps wait for a remote store."""

import asyncio
import contextvars
import gc
import subprocess
import sys
import threading
import weakref

import pytest

from noetic_otel.runtime.concurrency import Shield
from noetic_otel.runtime.store_threads import THREADS
from tests.support.processes import wait_until


async def in_thread(work, *arguments):
    return await Shield().in_thread(work, *arguments)


def test_a_job_has_its_callers_context_and_gives_back_any_error():
    name = contextvars.ContextVar("name")

    def leave():
        raise SystemExit(name.get())

    async def main():
        name.set("caller")
        with pytest.raises(SystemExit, match="caller"):
            await in_thread(leave)
        return await in_thread(name.get)

    assert asyncio.run(main()) == "caller"


def test_threads_are_started_only_as_jobs_overlap():
    meeting = threading.Barrier(THREADS, timeout=30)

    def meet():
        meeting.wait()
        return threading.current_thread()

    async def main():
        in_turn = {await in_thread(threading.current_thread) for _ in range(20)}
        at_once = await asyncio.gather(*(in_thread(meet) for _ in range(THREADS * 20)))
        return len(in_turn), len(set(at_once))

    assert asyncio.run(main()) == (1, THREADS)


@pytest.mark.parametrize("loop_is_kept", [True, False])
def test_a_closed_loops_threads_end(loop_is_kept):
    async def main():
        return await in_thread(threading.current_thread), weakref.ref(asyncio.get_running_loop())

    with asyncio.Runner() as runner:
        thread, loop = runner.run(main())
        kept = loop() if loop_is_kept else None
    if kept:
        asyncio.run(main())
    wait_until(lambda: (gc.collect(), not thread.is_alive())[1])
    assert loop() is kept


def test_a_cancellation_waits_for_the_job():
    began, go_on, order = threading.Event(), threading.Event(), []

    def work():
        began.set()
        go_on.wait(30)
        return "stored"

    async def commit():
        shield = Shield()
        order.append(await shield.in_thread(work))
        shield.release()

    async def main():
        task = asyncio.create_task(commit())
        await asyncio.to_thread(began.wait)
        task.cancel()
        await asyncio.sleep(0)
        order.append("cancelled")
        go_on.set()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    assert order == ["cancelled", "stored"]


def test_a_lost_call_to_the_loop_strands_no_later_job(monkeypatch):
    async def main():
        swallowed = threading.Event()
        with monkeypatch.context() as patch:
            patch.setattr(
                asyncio.get_running_loop(), "call_soon_threadsafe", lambda _: swallowed.set()
            )
            first = asyncio.create_task(in_thread(int))
            await asyncio.sleep(0)
            swallowed.wait(30)
        second = asyncio.create_task(in_thread(int, "2"))
        await asyncio.wait([second], timeout=30)
        return first.result(), second.result()

    assert asyncio.run(main()) == (0, 2)


LEAVING = """
import asyncio, atexit, threading, time
from noetic_otel.runtime.concurrency import Shield

began = threading.Event()

def commit():
    began.set()
    time.sleep(0.3)
    print("stored")

threading.Thread(target=asyncio.run, args=(Shield().in_thread(commit),), daemon=True).start()
began.wait()
atexit.register(print, "closed")
"""


def test_a_job_under_way_ends_before_the_stores_close_at_exit():
    done = subprocess.run(
        [sys.executable, "-c", LEAVING], capture_output=True, text=True, timeout=60
    )
    assert (done.stdout.split(), done.stderr) == (["stored", "closed"], "")
