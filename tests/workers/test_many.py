"""Several processes on one store."""

import signal
from pathlib import Path

from noetic_otel.rebuild import audit_run
from tests.operate import jobs
from tests.support.command import command
from tests.support.processes import outcomes, wait_until, whole_run

JOBS = "tests.operate.jobs"
TWENTY_FIVE = """
import sys
from noetic_otel import Runtime
from tests.operate import jobs

with Runtime(sys.argv[1]) as runtime:
    for number in range(25):
        assert runtime.run_sync(jobs.busy, 3, run_id=f"{sys.argv[2]}-{number}") == 3
"""


def holding(processes, store):
    process = processes.command(
        "run", f"{JOBS}:sync_root", "false", "--run-id", "job", "--store", store
    )
    wait_until(lambda: "holding" in jobs.notes())
    return process


def test_of_two_that_resume_a_run_one_is_told_who_has_it(processes, runtime, store):
    first = holding(processes, store)
    first.kill(), first.wait()
    pair = [processes.command("resume", "job", "--store", store) for _ in range(2)]
    loser = wait_until(lambda: next((p for p in pair if p.poll() is not None), None))
    (winner,) = set(pair) - {loser}
    assert loser.returncode == 2
    assert "RUN_IN_USE" in loser.said() and f"process {winner.pid} " in loser.said()
    Path("go").touch()
    assert winner.wait(60) == 0
    assert jobs.notes() == ["first", "holding", "holding", "last"]
    assert outcomes(runtime._store, "job") == ["interrupted", "completed"]


def test_commands_leave_a_live_run_alone_and_close_a_dead_one_once(processes, runtime, store):
    live = holding(processes, store)
    assert command("pending", "--store", store).status == 0
    assert len(runtime._store.open_spans("job")) == 3
    live.kill()
    assert live.wait() == -signal.SIGKILL
    readers = [processes.command("pending", "--store", store) for _ in range(2)]
    assert [reader.wait(60) for reader in readers] == [0, 0]
    closed = [
        s for s in runtime._store.spans("job") if s.attributes["noetic.outcome"] == "interrupted"
    ]
    assert (len(closed), runtime._store.open_spans("job")) == (3, [])


def test_eight_processes_make_25_runs_each(processes, runtime, store):
    started = [processes.python("-c", TWENTY_FIVE, store, number) for number in range(8)]
    for process in started:
        assert process.wait(150) == 0, process.said()
    runs = runtime._store.list_runs(["completed"])
    assert len(runs) == 200
    assert {audit_run(whole_run(runtime._store, run.run_id)).verdict for run in runs} == {"clean"}
