from pathlib import Path

import anyio
import pytest

from noetic_otel import (
    Retention,
    RunPaused,
    Runtime,
    UsageError,
    current_run,
    fork,
    schedule,
    spawn,
    step,
)
from noetic_otel.testing import capture
from tests.restoring import jobs
from tests.restoring.helpers import assert_sound, killed_in, lose_the_store, resume, stored_spans
from tests.support.command import command


def runs_in_fork(at, **options):
    made = fork("r", at=at, new_id="f", store="old.db", **options)
    assert_sound("old.db", "f")
    earlier = len(jobs.history())
    assert resume("old.db", "f") == jobs.RESULT
    return made, jobs.history()[earlier:]


@pytest.mark.parametrize("captured", [True, False])
def test_a_fork_replays_what_came_before_and_runs_the_rest(captured):
    jobs.start(capture_values=captured)
    old = stored_spans()
    made, ran = runs_in_fork("price")
    assert ran == ["price", "summarise"]
    assert (made.at, made.lost, len(made.replayed)) == ("/main#0/price#0", (), 5)
    assert made.guarded == ("/main#0/charge#0", "/main#0/ship#0")
    assert [a["executed"] for a in assert_sound("old.db", "f")["attempts"]] == [0, 5]
    assert stored_spans() == old
    with capture("old.db") as runtime:
        head = runtime.spans("f")[0]
    assert head.attributes["noetic.run.parent"] == "r"
    assert [link.span_id for link in head.links] == [
        s.span_id for s in old if s.name == "step price"
    ]


def test_a_fork_at_any_step_gives_the_same_result_and_repeats_no_side_effect():
    jobs.start()
    with capture("old.db") as runtime:
        old = [node for node in runtime.trace("r").nodes if node.kind]
        paths = [node.path for node in old]
        for number, path in enumerate(paths):
            fork("r", at=path, new_id=f"f{number}", store="old.db")
            assert runtime.run_sync(jobs.main, "u", run_id=f"f{number}") == jobs.RESULT, path
            nodes = runtime.trace(f"f{number}").nodes
            ran = {n.path for n in nodes if n.kind and n.outcome == "completed"}
            effects = {"/main#0/charge#0", "/main#0/ship#0"}
            assert ran >= set(paths[number:]) - effects, path
            enclosing = {n.path for n in old if n.index < old[number].index < n.end}
            assert ran - set(paths[number:]) == enclosing, path
            assert_sound("old.db", f"f{number}")
    assert jobs.history().count("charge") == jobs.history().count("ship") == 1
    assert jobs.history().count("fetch") == 3


def test_a_fork_inside_an_agent_keeps_its_earlier_turns():
    jobs.start()
    with capture("old.db") as runtime:
        second = runtime.spans("r", name="execute_tool look")[1]
    assert runs_in_fork(second.span_id)[1] == ["look-b", "price", "summarise"]


def test_a_fork_outlives_the_old_run_and_can_be_forked():
    jobs.start()
    fork("r", at="summarise", new_id="f", store="old.db")
    with Runtime("old.db") as runtime:
        runtime.clear("r")
    assert resume("old.db", "f") == jobs.RESULT
    fork("f", at="price", new_id="g", store="old.db")
    assert resume("old.db", "g") == jobs.RESULT
    assert jobs.history() == [*jobs.ONCE, "summarise", "price", "summarise"]
    assert_sound("old.db", "g")


def test_a_changed_side_effect_asks_a_person(monkeypatch):
    jobs.start()
    fork("r", at="price", new_id="f", store="old.db")
    monkeypatch.setenv("PRICE", "7")
    with pytest.raises(RunPaused) as paused:
        resume("old.db", "f")
    assert jobs.history().count("charge") == 1
    command("resolve", *paused.value.request_ids, "--rerun", "--store", "old.db")
    assert "paid 7" in resume("old.db", "f")
    (orphan,) = assert_sound("old.db", "f", "findings")["findings"]
    assert (orphan["kind"], orphan["path"]) == ("orphaned_effect", "/main#0/charge#0")


