"""The threads in which async steps wait for a remote store."""

import asyncio
import contextvars
import gc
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
