"""An edit under an agent, in a module that is deployed again, and what the audit charges for it."""

import importlib
import sys

import pytest

from noetic_otel import Retry, rehearse, step
from noetic_otel._rebuild.waste import wasted_steps
from noetic_otel._steps import definition

pytestmark = pytest.mark.slow

PROGRAM = """
from asyncio import gather
from noetic_otel import loop, step, until
from noetic_otel.agent import Agent, call_model, tool
from noetic_otel.models import Price, Reply, ScriptedModel, TokenUsage
from tests.support.lab import die

dies = "never"

def model(name, **arguments):
    def script(request):
        usage, last = TokenUsage(input_tokens=1_000_000, output_tokens=0), request.messages[-1]
        if last.role != "tool":
            return Reply(calls=[(name, arguments)], usage=usage)
        die(dies == "inside")
        return Reply(last.content, usage=usage)

    return ScriptedModel(script, price=Price(input=1, output=1))

@step
def fetch():
    return "{fetched}"

@tool({options})
def look():
    {comment}
    return "{looked} " + fetch()

@tool(idempotent=True)
def unused():
    return "{unused}"

def late():
    @tool({options})
    def look():
        return "{looked} " + fetch()

    return [look]

@tool(idempotent=True)
async def ask_helper(task: str):
    for topic in "ab":
        built = Agent("built", model("look"), tools=[look], instructions=topic)
        answer = await built(task)
    return answer.text

def expert(topic):
    return Agent("expert", model("look"), tools=[look], instructions=topic)

experts = {{topic: expert(topic + "{expert}") for topic in "ab"}}

@tool(idempotent=True)
async def ask_experts(task: str):
    return [(await each(task)).text for each in experts.values()][0]

@step
async def builds():
    return (await expert("c")("go")).text

def prompt():
    return "{told}"

told = Agent("told", model("look"), tools=[look], instructions=prompt)
helper = Agent("helper", model("look"), tools=[look], instructions="{helper}")
clerk = Agent("clerk", {clerk}, instructions="{prompt}", version={version})

@step
async def above():
    return (await clerk("go")).text

@step
async def main():
    answer = await {top}
    die(dies == "after")
    return str(answer)
"""
HARMLESS = "idempotent=True"
USUAL = dict.fromkeys(("fetched", "looked", "unused", "helper", "prompt"), "old") | {
    "expert": "old",
    "told": "old",
    "options": HARMLESS,
    "comment": "",
    "clerk": "model('look'), tools=[look, unused]",
    "version": None,
    "top": "clerk('go')",
}
LATE = {"clerk": "model('look'), tools=late"}
SUB = {"clerk": "model('ask_helper', task='go'), tools=[helper.as_tool()]"}
BUILT = {"clerk": "model('ask_helper', task='go'), tools=[ask_helper]"}
EXPERTS = {"clerk": "model('ask_experts', task='go'), tools=[ask_experts]"}
AS_TOOLS = {"clerk": "model('a', task='go'), tools=[experts[it].as_tool(name=it) for it in 'ab']"}
PINNED, EFFECT = {"options": f"{HARMLESS}, version=1"}, {"options": ""}
RAISED, EDIT = {"options": f"{HARMLESS}, version=2"}, {"looked": "new"}
RERUN, STALE = ("rerun", "code_changed"), ("stale_code", "source_changed")


