import contextlib
import subprocess
import sys

import psutil

from tests.support.processes import ROOT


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
