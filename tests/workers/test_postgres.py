"""What only a database across a network can do to a worker."""

import asyncio
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import anyio
import psycopg
import pytest
from psycopg_pool import ConnectionPool

from benchmarks.chaos import chaos
from noetic_otel import Runtime, Worker, parallel, step
from noetic_otel._steps.concurrency import on_event_loop
from tests.operate import jobs
from tests.support.processes import freeze, outcomes, wait_until

pytestmark = pytest.mark.postgres

JOBS = "tests.operate.jobs"


@pytest.fixture
def store(postgres_url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return postgres_url


def test_a_frozen_worker_wakes_to_a_lost_lease_and_does_nothing(processes, runtime, store):
    env = {"NOETIC_STORE": store, "NOETIC_LEASE_SECONDS": "1"}
    submitted = runtime.submit(jobs.waits_then_ships, run_id="job")
    frozen = processes.command("worker", JOBS, env=env)
    wait_until(lambda: "holding" in jobs.notes())
    freeze(frozen)
    processes.command("worker", JOBS, env=env | {"NOETIC_LEASE_SECONDS": "60"})
    wait_until(lambda: jobs.notes().count("holding") == 2)
    Path("go").touch()
    assert submitted.result_sync(60) == jobs.Order("tea", 1)
    before = list(runtime._store.spans("job")), runtime._store.snapshot("job")

    frozen.send_signal(signal.SIGCONT)
    wait_until(lambda: "lease_lost" in frozen.said())
    assert (list(runtime._store.spans("job")), runtime._store.snapshot("job")) == before
    assert jobs.notes().count("shipped") == 1
    assert outcomes(runtime._store, "job") == ["interrupted", "completed"]
    assert frozen.poll() is None


def test_a_worker_and_its_run_outlast_a_crash_of_the_database(processes, runtime, store, postgres):
    worker = processes.command("worker", JOBS, "--store", store)
    under_way = runtime.submit(jobs.async_root, True, run_id="job")
    wait_until(lambda: "holding" in jobs.notes())
    postgres.stop(crash=True)
    try:
        Path("go").touch()
        wait_until(lambda: "effect" in jobs.notes())
    finally:
        postgres.start()
    assert under_way.result_sync(60) == 7
    assert runtime.submit(jobs.tick, 3).result_sync(60) == 3
    assert outcomes(runtime._store, "job") == ["completed"]
    assert postgres.password not in worker.said()


def test_a_worker_that_starts_before_its_database_waits_for_it(processes, runtime, store, postgres):
    submitted = runtime.submit(jobs.tick, 3)
    postgres.stop()
    try:
        worker = processes.command("worker", JOBS, "--store", store, "--until-idle")
        wait_until(lambda: "Trying for" in worker.said())
    finally:
        postgres.start()
    assert (worker.wait(60), submitted.result_sync(0)) == (0, 3)


def test_a_run_whose_row_is_briefly_locked_is_not_taken_for_no_work(runtime, store, monkeypatch):
    submitted = runtime.submit(jobs.tick, 3)
    with psycopg.connect(store) as shipper:
        shipper.execute("SELECT 1 FROM noetic_runs FOR NO KEY UPDATE")
        clock = SimpleNamespace(**vars(time) | {"sleep": lambda _: shipper.rollback()})
        monkeypatch.setattr("noetic_otel._store.leases.time", clock)
        Worker(runtime, [jobs.tick]).run_sync(until_idle=True)
    assert submitted.result_sync(0) == 3


@step
async def double(number: int) -> int:
    return number * 2


@step(idempotent=False)
async def send(total: int) -> int:
    return total


doubles = parallel.map("doubles", double)


@step
async def report(numbers: list[int]) -> int:
    return await send(sum(await doubles(numbers)))


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_no_query_is_made_on_the_event_loop(runtime, backend, monkeypatch):
    on_loop, borrow = [], ConnectionPool.getconn

    def watched(*args):
        on_loop.append(on_event_loop())
        return borrow(*args)

    monkeypatch.setattr(ConnectionPool, "getconn", watched)
    assert anyio.run(lambda: runtime.run(report, [1, 2], run_id="job"), backend=backend) == 6
    assert anyio.run(runtime.resume, "job", backend=backend) == 6
    assert len(on_loop) > 20 and not any(on_loop)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_the_loop_turns_while_a_commit_waits_for_the_server(store, postgres, backend):
    """The lock that holds the commit up is let go by a task on the same loop."""

    async def main(runtime, rival):
        locked = anyio.Event()

        @step
        async def lock(number: int) -> int:
            if not locked.is_set():
                rival.execute("SELECT 1 FROM noetic_runs FOR UPDATE")
                locked.set()
            await anyio.sleep(0.05 * number)
            return number

        async def unlock():
            await locked.wait()
            while not postgres.has_a_lock_wait():
                await anyio.sleep(0.01)
            await anyio.sleep(0.3)
            rival.rollback()

        async with anyio.create_task_group() as group:
            group.start_soon(unlock)
            return await runtime.run(parallel.map("locks", lock), [0, 1, 2])

    with Runtime(store) as runtime, psycopg.connect(store) as rival:
        # Should the loop be blocked, the server ends the wait, and the rollback then raises.
        rival.execute("SET idle_in_transaction_session_timeout = '20s'")
        assert anyio.run(main, runtime, rival, backend=backend) == [0, 1, 2]


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_step_commits_while_the_program_holds_all_of_the_loops_threads(runtime, backend):
    done = threading.Event()

    @step
    async def main() -> int:
        if backend == "asyncio":
            asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        anyio.to_thread.current_default_thread_limiter().total_tokens = 1
        in_thread = asyncio.to_thread if backend == "asyncio" else anyio.to_thread.run_sync
        async with anyio.create_task_group() as group:
            group.start_soon(in_thread, lambda: waits.append(done.wait(20)))
            await anyio.wait_all_tasks_blocked()
            doubled = await double(2)
            done.set()
        return doubled

    waits = []
    assert (anyio.run(runtime.run, main, backend=backend), waits) == (4, [True])


def test_a_run_that_is_stuck_holds_up_no_other_loop(runtime, store, postgres):
    @step
    async def stuck() -> list[int]:
        rival.execute("SELECT 1 FROM noetic_runs FOR UPDATE")
        return await asyncio.gather(*map(double, range(40)))

    with ThreadPoolExecutor(2) as threads, psycopg.connect(store) as rival:
        waiting = threads.submit(runtime.run_sync, stuck)
        wait_until(postgres.has_a_lock_wait)
        assert threads.submit(runtime.run_sync, double, 1).result(30) == 2
    assert sum(waiting.result()) == 1560


def test_more_threads_than_connections_all_get_their_turn(store, monkeypatch):
    monkeypatch.setenv("NOETIC_POOL_SIZE", "1")
    begun, deadline = set(), time.monotonic() + 60

    @step
    def busy(number: int) -> int:
        begun.add(number)
        while len(begun) < 4 and time.monotonic() < deadline:
            jobs.tick(number)
        return len(begun)

    with Runtime(store) as runtime, ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda n: runtime.run_sync(busy, n), range(4))) == [4] * 4


def test_a_little_chaos(postgres, tmp_path):
    happened = chaos(postgres, tmp_path, runs=60, workers=2, seed=3)
    assert happened["charges"] == 60
    assert happened["attempts"]["interrupted"] > 0
