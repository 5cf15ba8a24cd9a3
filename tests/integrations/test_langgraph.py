"""LangGraph as it is used: its checkpointer, `interrupt`, and what it hands to tools and nodes."""

import contextlib
import subprocess
import sys
from dataclasses import dataclass, field
from typing import Annotated

import pytest
from langchain_core.messages import RemoveMessage
from langchain_core.runnables import RunnableConfig
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState, ToolNode, ToolRuntime, tools_condition
from langgraph.types import Send, interrupt
from pydantic import BaseModel

from noetic_otel import RunFailure, UsageError, current_run, step
from noetic_otel.integrations.langchain import durable
from tests.support.command import command
from tests.support.providers import Answer, ProviderServer

THREAD = {"configurable": {"thread_id": "t"}}


@pytest.fixture
def server():
    with ProviderServer(lambda body: Answer(f"Reply to {len(body['messages'])}.")) as server:
        yield server


@pytest.fixture
def model(server):
    return durable(ChatOpenAI(model="m", base_url=f"{server.url}/v1", api_key="unused"))


def chain(*nodes, **options):
    named = [(f"node{number}", node) for number, node in enumerate(nodes)]
    builder = StateGraph(MessagesState).add_sequence(named)
    return builder.add_edge(START, "node0").compile(**options)


def thinking(model):
    return lambda state: {"messages": [model.invoke(state["messages"])]}


def texts(state):
    return [message.content for message in state["messages"]]


def fail_once():
    if current_run().attempt == 1:
        raise ConnectionError


def resumed(lab, main, *args, **options):
    with pytest.raises(ConnectionError):
        lab.run(main, *args, **options)
    return lab.run(main, *args, **options)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("earlier", [[], ["Hello", "Reply to 1."]])
def test_a_resume_goes_back_to_where_the_thread_stood(lab, server, model, earlier, is_async):
    graph = chain(thinking(model), checkpointer=InMemorySaver())
    if earlier:
        graph.invoke({"messages": "Hello"}, THREAD)

    @step
    async def main():
        for question in ("One", "Two"):
            asked = {"messages": question}, THREAD
            state = await graph.ainvoke(*asked) if is_async else graph.invoke(*asked)
        fail_once()
        return texts(state)

    n = len(earlier)
    whole = [*earlier, "One", f"Reply to {n + 1}.", "Two", f"Reply to {n + 3}."]
    assert resumed(lab, main) == texts(graph.get_state(THREAD).values) == whole
    assert len(server.requests) == len(whole) // 2
    assert lab.audit().verdict == "clean"


def test_a_checkpointer_in_memory_is_filled_again_after_a_kill(lab, server, model):
    graph = chain(thinking(model), checkpointer=InMemorySaver())

    @step
    def main():
        graph.invoke({"messages": "One"}, THREAD)
        state = graph.invoke({"messages": "Two"}, THREAD)
        lab.die()
        return texts(state)

    lab.kill(main)
    assert (lab.run(main), len(server.requests)) == (
        ["One", "Reply to 1.", "Two", "Reply to 3."],
        2,
    )


@pytest.mark.parametrize("how", ["kill", "error"])
@pytest.mark.parametrize("later", [[], ["Three"]])
def test_a_finished_steps_turn_is_added_to_a_thread_that_is_made_anew(
    lab, server, model, how, later
):
    graph = chain(thinking(model), checkpointer=InMemorySaver())

    @step
    def turn(question: str) -> None:
        graph.invoke({"messages": question}, THREAD)

    @step
    def main():
        graph.invoke({"messages": "One"}, THREAD)
        turn("Two")
        lab.die() if how == "kill" else fail_once()
        for question in later:
            graph.invoke({"messages": question}, THREAD)
        return texts(graph.get_state(THREAD).values)[::2]

    if how == "kill":
        lab.kill(main)
    asked = lab.run(main) if how == "kill" else resumed(lab, main)
    assert (asked, len(server.requests)) == (["One", "Two", *later], len(asked))
    assert lab.audit().verdict == "clean"


def test_a_side_effect_whose_turn_is_missing_from_the_new_branch_is_asked_about(lab, model):
    graph = chain(thinking(model), checkpointer=InMemorySaver())

    @step(idempotent=False)
    def turn() -> None:
        graph.invoke({"messages": "Two"}, THREAD)
        lab.note("sent")

    @step
    def main():
        graph.invoke({"messages": "One"}, THREAD)
        turn()
        lab.die()

    lab.kill(main)
    assert (len(lab.pause(main)), lab.notes) == (1, ["sent"])