@pytest.fixture
def deploy(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def deploy(edits, dies="never"):
        (tmp_path / "desk.py").write_text(PROGRAM.format(**USUAL | edits))
        sys.modules.pop("desk", None)
        importlib.invalidate_caches()
        # A new process has built nothing yet.
        monkeypatch.setattr(definition, "_latest", {})
        module = importlib.import_module("desk")
        module.dies = dies
        return module.main

    yield deploy
    del sys.modules["desk"]


def outcome(lab):
    """The findings, and the dollars that were spent twice, on which the index must agree."""
    audit, run = lab.audit(), lab.rebuilt()
    wasted = [node for node, it in wasted_steps(run, audit).items() if it.kind == "spent_twice"]
    dollars = audit.spent_twice.cost_usd or 0
    assert sum(run.own_cost(node).cost_usd or 0 for node in wasted) == dollars
    return [(it.kind, it.cause) for it in audit.findings if it.kind != "value_changed"], dollars


CASES = {
    "prompt": ({}, {"prompt": "new"}, "old old", [RERUN], 2),
    "tool": ({}, EDIT, "new old", [RERUN], 2),
    "step under a tool": ({}, {"fetched": "new"}, "old new", [RERUN], 2),
    "step above": ({"top": "above()"}, EDIT, "new old", [RERUN, RERUN], 2),
    "no edit that counts": ({}, {"unused": "new", "comment": "# Why."}, "old old", [], 0),
    "version": (PINNED, EDIT | {"fetched": "new"}, "old old", [], 0),
    "new version": (PINNED, RAISED, "old old", [RERUN], 2),
    "side effect": (EFFECT, EDIT, "old old", [STALE], 0),
    "side effect under a step": (EFFECT | {"top": "above()"}, EDIT, "old old", [STALE], 0),
    "agent's version": ({"version": 1}, EDIT, "old old", [STALE], 0),
    "late": (LATE, {}, "old old", [], 0),
    "late edit": (LATE, EDIT, "new old", [RERUN], 2),
    "late version": (LATE | PINNED, {"unused": "new"}, "old old", [], 0),
    "late new version": (LATE | PINNED, RAISED, "old old", [RERUN], 2),
    "sub-agent": (SUB, {}, "old old", [], 0),
    "sub-agent's tool": (SUB, EDIT, "new old", [RERUN], 4),
    "sub-agent's prompt": (SUB, {"helper": "new"}, "old old", [RERUN], 4),
    "namesakes": (EXPERTS, {}, "old old", [], 0),
    "namesakes' prompts": (EXPERTS, {"expert": "new"}, "old old", [RERUN], 6),
    "namesakes as tools": (AS_TOOLS, {}, "old old", [], 0),
    "namesake that a step builds": ({"top": "builds()"}, {}, "old old", [], 0),
    "order of tools": ({}, {"clerk": "model('look'), tools=[unused, look]"}, "old old", [], 0),
    "prompt's function": ({"top": "told('go')"}, {"told": "new"}, "old old", [RERUN], 2),
    "sub-agent's side effect": (SUB | EFFECT, EDIT, "old old", [STALE], 0),
}


@pytest.mark.parametrize("case", CASES)
def test_an_edit_under_a_finished_agent(lab, deploy, case):
    before, edit, answer, findings, dollars = CASES[case]
    lab.kill(deploy(before, dies="after"))
    assert lab.run(deploy(before | edit)) == answer
    assert outcome(lab) == (findings, dollars)


def test_an_agent_that_is_built_again_in_one_process_replaces_the_old_one(lab, deploy):
    lab.kill(main := deploy({"top": "above()"}, dies="after"))
    desk = sys.modules["desk"]
    lab.run(desk.above, run_id="earlier")
    old = desk.clerk
    desk.clerk = desk.Agent(old.name, desk.model("look"), tools=[desk.look], instructions="new")
    lab.run(main)
    assert outcome(lab) == ([RERUN, RERUN], 2)


def test_namesakes_in_the_process_are_no_edit(lab, deploy):
    main = deploy(BUILT, dies="after")
    lab.run(main, run_id="earlier")
    lab.kill(main)
    desk = sys.modules["desk"]
    desk.tool(desk.ask_helper.__wrapped__, idempotent=True, version=1)
    lab.run(main)
    assert outcome(lab) == ([], 0)


@pytest.mark.parametrize("edit", [EDIT, {"fetched": "new"}])
def test_an_unfinished_agent_keeps_its_results_and_is_not_asked_again_later(lab, deploy, edit):
    lab.kill(deploy({}, dies="inside"))
    lab.kill(deploy(edit, dies="after"))
    assert lab.run(deploy(edit)) == "old old"
    assert outcome(lab) == ([STALE], 0)


def test_an_agent_that_finished_on_a_resume_still_knows_its_tools(lab, deploy):
    lab.kill(deploy({}, dies="inside"))
    lab.kill(deploy({}, dies="after"))
    assert lab.run(deploy(EDIT)) == "new old"
    assert outcome(lab) == ([RERUN], 2)


@pytest.mark.parametrize("edit", [EDIT, {"version": 2}, {"top": "clerk('again')"}])
def test_a_second_conversation_is_charged_in_full_through_a_kill(lab, deploy, edit):
    lab.kill(deploy({}, dies="after"))
    lab.kill(deploy(edit, dies="inside"))
    lab.run(deploy(edit))
    assert outcome(lab)[1] == 2


@pytest.mark.parametrize("body", ["clerk", "call_model('turn', model('look'), tools=[look])"])
def test_a_loop_is_charged_for_each_pass_once(lab, deploy, body):
    looped = {"top": f"loop('twice', {body}, until=until.max_steps(2))('go')"}
    lab.kill(deploy(looped, dies="after"))
    assert "new old" in lab.run(deploy(looped | EDIT))
    assert outcome(lab)[1] == lab.audit().spent.cost_usd / 2


def test_a_conversation_that_a_retry_throws_away_is_lost(lab, deploy):
    deploy({})
    answers = []

    @step(retry=Retry(2, initial_delay=0))
    async def picky():
        answers.append(await sys.modules["desk"].clerk("go"))
        assert len(answers) == 2

    lab.run(picky)
    run = lab.rebuilt()
    wasted = wasted_steps(run, lab.audit())
    assert [call in wasted and wasted[call].kind for call in run.calls] == [
        "lost", "lost", False, False,
    ]  # fmt: skip


def test_a_rehearsal_prices_each_of_several_concurrent_agents(lab, deploy):
    three = {"top": "gather(*map(clerk, 'abc'))"}
    lab.kill(deploy(three, dies="after"))
    deploy(three | {"prompt": "new"})
    (report,) = rehearse(step="desk:main", store=lab.store)
    assert (report.verdict, report.cost.cost_usd) == ("repeats", 6)


def test_a_rehearsal_foretells_it(lab, deploy):
    def rehearsed(edits, *run_ids):
        deploy(edits)
        reports = rehearse(*run_ids, step="desk:main", store=lab.store)
        return {
            it.run_id: (
                it.verdict,
                it.cost.cost_usd,
                "source_changed" in [s.cause for s in it.steps],
            )
            for it in reports
        }

    lab.run(deploy({}), run_id="completed")
    lab.kill(deploy({}, dies="inside"), run_id="unfinished")
    lab.kill(deploy(EFFECT, dies="after"), run_id="effect")
    for prompt in ("older", "old"):
        lab.kill(deploy({"prompt": prompt}, dies="after"), run_id="finished")
    assert rehearsed(EDIT, "completed", "unfinished", "effect", "finished") == {
        "completed": ("replays", None, True),
        "unfinished": ("replays", None, True),
        "effect": ("replays", None, True),
        "finished": ("repeats", 2, False),
    }
    assert rehearsed(EFFECT | {"prompt": "new"}, "effect") == {"effect": ("replays", None, True)}
