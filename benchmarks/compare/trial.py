"""What every contender shares: the unit of work, the clock and the check.

It runs in the peers' environment too, and before the import that one row times. So it uses only
the standard library, and little of that.
"""

import contextlib
import os
import resource
import signal
import sys
import time

WARM_UP = 20
"""The size of the untimed run that comes first, so that no lazy import or cache fill is timed."""


class Trial:
    def __init__(self, size, folder, sync="NORMAL", url=None, endpoint=None, runs=1, doomed=False):
        self.began = time.perf_counter(), time.process_time()
        self.size = size
        self.database = os.path.join(folder, "store.db")
        self.sync = sync
        """SQLite's ``synchronous`` setting."""
        self.url = url
        """A PostgreSQL database to use in place of SQLite."""
        self.endpoint = endpoint
        self.runs = runs
        """How many runs share the ``size`` steps."""
        self.doomed = doomed
        """This is the first half of a resume: it dies after its last step."""
        self.figures = {}
        self._executed = []

    def work(self, number):
        """The body of every step, path and tool."""
        self._executed.append(None)
        return number + 1

    @property
    def executions(self):
        return len(self._executed)

    def die_if_doomed(self, number):
        if self.doomed and number == self.size:
            os.kill(os.getpid(), signal.SIGKILL)

    @contextlib.contextmanager
    def timed(self, *, executions=None, from_start=False):
        """CPU time is that of all threads. The work must run exactly ``executions`` times."""
        self._executed.clear()
        wall, cpu = self.began if from_start else (time.perf_counter(), time.process_time())
        yield
        self.figures["wall"] = time.perf_counter() - wall
        self.figures["cpu"] = time.process_time() - cpu
        self.figures["peak_mib"] = peak_mib()
        check(self.executions, self.size if executions is None else executions)

    def in_threads(self, run):
        """Call ``run(steps)`` once for each of the runs, all at once, and check the results."""
        from concurrent.futures import ThreadPoolExecutor

        share = self.size // self.runs
        with ThreadPoolExecutor(self.runs) as pool:
            list(pool.map(run, [WARM_UP] * self.runs))
            with self.timed():
                check(list(pool.map(run, [share] * self.runs)), [share] * self.runs)


def check(found, expected):
    if found != expected:
        sys.exit(f"Wrong result: expected {expected!r:.200}, found {found!r:.200}.")


def peak_mib():
    # On Linux ru_maxrss survives exec, so it would count the process that started this one.
    with contextlib.suppress(OSError), open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
