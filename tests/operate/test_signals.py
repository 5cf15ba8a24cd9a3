"""SIGTERM and Ctrl-C, sent to real processes."""

import asyncio
import json
import signal
import time
from contextlib import closing
from pathlib import Path
from signal import SIGINT, SIGTERM

import pytest

from noetic_otel import RunFailure, RunPaused, Runtime
from noetic_otel.rebuild import audit_run
from noetic_otel.store import open_store
from tests.operate import jobs
from tests.support.otlp import Receiver
from tests.support.processes import outcomes, wait_until, whole_run

ENDS = {SIGTERM: (143, -SIGTERM), SIGINT: (-SIGINT,)}
WAYS = [("sync", "sync_root"), ("asyncio", "async_root"), ("trio", "async_root")]


@pytest.fixture
def start(processes, store):
    def start(way, root, argument=False, env=None, holding=1, **options):
        arguments = way, root, json.dumps(argument), json.dumps(options)
        process = processes.python("-m", "tests.operate.application", *arguments, env=env)
        wait_until(lambda: jobs.notes().count("holding") >= holding or process.poll() is not None)
        assert process.poll() is None, process.said()
        return process

    return start


def closed_by_itself(location, run_id="job"):
    """Its spans, read with no recovery: whatever closed them was the process itself."""
    with closing(open_store(location)) as store:
        run = store.get_run(run_id)
        assert (run.status, run.crashes, store.open_spans(run_id)) == ("interrupted", 0, [])
        assert outcomes(store, run_id)[-1] == "interrupted"
        return {span.name: span.attributes["noetic.outcome"] for span in store.spans(run_id)}


def finish(location, root, argument=False):
    Path("go").touch()
    with Runtime(location) as runtime:
        value = runtime.run_sync(getattr(jobs, root), argument, run_id="job")
        assert audit_run(whole_run(runtime._store, "job")).verdict == "clean"
        return value


@pytest.mark.parametrize("number", [SIGTERM, SIGINT])
@pytest.mark.parametrize(("way", "root"), WAYS)
def test_a_signal_closes_and_ships_the_spans_and_the_run_resumes(start, store, way, root, number):
    with Receiver() as receiver:
        env = receiver.env | {"OTEL_BSP_SCHEDULE_DELAY": "600000"}
        process = start(way, root, env=env, closes=way == "asyncio", shutdown_grace=600)
        process.send_signal(number)
        assert process.wait(60) in ENDS[number], process.said()
    spans = closed_by_itself(store)
    assert {span.name for span in receiver.spans} == set(spans)
    assert spans[f"step wait_{root.removesuffix('_root')}"] == "interrupted"
    assert jobs.notes() == ["first", "holding", "finally"]
    assert finish(store, root) == 7
    assert jobs.notes().count("first") == 1


@pytest.mark.parametrize(
    ("way", "root", "number"),
    [(*WAYS[0], SIGTERM), (*WAYS[0], SIGINT), (*WAYS[1], SIGINT), (*WAYS[2], SIGTERM)],
)
def test_a_side_effect_under_way_finishes(start, store, way, root, number):
    process = start(way, root, True, shutdown_grace=600)
    process.send_signal(number)
    time.sleep(0.1)
    assert process.poll() is None
    Path("go").touch()
    assert process.wait(60) in ENDS[number], process.said()
    closed_by_itself(store)
    assert "last" not in jobs.notes()
    assert finish(store, root, True) == 7
    assert jobs.notes().count("effect") == 1


def test_ctrl_c_waits_for_the_side_effects_of_every_run_on_the_loop(start, store):
    process = start("two_runs", "async_root", True, holding=2, shutdown_grace=600)
    process.send_signal(SIGINT)
    with closing(open_store(store)) as opened:
        wait_until(lambda: opened.get_run("other").status == "interrupted")
    Path("go").touch()
    assert process.wait(60) == -SIGINT, process.said()
    assert closed_by_itself(store)["step effect_async"] == "completed"


@pytest.mark.parametrize(
    ("way", "root", "number"),
    [(*WAYS[0], SIGTERM), (*WAYS[0], SIGINT), (*WAYS[1], SIGINT), (*WAYS[2], SIGINT)],
)
def test_a_side_effect_that_outlasts_the_grace_is_left_uncertain(start, store, way, root, number):
    process = start(way, root, True, shutdown_grace=0.05)
    process.send_signal(number)
    assert process.wait(60) in ENDS[number], process.said()
    closed_by_itself(store)
    with pytest.raises(RunPaused):
        finish(store, root, True)
    assert "effect" not in jobs.notes()


