"""Runs steps on a store, kills them with a real SIGKILL, and reads back what happened."""

import contextlib
import gc
import itertools
import json
import math
import os
import signal
import sqlite3
import traceback
import warnings

import anyio
import pytest

from noetic_otel import RunPaused, Runtime, StoreError
from noetic_otel._cli.ledger import stored_ledger
from noetic_otel._conventions import attrs
from noetic_otel._runtime.driving.recovery import open_recovered
from noetic_otel._store.writer import SqlWriter
from noetic_otel.rebuild import audit_run, rebuild_ledger, rebuild_run

RUN = "r"

_doomed = False


def is_killed(work):
    """Do the work in a child process, where ``die`` is a SIGKILL, and say whether that came."""
    global _doomed
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Other tests leave idle threads.
        child = os.fork()
    if child == 0:
        status = 1
        try:
            # The parent's garbage has finalisers that take locks, which its threads may have held.
            gc.freeze()
            _doomed = True
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(120)
            work()
            status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL), "the child raised, or hung"
    return code != 0


def die(now=True):
    if now and _doomed:
        os.kill(os.getpid(), signal.SIGKILL)


class Lab:
    def __init__(self, folder, backend="asyncio"):
        self.store = str(folder / "store.db")
        self.backend = backend
        self._notes = folder / "notes"
        self._notes.touch()

    def runtime(self, **options):
        return Runtime(self.store, **{"max_crashes": math.inf, **options})

    def run(self, step, *args, run_id=RUN, budget=None, **options):
        with self.runtime(**options) as runtime:
            self.open_runtime = runtime
            on_uvloop = self.backend == "uvloop"
            return anyio.run(
                lambda: runtime.run(step, *args, run_id=run_id, budget=budget),
                backend="asyncio" if on_uvloop else self.backend,
                backend_options={"use_uvloop": True} if on_uvloop else None,
            )

    def pause(self, step, *args, **options):
        """Run until it pauses, and give the open requests."""
        with pytest.raises(RunPaused):
            self.run(step, *args, **options)
        return self.pending()

    def kill(self, step, *args, **options):
        """Run in a child process, which must reach ``die``."""
        assert self.kill_at(None, step, *args, **options), "the run ended before it was killed"

    def kill_at(self, moment, step, *args, survives=RunPaused, **options):
        """Moment 2n is just before commit n, and 2n + 1 just after. Say whether it came."""

        def doomed():
            commit, moments = SqlWriter.commit, itertools.count()

            def counted(writer, pending):
                die(next(moments) == moment)
                commit(writer, pending)
                die(next(moments) == moment)

            SqlWriter.commit = counted
            with contextlib.suppress(RunPaused, survives):
                self.run(step, *args, **options)

        return is_killed(doomed)

    @property
    def doomed(self):
        """True in the process that is going to be killed."""
        return _doomed

    die = staticmethod(die)

    def note(self, value):
        """Remember something across processes."""
        with self._notes.open("a") as file:
            file.write(json.dumps(value) + "\n")

    @property
    def notes(self):
        return [json.loads(line) for line in self._notes.read_text().splitlines()]

    def opened(self):
        return contextlib.closing(open_recovered(self.store))

    def spans(self, prefix="", *, attempt=None, run_id=RUN):
        """The run's spans in order of start, or those whose name begins with ``prefix``."""
        with self.opened() as store:
            spans = [span for span in store.spans(run_id) if span.name.startswith(prefix)]
        if attempt is not None:
            spans = [span for span in spans if span.attributes.get(attrs.ATTEMPT) == attempt]
        order = (attrs.ATTEMPT, attrs.SPAN_SEQ)
        return sorted(spans, key=lambda span: [span.attributes.get(key, 0) for key in order])

    def values(self, name, prefix="", **which):
        """One attribute, from each of those spans that has it."""
        return [s.attributes[name] for s in self.spans(prefix, **which) if name in s.attributes]

    def causes(self, prefix="", **which):
        return self.values(attrs.RERUN_CAUSE, prefix, **which)

    def events(self, name, **which):
        return [e.attributes for s in self.spans(**which) for e in s.events if e.name == name]

    def rebuilt(self, run_id=RUN):
        return rebuild_run(self.spans(run_id=run_id), run_id)

    def ledger(self, run_id=RUN):
        """The stored ledger, having checked that the trace rebuilds the same."""
        with self.opened() as store:
            stored = stored_ledger(store, run_id)
        assert rebuild_ledger(self.rebuilt(run_id)) == stored
        return stored

    def audit(self, run_id=RUN):
        self.ledger(run_id)
        return audit_run(self.rebuilt(run_id))

    def findings(self):
        audit = self.audit()
        assert audit.verdict != "incomplete", audit.gaps
        return [(finding.kind, finding.cause) for finding in audit.findings]

    def pending(self):
        with self.opened() as store:
            return store.pending()

    def answer(self, method, request, **how):
        with self.runtime() as runtime:
            getattr(runtime, method)(request.id, **how)

    def sql(self, statement, *parameters):
        with contextlib.closing(sqlite3.connect(self.store)) as database, database:
            return database.execute(statement, parameters).fetchall()


@contextlib.contextmanager
def failing_commits(when):
    """Make the store refuse each commit for which ``when(commit)`` is true."""
    commit = SqlWriter.commit

    def refusing(writer, pending):
        if when(pending):
            raise StoreError("STORE_FULL", "The disk is full.", "Free some space.")
        commit(writer, pending)

    SqlWriter.commit = refusing
    try:
        yield
    finally:
        SqlWriter.commit = commit


async def gather(*calls):
    """Like ``asyncio.gather`` on either back end, with the tasks begun in the order given."""
    results = [None] * len(calls)

    async def one(index, call, task_status):
        task_status.started()
        results[index] = await call()

    async with anyio.create_task_group() as group:
        for index, call in enumerate(calls):
            await group.start(one, index, call)
    return results
