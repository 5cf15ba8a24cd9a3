from dataclasses import dataclass

import anyio
import pytest

from noetic_otel import Budget, RunFailure, RunPaused, Runtime, UsageError, current_run
from noetic_otel.agent import Agent, Hooks, tool
from noetic_otel.agent.context import Layer
from noetic_otel.agent.sessions import Session
from noetic_otel.models import Message, Price, Reply, ScriptedModel
from tests.context.parts import agreeable, counter, saying, shown
from tests.support.command import command
from tests.support.providers import Answer, Fail, ProviderServer

pytestmark = pytest.mark.anyio


def scripted(**options):
    """Hangs on "hang", calls a tool on "call", raises on "fail", and otherwise echoes."""

    def script(request):
        last = [m for m in request.messages if m.source != "system"][-1].text
        special = {
            "hang": Reply("never", delay=600),
            "call": Reply(calls=[("work", {})]),
            "fail": ValueError("broken"),
        }
        return special.get(last, Reply(f"re {last}", thinking="hm"))

    return ScriptedModel(script, price=Price(input=1, output=1), **options)


def said(session):
    return [message.text for message in session.log().messages()]


async def until(condition):
    with anyio.fail_after(30):
        while not condition():
            await anyio.sleep(0.005)


def gated():
    entered, gate = anyio.Event(), anyio.Event()

    @tool
    async def work() -> str:
        entered.set()
        await gate.wait()
        return "worked"

    return Agent("a", scripted(), tools=[work]), entered, gate


async def test_three_messages_sent_during_a_turn_make_one_more_turn(runtime):
    agent, entered, gate = gated()
    async with Session(runtime, agent) as session:
        assert session.status == "idle"
        await session.send("call")
        await entered.wait()
        for text in "123":
            await session.send(text)
        assert (session.status, session.queued) == ("generating", ("1", "2", "3"))
        gate.set()
        response = await session.response()
    assert [item.text for item in response.items] == ["1", "2", "3", "re 3"]
    assert len(runtime._store.list_runs()) == 2


async def test_an_interrupt_cancels_the_turn_and_goes_first(runtime):
    model = scripted()
    async with Session(runtime, Agent("a", model)) as session:
        await session.send("hang")
        await until(lambda: model.requests)
        await session.send("queued")
        await session.send("urgent", mode="interrupt")
        assert session.status == "aborting"
    assert said(session) == ["hang", "urgent", "queued", "re queued"]
    turns = [event.type async for event in session.events() if event.type.startswith("turn_")]
    assert turns == ["turn_started", "turn_aborted", "turn_started", "turn_completed"]


async def test_between_rounds_joins_the_turn_or_starts_one(runtime):
    agent, entered, gate = gated()
    async with Session(runtime, agent) as session:
        await session.send("call", mode="between_rounds")
        await entered.wait()
        await session.send("also", mode="between_rounds")
        gate.set()
    assert said(session) == ["call", "", "worked", "also", "re also"]
    assert len(runtime._store.list_runs()) == 1
    assert [e.type async for e in session.events()].count("inbox_injected") == 1


async def test_an_abort_sees_a_started_tool_through_and_keeps_the_queue(runtime):
    agent, entered, gate = gated()
    async with Session(runtime, agent) as session:
        assert not await session.abort()
        await session.send("call")
        await entered.wait()
        await session.send("next")
        assert await session.abort()
        gate.set()
    assert said(session) == ["call", "", "worked", "next", "re next"]


async def test_a_failed_turn_leaves_the_session_usable(runtime):
    work = tool(lambda: "x", name="work")
    async with Session(runtime, Agent("a", scripted(), tools=[work]), budget=Budget(steps=3)) as s:
        for text, kind in (("fail", "step_failed"), ("call", "budget_exceeded")):
            with pytest.raises(RunFailure) as raised:
                await s.ask(text)
            assert raised.value.kind == kind
            with pytest.raises(RunFailure, match=kind):
                await Session(runtime, Agent("a", scripted())).response()
            assert (await s.ask("again")).text == "re again"


@pytest.mark.parametrize("answer", ["approve", "abort", "cancel"])
async def test_a_turn_waits_for_a_person_and_then_the_queue_goes_on(runtime, answer):
    ran = []
    work = tool(lambda: ran.append(1), name="work", needs_approval=True)
    async with Session(runtime, Agent("a", scripted(), tools=[work])) as session:
        with pytest.raises(RunPaused) as paused:
            await session.ask("call")
        await session.send("after")
        assert session.status == "paused"
        if answer == "approve":
            runtime.approve(paused.value.request_ids[0])
        elif answer == "abort":
            await session.abort()
        else:
            runtime.cancel(paused.value.run_id)
        assert (await session.response()).text == "re after"
    assert (ran, runtime.pending()) == ([1] if answer == "approve" else [], [])


