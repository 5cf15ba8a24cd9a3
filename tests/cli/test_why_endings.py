"""`why` tells apart endings that look alike, and leaves out no error that ended the run."""

import contextlib
import os
import signal
import sys
import threading
import time

import anyio
import pytest
from opentelemetry import trace

from noetic_otel import Retry, Runtime, parallel, step
from noetic_otel.agent import Agent
from noetic_otel.models import ModelError, ScriptedModel
from tests.support.command import command
from tests.support.lab import die

SECRET = "4111-1111"


def why(lab, *flags):
    return command("why", "r", "--store", lab.store, *flags).out


def exported(lab, tmp_path):
    command("export", "r", "--store", lab.store, "-o", file := tmp_path / "trace.jsonl")
    assert SECRET not in file.read_text()
    return command("why", "--from", file).out


def end(lab, main, *args):
    with contextlib.suppress(Exception, SystemExit):
        lab.run(main, *args)


@step
def lookup():
    raise KeyError("first")


@step
def handle(how):
    try:
        lookup()
    except KeyError as error:
        if how == "bug":
            raise AttributeError(SECRET)  # noqa: B904
        if how == "wrapped":
            raise RuntimeError(SECRET) from error
        if how == "alike":
            raise KeyError(SECRET) from error
        if how == "grouped":
            raise ExceptionGroup("all", [error]) from None
        error.add_note("seen")
        raise


@step
def outer(how):
    handle(how)


@pytest.mark.parametrize(
    ("how", "later"),
    [("bug", "AttributeError"), ("wrapped", "RuntimeError"), ("alike", "KeyError")],
)
def test_an_error_that_a_handler_raised_is_told_with_the_first(lab, tmp_path, how, later):
    end(lab, outer, how)
    for answer in (why(lab), exported(lab, tmp_path)):
        assert "step lookup at" in answer
        assert f"As step handle handled that, it raised {later}" in answer
        assert " in handle\n" in answer
    assert SECRET in why(lab)
    shown = command("show", "r", "--store", lab.store).out
    assert shown.count("failed as it handled that") == 1
    assert SECRET in shown


@pytest.mark.parametrize("how", ["again", "grouped"])
def test_an_error_that_only_passes_is_told_once(lab, how):
    end(lab, outer, how)
    assert "handled that" not in why(lab) + command("show", "r", "--store", lab.store).out


@pytest.mark.parametrize("has_bug", [False, True])
def test_a_model_s_error_has_other_names_above_but_is_one_error(lab, has_bug):
    def refuse(request):
        raise ModelError("invalid_request", "no") from ValueError()

    agent = Agent("clerk", ScriptedModel(refuse))

    @step
    async def main():
        try:
            await agent("hello")
        except Exception as error:
            if has_bug:
                return error.missing
            raise

    end(lab, main)
    assert "invalid_request" in why(lab)
    assert why(lab).count("handled that") == has_bug


@step
def leave():
    sys.exit(SECRET)


@step
async def leave_directly():
    leave()


@step
async def leave_in_a_thread():
    await anyio.to_thread.run_sync(leave)


@pytest.mark.parametrize("main", [leave, leave_directly, leave_in_a_thread])
def test_an_exit_is_no_kill(lab, tmp_path, main):
    end(lab, main)
    for answer in (why(lab), exported(lab, tmp_path)):
        assert "exited     step leave" in answer
        assert f"SystemExit was raised at {__file__}:" in answer
        assert "sign of life" not in answer


@pytest.mark.parametrize("stuck", [False, True])
def test_a_shutdown_is_no_kill(lab, tmp_path, stuck):
    began, free = threading.Event(), threading.Event()

    @step
    async def main():
        began.set()
        free.wait(60) if stuck else await anyio.sleep(60)

    def run():
        with contextlib.suppress(Exception):
            runtime.run_sync(main, run_id="r")

    with lab.runtime(shutdown_grace=0.01 if stuck else 60) as runtime:
        (thread := threading.Thread(target=run)).start()
        assert began.wait(60)
    free.set()
    thread.join()
    for answer in (why(lab), exported(lab, tmp_path)):
        assert "stopped    step main" in answer
        assert "It did not crash." in answer


