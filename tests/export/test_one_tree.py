"""Steps and other libraries' spans make one tree, which a kill leaves whole."""

import asyncio
import contextlib
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry import trace
from opentelemetry.context import Context

from noetic_otel import RunFailure, configure, current_run, step
from noetic_otel._runtime.life_signs import LifeSigns
from noetic_otel._store.writer import SqlWriter
from noetic_otel.agent import Agent, tool
from noetic_otel.models import Reply, ScriptedModel
from noetic_otel.rebuild import rebuild_ledger, rebuild_run
from tests.export.test_provider import application_provider, no_global_provider  # noqa: F401
from tests.support.command import command


def library(name, **options):
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        configure()
    return trace.get_tracer("library").start_as_current_span(name, **options)


def parents(lab, **which):
    names = {span.span_id: span.name for span in lab.spans()}
    return {span.name: names.get(span.parent_id) for span in lab.spans(**which)}


def outcomes(lab):
    return {node.span.name: node.outcome for node in lab.rebuilt().nodes}


@step
def leaf():
    current_run().record_usage("m", input_tokens=5)


@step
def triaged():
    with library("triage"), library("route"):
        leaf()


@pytest.mark.parametrize("subprocess", [False, True])
def test_a_step_hangs_under_the_current_span(lab, subprocess):
    lab.run(triaged if not subprocess else in_child)
    found = parents(lab)
    assert (found["step leaf"], found["route"]) == ("route", "triage")
    assert found["triage"] == ("step in_child" if subprocess else "step triaged")
    assert lab.audit().verdict == "clean"


@step(subprocess=True)
def in_child():
    triaged.__wrapped__()


def test_tasks_and_threads_take_the_span_that_started_them(lab):
    def named(name):
        return step(lambda: None, id=name)

    @step
    async def later():
        pass

    @step
    async def main():
        with library("fan"), ThreadPoolExecutor() as pool:
            pool.submit(named("pooled")).result()
            thread = threading.Thread(target=named("threaded"))
            thread.start()
            thread.join()
            task = asyncio.create_task(later())
        await task

    lab.run(main)
    found = parents(lab)
    assert {found[f"step {name}"] for name in ("pooled", "threaded", "later")} == {"fan"}


def test_a_step_stays_under_its_caller_whatever_span_is_current(lab):
    @step(ignore=["outer"])
    def middle(outer):
        with trace.use_span(outer):
            leaf()
        with library("apart", context=Context()):
            step(lambda: None, id="other")()

    @step
    def main():
        with library("outer") as outer:
            middle(outer)

    lab.run(main)
    assert parents(lab)["step leaf"] == parents(lab)["step other"] == "step middle"


def test_a_kill_closes_the_request_that_was_in_flight(lab):
    @step
    def fetch():
        known = {"http.request.method": "GET", "url.full": "/?key=hunter2"}
        with library("GET", attributes=known):
            lab.die()

    @step
    def main():
        with library("triage"):
            leaf()
            fetch()

    configure()
    lab.kill(main)
    (request,) = lab.spans("GET")
    assert request.attributes == {"http.request.method": "GET", "noetic.outcome": "interrupted"}
    assert (parents(lab)["GET"], parents(lab)["step fetch"]) == ("step fetch", "triage")
    assert outcomes(lab)["triage"] == "interrupted"
    lab.run(main)
    assert parents(lab)["replay leaf"] == "triage"
    assert lab.audit().verdict == "clean"
    with lab.opened() as store:
        assert store.open_spans("r") == []


@pytest.mark.slow
def test_the_applications_provider_gets_the_spans_that_a_kill_left_open(lab):
    @step
    def main():
        with library("triage"):
            lab.die()

    exporter = application_provider()
    lab.kill(main)
    lab.run(main)
    sent = [f"{span.context.span_id:016x}" for span in exporter.get_finished_spans()]
    assert [sent.count(span.span_id) for span in lab.spans("triage")] == [1, 1]


@pytest.mark.slow
def test_no_kill_leaves_an_orphan(lab):
    configure()
    for moment in range(100):
        run_id = f"r{moment}"
        killed = lab.kill_at(moment, triaged, run_id=run_id)
        lab.run(triaged, run_id=run_id)
        lab.ledger(run_id)
        run = lab.rebuilt(run_id)
        assert run.complete and not run.anomalies
        if not killed:
            break
    assert 20 < moment < 99


@step(subprocess=True)
def dies_in_child():
    with library("GET"):
        os.kill(os.getpid(), signal.SIGKILL)


def test_the_spans_of_a_child_that_died_are_closed(lab):
    with pytest.raises(RunFailure):
        lab.run(dies_in_child)
    assert outcomes(lab)["GET"] == "interrupted"


