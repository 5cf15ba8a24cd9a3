"""What a provider's cache would see of a long session."""

import itertools
import json

import anyio
import pytest

from noetic_otel.agent import Agent
from noetic_otel.agent.context import Layer
from noetic_otel.agent.layers import scratchpad
from noetic_otel.agent.sessions import Session
from tests.support.providers import WIRES, Answer, ProviderServer


def pieces(body):
    """The prompt in the order in which it is cached. A cache marker is no part of its text."""
    found = [body.get("tools"), *body.get("system", ())]
    for message in body["messages"]:
        blocks = message["content"]
        blocks = [{"text": blocks}] if isinstance(blocks, str) else blocks
        found += [{"role": message["role"], **block, "cache_control": None} for block in blocks]
    return [json.dumps(piece).encode() for piece in found]


@pytest.mark.parametrize("wire", WIRES)
def test_fifty_turns_keep_a_byte_identical_prefix_between_reanchors(runtime, wire):
    async def store(context, _):
        context.state = [*(context.state or ()), f"Fact {len(context.state or ())}: {'x' * 60}"]

    async def recall(context):
        return "\n".join(["Facts:", *(context.state or ())])

    async def only_new(_, before, after):
        return f"As before, and:{after.removeprefix(before)}"

    hooks = {"store": store, "recall": recall, "render_delta": only_new}
    layers = [Layer("facts", scope="thread", placement="anchor", **hooks), scratchpad()]

    async def talk(model):
        agent = Agent("a", model, instructions="Be brief.")
        for turn in range(50):
            # A new object each time: all that keeps the prefix must come from the store.
            async with Session(runtime, agent, "t", layers=layers) as session:
                yield (await session.ask(f"question {turn}")).run_id

    async def run_ids(model):
        return [run_id async for run_id in talk(model)]

    usage = {"input": 900, "output": 5, "cache_read": 800}
    with ProviderServer(lambda _: Answer("ok", usage=usage)) as server:
        ids = anyio.run(run_ids, server.model(wire))
    chats = [
        span.attributes
        for run_id in ids
        for span in runtime._store.spans(run_id)
        if span.name.startswith("chat")
    ]
    assert len(chats) == len(server.requests) == 50
    causes = [chats[0]["noetic.context.reanchor_reason"]]
    for turn, (before, after) in enumerate(itertools.pairwise(server.requests)):
        chat, old, new = chats[turn + 1], pieces(before), pieces(after)
        end = next(n for n, piece in enumerate(old) if b'"question %d"' % turn in piece) + 1
        reason = chat.get("noetic.context.reanchor_reason")
        assert f"Fact {turn}:" in json.dumps(after)
        assert (old[:end] == new[:end]) == (reason is None)
        assert (chat["noetic.context.epoch.age"] == 1) == (reason is not None)
        causes += [(reason, chat["noetic.context.reanchor_layer"])] if reason else []
    assert causes == ["cold-start", *[("delta-pressure", "facts")] * 3]
    assert ("cache_control" in json.dumps(server.requests[-1])) == (wire == "anthropic")
