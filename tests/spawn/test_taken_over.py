"""A detached child that something other than its parent carries on."""

import pytest
from msgspec.structs import replace

from noetic_otel import RunFailure, RunPaused, UsageError, Worker, spawn, step
from noetic_otel._flow.detached import _threads
from noetic_otel._runtime.roster import untaken_runs
from noetic_otel._store.records import Commit
from noetic_otel.agent import Deny, invoke_tool, tool
from noetic_otel.agent.context import Layer
from tests.support.processes import wait_until


@step(needs_approval=True)
def go_ahead():
    pass


wipe = invoke_tool("wipe", tool(lambda: "gone", name="wipe", description="Wipe."))
guard = Layer("guard", before_tool_call=lambda *_: Deny("No."))


@step
async def guarded_child(_):
    go_ahead()
    try:
        return await wipe()
    except RunFailure as failure:
        return failure.kind


def forget_spawn(store, run_id):
    writer = store.acquire(run_id)
    writer.commit(Commit(replace(store.get_run(run_id), spawn_id=None, layer_ids=None)))
    writer.release()


@pytest.fixture(params=["format 2", "format 1", "format 1, with no parent"])
def child(runtime, request):
    """Its parent is over, and it has been approved."""
    start = spawn.detached("start_guarded", guarded_child, context=[guard])
    run_id = runtime.run_sync(start, "work").id
    wait_until(lambda: not any(run_id in threads for threads in _threads.values()))
    if request.param != "format 2":
        forget_spawn(runtime._store, run_id)
    if request.param.endswith("no parent"):
        runtime.clear(runtime._store.get_run(run_id).parent_run)
    with pytest.raises(RunPaused):
        runtime.resume_sync(run_id)
    runtime.approve(runtime.pending(run_id)[0].id)
    yield run_id


def test_a_worker_gives_it_its_layers(runtime, child):
    Worker(runtime, [guarded_child]).run_sync(until_idle=True)
    assert runtime._store.get_run(child).status == "completed"
    assert runtime.resume_sync(child) == "steering_denied"


def test_a_resume_gives_it_its_layers_and_a_bare_call_is_refused(runtime, child):
    with pytest.raises(UsageError, match="without that spawn's layers"):
        runtime.run_sync(guarded_child, "work", run_id=child)
    assert runtime.resume_sync(child) == "steering_denied"


@pytest.mark.parametrize(
    ("child", "build", "reason"),
    [
        ("format 2", spawn, "needs the spawn 'start_guarded'"),
        ("format 1", spawn, "needs the spawn 'start_guarded'"),
        ("format 2", spawn.detached, "lacks here: guard"),
    ],
    indirect=["child"],
)
def test_it_is_left_alone_where_its_layers_are_not(runtime, child, build, reason):
    _today = build("start_guarded", guarded_child)
    attempt = runtime._store.get_run(child).attempt
    Worker(runtime, [guarded_child]).run_sync(until_idle=True)
    [left] = untaken_runs(runtime._store)
    assert (left.run_id, left.reason) == (child, "refused") and reason in left.detail
    with pytest.raises(UsageError, match=reason):
        runtime.resume_sync(child)
    assert runtime._store.get_run(child).attempt == attempt
