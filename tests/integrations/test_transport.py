"""`durable(client)`: what is recorded at the transport, what is not, and what it all costs."""

import asyncio
import contextvars
import gc
import gzip
import json
import threading
from pathlib import Path

import anthropic
import httpx2
import openai
import pytest
from pydantic import BaseModel

from noetic_otel import Budget, RunFailure, UsageError, step
from noetic_otel.integrations import durable
from noetic_otel.models import Price
from tests.integrations.test_durable import twice
from tests.support.lab import gather
from tests.support.providers import Answer, Fail
from tests.support.wires import WireServer

ASKED = [{"role": "user", "content": "Where?"}]
PRICES = {"m": Price(1000, 1000)}
wires = pytest.mark.parametrize("wire", ["chat", "responses", "anthropic"])


@pytest.fixture
def server():
    with WireServer(lambda body: Answer("In Oslo.")) as server:
        yield server


def client_for(server, wire="chat", is_async=False, **options):
    sdk, name = (anthropic, "Anthropic") if wire == "anthropic" else (openai, "OpenAI")
    url = server.url if wire == "anthropic" else f"{server.url}/v1"
    options = {"base_url": url, "api_key": "key-secret", "max_retries": 0} | options
    return durable(getattr(sdk, "Async" * is_async + name)(**options), prices=PRICES)


def create(client, wire="chat", **options):
    if wire == "responses":
        return client.responses.create(model="m", input="Where?", **options)
    if wire == "anthropic":
        return client.messages.create(model="m", messages=ASKED, max_tokens=9, **options)
    return client.chat.completions.create(model="m", messages=ASKED, **options)


def text_of(event):
    delta = event.choices[0].delta if hasattr(event, "choices") else getattr(event, "delta", "")
    if isinstance(delta, str):
        return delta
    return getattr(delta, "text", None) or getattr(delta, "content", None) or ""


def canned(*responses):
    left = list(responses)
    http = httpx2.Client(transport=httpx2.MockTransport(lambda request: left.pop(0)))
    return {"base_url": "http://127.0.0.1/v1", "api_key": "k", "http_client": http}


def tokens(lab):
    usage = lab.rebuilt().usage
    return usage.input_tokens, usage.output_tokens


@wires
def test_a_stream_is_live_and_its_replay_is_the_sdks_own(lab, server, wire):
    heard, late = threading.Semaphore(0), []
    server.between = lambda text: heard.acquire(timeout=30) or late.append(text)
    client = client_for(server, wire)

    def read():
        events = []
        with create(client, wire, stream=True) as stream:
            for event in stream:
                events.append(event)
                if text_of(event):
                    heard.release()
        return type(stream), stream.response.headers["x-request-id"], events

    live, replayed = twice(lab, read)

    assert (live, late, len(server.requests)) == (replayed, [], 1)
    assert "".join(map(text_of, live[2])) == "In Oslo."
    assert tokens(lab) == (10, 5) and not lab.rebuilt().lower_bound
    assert len(lab.values("gen_ai.response.time_to_first_chunk")) == 1


@wires
def test_an_async_stream_replays_on_either_event_loop(each, server, wire):
    async def read():
        async with client_for(server, wire, is_async=True) as client:
            return [text_of(event) async for event in await create(client, wire, stream=True)]

    live, replayed = twice(each, read)
    assert (live, "".join(live), len(server.requests)) == (replayed, "In Oslo.", 1)


@wires
@pytest.mark.parametrize(
    "end", [{}, {"end_cleanly": True}, {"error": {"type": "server_error"}}], ids=str
)
def test_a_stream_that_is_cut_is_asked_again(lab, server, wire, end):
    server.script = [Answer("In Bergen.", cut=3, **end), Answer("In Oslo.")]
    client = client_for(server, wire)

    def read():
        try:
            return "".join(map(text_of, create(client, wire, stream=True)))
        except (openai.APIError, anthropic.APIError, httpx2.HTTPError):
            return None

    assert twice(lab, read)[1] == "In Oslo."
    assert lab.values("noetic.outcome", "chat") == ["failed", "completed"]
    assert lab.rebuilt().lower_bound


