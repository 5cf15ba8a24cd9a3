"""Reading other threads' stacks must not crash the process, as a collection on Python 3.11 can."""

import subprocess
import sys

import pytest

PROGRAM = """
import gc, threading, time
from noetic_otel import Runtime, step
from noetic_otel._core.interface import CURRENT
from noetic_otel._runtime.activity import Survey
from noetic_otel._runtime.idleness import IdleSurvey

class Garbage:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        time.sleep(0.0005)

def narrow(depth):
    return narrow(depth - 1) if depth else time.sleep(0.0001)

def wide(depth, a=3, b=3, c=3, d=3, e=3, f=3, g=3):
    return wide(depth - 1) if depth else time.sleep(0.0001)

def come_and_go():
    while True:
        narrow(400), wide(1), wide(100), narrow(1)

@step
def main():
    attempt = CURRENT.get().attempt
    for _ in range(500):
        gc.collect(0), Garbage()
        {look}

threading.Thread(target=come_and_go, daemon=True).start()
with Runtime(":memory:") as runtime:
    gc.set_threshold(50, 11, 12)
    runtime.run_sync(main)
print(gc.get_threshold()[:2])
"""


@pytest.mark.slow
@pytest.mark.parametrize("look", ["Survey(attempt).activity()", "IdleSurvey(attempt).is_idle()"])
def test_a_finaliser_cannot_take_a_frame_from_under_its_reader(look):
    command = [sys.executable, "-c", PROGRAM.format(look=look)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "(50, 11)\n"), done.stderr
