import contextlib
import subprocess
import sys
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextlib.contextmanager
def killed_after(store, name, argument):
    """Run a job as the run ``r`` in a new process, and SIGKILL it when the block ends."""
    code = (
        "import sys; from noetic_otel import Runtime; from tests.spawn import jobs;"
        f" Runtime(sys.argv[1]).run_sync(jobs.{name}, sys.argv[2], run_id='r')"
    )
    with subprocess.Popen([sys.executable, "-c", code, store, argument], cwd=ROOT) as process:
        try:
            yield
        finally:
            process.kill()
