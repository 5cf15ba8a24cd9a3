"""An application that runs one job, in each of the ways that a signal may find it."""

import asyncio
import contextlib
import json
import signal
import sys
import threading
import time

from noetic_otel import RunFailure, Runtime
from tests.operate import jobs

way, root, argument, options = (
    sys.argv[1],
    getattr(jobs, sys.argv[2]),
    *map(json.loads, sys.argv[3:]),
)
closes = options.pop("closes", True)


async def main(runtime):
    await runtime.run(root, argument, run_id="job")


async def two_runs(runtime):
    await asyncio.gather(main(runtime), runtime.run(root, False, run_id="other"))


def in_thread(runtime):
    with contextlib.suppress(RunFailure):
        runtime.run_sync(root, argument, run_id="job")


if way == "own_handler":
    signal.signal(signal.SIGTERM, lambda *_: (jobs.note("handled"), runtime.interrupt()))
runtime = Runtime("runs.db", **options)
try:
    with runtime if closes else contextlib.nullcontext():
        if way == "asyncio":
            asyncio.run(main(runtime))
        elif way == "two_runs":
            asyncio.run(two_runs(runtime))
        elif way == "trio":
            import trio

            trio.run(main, runtime)
        elif way == "thread":
            threading.Thread(target=in_thread, args=(runtime,)).start()
            time.sleep(600)
        elif way == "idle":
            runtime.run_sync(jobs.first, run_id="job")
            jobs.hold()
        elif way == "survives":
            with contextlib.suppress(KeyboardInterrupt):
                runtime.run_sync(root, argument, run_id="job")
            open("go", "w").close()
            jobs.note(runtime.run_sync(root, argument, run_id="job"))
        else:
            runtime.run_sync(root, argument, run_id="job")
except RunFailure as failure:
    jobs.note(failure.kind)
finally:
    jobs.note("finally")