def test_a_turn_follows_the_new_form_of_the_one_before(lab, model):
    graph = chain(thinking(model), checkpointer=InMemorySaver())

    @step
    def main():
        graph.invoke({"messages": f"Attempt {current_run().attempt}"}, THREAD)
        state = graph.invoke({"messages": "Two"}, THREAD)
        fail_once()
        return texts(state)[::2]

    assert resumed(lab, main) == ["Attempt 2", "Two"]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("by", ["input", "update", "update, and fail at once"])
@pytest.mark.parametrize("earlier", [[], ["Hello", "Reply to 1."]])
def test_a_resume_reads_the_thread_as_it_stood(lab, server, model, is_async, by, earlier):
    graph = chain(thinking(model), checkpointer=InMemorySaver())
    if earlier:
        graph.invoke({"messages": "Hello"}, THREAD)

    @step
    async def main():
        held = await graph.aget_state(THREAD) if is_async else graph.get_state(THREAD)
        news = [f"After {len(held.values.get('messages', ()))}"]
        if by != "input":
            update = THREAD, {"messages": news.pop()}
            await graph.aupdate_state(*update) if is_async else graph.update_state(*update)
        if by.endswith("at once"):
            fail_once()
        state = graph.invoke({"messages": [*news, "One"]}, THREAD)
        fail_once()
        return texts(state)

    n = len(earlier)
    assert resumed(lab, main) == [*earlier, f"After {n}", "One", f"Reply to {n + 2}."]
    assert len(server.requests) == 1 + bool(earlier)


def test_a_thread_in_memory_that_a_replayed_step_had_filled_is_not_taken_for_new(lab, model):
    graph = chain(thinking(model), checkpointer=InMemorySaver())

    @step
    def turn(question: str) -> None:
        graph.invoke({"messages": question}, THREAD)

    @step
    def main():
        turn("One")
        lab.die()
        turn("Two")

    lab.kill(main)
    with pytest.raises(UsageError, match="has lost"):
        lab.run(main)


@pytest.mark.parametrize("mishap", ["has lost", "has gone on"])
def test_a_thread_that_cannot_be_put_back_is_refused_before_any_call(lab, server, model, mishap):
    saver = InMemorySaver()
    graph = chain(thinking(model), checkpointer=saver)
    graph.invoke({"messages": "Hello"}, THREAD)

    @step
    def main():
        graph.invoke({"messages": "One"}, THREAD)
        fail_once()

    with pytest.raises(ConnectionError):
        lab.run(main)
    if mishap == "has lost":
        saver.delete_thread("t")
    else:
        graph.invoke({"messages": "Meanwhile"}, THREAD)
    paid = len(server.requests)
    with pytest.raises(UsageError, match=mishap):
        lab.run(main)
    assert len(server.requests) == paid


@pytest.mark.parametrize("saver", [None, InMemorySaver])
@pytest.mark.parametrize(
    ("verb", "how", "given"),
    [("approve", {}, True), ("deny", {}, False), ("resolve", {"result": {"n": 1}}, {"n": 1})],
)
def test_an_interrupt_is_a_request(lab, server, model, saver, verb, how, given):
    @step(idempotent=False)
    def notify(text: str) -> None:
        lab.note(text)

    def review(state):
        draft = model.invoke(state["messages"]).content
        notify(draft)
        return {"messages": [("user", repr(interrupt({"draft": draft})))]}

    graph = chain(review, checkpointer=saver and saver())

    @step
    def main():
        said = texts(graph.invoke({"messages": "Write."}, THREAD))[-1]
        lab.die()
        return said

    (request,) = lab.pause(main)
    shown = command("pending", "--store", lab.store).out
    assert '{"draft": "Reply to 1."}' in shown and "--result JSON" in shown
    lab.answer(verb, request, **how)
    lab.kill(main)

    assert (lab.run(main), lab.notes, len(server.requests)) == (repr(given), ["Reply to 1."], 1)
    assert lab.audit().verdict == "clean"