@pytest.mark.parametrize("leave", ["close", "forget", "keep"])
def test_a_stream_that_is_abandoned_is_not_recorded(lab, server, leave):
    client, kept = client_for(server), []

    @step
    def peek() -> str:
        stream = create(client, stream=True)
        first = next(filter(None, map(text_of, stream)))
        if leave == "close":
            stream.close()
        elif leave == "keep":
            kept.append(stream)
        del stream
        gc.collect(0)
        return first

    assert twice(lab, peek) == ["In O"] * 2
    assert lab.values("noetic.outcome", "chat") == ["cancelled"]
    assert (len(server.requests), lab.rebuilt().lower_bound) == (1, True)
    assert ["".join(map(text_of, stream)) for stream in kept] == ["slo."] * len(kept)


def test_a_message_with_no_last_event_is_not_kept(lab, server):
    server.script = [Answer("In Bergen.", cut=-1, end_cleanly=True), Answer("In Oslo.")]
    client = client_for(server, "anthropic")

    said = twice(lab, lambda: "".join(map(text_of, create(client, "anthropic", stream=True))))
    assert (said[1], tokens(lab)) == ("In Oslo.", (20, 10))


@pytest.mark.parametrize("wire", ["chat", "anthropic"])
def test_misuse_reaches_the_caller_as_it_is(lab, server, wire):
    client = client_for(server, wire, max_retries=2)

    @step
    def leak():
        return contextvars.copy_context()

    @step
    def main():
        leak().run(create, client, wire)

    with pytest.raises(UsageError, match="had ended"):
        lab.run(main)
    assert server.requests == []


def test_a_caller_that_acts_on_the_finish_reason_has_a_recorded_reply(lab, server):
    client = client_for(server)

    @step(idempotent=False, needs_approval=True)
    def pay() -> None:
        lab.note("paid")

    @step
    def main() -> None:
        for chunk in create(client, stream=True):
            if chunk.choices[0].finish_reason:
                return pay()
        raise AssertionError

    (request,) = lab.pause(main)
    lab.answer("approve", request)
    lab.run(main)
    assert (lab.notes, len(server.requests), tokens(lab)) == (["paid"], 1, (10, 5))


def test_a_pause_lets_a_stream_beside_it_finish(lab, server):
    begun, paused = threading.Event(), threading.Event()
    server.between = lambda text: (begun.set(), paused.wait(30))

    @step(needs_approval=True)
    async def check() -> None: ...

    async def ask_for_approval():
        await asyncio.to_thread(begun.wait, 30)
        # By now the reader has had the first piece, and waits for the next.
        while not said:
            await asyncio.sleep(0.01)
        asyncio.get_running_loop().call_later(0.05, paused.set)
        await check()

    async def read():
        async for event in await create(client_for(server, is_async=True), stream=True):
            said.extend(filter(None, [text_of(event)]))

    @step
    async def main() -> None:
        await asyncio.gather(read(), ask_for_approval())

    said = []
    (request,) = lab.pause(main)
    lab.answer("approve", request)
    lab.run(main)
    assert (said[-2:], len(server.requests)) == (["In O", "slo."], 1)


def test_a_step_can_give_its_caller_the_stream(lab, server):
    client = client_for(server)

    @step
    def ask():
        return create(client, stream=True)

    assert twice(lab, lambda: "".join(map(text_of, ask()))) == ["In Oslo."] * 2
    assert (len(server.requests), tokens(lab)) == (1, (10, 5))