async def test_streams_usage_and_traces_span_the_turns(runtime, tmp_path):
    heard = []

    async def listen():
        heard.extend([piece async for piece in session.text()])

    session = Session(
        runtime, Agent("a", scripted()), "t", resource_id="ann", layers=[counter("n")]
    )
    async with anyio.create_task_group() as group, session:
        group.start_soon(listen)
        first, second = await session.ask("one"), await session.ask("two")
    assert "".join(heard) == "re onere two"
    assert [piece async for piece in session.reasoning()] == ["hm", "hm"]
    assert [item async for item in session.items()] == [*first.items, *second.items]
    assert session.usage == first.usage + second.usage and first.cost_usd > 0
    assert Session(runtime, Agent("a", scripted()), "t").usage == session.usage
    assert second.view_tokens["n"] > 0
    runs = command("runs", "--store", str(tmp_path / "store.db"), "--session", "t", "--json").json
    assert {run["run_id"] for run in runs} == {first.run_id, second.run_id}


async def test_only_the_resource_layer_is_shared_and_both_outlast_a_restart(tmp_path):
    async def turn(thread):
        model = agreeable()
        layers = [counter(scope, scope, placement="live") for scope in ("thread", "resource")]
        with Runtime(tmp_path / "store.db") as runtime:
            session = Session(runtime, Agent("a", model), thread, resource_id="ann", layers=layers)
            async with session:
                await session.ask("hi")
        return [line for line in shown(model).splitlines() if "=" in line and "<" not in line]

    assert await turn("a") == ["thread=0", "resource=0"]
    assert await turn("b") == ["thread=0", "resource=1"]
    assert await turn("a") == ["thread=1", "resource=2"]


async def test_the_first_message_sets_the_options_even_for_another_process(runtime):
    model, extra = agreeable(), saying("extra", "EXTRA")
    agent = Agent("a", model, instructions=lambda: current_run().state["tone"])
    sender = Session(runtime, agent)
    await sender.send("1", state={"tone": "dry"}, layers=[extra], resource_id="ann")
    await sender.send("2", state={"tone": "wet"}, resource_id="bob")
    async with Session(runtime, agent) as unaware:
        with pytest.raises(UsageError, match="other_layers"):
            await unaware.response()
    async with Session(runtime, agent, other_layers=[extra]) as session:
        response = await session.response()
    assert model.requests[0].system_prompt == "dry" and "EXTRA" in shown(model)
    assert runtime._store.get_run(response.run_id).resource_id == "ann"


async def test_two_holders_of_a_thread_answer_each_message_once(runtime, tmp_path):
    model = scripted()
    with Runtime(tmp_path / "store.db") as other:
        one, two = Session(runtime, Agent("a", model)), Session(other, Agent("a", model))
        async with one, two:
            await one.send("hang")
            await until(lambda: model.requests)
            await two.send("0", mode="interrupt")
            await two.response()
            for n in range(1, 5):
                await (one, two)[n % 2].send(str(n))
                await anyio.sleep(0)
    assert [text for text in said(one) if text.isdigit()] == list("01234")


async def test_an_error_in_the_block_leaves_as_itself_and_the_turn_is_taken_up_later(runtime):
    model = scripted()
    with pytest.raises(KeyError):
        async with Session(runtime, Agent("a", model)) as session:
            await session.send("hang")
            await until(lambda: model.requests)
            raise KeyError
    async with Session(runtime, Agent("a", agreeable())) as session:
        assert [item.text for item in (await session.response()).items] == ["hang", "ok"]


async def test_an_export_seeds_a_thread_of_the_same_name_elsewhere(runtime):
    session = Session(runtime, Agent("a", scripted()))
    session.seed([Message("user", "old"), Message("assistant", "older")])
    async with session:
        await session.ask("one")
    with pytest.raises(UsageError, match="SESSION_NOT_EMPTY"):
        session.seed([])
    with Runtime(":memory:") as elsewhere:
        async with Session(elsewhere, Agent("a", scripted())) as copy:
            with pytest.raises(UsageError, match="LOG_INVALID"):
                copy.seed(session.log().to_jsonl()[:-9])
            copy.seed(session.log().to_jsonl())
            await copy.ask("two")
            assert said(copy) == ["old", "older", "one", "re one", "two", "re two"]


