"""Whether a schedule stays flat over many ticks, and resumes without doing old ones again.

    python benchmarks/schedule.py [TICKS]

A child process ticks until it is killed with SIGKILL, and this one resumes it for ten more. It
exits with 1 if CPU per tick or memory grows by more than 30%, or if an old tick runs again.
"""

import itertools
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import psutil

from noetic_otel import Runtime, current_run, schedule, step
from noetic_otel.store import open_store

SAMPLES = 10


class Enough(Exception):
    pass


def job(on_tick):
    @step
    async def tick(_):
        state = current_run().state
        state["ticks"] = count = state.get("ticks", 0) + 1
        on_tick(count)

    return schedule("ticking", tick, interval=0, on_error="fail")


def tick_until_killed(store, ticks, samples):
    def on_tick(count):
        if count % (ticks // SAMPLES) == 0:
            samples.send((count, time.process_time(), psutil.Process().memory_info().rss))
        if count > ticks:
            os.kill(os.getpid(), signal.SIGKILL)

    with Runtime(store) as runtime:
        runtime.run_sync(job(on_tick), run_id="schedule")


def resume(store, ticks):
    seen = []

    def on_tick(count):
        seen.append(count)
        if count == ticks + 10:
            raise Enough

    began = time.perf_counter()
    try:
        with Runtime(store) as runtime:
            runtime.run_sync(job(on_tick), run_id="schedule")
    except Enough:
        pass
    return seen, time.perf_counter() - began


def main(ticks=100_000):
    with tempfile.TemporaryDirectory() as folder:
        store = str(Path(folder, "store.db"))
        ours, theirs = multiprocessing.Pipe()
        child = multiprocessing.Process(target=tick_until_killed, args=(store, ticks, theirs))
        child.start()
        samples = [ours.recv() for _ in range(SAMPLES)]
        child.join()
        seen, seconds = resume(store, ticks)
        with closing(open_store(store)) as opened:
            ledger = opened.snapshot("schedule")

    print(f"{'ticks':>8} {'CPU µs per tick':>16} {'memory MiB':>11}")
    costs = []
    for (before, then, _), (count, now, memory) in itertools.pairwise(samples):
        costs.append((now - then) / (count - before) * 1e6)
        print(f"{count:8,} {costs[-1]:16.0f} {memory / 2**20:11.1f}")
    print(f"The ledger holds {len(ledger.entries):,} entries and {len(ledger.starts)} start rows.")
    print(f"The resume ran ticks {seen[0]:,} to {seen[-1]:,}, and took {seconds:.2f} s in all.")
    flat = min(costs[-3:]) < 1.3 * min(costs[:3]) and samples[-1][2] < 1.3 * samples[1][2]
    return 0 if flat and seen[0] == ticks + 1 else 1


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
