"""Concurrent tasks and threads that make equal calls each get their own values back."""

import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from noetic_otel import current_run, step
from tests.integrations.test_durable import twice
from tests.integrations.test_transport import client_for, create
from tests.support.providers import Answer
from tests.support.wires import WireServer


@pytest.fixture
def server():
    numbers = itertools.count()
    with WireServer(lambda body: Answer(str(next(numbers)))) as server:
        yield server


def order():
    """Backwards on a resume."""
    return [0, 1, 2] if current_run().attempt == 1 else [2, 1, 0]


def in_pool(work):
    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(work, range(3)))


def in_threads(work):
    results = {}
    threads = [
        threading.Thread(target=lambda n: results.update({n: work(n)}), args=[n]) for n in range(3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return [results[n] for n in range(3)]


async def to_threads(work):
    return await asyncio.gather(*(asyncio.to_thread(work, n) for n in range(3)))


@pytest.mark.parametrize("spread", [in_pool, in_threads, to_threads])
def test_threads_keep_their_replies(lab, server, spread):
    client = client_for(server)

    def attempt():
        turns, done = order(), [threading.Event() for _ in range(4)]
        done[0].set()

        def work(n):
            done[turns.index(n)].wait(30)
            replies = [create(client).choices[0].message.content for _ in range(2)]
            done[turns.index(n) + 1].set()
            return replies

        return spread(work)

    live, replayed = twice(lab, attempt)
    assert live == replayed == [["0", "1"], ["2", "3"], ["4", "5"]]
    assert len(server.requests) == 6


@pytest.mark.parametrize("idempotent", [True, False])
def test_tasks_keep_the_values_of_any_step(lab, idempotent):
    numbers = itertools.count()

    @step(idempotent=idempotent)
    async def draw() -> int:
        return next(numbers)

    async def attempt():
        turns, done = order(), [asyncio.Event() for _ in range(4)]
        done[0].set()

        async def work(n):
            await done[turns.index(n)].wait()
            done[turns.index(n) + 1].set()
            return await asyncio.wait_for(draw(), 60)

        return await asyncio.gather(*map(work, range(3)))

    assert twice(lab, attempt) == [[0, 1, 2]] * 2


@pytest.mark.parametrize("backend", ["asyncio", "uvloop", "trio"])
@pytest.mark.parametrize("way", ["task", "inner task", "thread"])
def test_tasks_keep_their_values_after_a_kill_on_any_loop(lab, backend, way):
    lab.backend = backend

    @step
    def draw() -> int:
        lab.note("drawn")
        return len(lab.notes)

    @step
    async def main():
        turns, done, drawn = order(), [anyio.Event() for _ in range(4)], [None] * 3
        done[0].set()

        async def ask(n):
            await done[turns.index(n)].wait()
            drawn[n] = await anyio.to_thread.run_sync(draw) if way == "thread" else draw()
            done[turns.index(n) + 1].set()

        async def delegate(n):
            async with anyio.create_task_group() as inner:
                inner.start_soon(ask, n)

        async with anyio.create_task_group() as group:
            for n in range(3):
                group.start_soon(delegate if way == "inner task" else ask, n)
        lab.die()
        return drawn

    lab.kill(main)
    assert (lab.run(main), len(lab.notes)) == ([1, 2, 3], 3)


def test_one_that_had_not_asked_leaves_anothers_reply_to_it(lab, monkeypatch):
    monkeypatch.setattr("noetic_otel._core.gate.BRIEF_SECONDS", 30)
    numbers = itertools.count()

    @step
    async def draw() -> int:
        return next(numbers)

    async def work(n):
        return await draw() if n or current_run().attempt > 1 else None

    async def attempt():
        return await asyncio.gather(work(0), work(1))

    assert twice(lab, attempt) == [[None, 0], [1, 0]]


def test_work_that_is_shared_out_in_another_way_still_replays(lab):
    @step
    def square(n: int) -> int:
        lab.note(n)
        return n * n

    def attempt():
        shares = [[1, 2], [3], [4]] if current_run().attempt == 1 else [[], [4, 3, 2, 1], []]
        return sum(in_pool(lambda n: sum(map(square, shares[n]))))

    assert (twice(lab, attempt), len(lab.notes)) == ([30, 30], 4)
