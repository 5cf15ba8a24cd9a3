"""What a person is asked about a side effect whose worker was lost in the middle of it."""

import signal
import socket
from contextlib import closing
from pathlib import Path

import pytest

from noetic_otel import RunPaused
from noetic_otel.store import open_store
from tests.operate import jobs
from tests.support.command import command
from tests.support.processes import freeze, wait_until
from tests.workers import shipping

pytestmark = pytest.mark.postgres


@pytest.fixture
def store(postgres_url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return postgres_url


@pytest.fixture
def start_worker(processes, store):
    def start(lease=60, **env):
        env |= {"NOETIC_STORE": store, "NOETIC_LEASE_SECONDS": str(lease)}
        return processes.command("worker", shipping.__name__, env=env)

    return start


def wait_for_call(number=1):
    wait_until(lambda: jobs.notes().count("holding") == number)


def question(runtime, submitted):
    with pytest.raises(RunPaused):
        submitted.result_sync(60)
    (request,) = runtime.pending()
    return request.question


def warning(worker):
    return f"process {worker.pid} on {socket.gethostname()} fell silent"


@pytest.mark.parametrize("root", [shipping.slow_ship, shipping.order_by_agent])
def test_a_frozen_worker_is_named(runtime, store, start_worker, root):
    submitted, frozen = runtime.submit(root), start_worker(lease=1)
    wait_for_call()
    freeze(frozen)
    start_worker()
    assert warning(frozen) in question(runtime, submitted)
    assert warning(frozen) in " ".join(command("pending", "--store", store).out.split())

    assert "shipped" not in jobs.notes()
    Path("go").touch()
    frozen.send_signal(signal.SIGCONT)
    wait_until(lambda: "did not complete" in frozen.said())
    assert "shipped" in jobs.notes()
    assert "had its effect, but this process has lost run" in frozen.said()
    assert "receipt will serve" not in frozen.said()


@pytest.mark.parametrize("is_elsewhere", [False, True])
def test_a_killed_worker_is_named_unless_its_death_is_known(
    runtime, start_worker, tmp_path, is_elsewhere
):
    # With a temporary folder of its own, its lock file is as hidden as another machine's.
    env = {"TMPDIR": str(tmp_path)} if is_elsewhere else {}
    submitted, killed = runtime.submit(shipping.slow_ship), start_worker(lease=1, **env)
    wait_for_call()
    killed.kill()
    killed.wait()
    start_worker()
    asked = question(runtime, submitted)
    assert "never ended" in asked
    assert (warning(killed) in asked) == is_elsewhere


def test_the_name_outlasts_a_long_silence_and_a_claim_that_was_given_back(
    runtime, store, start_worker, postgres
):
    submitted, frozen = runtime.submit(shipping.slow_ship, run_id="job"), start_worker()
    wait_for_call()
    freeze(frozen)
    # A lease cannot lapse before the server's start, unless its length is negative.
    postgres.execute("UPDATE noetic_holders SET lease = '-2 days'", store)
    with closing(open_store(store)) as other:
        assert other.claim(["slow_ship"]).run_id == "job"
        other.unclaim("job")
    start_worker()
    assert warning(frozen) in question(runtime, submitted)


def test_a_later_attempts_question_does_not_name_it(runtime, start_worker):
    submitted, frozen = runtime.submit(shipping.slow_ship), start_worker(lease=1)
    wait_for_call()
    freeze(frozen)
    killed = start_worker()
    assert warning(frozen) in question(runtime, submitted)
    frozen.kill()
    runtime.resolve(runtime.pending()[0].id, rerun=True)
    wait_for_call(2)
    killed.kill()
    killed.wait()
    start_worker()
    assert question(runtime, submitted).endswith("It may have had its effect.")
