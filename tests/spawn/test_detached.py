import threading
from pathlib import Path

import anyio
import pytest

from noetic_otel import Retention, RunFailure, Runtime, UsageError, current_run, spawn, step
from noetic_otel._core.interface import current_frame
from noetic_otel._steps.definition import definition_of, register
from noetic_otel.rebuild import audit_run, rebuild_run
from noetic_otel.testing import assert_crash_safe
from tests.spawn import jobs
from tests.spawn.processes import killed_after
from tests.support.processes import wait_until


@pytest.fixture(autouse=True)
def as_if_just_imported():
    """Other tests build steps with this id, and the latest wins."""
    register(jobs.child, definition_of(jobs.child))


def test_the_handle_comes_at_once_and_waits_can_be_repeated(runtime, tmp_path):
    file = str(tmp_path / "f")

    @step
    async def main():
        handle = await jobs.launch(file)
        with pytest.raises(RunFailure, match="step_timeout"):
            await handle.wait(0.02)
        assert (handle.status, handle.result, handle.error) == ("running", None, None)
        assert current_run().usage.input_tokens is None
        Path(f"{file}.go").touch()
        assert await handle.wait() == await handle.wait() == handle.result == jobs.Report(0, 40)
        return handle.id, handle.status, current_run().usage.input_tokens

    child_id, status, tokens = runtime.run_sync(main, run_id="r", resource_id="shop")
    assert (status, tokens) == ("completed", 5)
    spawned = next(s for s in runtime._store.spans("r") if s.name == "spawn background")
    child = rebuild_run(runtime._store.spans(child_id))
    head = child.nodes[0].span
    assert spawned.attributes["noetic.run.child"] == child_id
    assert [link.span_id for link in head.links] == [spawned.span_id]
    assert head.trace_id != spawned.trace_id
    assert (head.attributes["noetic.run.parent"], child.session_id) == ("r", "errands")
    assert head.attributes["noetic.resource.id"] == "shop"


@pytest.mark.parametrize("root", ["parent", "launch"])
def test_a_killed_parent_finds_the_same_child(tmp_path, root):
    store, file = tmp_path / "s.db", str(tmp_path / "f")
    if root == "parent":
        with killed_after(store, root, file):
            wait_until(lambda: jobs.noted(f"{file}.waits"))
    else:
        with Runtime(store) as runtime:
            handle = runtime.run_sync(jobs.launch, file, run_id="r")
            wait_until(lambda: jobs.noted(f"{file}.waits"))
            assert handle.status == "running", "it outlives its parent"
    Path(f"{file}.go").touch()
    with Runtime(store) as runtime:
        assert runtime._store.list_runs()[1].status == "interrupted"
        result = runtime.run_sync(getattr(jobs, root), file, run_id="r")
        if root == "parent":
            assert result == (40, 5)
        else:
            assert anyio.run(result.using(runtime).wait).total == 40
        runs = runtime._store.list_runs()
        assert [run.status for run in runs] == ["completed"] * 2
        for run in runs:
            assert audit_run(rebuild_run(runtime._store.spans(run.run_id))).verdict == "clean"
    assert jobs.noted(file) == ["began:1", "charged:1"]


@pytest.mark.slow
def test_no_kill_starts_a_second_child_or_repeats_its_side_effect(tmp_path):
    file = tmp_path / "charges"

    @step(idempotent=False)
    def charge(amount: int) -> int:
        jobs.note(file, amount)
        return amount

    pay = spawn.detached("pay", charge)

    @step
    async def main():
        handle = await pay(5)
        while handle.status == "running" and not current_frame().attempt.store.pending():
            await anyio.sleep(0.01)
        return len(current_frame().attempt.store.list_runs())

    # A kill just after the marker leaves the child paused with no charge, which is no repeat.
    def repeats():
        return jobs.noted(file)[1:]

    report = assert_crash_safe(main, effects=repeats, reset=lambda: file.write_text(""))
    assert report.kills > 16


@pytest.mark.parametrize(
    ("again", "charged", "asked"), [([6], [5], 1), ([5, 6], [5, 6], 0)], ids=["changed", "added"]
)
def test_a_child_that_may_stand_for_an_earlier_one_asks_first(runtime, again, charged, asked):
    charges, amounts = [], [5]

    @step(idempotent=False)
    def charge(amount: int) -> None:
        charges.append(amount)

    pay = spawn.detached("pay", charge)

    @step
    async def order(amount: int):
        handle = await pay(amount)
        while handle.status == "running" and not runtime.pending():
            await anyio.sleep(0.01)

    @step
    async def main():
        for amount in amounts:
            await order(amount)
        raise ValueError

    for _ in range(2):
        with pytest.raises(ValueError):
            runtime.run_sync(main, run_id="r")
        amounts[:] = again
    assert (charges, len(runtime.pending())) == (charged, asked)


def test_a_child_that_was_removed_is_not_started_again(tmp_path):
    file = str(tmp_path / "f")
    Path(f"{file}.go").touch()

    @step
    async def main():
        await (await jobs.background(file)).wait()
        jobs.pid()
        raise ValueError

    with Runtime(":memory:", retention=Retention(max_entries=1)) as runtime:
        with pytest.raises(ValueError):
            runtime.run_sync(main, run_id="r")
        wait_until(lambda: not runtime._engine.live)
        runtime.clear(runtime._store.list_runs()[1].run_id)
        with pytest.raises(RunFailure, match="handle_evicted"):
            runtime.run_sync(main, run_id="r")
    assert jobs.noted(file) == ["began:1", "charged:1"]


def test_usage_rolls_up_once_across_attempts(runtime, tmp_path):
    file = str(tmp_path / "f")
    Path(f"{file}.go").touch()

    @step
    async def collect(handle):
        await handle.wait()

    @step
    async def main():
        handle = await jobs.background(file)
        await spawn("apart", collect)(handle)
        await handle.wait()
        raise ValueError(current_run().usage.input_tokens)

    for _ in range(2):
        with pytest.raises(ValueError, match=r"^5$"):
            runtime.run_sync(main, run_id="r")


def test_a_failure_reaches_the_handle_and_not_the_parent(runtime):
    @step
    def broken(_):
        raise KeyError("lost")

    @step
    async def main():
        handle = await spawn.detached("d", broken)()
        with pytest.raises(RunFailure, match="KeyError"):
            await handle.wait()
        return handle.status, handle.error.kind

    assert runtime.run_sync(main) == ("failed", "step_failed")


def test_a_paused_child_goes_on_once_it_is_answered(runtime, tmp_path):
    @step
    async def main():
        handle = await spawn.detached("d", jobs.refund, subprocess=True)(str(tmp_path / "f"))
        (request,) = await anyio.to_thread.run_sync(wait_until, runtime.pending)
        assert (request.run_id, handle.status) == (handle.id, "running")
        runtime.approve(request.id)
        return await handle.wait()

    assert runtime.run_sync(main) == "refunded"


def test_a_child_whose_step_is_gone_says_so_rather_than_run_another(tmp_path):
    store, file = tmp_path / "s.db", str(tmp_path / "f")
    with Runtime(store) as runtime:
        handle = runtime.run_sync(jobs.launch, file)
    step(id="child")(wait_until)
    with Runtime(store) as runtime, pytest.raises(UsageError, match="needs the step 'child'"):
        anyio.run(handle.using(runtime).wait)


def test_an_input_that_cannot_be_stored_is_refused(runtime):
    with pytest.raises(UsageError, match="INVALID_SPAWN_INPUT"):
        runtime.run_sync(jobs.background, threading.Lock())
    assert len(runtime._store.list_runs()) == 1
