"""Steps for child processes to import."""

import asyncio
import os
import signal
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import anyio
from opentelemetry import trace

from noetic_otel import (
    Retry,
    channel,
    current_run,
    in_subprocess,
    loop,
    parallel,
    spawn,
    step,
    until,
)

work = channel("work")


@dataclass
class Report:
    pid: int
    total: int


class Refused(Exception):
    pass


def note(file, text):
    with open(file, "a") as lines:
        print(text, file=lines)


def noted(file):
    return Path(file).read_text().split() if os.path.exists(file) else []


@step
def pid(_=None):
    return os.getpid()


@step(subprocess=True)
def pid_apart(_=None):
    return os.getpid()


@step(subprocess=False)
def pid_at_home(_=None):
    return os.getpid()


@step
async def double(x):
    return 2 * x


pids = parallel("pids", [pid, pid])
thrice = loop("thrice", [double], until=until.max_steps(3))


@step(subprocess=True)
async def survey(_=None):
    found = [pid(), *await pids(), pid_at_home(), pid_apart(), in_subprocess(pid, False)()]
    return [os.getpid(), *found]


@step(subprocess=True)
async def busy(x):
    run = current_run()
    run.state["seen"] = [*run.state["seen"], sorted(run.state)]
    del run.state["stale"]
    run.record_usage("m", input_tokens=7)
    trace.get_current_span().set_attribute("app.items", 3)
    trace.get_current_span().add_event("app.began", {"n": 1})
    await work.send(await work.recv() + 1)
    doubled = [await double(x), await thrice(x)]
    return Report(os.getpid(), sum(doubled) + run.usage.input_tokens)


@step(subprocess=True)
async def local_steps(_=None):
    tries = []

    @step(ignore=["lock"], retry=Retry(2, initial_delay=0))
    def flaky(lock):
        tries.append(lock)
        if len(tries) == 1:
            raise Refused
        return lock

    @step(timeout=0.05)
    async def slow():
        await anyio.sleep_forever()

    lock, failures = threading.Lock(), []
    try:
        await slow()
    except Exception as error:
        failures.append(error.kind)
    with anyio.move_on_after(0.05):
        await work.recv()
    return flaky(lock) is lock, len(tries), failures


@step(subprocess=True)
def trouble(how):
    if how == "raise":
        raise Refused("no", 3)
    if how == "exit":
        os._exit(7)
    if how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "odd error":
        raise Refused(threading.Lock())
    return threading.Lock()


@step
def spin(file):
    current_run().record_usage("m", input_tokens=50)
    note(file, os.getpid())
    # This never lets go of the interpreter's lock.
    sum(range(10**13))


@step(idempotent=False)
async def charge(file, amount, seconds=0):
    note(file, f"began:{amount}")
    await anyio.sleep(seconds)
    note(file, f"charged:{amount}")
    return amount


@step(idempotent=False, needs_approval=True)
def refund(file):
    note(file, "refunded")
    return "refunded"


@step(subprocess=True)
async def order(file):
    paid = await asyncio.gather(charge(file, 1), charge(file, 2))
    try:
        return [*paid, refund(file)]
    except BaseException:
        return "swallowed"


@step
async def slow_charge(file):
    await charge(file, 5, 1.5)
    time.sleep(1000)


@step
async def spin_apart(file):
    await spawn("apart", spin, subprocess=True)(file)


@step
async def child(file):
    await charge(file, 1)
    current_run().record_usage("m", input_tokens=5)
    note(f"{file}.waits", "x")
    while not os.path.exists(f"{file}.go"):
        await anyio.sleep(0.01)
    return Report(0, current_run().state.get("base", 0))


background = spawn.detached("background", child, thread="errands")


@step
async def launch(file):
    current_run().state["base"] = 40
    return await background(file)


@step
async def parent(file):
    handle = await launch(file)
    return (await handle.wait()).total, current_run().usage.input_tokens