async def test_a_preview_is_the_next_view_and_changes_nothing(runtime):
    def counts(context):
        context.state = (context.state or 0) + 1
        return f"view {context.state}"

    model = agreeable()
    layers = [counter("n", "thread"), Layer("views", scope="thread", recall=counts)]
    async with Session(runtime, Agent("a", model, instructions="Hi."), layers=layers) as session:
        for text in ("one", "two"):
            previews = [await session.preview(text), await session.preview(text)]
            await session.ask(text)
            assert previews[0] == previews[1]
            assert previews[0].messages == model.requests[-1].messages
    assert len(runtime._store.list_runs()) == 2


@dataclass
class Answered:
    sure: bool


async def test_typed_output_keys_and_bad_messages(runtime):
    agent = Agent("a", ScriptedModel(['{"sure": true}']), output=Answered)
    async with Session(runtime, agent) as session:
        with pytest.raises(UsageError, match="NO_RESPONSE"):
            await session.response()
        for bad in ({"mode": "now"}, {"state": {"a": object()}}, {"resource_id": ""}):
            with pytest.raises(UsageError):
                await session.send("x", **bad)
        with pytest.raises(UsageError, match="empty"):
            await session.send("")
        assert [await session.send("x", key="k") for _ in range(2)] == [True, False]
        assert (await session.response()).output == Answered(True)
    with pytest.raises(UsageError, match="NO_STEP_CONFIGURED"):
        Session(runtime, print)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_429_is_a_rate_limit_and_missing_cache_figures_stay_absent(runtime):
    with ProviderServer([Fail(429), Answer("hi")]) as server:
        async with Session(runtime, Agent("a", server.model("openai"), max_retries=0)) as session:
            with pytest.raises(RunFailure, match="model_rate_limit"):
                await session.ask("one")
            response = await session.ask("two")
    [chat] = [s for s in runtime._store.spans(response.run_id) if s.name.startswith("chat")]
    assert not [name for name in chat.attributes if "cache" in name]


def asking(name, ran, **options):
    work = tool(lambda: ran.append("work"), name="work", needs_approval=True)
    return Agent(name, scripted(), tools=[work], **options)


async def test_an_open_turn_outlasts_a_new_version_and_waits_out_a_new_name(runtime):
    ran = []
    async with Session(runtime, asking("a", ran)) as session:
        with pytest.raises(RunPaused):
            await session.ask("call")
    runtime.approve(runtime.pending()[0].id)
    async with Session(runtime, asking("b", ran)) as session:
        with pytest.raises(UsageError, match="another name"):
            await session.ask("next")
    async with Session(runtime, asking("a", ran, version=2)) as session:
        assert (await session.response()).text == "re next"
    assert ran == ["work"]


async def test_a_turn_that_fails_before_it_hears_its_messages_hands_them_on(runtime):
    faults = [OSError("down")]

    def init(_):
        if faults:
            raise faults.pop()

    hooks = Hooks(on_user_message=lambda text: str(int(text)))
    agent, layers = Agent("a", scripted(), hooks=hooks), [Layer("l", init=init)]
    async with Session(runtime, agent, layers=layers) as session:
        with pytest.raises(OSError):
            await session.ask("1")
    session = Session(runtime, agent, layers=layers)
    assert session.queued == ("1",)
    await session.send("poison")
    await session.send("2")
    async with session:
        with pytest.raises(ValueError):
            await session.response()
        await session.ask("3")
    assert said(session) == ["1", "2", "3", "re 3"]


async def test_waiting_on_a_session_that_is_not_open_says_so(runtime, caplog):
    with anyio.move_on_after(0.01):
        await Session(runtime, Agent("a", scripted())).ask("hello")
    assert "async with session" in caplog.text


async def test_a_resume_that_fails_before_its_calls_keeps_the_turn_open(runtime):
    ran, faults = [], []

    def init(_):
        if faults:
            raise faults[0]

    async with Session(runtime, asking("a", ran), layers=[Layer("l", init=init)]) as session:
        with pytest.raises(RunPaused):
            await session.ask("call")
        faults.append(OSError("down"))
        runtime.approve(runtime.pending()[0].id)
        with pytest.raises(OSError):
            await session.response()
        faults.clear()
        assert (await session.response()).text == "re null"
    assert ran == ["work"]
