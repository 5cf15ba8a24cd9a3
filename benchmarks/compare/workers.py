"""A trial in several processes, each of which queues some runs and works on anyone's."""

import multiprocessing
import os
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

from benchmarks.compare.trial import WARM_UP, check, peak_mib

WORKERS, AT_ONCE = 4, 8
POLL_SECONDS = 0.05
"""How often an idle worker looks at the queue. DBOS's default of 1 s would leave it idle."""
_PATIENCE_SECONDS = 300

_fork = multiprocessing.get_context("fork")


class _Batch:
    """Runs that are queued together. It ends as the last of their functions returns."""

    def __init__(self, runs):
        self.runs = runs
        self.left = _fork.Value("i", runs)
        self.ended = _fork.Event()


def among_workers(trial, start_worker):
    """``start_worker(number, returning)`` gives ``submit(steps)``, which gives a result's getter.

    Each run calls ``returning()`` as its function ends, so that no poll for results is timed.
    """
    batches = warm_up, timed = _Batch(WORKERS * AT_ONCE), _Batch(trial.runs)
    together, reports = _fork.Barrier(WORKERS, timeout=_PATIENCE_SECONDS), _fork.SimpleQueue()

    def returning():
        batch = next(batch for batch in batches if not batch.ended.is_set())
        with batch.left.get_lock():
            batch.left.value -= 1
            if batch.left.value == 0:
                batch.ended.set()

    def work_through(batch, submit, steps):
        together.wait()
        executed, began, cpu = trial.executions, time.monotonic(), time.process_time()
        results = [submit(steps) for _ in range(batch.runs // WORKERS)]
        check(batch.ended.wait(_PATIENCE_SECONDS), True)
        report = began, time.monotonic(), time.process_time() - cpu, trial.executions - executed
        with ThreadPoolExecutor(AT_ONCE) as pool:
            check(list(pool.map(lambda result: result(), results)), [steps] * len(results))
        return *report, peak_mib()

    def worker(number):
        try:
            submit = start_worker(number, returning)
            work_through(warm_up, submit, WARM_UP)
            reports.put(work_through(timed, submit, trial.size // trial.runs))
            # Another worker's run may still be ending here.
            together.wait()
        except BaseException:
            traceback.print_exc()
            together.abort()
            os._exit(1)
        os._exit(0)

    processes = [_fork.Process(target=worker, args=(number,)) for number in range(WORKERS)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        sys.exit("A worker failed.")
    began, ended, cpu, executed, peak = zip(*(reports.get() for _ in processes), strict=True)
    check(sum(executed), trial.size)
    trial.figures.update(wall=max(ended) - min(began), cpu=sum(cpu), peak_mib=max(peak))
