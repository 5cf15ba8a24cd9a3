"""A worker that stalls between a side effect's start marker and its body."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest

from noetic_otel import RunPaused, Runtime, StoreError
from tests.operate import jobs
from tests.support.command import command
from tests.support.processes import freeze, wait_until
from tests.workers import shipping

pytestmark = [
    pytest.mark.postgres,
    pytest.mark.parametrize("root", [shipping.order, shipping.order_async]),
]

JOBS = shipping.__name__
LOCK = "SELECT 1 FROM noetic_runs FOR UPDATE"
LEASE = 1.0


@pytest.fixture
def store(postgres_url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NOETIC_POOL_SIZE", "1")
    return postgres_url


@contextmanager
def held_up(postgres, store, *, in_confirming):
    """The marker's commit, or the one that follows a slow marker, waits until the block ends."""
    waiters = "SELECT COUNT(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'"
    wait_until(lambda: "holding" in jobs.notes())
    with ThreadPoolExecutor(1) as thread, psycopg.connect(store) as second:
        with psycopg.connect(store) as first:
            first.execute(LOCK)
            Path("go").touch()
            wait_until(postgres.has_a_lock_wait)
            if not in_confirming:
                yield
                return
            # A table's lock is granted in turn, so this one comes between the two commits.
            next_in_line = thread.submit(second.execute, "LOCK noetic_runs IN EXCLUSIVE MODE")
            wait_until(lambda: postgres.execute(waiters)[0][0] >= 2)
            time.sleep(LEASE * 0.6)
        next_in_line.result()
        assert second.execute("SELECT 1 FROM noetic_starts WHERE guarded = 1").fetchall()
        wait_until(lambda: postgres.execute(f"{waiters} AND query LIKE 'WITH fence%'")[0][0])
        yield


@pytest.mark.parametrize("in_confirming", [False, True])
def test_a_worker_that_freezes_there_does_not_go_on_to_the_side_effect(
    processes, runtime, store, postgres, root, in_confirming
):
    env = {"NOETIC_STORE": store, "NOETIC_LEASE_SECONDS": str(LEASE), "NOETIC_POOL_SIZE": "1"}
    submitted = runtime.submit(root, run_id="job")
    frozen = processes.command("worker", JOBS, env=env)
    with held_up(postgres, store, in_confirming=in_confirming):
        freeze(frozen)
    processes.command("worker", JOBS, env=env | {"NOETIC_LEASE_SECONDS": "60"})
    with pytest.raises(RunPaused) as paused:
        submitted.result_sync(60)
    assert command("resolve", *paused.value.request_ids, "--rerun", "--store", store).status == 0
    assert submitted.result_sync(60) == "on its way"

    frozen.send_signal(signal.SIGCONT)
    wait_until(lambda: "lease_lost" in frozen.said())
    assert jobs.notes().count("shipped") == 1


def test_a_step_that_could_not_confirm_its_lease_is_not_in_doubt(
    store, postgres, root, monkeypatch
):
    monkeypatch.setenv("NOETIC_LEASE_SECONDS", str(LEASE))
    cancel = (
        "SELECT pg_cancel_backend(pid) FROM pg_stat_activity"
        " WHERE wait_event_type = 'Lock' AND query LIKE 'WITH fence%'"
    )
    with Runtime(store) as runtime, ThreadPoolExecutor(1) as thread:
        attempt = thread.submit(runtime.run_sync, root, run_id="job")
        with held_up(postgres, store, in_confirming=True):
            postgres.execute(cancel)
            wait_until(lambda: runtime._engine.live["job"].stopped)
        with pytest.raises(StoreError):
            attempt.result()
        assert "shipped" not in jobs.notes()
        assert runtime.run_sync(root, run_id="job") == "on its way"
