import asyncio
import os
import subprocess
import sys
import textwrap
from contextlib import nullcontext

import anyio
import psutil
import pytest

from noetic_otel import (
    RunFailure,
    RunPaused,
    Runtime,
    UsageError,
    current_run,
    in_subprocess,
    parallel,
    spawn,
    step,
)
from noetic_otel.rebuild import audit_run, rebuild_run
from tests.spawn import jobs
from tests.spawn.processes import is_gone, killed_after
from tests.support.processes import wait_until


def run_of(runtime):
    return rebuild_run(runtime._store.spans("r"))


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_child_process_leaves_the_trace_and_ledger_of_an_ordinary_call(backend):
    def observe(choice):
        @step
        async def main():
            run = current_run()
            run.state.update(seen=[0], stale=True)
            await jobs.work.send(10)
            report = await in_subprocess(jobs.busy, choice)(1)
            assert (report.pid != os.getpid()) == choice
            if run.attempt == 1:
                raise ValueError
            return report.total, dict(run.state), await jobs.work.recv(), run.usage.input_tokens

        with Runtime(":memory:") as runtime:
            with pytest.raises(ValueError):
                anyio.run(lambda: runtime.run(main, run_id="r"), backend=backend)
            result = anyio.run(lambda: runtime.run(main, run_id="r"), backend=backend)
            run = run_of(runtime)
        # It took a message, so it runs again, and its value holds its process's id.
        assert [f.kind for f in audit_run(run).findings] == ["value_changed"] * choice
        assert run.complete
        busy = next(node.span for node in run.nodes if node.step_id == "busy")
        assert (busy.attributes["app.items"], busy.events[0].name) == (3, "app.began")
        return result, [(n.span.name, n.path, n.outcome, n.ledger_seq, n.depth) for n in run.nodes]

    apart = observe(True)
    assert apart[0] == (17, {"seen": [0, ["seen", "stale"]]}, 11, 7)
    assert apart == observe(False)


def test_steps_stay_with_their_caller_unless_they_choose(runtime):
    parallel("pids", [jobs.double])  # The registry now has another step under that id.
    own, plain, path_1, path_2, home, apart, sent_home = runtime.run_sync(jobs.survey)
    assert own == plain == path_1 == path_2
    assert home == sent_home == os.getpid()
    assert len({own, home, apart}) == 3
    assert is_gone(own) and is_gone(apart)


def test_the_call_beats_the_step_which_beats_the_runtime():
    @step(subprocess=False)
    async def main():
        found = [
            jobs.pid(),
            jobs.pid_at_home(),
            in_subprocess(jobs.pid_apart, False)(),
            await spawn("s", jobs.pid, subprocess=False)(),
            await in_subprocess(spawn("s", jobs.pid, subprocess=False))(),
        ]
        return [pid == os.getpid() for pid in found]

    with Runtime(":memory:", subprocess=True) as runtime:
        assert runtime.run_sync(main) == [False, True, True, True, False]


def test_steps_defined_in_the_child_retry_time_out_and_keep_their_objects(runtime):
    assert runtime.run_sync(jobs.local_steps, run_id="r") == (True, 2, ["step_timeout"])
    flaky = next(node for node in run_of(runtime).nodes if node.step_id == "flaky")
    assert flaky.ledger_outcome == "unserialisable"


def test_an_error_crosses_as_itself_with_its_traceback(runtime):
    with pytest.raises(jobs.Refused) as raised:
        runtime.run_sync(jobs.trouble, "raise")
    assert raised.value.args == ("no", 3)
    assert 'raise Refused("no", 3)' in str(raised.value.__cause__)
    with pytest.raises(Exception, match="lock object") as raised:
        runtime.run_sync(jobs.trouble, "odd error")
    assert raised.typename == "Refused"


@pytest.mark.parametrize(
    ("how", "words"), [("exit", "exited with status 7"), ("kill", "was killed by SIGKILL")]
)
def test_a_child_that_dies_fails_its_step(runtime, how, words):
    with pytest.raises(RunFailure, match=f"'trouble': Its subprocess {words}"):
        runtime.run_sync(jobs.trouble, how, run_id="r")
    assert (run_of(runtime).status, run_of(runtime).complete) == ("failed", True)


def test_what_cannot_cross_is_refused_with_the_reason(runtime):
    @step(subprocess=True)
    def local(): ...

    with pytest.raises(UsageError, match=r"UNKNOWN_STEP.*top level"):
        runtime.run_sync(local)
    with pytest.raises(UsageError, match=r"NOT_TRANSFERABLE.*lock"):
        runtime.run_sync(jobs.trouble, "odd value")
    with pytest.raises(UsageError, match="no choice of process"):
        in_subprocess(jobs.thrice)
    with pytest.raises(UsageError, match="INVALID_STEP_OPTIONS"):
        spawn("s", jobs.spin, timeout=1)


