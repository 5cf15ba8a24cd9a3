"""Writes this version's samples: ``python -m tests.compat.write_samples``.

Run it once for each release that changes a stored format. Samples are never written again.
Spans name their source files, so run it in a copy of the project at a path such as /srv/app.
"""

import contextlib
import multiprocessing
import sqlite3
import tempfile
from importlib.metadata import version
from pathlib import Path

import anyio

from noetic_otel import RunPaused, Runtime, Worker
from noetic_otel.agent.sessions import Session
from tests.compat import program, waiting
from tests.compat.model_calls import SAID
from tests.support.command import command
from tests.support.providers import Answer, ProviderServer


def die_midway(store):
    program.doomed = True
    with Runtime(store, capture_values=True) as runtime:
        program.inbox.handle(runtime, "killed").send("from outside")
        runtime.run_sync(program.job, "a", run_id="killed")


async def converse(store):
    with Runtime(store) as runtime:
        with contextlib.suppress(RunPaused):
            await runtime.run(program.refund, 7, run_id="paused")
        async with Session(runtime, program.greeter, "thread") as session:
            await session.ask("Hi.")
        return session.log().to_jsonl()


def leave_waiting(store):
    with ProviderServer(lambda body: Answer(SAID)) as server, Runtime(store) as runtime:
        waiting.reach["base_url"] = f"{server.url}/v1"
        run = runtime.submit(waiting.follow_up, run_id="waiting", labels={"customer": "acme"})
        runtime.submit(waiting.remind, "acme", run_id="scheduled", delay=waiting.CENTURY)
        runtime.submit(waiting.teller, "Any bolts?", run_id="streamed")
        Worker(runtime, [waiting.follow_up, waiting.teller]).run_sync(until_idle=True)
        assert run.status == "waiting"


def copy(store, sample):
    with contextlib.closing(sqlite3.connect(store)) as database:
        database.execute("VACUUM INTO ?", (str(sample),))


def main():
    samples = Path(__file__).parent / "samples" / version("noetic-otel")
    samples.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store.db")
        log = anyio.run(converse, store)
        (samples / "session.jsonl").write_bytes(log if isinstance(log, bytes) else log.encode())
        child = multiprocessing.Process(target=die_midway, args=(store,))
        child.start()
        child.join()
        # Copied before anything recovers it, so that the sample has open spans.
        copy(store, samples / "store.db")
        command("export", "killed", "-o", samples / "trace.jsonl", "--store", store)
        (samples / "ledger.json").write_text(
            command("ledger", "killed", "--stored", "--json", "--store", store).out
        )
        leave_waiting(Path(folder, "waiting.db"))
        copy(Path(folder, "waiting.db"), samples / "waiting.db")


if __name__ == "__main__":
    main()
