import contextlib
import json
import subprocess
import sys

import psutil
import pytest

from noetic_otel import Retention, RunFailure, UsageError, spawn, step
from noetic_otel.agent import Policy
from noetic_otel.agent.context import Layer
from noetic_otel.models import Reply, ScriptedModel
from noetic_otel.workflow import workflow, write_workflow
from tests.support.processes import wait_until
from tests.workflow.documents import doc, node, registry_of, say, seq, use


def run(lab, root, input="x", *, allow_code=False, **registered):
    return lab.run(
        workflow(doc(root), registry_of(lab, **registered), allow_code=allow_code), input
    )


def test_nodes_pass_text_and_other_values_as_json(each):
    root = seq(
        "s", say("a"), use("t", "echo", value={"value": [1, None]}), use("u", "echo"), say("b")
    )
    assert run(each, root, {"k": 1}) == "b([1,null])"
    assert each.notes == ["a", {"value": [1, None]}, [1, None], "b"]
    assert each.findings() == []


@pytest.mark.parametrize(("input", "output"), [("STRASSE b", "one"), ("B", "two"), ("-", "other")])
def test_a_conditional_takes_the_first_match_ignoring_case(lab, input, output):
    routes = [{"match": "straße", "target": say("one")}, {"match": "b", "target": say("two")}]
    root = node("conditional", "c", routes=routes, default=say("other"))
    assert run(lab, root, input) == f"{output}({input})"


def test_a_conditional_with_no_default_passes_its_input(lab):
    assert run(lab, node("conditional", "c", routes=[{"match": "z", "target": say("a")}])) == "x"


@pytest.mark.parametrize(
    ("fields", "output"),
    [
        ({"mode": "settle"}, "b(x)"),
        ({"mode": "settle", "merge": "first"}, "a(x)"),
        ({"mode": "settle", "merge": "concat", "concurrency": 2.0}, "a(x)\nb(x)"),
        ({"mode": "race", "concurrency": 1}, "a(x)"),
    ],
)
def test_parallel_merges_its_successes_in_order(lab, fields, output):
    paths = [use("f", "boom"), say("a"), say("b"), use("g", "boom")]
    assert run(lab, node("parallel", "p", paths=paths, **fields)) == output


def test_each_runs_on_every_item(lab):
    root = node("parallel", "p", mode="all", each=say("a"), over="items", merge="concat")
    assert run(lab, root, {"items": ["x", {"n": 1}]}) == 'a(x)\na({"n":1})'
    step = workflow(doc(root), registry_of(lab))
    assert lab.run(step, '```json\n{"items": []}\n```', run_id="none") == ""
    for number, input in enumerate(["prose", "[1]", '{"items": "abc"}']):
        with pytest.raises(UsageError, match="INVALID_FORK_INPUT"):
            lab.run(step, input, run_id=f"bad{number}")


@pytest.mark.parametrize(
    ("until", "passes"),
    [
        ({"kind": "max_steps", "count": 3}, 3),
        ({"kind": "output_contains", "text": "a(a("}, 2),
        ({"kind": "output_equals", "text": "a(x)"}, 1),
        ({"kind": "no_tool_calls"}, 1),
        ({"kind": "max_cost", "usd": 0}, 1),
        ({"kind": "max_duration", "seconds": 0}, 1),
        (
            {
                "kind": "any",
                "predicates": [{"kind": "converged"}, {"kind": "max_steps", "count": 2}],
            },
            2,
        ),
        ({"kind": "decide", "text": "Done?", "model": "judge", "view": "none"}, 2),
    ],
)
def test_a_loop_stops_on_each_kind_of_until(lab, until, passes):
    judge = ScriptedModel(lambda r: json.dumps({"done": int("a(a(" in r.messages[0].text)}))
    run(lab, node("loop", "l", body=say("a"), until=until), models={"judge": judge})
    assert len(lab.notes) == passes


def test_decide_and_route_switch_nodes(lab):
    judge = ScriptedModel(['{"route": 0.9, "ok": 0.25}'])
    boolean = {"kind": "boolean", "text": "?"}
    asked = node("decide", "d", model="judge", questions={"ok": boolean})
    cases = {"false": say("no"), "true": asked}
    root = node(
        "route_switch", "r", model="judge", question=boolean, cases=cases, uncertain=say("u")
    )
    answer = json.loads(run(lab, root, models={"judge": judge}))["answers"]["ok"]
    assert (answer["value"], answer["probability"]) == (False, 0.25)