def test_a_timeout_kills_a_child_that_never_yields(runtime, tmp_path):
    before = set(psutil.Process().children())
    with pytest.raises(RunFailure, match="step_timeout"):
        runtime.run_sync(spawn("s", jobs.spin, timeout=0.2, subprocess=True), str(tmp_path / "f"))
    assert set(psutil.Process().children()) <= before


def cancelled_once_begun(runtime, child, file):
    @step
    async def main():
        task = asyncio.ensure_future(spawn("s", child, subprocess=True)(file))
        while not jobs.noted(file):
            await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled(), current_run().usage.input_tokens

    result = runtime.run_sync(main, run_id="r")
    return result, {node.step_id: node.outcome for node in run_of(runtime).nodes if node.kind}


def test_cancellation_kills_the_child_and_keeps_its_usage(runtime, tmp_path):
    result, outcomes = cancelled_once_begun(runtime, jobs.spin, str(tmp_path / "f"))
    assert (result, outcomes["spin"], outcomes["s"]) == ((True, 50), "cancelled", "cancelled")
    assert is_gone(*jobs.noted(tmp_path / "f"))


@pytest.mark.parametrize("how", ["scope", "run"])
def test_a_def_in_its_own_process_can_be_cancelled(runtime, tmp_path, how):
    file = str(tmp_path / "f")

    @step
    async def main():
        async with anyio.create_task_group() as group:
            group.start_soon(parallel("fan", [in_subprocess(jobs.spin)]), file)
            await anyio.to_thread.run_sync(wait_until, lambda: jobs.noted(file))
            group.cancel_scope.cancel() if how == "scope" else runtime.cancel("r")

    with pytest.raises(RunFailure, match="cancelled") if how == "run" else nullcontext():
        runtime.run_sync(main, run_id="r")
    assert is_gone(*jobs.noted(file))
    assert [n.outcome for n in run_of(runtime).nodes if n.step_id == "spin"] == ["cancelled"] * 2


@pytest.mark.slow
def test_cancellation_lets_a_side_effect_in_the_child_finish(runtime, tmp_path):
    _, outcomes = cancelled_once_begun(runtime, jobs.slow_charge, str(tmp_path / "f"))
    assert jobs.noted(tmp_path / "f") == ["began:5", "charged:5"]
    assert (outcomes["charge"], outcomes["slow_charge"]) == ("completed", "cancelled")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can kill a child that never yields")
def test_a_child_dies_with_its_parent(tmp_path):
    with killed_after(tmp_path / "s.db", "spin_apart", tmp_path / "f"):
        (pid,) = wait_until(lambda: jobs.noted(tmp_path / "f"))
    wait_until(lambda: is_gone(pid))
    with Runtime(tmp_path / "s.db") as runtime:
        run = run_of(runtime)
    assert run.complete
    assert [node.outcome for node in run.nodes if node.kind] == ["interrupted"] * 3


def test_receipts_and_pauses_hold_across_the_boundary(runtime, tmp_path):
    file = str(tmp_path / "f")
    with pytest.raises(RunPaused) as paused:
        runtime.run_sync(jobs.order, file, run_id="r")
    runtime.approve(*paused.value.request_ids)
    assert runtime.run_sync(jobs.order, file, run_id="r") == [1, 2, "refunded"]
    assert sorted(jobs.noted(file)) == ["began:1", "began:2", "charged:1", "charged:2", "refunded"]
    assert audit_run(run_of(runtime)).verdict == "clean"


SCRIPT = """
    import sys
    from dataclasses import dataclass
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from noetic_otel import Runtime, step
    from noetic_otel.agent import Agent
    from noetic_otel.models import ScriptedModel

    trace.set_tracer_provider(TracerProvider())
    agent = Agent("helper", ScriptedModel(["hello"]))

    @dataclass
    class Point:
        x: str

    @step(subprocess=True)
    async def move(point):
        with trace.get_tracer("lib").start_as_current_span("GET", attributes={"secret": "s"}):
            return Point(point.x + (await agent("hi")).text)

    if __name__ == "__main__" or sys.argv[1:]:
        with Runtime(":memory:") as runtime:
            print(runtime.run_sync(move, Point("oh "), run_id="r"))
            spans = {span.name: span for span in runtime._store.spans("r")}
            print(spans["GET"].parent_id == spans["step move"].span_id, spans["GET"].attributes)
"""


@pytest.mark.slow
def test_a_script_is_found_with_its_classes_agents_and_other_libraries_spans(tmp_path):
    (script := tmp_path / "job.py").write_text(textwrap.dedent(SCRIPT))
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["Point(x='oh hello')", "True {}"], done.stderr
    unguarded = subprocess.run([sys.executable, script, "x"], capture_output=True, text=True)
    assert unguarded.returncode == 1
    assert "RUN_ON_IMPORT" in unguarded.stderr.splitlines()[-1]