def test_concurrent_calls_each_get_their_own_reply(lab, server):
    server.script = lambda body: Answer(body["messages"][0]["content"] * 2)

    async def ask_all():
        client = client_for(server, is_async=True)

        async def ask(word):
            asked = {"model": "m", "messages": [{"role": "user", "content": word}], "stream": True}
            return "".join(
                [text_of(e) async for e in await client.chat.completions.create(**asked)]
            )

        return await gather(*(lambda word=word: ask(word) for word in "abc"))

    assert (twice(lab, ask_all), len(server.requests)) == ([["aa", "bb", "cc"]] * 2, 3)


def test_a_server_that_refuses_to_tell_a_streams_usage_still_streams(lab, server):
    server.script = [Fail(400, {"message": "Unknown field: stream_options"}), Answer("In Oslo.")]
    client = client_for(server)

    assert twice(lab, lambda: "".join(map(text_of, create(client, stream=True))))[1] == "In Oslo."
    assert ["stream_options" in body for body in server.requests] == [True, False]
    assert lab.rebuilt().lower_bound


@pytest.mark.parametrize("wire", ["chat", "anthropic"])
def test_the_sdks_retries_are_traced_and_only_the_reply_replays(lab, server, wire):
    server.script = [Fail(429, headers={"retry-after-ms": "1"}), Answer("In Oslo.")]
    client = client_for(server, wire, max_retries=1)

    live, replayed = twice(lab, lambda: create(client, wire))

    assert (live, len(server.requests)) == (replayed, 2)
    assert lab.values("error.type", "chat") == ["rate_limit"]
    assert lab.values("noetic.error.status", "chat") == [429]
    assert (lab.audit().verdict, lab.rebuilt().lower_bound) == ("clean", False)


@pytest.mark.parametrize("stream", [False, True])
def test_a_failed_response_is_counted_and_asked_again(lab, server, stream):
    server.script = [Answer(stop="failed"), Answer("In Oslo.")]
    client = client_for(server)

    def status():
        reply = create(client, "responses", stream=stream)
        return (list(reply)[-1].response if stream else reply).status

    assert twice(lab, status) == ["failed", "completed"]
    assert lab.values("noetic.error.code", "chat") == ["server_error"]
    assert lab.values("noetic.error.request_id", "chat") == ["req-1"]
    assert tokens(lab) == (20, 10)


@pytest.mark.parametrize(
    "body", ["<html>Bad gateway</html>", '{"error": {"message": "No provider."}}']
)
def test_a_gateways_failure_under_200_is_not_kept(lab, body):
    good = {"choices": [{"message": {"content": "Oslo"}, "finish_reason": "stop"}]}
    packed = {"content": gzip.compress(json.dumps(good).encode())}
    headers = {"content-encoding": "gzip", "content-type": "application/json"}
    replies = httpx2.Response(200, text=body), httpx2.Response(200, headers=headers, **packed)
    raw = durable(openai.OpenAI(**canned(*replies))).with_raw_response

    assert twice(lab, lambda: create(raw).text) == [body, json.dumps(good)]


def test_a_reply_that_fails_to_parse_counts_against_the_budget(lab, server):
    class City(BaseModel):
        name: str

    server.script = lambda body: Answer('{"na', stop="length")
    client = client_for(server)

    @step
    def main() -> None:
        while True:
            with pytest.raises(openai.LengthFinishReasonError):
                client.chat.completions.parse(model="m", messages=ASKED, response_format=City)

    with pytest.raises(RunFailure, match="over its budget"):
        lab.run(main, budget=Budget(cost=0.02))
    assert (len(server.requests), tokens(lab)) == (2, (20, 10))


def test_an_hours_cache_write_has_its_own_price(lab):
    written = {"ephemeral_5m_input_tokens": 100, "ephemeral_1h_input_tokens": 900}
    usage = {"input_tokens": 0, "output_tokens": 0, "cache_creation_input_tokens": 1000}
    reply = {"type": "message", "content": [], "usage": usage | {"cache_creation": written}}
    prices = {"m": Price(1, 1, cache_write=1.25, cache_write_1h=2)}
    options = canned(httpx2.Response(200, json=reply)) | {"base_url": "http://127.0.0.1"}
    client = durable(anthropic.Anthropic(**options), prices=prices)

    twice(lab, lambda: create(client, "anthropic"))
    assert lab.values("noetic.cost.usd") == [pytest.approx(1925e-6)]