def test_layers_spawn_and_schedule(lab):
    model = ScriptedModel(lambda request: " ".join(m.text for m in request.messages))
    layers = [Layer("memo", recall=lambda _: "REMEMBER")]
    bare = node("spawn", "s", child=say("b"), layers=[])
    paths = [say("a"), bare]
    fan = node("parallel", "p", mode="all", paths=paths, merge="concat")
    root = node("with_context", "w", layers=["memo"], child=fan)
    inside, spawned = run(lab, root, model=model, layers=layers).rsplit("\n", 1)
    assert "REMEMBER" in inside and spawned == "x"
    ticking = node("schedule", "t", step=use("e", "echo", value=1), interval=0.01)
    timed = workflow(doc(node("spawn", "s", child=ticking, timeout=0.2)), registry_of(lab))
    with pytest.raises(RunFailure, match="step_timeout"):
        lab.run(timed, run_id="timed")


def test_subflows_suffix_their_ids_and_a_ref_may_be_registered_late(lab):
    workflows = {}
    inner = doc(seq("s", say("a"), node("subflow", "deep", ref="late", input="fixed")))
    root = seq("s", say("a"), node("subflow", "sub", document=inner))
    flow = workflow(doc(root), registry_of(lab, workflows=workflows))
    with pytest.raises(UsageError, match="UNKNOWN_WORKFLOW_REFERENCE"):
        lab.run(flow, "x")
    assert lab.notes == []
    workflows["late"] = json.dumps(doc(say("a", "late")))
    assert lab.run(spawn("outer", flow), "x", run_id="2") == "late(fixed)"
    ids = lab.values("noetic.node.id", "call_model", run_id="2")
    assert ids == ["a", "a-sub", "a-deep-sub"]


def test_code_runs_in_a_child_process_from_stdin_to_stdout(each):
    code = "import sys; print(sys.stdin.read().upper())"
    assert (
        run(each, node("run_code", "c", execute=code), "é" * 10**5, allow_code=True) == "É" * 10**5
    )


def test_code_is_retried_and_uses_its_registered_python(lab, tmp_path):
    mark = str(tmp_path / "mark")
    code = f"import os\nif not os.path.exists({mark!r}): open({mark!r}, 'w'); 1/0\n"
    code += "print(__debug__)"
    retry = {"max_attempts": 2, "initial_delay": 0}
    root = node("run_code", "c", execute=code, retry=retry, subprocess="fast")
    assert run(lab, root, allow_code=True, subprocesses={"fast": [sys.executable, "-O"]}) == "False"
    assert len(lab.events("step.retry")) == 1


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("1/0", "status 1. ZeroDivisionError"),
        ("while True: print('x' * 10**6)", "more than 16 MiB"),
        ("import time; time.sleep(100)", "step_timeout"),
    ],
)
def test_code_that_fails_floods_or_hangs(lab, code, said):
    timeout = 0.3 if "sleep" in code else 100
    root = node("spawn", "s", child=node("run_code", "c", execute=code), timeout=timeout)
    with pytest.raises(RunFailure, match=said):
        run(lab, root, "x" * 10**6, allow_code=True)


def test_a_denied_tool_runs_zero_times(lab):
    policies = [Policy.rules({"charge": "deny"})]
    with pytest.raises(RunFailure, match="approval_denied"):
        run(lab, use("t", "charge", amount=5), policies=policies)
    model = ScriptedModel([Reply(calls=[("charge", {"amount": 5})])])
    asking = doc(say("a") | {"tools": ["charge"]})
    lab.run(workflow(asking, registry_of(lab, model=model, policies=policies)), "x", run_id="m")
    assert lab.values("noetic.tool.decision", run_id="m") == ["denied"]
    assert lab.notes == []


def test_a_tool_waits_for_approval(lab):
    registry = registry_of(lab, policies=[Policy.mode("manual")])
    flow = workflow(doc(use("t", "charge", amount=5)), registry)
    [request] = lab.pause(flow)
    assert lab.notes == []
    lab.answer("approve", request)
    assert (lab.run(flow), lab.notes) == ('{"charged":5}', ["charged 5"])


def test_a_killed_document_resumes_without_repeating_anything(lab):
    root = seq("s", say("a"), use("pay", "charge", amount=5), say("m"), use("k", "die"), say("b"))
    flow = workflow(doc(root), registry_of(lab))
    lab.kill(flow, "x")
    assert lab.run(workflow(doc(root), registry_of(lab)), "x") == "b(survived)"
    assert lab.notes == ["a", "charged 5", "m", "b"]
    assert lab.findings() == []


@pytest.mark.slow
def test_a_kill_at_any_commit_gives_the_same_result(lab):
    fan = node("parallel", "p", mode="all", paths=[say("a"), say("b")], merge="concat")
    looped = node("loop", "l", body=say("c"), until={"kind": "max_steps", "count": 2})
    flow = workflow(doc(seq("s", fan, looped)), registry_of(lab))
    for moment in range(1, 200, 5):
        killed = lab.kill_at(moment, flow, "x", run_id=(run_id := f"r{moment}"))
        assert lab.run(flow, "x", run_id=run_id) == "c(c(a(x)\nb(x)))"
        assert lab.audit(run_id).verdict == "clean"
        if not killed:
            break
    assert moment > 30


