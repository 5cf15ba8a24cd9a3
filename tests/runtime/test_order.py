"""Concurrent calls end on a resume in the order in which they ended before."""

import asyncio
import concurrent.futures as futures
import queue
import threading
import time
from multiprocessing.pool import ThreadPool

import anyio
import pytest

from noetic_otel import RunPaused, Runtime, current_run, sleep_sync, step
from noetic_otel._core import starting, turns
from tests.support.processes import wait_until

CALLED, ENDED = (3, 1, 4, 2), [1, 2, 3, 4]
seen = []
"""What the present attempt's code between the steps has found so far."""
begun = set()


@pytest.fixture
def runtime():
    with Runtime(":memory:") as runtime:
        yield runtime


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    begun.clear()
    monkeypatch.setattr(turns, "_SLACK_SECONDS", 30)


def may_end(number):
    begun.add(number)
    return len(begun) == len(CALLED) and len(seen) >= number - 1


@step
def work(number):
    wait_until(lambda: may_end(number))
    return number


@step
async def async_work(number):
    while not may_end(number):
        await anyio.sleep(0.001)
    return number


@step
def fail(number):
    raise ValueError(work.__wrapped__(number))


@step(needs_approval=True)
def report(order):
    return order


def as_completed(call=work):
    with futures.ThreadPoolExecutor(4) as pool:
        for each in futures.as_completed([pool.submit(call, number) for number in CALLED]):
            seen.append(each.exception().args[0] if each.exception() else each.result())


def first_completed():
    with futures.ThreadPoolExecutor(4) as pool:
        left = [pool.submit(work, number) for number in CALLED]
        while left:
            (done,), left = futures.wait(left, return_when=futures.FIRST_COMPLETED)
            seen.append(done.result())


def multiprocessings_pool():
    with ThreadPool(4) as pool:
        for number in pool.imap_unordered(work, CALLED):
            seen.append(number)


def appending():
    threads = [threading.Thread(target=lambda n=n: seen.append(work(n))) for n in CALLED]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def beside_the_caller():
    results = queue.Queue()
    with futures.ThreadPoolExecutor(3) as pool:
        pool.submit(lambda: [seen.append(results.get()) for _ in CALLED])
        for number in CALLED[1:]:
            threading.Thread(target=lambda n=number: results.put(work(n))).start()
        results.put(work(CALLED[0]))


def loops_of_their_own():
    as_completed(lambda number: asyncio.run(async_work(number)))


def failing():
    as_completed(lambda number: fail(number) if number % 2 else work(number))
    sleep_sync(0)


async def tasks():
    async def call(number):
        seen.append(await async_work(number))

    async with anyio.create_task_group() as group:
        for number in CALLED:
            group.start_soon(call, number)


async def tasks_and_threads():
    async def call(number):
        in_task = number in (2, 3)
        seen.append(
            await (async_work(number) if in_task else anyio.to_thread.run_sync(work, number))
        )

    async with anyio.create_task_group() as group:
        for number in CALLED:
            group.start_soon(call, number)


async def asyncios_threads():
    for each in asyncio.as_completed([asyncio.to_thread(work, number) for number in CALLED]):
        seen.append(await each)


async def a_pool_that_holds_the_loop():
    as_completed()


def pause_and_resume(runtime, race, backend="asyncio", between=lambda: None):
    def ending():
        return report(list(seen))

    @step
    def root():
        race()
        return ending()

    @step
    async def async_root():
        await race()
        return ending()

    def attempt():
        seen.clear()
        chosen = async_root if asyncio.iscoroutinefunction(race) else root
        return anyio.run(lambda: runtime.run(chosen, run_id="r"), backend=backend)

    with pytest.raises(RunPaused) as pause:
        attempt()
    assert seen == ENDED
    runtime.approve(pause.value.request_ids[0])
    between()
    assert attempt() == ENDED


@pytest.mark.parametrize(
    "race",
    [
        as_completed,
        first_completed,
        multiprocessings_pool,
        appending,
        beside_the_caller,
        loops_of_their_own,
        failing,
        tasks,
        tasks_and_threads,
        asyncios_threads,
        a_pool_that_holds_the_loop,
    ],
)
def test_a_resume_keeps_the_order(runtime, race):
    pause_and_resume(runtime, race)


@pytest.mark.parametrize("race", [tasks, tasks_and_threads])
def test_so_it_does_on_trio(runtime, race):
    pause_and_resume(runtime, race, "trio")


@pytest.mark.parametrize("race", [tasks, appending])
def test_a_slow_store_does_not_change_the_order(runtime, race, monkeypatch):
    row_for = starting._row_for

    def slowly(parent, call, fingerprint):
        if call.arguments.named.get("number") == 1:
            time.sleep(0.7)
        return row_for(parent, call, fingerprint)

    def slow_down():
        monkeypatch.setattr(starting, "_row_for", slowly)
        monkeypatch.setattr(runtime._store, "remote", True)
        monkeypatch.setattr(turns, "_PATIENCE_SECONDS", 0.3)

    pause_and_resume(runtime, race, between=slow_down)


def test_a_step_that_had_not_ended_does_not_overtake_one_that_had(runtime):
    @step
    def slow_at_first():
        if current_run().attempt == 1:
            wait_until(lambda: seen)
            raise KeyboardInterrupt
        return "slow"

    @step
    def quick():
        return "quick"

    @step
    def root():
        seen.clear()
        with futures.ThreadPoolExecutor(2) as pool:
            for each in futures.as_completed([pool.submit(slow_at_first), pool.submit(quick)]):
                seen.append(each.result())
        return seen

    with pytest.raises(KeyboardInterrupt):
        runtime.run_sync(root, run_id="r")
    assert runtime.run_sync(root, run_id="r") == ["quick", "slow"]


def test_futures_that_ended_before_they_were_asked_come_in_one_order(runtime):
    @step
    def root():
        with futures.ThreadPoolExecutor(1) as pool:
            made = [pool.submit(int, number) for number in range(20)]
        groups = futures.as_completed(made), futures.wait(made).done
        return [[each.result() for each in group] for group in groups]

    first, second = runtime.run_sync(root), runtime.run_sync(root)
    assert first == second and first[0] == list(range(20))


def test_a_thread_that_never_rests_holds_up_no_resume(runtime, monkeypatch):
    def race():
        over = threading.Event()
        threading.Thread(target=wait_until, args=(over.is_set,)).start()
        as_completed()
        over.set()

    monkeypatch.setattr(turns, "_PATIENCE_SECONDS", 0.3)
    pause_and_resume(runtime, race)


def test_work_that_is_shared_out_anew_keeps_its_order(runtime, monkeypatch):
    async def consume(number):
        seen.append(await async_work(number))

    async def stand_in(number):
        await consume(number)

    async def consumers():
        first = consume if current_run().attempt == 1 else stand_in
        await asyncio.gather(*((first if n == 1 else consume)(n) for n in CALLED))

    monkeypatch.setattr(turns, "_PATIENCE_SECONDS", 30)
    pause_and_resume(runtime, consumers)


def test_a_call_at_the_gate_holds_up_no_thread_that_holds_its_loop(runtime, monkeypatch):
    @step
    async def first():
        return None

    async def race():
        async def early():
            await first()

        async def anew():
            await first()

        async def blocking():
            await asyncio.sleep(0.05)
            as_completed()

        await asyncio.gather(early() if current_run().attempt == 1 else anew(), blocking())

    monkeypatch.setattr(turns, "_PATIENCE_SECONDS", 0.3)
    pause_and_resume(runtime, race)