def test_a_second_ctrl_c_ends_the_wait(start, store):
    process = start("sync", "sync_root", True, shutdown_grace=600)
    while process.poll() is None and "finally" not in jobs.notes():
        process.send_signal(SIGINT)
        time.sleep(0.3)
    process.wait(60)
    closed_by_itself(store)


@pytest.mark.parametrize("number", [SIGTERM, SIGINT])
def test_a_run_in_another_thread_is_closed_too(start, store, number):
    process = start("thread", "async_root", shutdown_grace=600)
    process.send_signal(number)
    assert process.wait(60) in ENDS[number], process.said()
    closed_by_itself(store)


def test_a_subprocess_and_a_detached_child_are_closed_with_their_parent(start, store):
    process = start("asyncio", "with_children", holding=2, shutdown_grace=600)
    process.send_signal(SIGTERM)
    assert process.wait(60) in ENDS[SIGTERM], process.said()
    with closing(open_store(store)) as opened:
        parent, child = (run.run_id for run in opened.list_runs())
    assert closed_by_itself(store, parent)["step wait_async"] == "interrupted"
    closed_by_itself(store, child)
    assert finish(store, "with_children") == 4


def test_a_step_that_swallows_the_interrupt_is_not_recorded(start, store):
    process = start("sync", "swallows")
    process.send_signal(SIGINT)
    assert process.wait(60) == -SIGINT
    assert finish(store, "swallows") == 2


def test_a_program_that_catches_ctrl_c_can_resume_at_once(start):
    process = start("survives", "async_root")
    process.send_signal(SIGINT)
    assert process.wait(60) == 0, process.said()
    assert jobs.notes()[-2:] == ["7", "finally"]


def test_signals_amid_commits_corrupt_nothing(start, store):
    """A run of trivial steps spends nearly all its time in the runtime's own code."""
    for number in (SIGINT, SIGTERM, SIGINT):
        process = start("sync", "busy", 10**7, holding=jobs.notes().count("holding") + 1)
        time.sleep(0.02)
        process.send_signal(number)
        assert process.wait(60) in ENDS[number], process.said()
        closed_by_itself(store)
    with closing(open_store(store)) as opened:
        ids = [span.span_id for span in opened.spans("job")]
    assert len(ids) == len(set(ids))


def test_an_applications_own_handler_stays_and_can_interrupt(start, store):
    process = start("own_handler", "async_root")
    process.send_signal(SIGTERM)
    assert process.wait(60) == 0, process.said()
    assert jobs.notes()[-3:] == ["handled", "interrupted", "finally"]
    closed_by_itself(store)


def test_with_no_live_run_sigterm_ships_and_then_kills(start):
    with Receiver() as receiver:
        process = start("idle", "first", env=receiver.env | {"OTEL_BSP_SCHEDULE_DELAY": "600000"})
        process.send_signal(SIGTERM)
        assert process.wait(60) in ENDS[SIGTERM]
    assert "step first" in {span.name for span in receiver.spans}


@pytest.mark.slow
def test_an_endpoint_that_hangs_does_not_hold_the_exit(start, store):
    with Receiver() as receiver:
        receiver.always("hang")
        env = receiver.env | {"OTEL_EXPORTER_OTLP_TIMEOUT": "600"}
        process = start("sync", "sync_root", env=env)
        process.send_signal(SIGTERM)
        assert process.wait(25) in ENDS[SIGTERM]
    closed_by_itself(store)


def test_handlers_are_put_back(store):
    before = signal.getsignal(SIGTERM), signal.getsignal(SIGINT)
    with Runtime(store, signals=False):
        assert signal.getsignal(SIGTERM) == before[0]
    with Runtime(store) as runtime:
        asyncio.run(runtime.run(jobs.first))
        runtime.run_sync(jobs.first)
        assert signal.getsignal(SIGINT) == before[1]
    assert signal.getsignal(SIGTERM) == before[0]


def test_closing_a_runtime_on_its_runs_own_loop_closes_the_run(store):
    async def main():
        runtime = Runtime(store, shutdown_grace=600)
        task = asyncio.ensure_future(runtime.run(jobs.async_root, False, run_id="job"))
        while "holding" not in jobs.notes():
            await asyncio.sleep(0.01)
        runtime.close()
        with pytest.raises(RunFailure, match="interrupted"):
            await task

    asyncio.run(main())
    closed_by_itself(store)
