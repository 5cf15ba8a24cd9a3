"""A run is not idle while work or a result is on its way between two of its tasks or threads.

A busy machine stretches those moments. Here they last until the watcher has had many looks.
"""

import asyncio
import concurrent.futures.thread
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
import trio._threads

from noetic_otel import parallel, sleep, step
from noetic_otel._core.interface import CURRENT
from noetic_otel._runtime.idleness import IdleSurvey
from tests.support.processes import wait_until
from tests.waits.conftest import DAY

pytestmark = pytest.mark.slow

LOOKS = 4


@pytest.fixture
def store(tmp_path):
    return str(tmp_path / "runs.db")


class Delay:
    """Holds up each hand-over of the work, from its start until its result has come."""

    def __init__(self, monkeypatch):
        self.is_on, self._looks, self._looked = False, 0, threading.Condition()
        is_idle = IdleSurvey.is_idle

        def counted(survey):
            found = is_idle(survey)
            self._looks += 1
            with self._looked:
                self._looked.notify_all()
            return found

        monkeypatch.setattr(IdleSurvey, "is_idle", counted)

    def __enter__(self):
        self.is_on = True

    def __exit__(self, *_):
        with self._looked:
            self.is_on = False
            self._looked.notify_all()

    def before(self, function):
        def delayed(*args, **options):
            if self.is_on:
                until = self._looks + LOOKS
                with self._looked:
                    self._looked.wait_for(lambda: self._looks >= until or not self.is_on, 2)
            return function(*args, **options)

        return delayed

    def aside(self, function):
        def start(*args, **options):
            threading.Thread(
                target=self.before(function), args=args, kwargs=options, name="noetic-test"
            ).start()

        return lambda *args, **options: (start if self.is_on else function)(*args, **options)


def trios_start(delay, monkeypatch):
    start = trio._threads.start_thread_soon
    monkeypatch.setattr(trio._threads, "start_thread_soon", delay.aside(start))


def trios_result(delay, monkeypatch):
    start = trio._threads.start_thread_soon

    def start_soon(work, deliver, *rest):
        start(work, delay.before(deliver), *rest)

    monkeypatch.setattr(trio._threads, "start_thread_soon", start_soon)


def loops_wake_up(delay, monkeypatch):
    call = asyncio.BaseEventLoop.call_soon_threadsafe

    def call_soon(loop, callback, *args, **options):
        is_result = getattr(callback, "__name__", "") in ("_report_result", "_set_state")
        return (delay.aside(call) if is_result else call)(loop, callback, *args, **options)

    monkeypatch.setattr(asyncio.BaseEventLoop, "call_soon_threadsafe", call_soon)


def pools_result(delay, monkeypatch):
    future = concurrent.futures.Future
    monkeypatch.setattr(future, "set_result", delay.before(future.set_result))


def pools_end(delay, monkeypatch):
    work = concurrent.futures.thread._worker

    @functools.wraps(work)
    def worker(*args):
        work(*args)
        delay.before(int)()

    monkeypatch.setattr(concurrent.futures.thread, "_worker", worker)


def loops_callback(delay, monkeypatch):
    run = asyncio.Handle._run

    def slow_run(handle):
        if getattr(handle._callback, "__name__", "") == "_done_callback":
            handle._callback = delay.before(handle._callback)
        run(handle)

    monkeypatch.setattr(asyncio.Handle, "_run", slow_run)


def in_a_pool():
    with ThreadPoolExecutor() as pool:
        pool.submit(int).result()


@pytest.mark.parametrize(
    ("backend", "work", "hold_up"),
    [
        ("trio", lambda: anyio.to_thread.run_sync(int), trios_start),
        ("trio", lambda: anyio.to_thread.run_sync(int), trios_result),
        ("asyncio", lambda: anyio.to_thread.run_sync(int), loops_wake_up),
        ("asyncio", lambda: asyncio.to_thread(int), loops_wake_up),
        ("asyncio", lambda: asyncio.to_thread(int), pools_result),
        ("asyncio", lambda: asyncio.to_thread(in_a_pool), pools_result),
        ("asyncio", lambda: asyncio.to_thread(in_a_pool), pools_end),
        ("asyncio", lambda: asyncio.gather(asyncio.sleep(0)), loops_callback),
    ],
)
def test_a_slow_hand_over_does_not_put_the_run_to_sleep(fleet, monkeypatch, backend, work, hold_up):
    hold_up(delay := Delay(monkeypatch), monkeypatch)

    @step
    async def timer(_=None) -> None:
        await sleep(DAY)

    @step
    async def worker(_=None) -> str:
        while not CURRENT.get().attempt.waits.open:
            await anyio.sleep(0.005)
        # So that a thread is there to be handed the work.
        await anyio.to_thread.run_sync(int)
        with delay:
            await work()
        return "worked"

    race = parallel("race", [timer, worker], mode="race")
    fleet.runtime.submit(race, run_id="r")
    with fleet.working(race, backend=backend):
        wait_until(lambda: fleet.run().status in ("waiting", "completed"))
    assert (fleet.run().status, fleet.run().attempt) == ("completed", 1)