def test_embeddings_are_counted_and_replayed(lab):
    reply = {"data": [{"embedding": [0.5], "index": 0}], "usage": {"prompt_tokens": 3}}
    client = durable(openai.OpenAI(**canned(httpx2.Response(200, json=reply))))

    def embed():
        return client.embeddings.create(model="e", input="Oslo").data[0].embedding

    assert twice(lab, embed) == [[0.5]] * 2
    assert (len(lab.spans("embeddings e")), tokens(lab)) == (1, (3, 0))


@pytest.mark.parametrize("stream", [False, True])
def test_credentials_and_labels_are_neither_stored_nor_compared(lab, server, stream):
    numbers = iter("12")

    def ask():
        n = next(numbers)
        client = client_for(server, api_key=f"key-secret{n}", default_query={"key": f"q-secret{n}"})
        mcp = {"type": "mcp", "authorization": f"mcp-secret{n}", "headers": {"k": f"h-secret{n}"}}
        reply = create(client, "responses", tools=[mcp], prompt_cache_key=n, stream=stream)
        return (list(reply)[-1].response if stream else reply).model_dump_json(warnings=False)

    live, replayed = twice(lab, ask, capture_content=True)

    assert ("secret" in live, "secret" in replayed, len(server.requests)) == (True, False, 1)
    assert not any(b"secret" in file.read_bytes() for file in Path().glob("store.db*"))
    assert Path("store.db").exists()


def test_ids_that_only_pair_a_call_with_its_result_are_not_compared(lab, server):
    client, ids = client_for(server), iter("ab")

    def ask():
        id = next(ids)
        call = {"id": id, "type": "function", "function": {"name": "f", "arguments": "{}"}}
        told = {"role": "tool", "tool_call_id": id, "content": "1"}
        paired = [*ASKED, {"role": "assistant", "tool_calls": [call]}, told]
        client.chat.completions.create(model="m", messages=paired)
        client.responses.create(model="m", input=[{"type": "item_reference", "id": id}])

    twice(lab, ask)
    assert ["messages" in body for body in server.requests] == [True, False, False]


def test_the_original_client_is_as_it_was_and_a_copy_stays_durable(lab, server):
    plain = openai.OpenAI(base_url=f"{server.url}/v1", api_key="k")
    copied = durable(durable(plain)).with_options(timeout=60)

    twice(lab, lambda: (create(plain), create(copied)))
    assert (len(server.requests), len(lab.spans("chat"))) == (3, 1)


def test_under_a_built_in_model_a_durable_client_counts_once(lab, server):
    from noetic_otel.agent import Agent
    from noetic_otel.models import OpenAIModel

    model = OpenAIModel("m", client=client_for(server, is_async=True))
    assert lab.run(Agent("a", model), "Where?").text == "In Oslo."
    assert (len(lab.spans("chat")), tokens(lab)) == (1, (10, 5))


def test_a_follower_gets_the_text_and_is_told_to_discard_a_cut_reply(lab, server):
    from noetic_otel import Worker

    server.script = [Answer("In Bergen.", cut=2, end_cleanly=True), Answer("In Oslo.")]
    client = client_for(server)

    @step
    def main() -> None:
        for _ in range(2):
            list(create(client, stream=True))

    async def follow():
        events = [event async for event in runtime.events("r")]
        return [e.data.get("text", e.type) for e in events if not e.type.startswith("step_")]

    with lab.runtime() as runtime:
        runtime.submit(main, run_id="r")
        Worker(runtime, [main]).run_sync(until_idle=True)
        assert asyncio.run(follow()) == ["In Be", "model_output_abandoned", "In O", "slo.", "stop"]
