"""``call_model`` and ``invoke_tool``."""

from dataclasses import dataclass

import pytest

from noetic_otel import RunFailure, channel, current_run, loop, parallel, step, until
from noetic_otel.agent import Policy, ToolError, call_model, invoke_tool, tool
from noetic_otel.models import Reply, ScriptedModel


def echo():
    return ScriptedModel(
        lambda request: "/".join(m.text for m in request.messages if m.role == "user")
    )


def test_a_loop_of_turns_is_an_agent(harness):
    add = tool(lambda: 3, name="add")
    model = ScriptedModel(
        [Reply("Adding.", calls=[("add", {})]), Reply(calls=[("add", {})]), "It is 3."]
    )
    react = loop("react", [call_model("think", model, tools=[add])], until=until.no_tool_calls())
    assert harness.run(react, "sum?") == "It is 3."
    assert [m.role for m in model.requests[-1].messages] == ["user", *["assistant", "tool"] * 2]


def test_the_conversation_replays_and_is_part_of_a_calls_identity(harness):
    model, opening = echo(), ["a"]
    say = call_model("say", model, instructions=lambda: current_run().run_id)

    @step
    async def main():
        await say(opening[0])
        await say("b")
        if current_run().attempt < 3:
            raise OSError
        return await say("c")

    for calls in (2, 4):
        with pytest.raises(OSError):
            harness.run(main)
        assert len(model.requests) == calls
        opening[0] = "z"
    assert harness.run(main) == "z/b/c"
    assert (len(model.requests), model.requests[-1].system_prompt) == (5, "r")


def test_each_path_has_its_own_copy_of_the_conversation(harness):
    say = call_model("say", echo())

    @step
    async def main():
        await say("a")
        return await parallel.map("fan", say)(["x", "y"]), await say("b")

    assert harness.run(main) == (["a/x", "a/y"], "a/b")


def test_an_inbox_message_joins_the_conversation_once(harness):
    inbox, model = channel("inbox", mode="queue"), echo()
    chat = loop("chat", [call_model("say", model)], until=until.max_steps(1), inbox=inbox)

    @step
    async def main():
        await inbox.send("and this")
        return await chat("a")

    assert harness.run(main) == "a/and this"
    assert model.requests[-1].messages[-1].source == "system"


@dataclass
class Verdict:
    good: bool


def test_call_model_parses_its_output(harness):
    judge = call_model("judge", ScriptedModel(['{"good": true}']), output=Verdict)
    assert harness.run(judge, {"essay": "…"}) == harness.run(judge, {"essay": "…"}) == Verdict(True)


def test_invoke_tool_validates_decides_and_raises(harness):
    ran = []

    @tool
    def send(to: str, copies: int) -> Verdict:
        ran.append((to, copies))
        return Verdict(True)

    once = invoke_tool("once", send, args={"copies": 1})
    for _ in range(2):
        assert harness.run(once, {"to": "ops", "copies": 9}) == Verdict(True)
    with pytest.raises(ToolError, match=r"\$\.to"):
        harness.run(once, {"to": 5}, run_id="invalid")

    def under(mode):
        return invoke_tool("guarded", send, policies=[Policy.mode(mode)])

    given = '{"to": "all", "copies": 2}'
    with pytest.raises(RunFailure, match="approval_denied"):
        harness.run(under("plan"), given, run_id="g")
    assert [r.kind for r in harness.pause(under("manual"), given, run_id="g")] == ["approval"]
    harness.answer("approved")
    harness.run(under("manual"), given, run_id="g")
    assert harness.run(under("plan"), given, run_id="g") == Verdict(True)
    assert ran == [("ops", 1), ("all", 2)]
    assert harness.spans("execute_tool")[0].name == "execute_tool send"