def test_a_side_effect_in_doubt_stays_so_under_its_old_idempotency_key():
    killed_in("charge")
    fork("r", at="fetch", new_id="f", store="old.db")
    with pytest.raises(RunPaused):
        resume("old.db", "f")
    with Runtime("old.db") as runtime:
        assert runtime.pending("f")[0].idempotency_key == Path("key.txt").read_text()


def test_a_fork_from_a_trace_by_command_can_be_restored_in_turn():
    jobs.start()
    lose_the_store()
    arguments = ("--at", "summarise", "--run-id", "f", "--from", "trace.jsonl", "--store", "new.db")
    made = command("fork", "r", *arguments, "--json").json
    assert command("resume", "f", "--step", made["step"], "--store", "new.db").json == jobs.RESULT
    assert jobs.history() == [*jobs.ONCE, "summarise"]
    command("export", "f", "--store", "new.db", "-o", "fork.jsonl")
    assert command("restore", "--from", "fork.jsonl", "--store", "third.db").status == 0
    assert resume("third.db", "f") == jobs.RESULT
    assert_sound("third.db", "f")


def test_steps_whose_entries_are_gone_are_named():
    jobs.start(retention=Retention(max_entry_bytes=10_000))
    made, ran = runs_in_fork("summarise")
    assert (made.lost, ran) == (("/main#0/fetch#0",), ["fetch", "summarise"])
    assert assert_sound("old.db", "f", "findings")["findings"][0]["cause"] == "oversize"


def test_side_effects_of_a_detached_child_are_not_repeated_by_the_forks_child():
    @step
    async def main():
        handle = await spawn.detached("pay", jobs.charge)(5)
        while handle.status == "running" and not runtime.pending():
            await anyio.sleep(0.01)
        return handle.status

    with capture() as runtime:
        assert runtime.run_sync(main, run_id="r") == "completed"
        assert fork("r", at="pay", new_id="f", store=runtime._store).doubtful
        assert runtime.run_sync(main, run_id="f") == "running"
        assert runtime.pending()[0].cause == "unrecorded"
    assert jobs.history() == ["charge"]


def test_settled_ticks_are_never_run_again():
    @step
    def tick(_):
        state = current_run().state
        state["ticks"] = state.get("ticks", 0) + 1
        if state["ticks"] == 3:
            raise ValueError
        jobs.charge(1)

    every = schedule("every", tick, interval=0, on_error="fail")
    with capture() as runtime:
        with pytest.raises(ValueError):
            runtime.run_sync(every, run_id="r")
        for at in ("every", "charge", "/every#0[2]/tick#0"):
            with pytest.raises(UsageError, match="FORK_POINT_SETTLED"):
                fork("r", at=at, store=runtime._store)
        fork("r", at="/every#0[3]/tick#0", new_id="f", store=runtime._store)
        with pytest.raises(ValueError):
            runtime.run_sync(every, run_id="f")
    assert jobs.history() == ["charge"] * 2


def test_mistakes_are_refused_and_store_nothing():
    jobs.start()
    for arguments, words in [
        (("r", "--at", "prise"), "Did you mean 'price'?"),
        (("nope", "--at", "price"), "no run 'nope'"),
        (("r", "--at", "price", "--run-id", "r"), "already has a run 'r'"),
        (("r", "--at", "price", "--run-id", ""), "not empty"),
    ]:
        refused = command("fork", *arguments, "--store", "old.db")
        assert (refused.status, words in refused.err) == (2, True), refused.err
    assert len(command("runs", "--store", "old.db", "--json").json) == 1


def test_a_live_run_is_refused():
    @step
    def main():
        fork("r", at="main", store=runtime._store)

    with capture() as runtime, pytest.raises(UsageError, match="RUN_IN_USE"):
        runtime.run_sync(main, run_id="r")