def test_a_span_that_outlives_the_run_is_kept_only_if_a_step_needs_it(lab):
    exporter, leaked = application_provider(), []

    @step
    def main():
        leaked.extend(trace.get_tracer("library").start_span(name) for name in ("idle", "parent"))
        with trace.use_span(leaked[1]):
            leaf()

    lab.run(main)
    assert outcomes(lab)["parent"] == "unfinished" and "idle" not in outcomes(lab)
    assert "parent" in [span.name for span in exporter.get_finished_spans()]
    with lab.opened() as store:
        assert (store.open_spans("r"), store.counts().unsent) == ([], 0)


@pytest.mark.parametrize("lost", ["triage", "route"])
def test_a_step_keeps_its_place_when_a_librarys_span_is_filtered_out(lab, lost):
    lab.run(triaged)
    run = rebuild_run([span for span in lab.spans() if span.name != lost])
    (root,) = (node for node in run.nodes if node.step_id == "triaged")
    assert run.usage_under(root).input_tokens == 5
    assert rebuild_ledger(run) == lab.ledger()


def test_a_traced_database_driver_does_not_trace_our_own_commits_into_the_run(lab, monkeypatch):
    commit = SqlWriter.commit

    def traced(writer, pending):
        with library("INSERT"):
            commit(writer, pending)

    monkeypatch.setattr(SqlWriter, "commit", traced)
    lab.run(triaged)
    assert lab.spans("INSERT") == [] and lab.audit().verdict == "clean"


@contextlib.contextmanager
def framework(name):
    """As instrumentations do that take any ``BaseException`` for an error."""
    with library(name) as span:
        try:
            yield
        except BaseException as error:
            span.record_exception(error)
            span.set_attribute("error.type", type(error).__qualname__)
            span.set_status(trace.StatusCode.ERROR)
            raise


def test_a_pause_is_no_error_in_a_librarys_span_either(lab):
    exporter = application_provider()

    @step
    def main():
        with library("agent"), framework("graph"):
            step(lambda: None, id="refund", needs_approval=True)()

    lab.pause(main)
    assert outcomes(lab)["graph"] == outcomes(lab)["agent"] == "paused"
    assert all(span.status.is_ok for span in exporter.get_finished_spans())
    assert not any(span.status or "error.type" in span.attributes for span in lab.spans())


def test_a_live_run_shows_its_open_library_spans(lab):
    @step
    def main():
        with library("triage"):
            lab.note(command("show", "--json", "--store", lab.store).json["spans"][-1])

    lab.run(main)
    assert (lab.notes[0]["name"], lab.notes[0]["outcome"]) == ("triage", "running")


def test_a_killed_step_lasts_until_its_last_sign_of_life(lab, monkeypatch):
    put, signs = LifeSigns._put, threading.Semaphore(0)

    def counted(self, value):
        put(self, value)
        lab.note(self.name)
        signs.release()

    @step
    def slow():
        # The first sign may be from before this step began, or be a withdrawal.
        for _ in range(3):
            signs.acquire(timeout=60)
        lab.die()

    monkeypatch.setattr(LifeSigns, "_put", counted)
    lab.kill(slow)
    (span,) = lab.spans("step slow")
    assert 0.04e9 < span.end_ns - span.start_ns < time.time_ns() - span.start_ns
    with lab.opened() as store:
        assert store.get_value(lab.notes[0]) is None


def test_only_a_body_that_ran_counts_as_run(lab):
    @tool(needs_approval=True)
    def refund(order: int):
        return "done"

    def ran():
        return [node.ran for node in lab.rebuilt().nodes if node.kind == "execute_tool"]

    calls = [Reply(calls=[("refund", {"order": order})]) for order in (1, 2, "x")]
    clerk = Agent("clerk", ScriptedModel([*calls, "ok"]), tools=[refund])
    (first,) = lab.pause(clerk, "hi", capture_content=True)
    assert lab.values("gen_ai.tool.call.arguments") == ['{"order":1}']
    with lab.runtime() as runtime:
        runtime.approve(first.id)
    (second,) = lab.pause(clerk, "hi")
    with lab.runtime() as runtime:
        runtime.deny(second.id)
    lab.run(clerk, "hi")
    assert sum(ran()) == 1
    assert [attempt.executed for attempt in lab.rebuilt().attempts] == [2, 3, 3]
    lines = command("show", "--all", "--store", lab.store).out.splitlines()
    assert not [line for line in lines if "execute_tool" in line and "ran again" in line]
    assert len([line for line in lines if "✓ execute_tool" in line]) == 1


@pytest.mark.parametrize("within", ["tool", "model"])
def test_a_killed_call_has_its_captured_arguments_or_prompt(lab, within):
    @tool
    def refund(order: int):
        lab.die()

    def answer(request):
        lab.die(within == "model")
        return Reply(calls=[("refund", {"order": 7})])

    lab.kill(Agent("clerk", ScriptedModel(answer), tools=[refund]), "hi", capture_content=True)
    killed = lab.spans()[-1].attributes
    assert killed["noetic.outcome"] == "interrupted"
    if within == "tool":
        assert killed["gen_ai.tool.call.arguments"] == '{"order":7}'
    else:
        assert '"hi"' in killed["gen_ai.input.messages"]