def test_parallel_interrupts_in_the_same_words_keep_their_own_answers(lab):
    async def ask(task):
        return {"messages": [("user", f"{task['name']} {interrupt('Which?')}")]}

    builder = StateGraph(MessagesState).add_node("ask", ask)
    builder.add_conditional_edges(START, lambda _: [Send("ask", {"name": n}) for n in "ab"])
    graph = builder.compile()

    @step
    async def main():
        return texts(await graph.ainvoke({"messages": []}))

    for number, request in enumerate(sorted(lab.pause(main), key=lambda each: each.path)):
        lab.answer("resolve", request, result=number)
    assert lab.run(main) == ["a 0", "b 1"]


class Size(BaseModel):
    cents: int


def test_an_answer_must_fit_the_interrupts_schema(lab):
    graph = chain(lambda _: {"messages": repr(interrupt("How much?", response_schema=Size))})

    @step
    def main():
        return texts(graph.invoke({"messages": []}))

    (request,) = lab.pause(main)
    for verb, how in [("approve", {}), ("resolve", {"result": 5}), ("resolve", {"rerun": True})]:
        with pytest.raises(UsageError):
            lab.answer(verb, request, **how)
    lab.answer("resolve", request, result={"cents": 5})
    assert lab.run(main) == ["Size(cents=5)"]

    (request,) = lab.pause(main, run_id="denied")
    lab.answer("deny", request)
    with pytest.raises(RunFailure, match="denied"):
        lab.run(main, run_id="denied")


@pytest.mark.slow
def test_the_hooks_are_in_place_before_a_node_first_calls_durable():
    program = (
        "import sys, noetic_otel.integrations.langchain;"
        "assert 'noetic_otel._integrations.langgraph' in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_outside_a_run_an_interrupt_is_the_librarys(model):
    graph = chain(lambda _: {"messages": interrupt("Well?")}, checkpointer=InMemorySaver())
    assert graph.invoke({"messages": []}, THREAD)["__interrupt__"][0].value == "Well?"


@dataclass
class Desk:
    sent: list = field(default_factory=list)


def test_an_approval_holds_whatever_the_graph_hands_the_tool(lab, server, model):
    @step(idempotent=False, needs_approval=True)
    def mail(
        to: str,
        state: Annotated[dict, InjectedState],
        messages: Annotated[list, InjectedState("messages")],
        runtime: ToolRuntime[Desk],
        config: RunnableConfig,
    ) -> str:
        """Send a mail."""
        lab.note(to)
        runtime.context.sent.append(to)
        return "sent"

    server.script = [Answer(calls=[("c", "mail", {"to": "a"})]), Answer("Done.")]
    builder = StateGraph(MessagesState, context_schema=Desk)
    builder.add_node("think", thinking(model)).add_node("tools", ToolNode([mail]))
    builder.add_edge(START, "think").add_edge("tools", "think")
    graph = builder.add_conditional_edges("think", tools_condition).compile()

    @step
    def main():
        graph.invoke({"messages": "Go."}, context=(desk := Desk()))
        lab.die()
        return desk.sent

    (request,) = lab.pause(main)
    lab.answer("approve", request)
    lab.kill(main)
    assert (lab.run(main), lab.notes, len(server.requests)) == (["a"], ["a"], 2)


def test_nodes_that_are_steps_replay_though_their_messages_have_new_ids(lab, server, model):
    @step
    def think(state: MessagesState):
        lab.note("think")
        return {"messages": [model.invoke(state["messages"])]}

    @step
    def shorten(state: MessagesState):
        summary = model.invoke([*state["messages"], ("user", "Sum up.")])
        return {"messages": [*(RemoveMessage(id=m.id) for m in state["messages"]), summary]}

    graph = chain(think, shorten)

    @step
    def main():
        said = texts(graph.invoke({"messages": "One"}))
        fail_once()
        return said

    assert (resumed(lab, main), lab.notes) == (["Reply to 3."], ["think"])
    assert len(server.requests) == 2


def test_a_graphs_stream_of_messages_is_the_same_on_a_resume(lab, server, model):
    graph = chain(thinking(model))

    @step
    def main():
        with contextlib.closing(graph.stream({"messages": "One"}, stream_mode="messages")) as each:
            lab.note([chunk.content for chunk, _ in each if chunk.content])
        fail_once()

    resumed(lab, main)
    assert (lab.notes, len(server.requests)) == ([["Reply", " to 1."]] * 2, 1)