def test_sigterm_is_a_shutdown_though_it_raises_an_exit_and_sigkill_is_a_kill(lab):
    @step
    def main():
        die(os.path.exists(f"{lab.store}.second"))
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(60)

    if not (child := os.fork()):
        try:
            Runtime(lab.store).run_sync(main, run_id="r")
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert "stopped    step main" in why(lab)
    open(f"{lab.store}.second", "w").close()
    lab.kill(main)
    assert "killed     step main" in why(lab)
    assert "Attempt 1 was stopped by a shutdown in step main" in why(lab)
    assert [it.interrupted_by for it in lab.rebuilt().attempts] == ["shutdown", "kill"]
    query = (
        "SELECT interrupted_by, at_fault FROM attempts JOIN steps USING (attempt) ORDER BY attempt"
    )
    assert command("sql", query, "--store", lab.store, "--json").json == [
        {"interrupted_by": "shutdown", "at_fault": False},
        {"interrupted_by": "kill", "at_fault": True},
    ]


def test_a_step_between_tries_is_not_said_only_to_run(lab):
    @step(retry=Retry(3, initial_delay=3600, max_delay=3600))
    async def flaky():
        raise ConnectionError

    @step
    async def main():
        async with anyio.create_task_group() as group:
            group.start_soon(flaky)
            with anyio.fail_after(60):
                while "tried again" not in (answer := await anyio.to_thread.run_sync(why, lab)):
                    await anyio.sleep(0.01)
            group.cancel_scope.cancel()
        return answer

    assert "It only waits for its try 2, which is due at 20" in lab.run(main)


@step(needs_approval=True)
def pay():
    return 1


def test_a_cancellation_has_its_reason_and_is_no_deploy(lab, tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "service.version=1")
    lab.pause(pay)
    monkeypatch.delenv("OTEL_RESOURCE_ATTRIBUTES")
    command("cancel", "r", "--store", lab.store, "--reason", f"stolen card {SECRET}")
    assert f"The reason: stolen card {SECRET}" in why(lab)
    assert "changed" not in why(lab)
    assert SECRET not in why(lab, "--json") + exported(lab, tmp_path)

    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "service.version=1")
    with lab.runtime() as runtime, contextlib.suppress(Exception):
        runtime.resume_sync("r", pay)
    assert "changed    nothing that the trace shows" in why(lab)


def test_json_holds_the_store_s_text_only_when_asked(lab):
    end(lab, outer, "wrapped")
    assert SECRET not in why(lab, "--json")
    assert SECRET in why(lab, "--json", "--values")


def test_a_race_that_nobody_won_is_not_blamed_on_its_caller(lab):
    @step
    def source(_):
        lookup()

    race = parallel("race", [source, outer], mode="race")

    @step
    async def main():
        await race("again")

    end(lab, main)
    assert "failed     step lookup at /main#0/race#0[" in why(lab)
    assert "parallel race → step main" in why(lab)


def test_a_side_effect_that_was_denied_is_not_in_doubt(lab):
    @step(idempotent=False, needs_approval=True)
    def refund():
        return 1

    [request] = lab.pause(refund)
    command("deny", request.id, "--store", lab.store)
    end(lab, refund)
    assert "approval_denied" in why(lab)
    assert "whether it happened" not in why(lab)


@pytest.mark.parametrize("recorded", [False, True])
def test_an_error_that_a_step_puts_on_its_span_has_its_text_in_the_store(lab, tmp_path, recorded):
    @step
    def main():
        span = trace.get_current_span()
        if recorded:
            span.record_exception(ValueError(SECRET))
        span.set_status(trace.StatusCode.ERROR, None if recorded else SECRET)

    lab.run(main)
    assert SECRET in why(lab)
    assert "step main failed" in exported(lab, tmp_path)


def test_what_a_live_run_has_spent_is_not_given_as_final(lab):
    @step
    def main():
        return command("show", "r", "--store", lab.store).out

    assert "up to its latest span" in lab.run(main)
    assert "latest span" not in command("show", "r", "--store", lab.store).out.split("spent")[-1]
