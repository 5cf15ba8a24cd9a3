"""A job that kills its own process once, at the fourth of five steps, and is resumed."""

import os
import signal
import subprocess
import sys

from noetic_otel import Retention, Runtime, step


@step
def square(number: int) -> int:
    if number == 3 and os.environ.get("DIE"):
        os.kill(os.getpid(), signal.SIGKILL)
    return number * number


@step
def main(count: int) -> int:
    return sum(square(number) for number in range(count))


def run(location, run_id="job"):
    with Runtime(location, retention=Retention(max_entries=2)) as runtime:
        return runtime.run_sync(main, 5, run_id=run_id)


def run_until_killed(location):
    done = subprocess.run([sys.executable, __file__, location], env=os.environ | {"DIE": "1"})
    assert done.returncode == -signal.SIGKILL


if __name__ == "__main__":
    run(sys.argv[1])
