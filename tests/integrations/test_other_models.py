"""Models of Pydantic AI and LangChain that have no transport of ours, and LangChain's cache."""

import pytest

from noetic_otel import step
from tests.integrations.test_durable import twice
from tests.support.providers import Answer, ProviderServer


def langchain_model(log, **options):
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage, AIMessageChunk
    from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult

    from noetic_otel.integrations.langchain import durable

    usage = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}

    class Local(BaseChatModel):
        _llm_type = property(lambda self: "local")

        def _generate(self, *_, **__):
            log.append("sent whole")
            message = AIMessage("ab", usage_metadata=usage)
            return ChatResult(generations=[ChatGeneration(message=message)])

        def _stream(self, *_, **__):
            for text, used in (("a", None), ("b", usage)):
                log.append(f"sent {text}")
                yield ChatGenerationChunk(message=AIMessageChunk(text, usage_metadata=used))

    return durable(Local(**options))


async def langchain_stream(log):
    for chunk in langchain_model(log).stream("Hi"):
        yield chunk.content


async def langchain_astream(log):
    async for chunk in langchain_model(log).astream("Hi"):
        yield chunk.content


async def langchain_events(log):
    from langchain_core.runnables import RunnableLambda

    async for event in RunnableLambda(langchain_model(log).ainvoke).astream_events("Hi"):
        if event["event"] == "on_chat_model_stream":
            yield event["data"]["chunk"].content


async def pydantic_ai_stream(log):
    from pydantic_ai import Agent
    from pydantic_ai.models.function import FunctionModel

    from noetic_otel.integrations.pydantic_ai import durable

    async def pieces(*_):
        for text in "ab":
            log.append(f"sent {text}")
            yield text

    async with Agent(durable(FunctionModel(stream_function=pieces))).run_stream("Hi") as result:
        async for text in result.stream_text(delta=True, debounce_by=None):
            yield text


@pytest.mark.parametrize(
    "stream", [langchain_stream, langchain_astream, langchain_events, pydantic_ai_stream]
)
def test_a_stream_is_live_and_replays_the_same_text(lab, stream):
    log = []

    async def read():
        async for text in stream(log):
            log.extend([text] if text else [])

    twice(lab, read)

    assert [entry for entry in log if entry.startswith("sent")] == ["sent a", "sent b"]
    assert "".join(entry for entry in log if not entry.startswith("sent")) == "abab"
    # Events pass through a queue, so their order is not certain.
    assert stream is langchain_events or log[:4] == ["sent a", "a", "sent b", "b"]
    assert len(lab.values("gen_ai.usage.output_tokens")) == 1


@pytest.mark.parametrize("stream", [langchain_stream, langchain_astream, pydantic_ai_stream])
def test_an_abandoned_stream_is_not_recorded(lab, stream):
    async def first():
        pieces = stream([])
        text = await anext(pieces)
        await pieces.aclose()
        return text

    assert twice(lab, first) == ["a", "a"]
    assert lab.values("noetic.outcome", "chat") == ["cancelled"] * 2


@pytest.mark.parametrize("over_http", [False, True])
def test_a_hit_in_langchains_cache_costs_nothing(lab, over_http):
    from langchain_core.caches import InMemoryCache
    from langchain_openai import ChatOpenAI

    from noetic_otel.integrations.langchain import durable

    with ProviderServer([Answer("ab")]) as server:
        reach = {"base_url": f"{server.url}/v1", "api_key": "unused", "cache": InMemoryCache()}
        hosted = durable(ChatOpenAI(model="m", **reach))
        model = hosted if over_http else langchain_model([], cache=InMemoryCache())

        @step
        def main():
            return [model.invoke("Hi").content for _ in range(3)]

        assert lab.run(main) == ["ab"] * 3
    run = lab.rebuilt()
    assert (run.usage.input_tokens, run.usage.output_tokens, run.lower_bound) == (10, 5, False)


def test_an_approval_holds_for_a_tool_that_takes_pydantic_ais_context(lab):
    from pydantic_ai import Agent, RunContext
    from pydantic_ai.models.test import TestModel

    from noetic_otel.integrations.pydantic_ai import durable

    @step(idempotent=False, needs_approval=True)
    def book(ctx: RunContext[list], seat: str) -> str:
        lab.note(seat)
        ctx.deps.append(seat)
        return "booked"

    @step
    def count(messages: list) -> int:
        lab.note("counted")
        return len(messages)

    @step
    async def main():
        result = await Agent(durable(TestModel()), tools=[book]).run("Book.", deps=(seats := []))
        count(result.all_messages())
        lab.die()
        return seats

    (request,) = lab.pause(main)
    lab.answer("approve", request)
    lab.kill(main)
    assert (lab.run(main), lab.notes) == (["a"], ["a", "counted"])


@pytest.mark.parametrize("is_async", [False, True])
def test_langchains_generate_replays_for_a_model_on_no_known_sdk(lab, is_async):
    from langchain_core.language_models import GenericFakeChatModel
    from langchain_core.messages import HumanMessage

    from noetic_otel.integrations.langchain import durable

    model = durable(GenericFakeChatModel(messages=iter("abcd")))

    async def ask():
        asked = [[HumanMessage("One")], [HumanMessage("Two")]]
        result = await model.agenerate(asked) if is_async else model.generate(asked)
        return [each.text for (each,) in result.generations]

    live, replayed = twice(lab, ask)
    assert (sorted(live), replayed) == (["a", "b"], live)
