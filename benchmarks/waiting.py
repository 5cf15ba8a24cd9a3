"""What runs that only wait cost a worker: python -m benchmarks.waiting [PAUSED [LIVE]]"""

import logging
import sys
import tempfile
import threading
import time
from pathlib import Path

import anyio

from noetic_otel import Runtime, Worker, step
from tests.support.crowd import multiply
from tests.support.postgres import Postgres
from tests.support.processes import wait_until

SHORT_RUNS, IDLE_SECONDS = 500, 5


@step(needs_approval=True, approval_expiry=86_400)
def pay() -> None: ...


@step
async def short(number: int) -> int:
    return number


def seconds_for_a_run(location: str, paused: int) -> float:
    with Runtime(location) as runtime:
        runtime.submit(pay, run_id="paused")
        Worker(runtime, [pay]).run_sync(until_idle=True)
        if paused > 1:
            multiply(runtime._store, "paused", paused - 1)
        runs = [runtime.submit(short, number) for number in range(SHORT_RUNS)]
        runtime._store.database.compact()
        began = time.perf_counter()
        Worker(runtime, [pay, short]).run_sync(until_idle=True)
        seconds = time.perf_counter() - began
        assert [run.result_sync(0) for run in runs] == list(range(SHORT_RUNS))
    return seconds / SHORT_RUNS


def share_of_a_core(location: str, live: int) -> float:
    begun = []

    @step
    async def sleeps(number: int) -> None:
        begun.append(number)
        await anyio.sleep_forever()

    with Runtime(location) as runtime:
        for number in range(live):
            runtime.submit(sleeps, number)
        worker = Worker(runtime, [sleeps], concurrency=live + 1, drain=0)
        thread = threading.Thread(target=worker.run_sync)
        thread.start()
        try:
            wait_until(lambda: len(begun) == live)
            began = time.process_time()
            time.sleep(IDLE_SECONDS)
            return (time.process_time() - began) / IDLE_SECONDS
        finally:
            worker.stop()
            thread.join()


def main(paused: int = 100_000, live: int = 1000) -> None:
    # The worker would report each of the runs that its stop interrupts.
    logging.getLogger("noetic_otel.worker").setLevel(logging.ERROR)
    with Postgres() as postgres, tempfile.TemporaryDirectory() as folder:
        new_stores = {
            "SQLite": lambda: str(Path(tempfile.mkdtemp(dir=folder), "store.db")),
            "PostgreSQL": postgres.new_store_url,
        }
        for name, new_store in new_stores.items():
            for count in (1, paused):
                seconds = seconds_for_a_run(new_store(), count)
                print(f"{name}, a one-step run behind {count:,} paused: {seconds * 1e3:.1f} ms")
            share = share_of_a_core(new_store(), live)
            print(f"{name}, a worker with {live:,} live runs that sleep: {share:.1%} of a core")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
