"""From a store, the conversation is the same whether or not the spans captured it."""

from contextlib import closing, suppress

import anyio
import pytest

from noetic_otel import Retry, RunFailure, RunPaused, Runtime, step
from noetic_otel._cli.remarks import remarks
from noetic_otel._runtime.driving.recovery import open_recovered
from noetic_otel._stored_values import StoredValues
from noetic_otel._viewer.views import RunView
from noetic_otel.agent import Agent, call_model, tool
from noetic_otel.agent.sessions import Session
from noetic_otel.models import Message, Reply, ScriptedModel
from noetic_otel.rebuild import rebuild_run
from tests.support.lab import is_killed
from tests.support.traces import attempt
from tests.viewer import fleet

STOCK = Reply("Checking.", calls=[("stock", {"sku": "lamp"}), ("stock", {"sku": "shade"})])


def agent(name, *script, tools=(), **options):
    tools = [fleet.stock, fleet.courier, fleet.pay, *tools]
    return Agent(name, ScriptedModel(list(script)), tools=tools, **options)


def killed(store, **options):
    for kill in (True, False):
        clerk = agent("clerk", STOCK, Reply(calls=[("courier", {"order": "A"})]), "Thursday.")
        attempt(store, clerk, "When?", kill=kill, **options)


def failed_then_answered(store, **options):
    with suppress(RunFailure):
        attempt(store, agent("clerk", STOCK, RuntimeError("down")), "When?", **options)
    attempt(store, agent("clerk", STOCK, "Thursday."), "When?", **options)


def paused(store, **options):
    asks = Reply(calls=[("stock", {"sku": "lamp"}), ("pay", {"amount": 4})])
    with suppress(RunPaused):
        attempt(store, agent("clerk", asks), "When?", **options)


def out_of_turns(store, **options):
    attempt(store, agent("clerk", STOCK, STOCK, max_turns=2), "When?", **options)


def nested(store, **options):
    expert = agent("expert", STOCK, "Four lamps.")

    @tool(idempotent=True)
    async def consult() -> str:
        """Ask the expert."""
        return (await expert("How many?")).text

    boss = agent("boss", Reply(calls=[("consult", {})]), "Thursday.", tools=[consult])
    attempt(store, boss, "When?", **options)


def under_a_long_path(store, **options):
    @step(id="long" * 30)
    async def down(depth: int) -> str:
        return await down(depth - 1) if depth else (await agent("a", STOCK, "Soon.")("When?")).text

    attempt(store, down, 3, **options)


def single_turns(store, **options):
    think = call_model("think", ScriptedModel([STOCK, "Thursday."]), tools=[fleet.stock])

    @step
    async def twice() -> str:
        await think("When?")
        return await think("Well?")

    attempt(store, twice, **options)


def session(store, **options):
    async def talk():
        with Runtime(store, **options) as runtime:
            async with Session(runtime, agent("desk", "Which?", STOCK, "Friday."), "t") as desk:
                await desk.ask("When?")
                await desk.ask("The lamp.")

    anyio.run(talk)


def killed_turn(store, **options):
    async def talk():
        desk = agent("desk", "Which?", Reply(calls=[("courier", {"order": "A"})]))
        with Runtime(store, **options) as runtime:
            async with Session(runtime, desk, "t") as session:
                await session.ask("When?")
                await session.ask("The lamp.")

    assert is_killed(lambda: anyio.run(talk))


def killed_in_a_second_conversation(store, **options):
    scripts = [["Soon."], [Reply("Wait.", calls=[("courier", {"order": "A"})])]]

    @step(retry=Retry(max_attempts=2, initial_delay=0))
    async def main() -> None:
        await agent("clerk", *scripts.pop(0))("When?")
        raise TimeoutError

    attempt(store, main, kill=True, **options)


def told(path):
    with closing(open_recovered(path)) as store:
        ids = sorted(row.run_id for row in store.list_runs())
        runs = [rebuild_run(store.spans(it)) for it in ids]
        *earlier, last = (RunView(it, remarks, None, StoredValues(store, it)) for it in runs)
        return [
            (it.type, it.agent, it.attempt, it.role or it.name, it.result, *said(it))
            for it in last.exchange(dict(enumerate(earlier)))["entries"]
        ]


def said(entry):
    return [part.text for part in entry.parts]


@pytest.mark.parametrize(
    "program",
    [
        killed,
        failed_then_answered,
        paused,
        out_of_turns,
        nested,
        under_a_long_path,
        single_turns,
        session,
        killed_turn,
        killed_in_a_second_conversation,
    ],
)
def test_the_store_tells_what_capture_would_have(tmp_path, program):
    program(tmp_path / "plain.db")
    program(tmp_path / "captured.db", capture_content=True)
    found = told(tmp_path / "plain.db")
    assert found == told(tmp_path / "captured.db")
    assert found[0][3:] == ("user", None, "When?")
    assert not [it for it in found if it[0] == "missing"]


def test_a_result_stays_with_its_own_agents_call_when_ids_repeat(tmp_path):
    nested(tmp_path / "store.db", capture_content=True)
    results = [it[3:5] for it in told(tmp_path / "store.db") if it[0] == "tool"]
    assert results[:2] == [("consult", "Four lamps."), ("stock", "4")]


def test_the_history_that_an_agent_was_given_comes_first(tmp_path):
    @step
    async def main() -> None:
        history = [Message("user", "Hello."), Message("assistant", "Yes?")]
        await agent("clerk", "", "Thursday.")("When?", history=history)

    attempt(tmp_path / "store.db", main)
    assert [it[-1] for it in told(tmp_path / "store.db")] == [
        "Hello.",
        "Yes?",
        "When?",
        "Thursday.",
    ]