@pytest.mark.parametrize(
    ("before", "after", "output"),
    [
        (say("n", "old"), say("n", "new"), "new(x)"),
        (use("n", "echo", value=1), use("n", "echo", value=2), "2"),
        (node("run_code", "n", execute="print(1)"), node("run_code", "n", execute="print(2)"), "2"),
        (
            node("conditional", "n", routes=[{"match": "x", "target": say("a")}]),
            node("conditional", "n", routes=[{"match": "y", "target": say("a")}]),
            "x",
        ),
        (
            node("subflow", "n", document=doc(say("a")), input="1"),
            node("subflow", "n", document=doc(say("a")), input="2"),
            "a(2)",
        ),
    ],
)
def test_an_edited_node_is_never_served_its_old_value(lab, before, after, output):
    def flow(edited):
        document = workflow(doc(seq("s", edited)), registry_of(lab), allow_code=True)

        @step
        async def main():
            result = await document("x")
            lab.die()
            return result

        return main

    lab.kill(flow(before))
    assert lab.run(flow(after)) == output
    assert lab.findings()


def test_a_receipt_does_not_serve_another_tool_under_the_same_id(lab):
    root = seq("s", use("n", "charge", amount=5), say("m"), use("k", "die"))
    lab.kill(workflow(doc(root), registry_of(lab)), "x")
    root["steps"][0]["tool_name"] = "refund"
    [request] = lab.pause(workflow(doc(root), registry_of(lab)), "x")
    assert (request.cause, lab.notes) == ("unmatched", ["charged 5", "m"])


def planned(lab, drafts, **options):
    registry, model = registry_of(lab), ScriptedModel(drafts)
    plan = write_workflow("plan", model, registry, **options)

    @step
    async def main(task: str) -> str:
        return await workflow(await plan(task), registry)(task)

    return main, model


def test_a_model_mends_its_document_and_a_resume_runs_that_same_one(lab):
    good = json.dumps(doc(seq("s", say("a"), use("k", "die"), say("b"))))
    code = json.dumps(doc(node("run_code", "c", execute="print(1)")))
    main, model = planned(lab, ["Sure!", code, f"```json\n{good}\n```"])
    tiny = Retention(max_entries=1, max_entry_bytes=20)
    assert lab.run(main, "x", run_id="whole") == "b(survived)"
    assert "line 1, column 1" in model.requests[1].messages[-1].text
    assert "$.root: It runs code" in model.requests[2].messages[-1].text
    briefing = model.requests[0].system_prompt
    assert '"name":"charge"' in briefing and "run_code" not in briefing
    lab.kill(main, "x", retention=tiny)
    main, model = planned(lab, [json.dumps(doc(say("other")))])
    assert lab.run(main, "x", retention=tiny) == "b(survived)"
    assert model.requests == []
    assert lab.values("noetic.workflow.revisions") == [2]


def test_revisions_run_out_and_a_later_attempt_asks_once_more(lab):
    main, model = planned(lab, ["a", "b"], max_revisions=1)
    with pytest.raises(RunFailure, match=r"model_parse_error.*after 1 revisions"):
        lab.run(main, "x")
    main, model = planned(lab, ["unasked", json.dumps(doc(say("a")))], max_revisions=1)
    assert (lab.run(main, "x"), len(model.requests)) == ("a(x)", 1)


@pytest.mark.parametrize(
    "start",
    [
        "Runtime(':memory:').run_sync(workflow(document, allow_code=True), '')",
        "Shell().run(shlex.join([sys.executable, '-c', code]) + '; true')",
    ],
)
def test_a_command_dies_with_a_killed_runtime(tmp_path, start):
    code = (
        "import os, sys, time; time.sleep(0.3); open('pid', 'w').write(str(os.getpid()));"
        " time.sleep(60)"
    )
    program = (
        "import shlex, sys; from noetic_otel import Runtime; from noetic_otel.agent import Shell;"
        f" from noetic_otel.workflow import workflow; code = {code!r};"
        f" document = {doc(node('run_code', 'c', execute=code))!r}; {start}"
    )
    pid = tmp_path / "pid"
    with subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path) as runtime:
        try:
            wait_until(lambda: pid.exists() and pid.read_text())
            child = psutil.Process(int(pid.read_text()))
        finally:
            runtime.kill()
    with contextlib.suppress(psutil.NoSuchProcess):
        wait_until(lambda: child.status() == psutil.STATUS_ZOMBIE)
