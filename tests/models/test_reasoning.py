"""What each provider needs back, and the odd streams that servers send."""

import hashlib
import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import anyio
import pytest

from noetic_otel import RunFailure, UsageError, current_run, step
from noetic_otel._models.protocol import ON_SIGN_OF_LIFE
from noetic_otel.agent import Agent, Microcompaction, read_logs, tool
from noetic_otel.models import (
    AnthropicModel,
    Message,
    Model,
    OpenAIModel,
    Price,
    Stop,
    TextDelta,
    TokenUsage,
    ToolCallEnd,
    ToolCallStart,
)
from tests.models.test_providers import collect, only
from tests.support.lab import RUN


@pytest.fixture
def serve():
    """``answer(body, headers)`` gives a stream's events, or a status and a JSON body."""
    servers = []

    def start(answer):
        class Handler(BaseHTTPRequestHandler):
            def log_message(self, *_):
                pass

            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["content-length"])))
                seen.append(body)
                given = answer(body, self.headers)
                whole = isinstance(given, tuple)
                self.send_response(given[0] if whole else 200)
                self.send_header(
                    "content-type", "application/json" if whole else "text/event-stream"
                )
                self.end_headers()
                self.wfile.write((json.dumps(given[1]) if whole else framed(given)).encode())

        seen = []
        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}", seen

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def messages_of(lab, agent):
    lab.run(agent, "Go")
    with lab.opened() as store:
        return read_logs(store, RUN)["/a#0"].messages()


def framed(events):
    return "".join(f"event: {e.get('type', '')}\ndata: {json.dumps(e)}\n\n" for e in events)


def claude(*blocks, **usage):
    usage = {"input_tokens": 10, **usage}
    yield {"type": "message_start", "message": {"id": "m", "usage": usage}}
    for index, block in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield {"type": "content_block_stop", "index": index}
    reason = "tool_use" if any(block["type"] == "tool_use" for block in blocks) else "end_turn"
    yield {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": {"output_tokens": 5}}
    yield {"type": "message_stop"}


def chunks(*deltas, **last):
    yield from ({"choices": [{"delta": delta}]} for delta in deltas)
    yield {"choices": [{"delta": {}, "finish_reason": "stop"}], **last}


def text(said):
    return {"type": "text", "text": said}


def piece(name=None, arguments="", **more):
    return {
        "tool_calls": [{"index": 0, "function": {"name": name, "arguments": arguments}, **more}]
    }


@tool(idempotent=True)
def read() -> str:
    """Read."""
    return "word " * 500


def binding_claude(has_beta):
    """Signs each thought over all that came before it, and calls a tool three times."""

    def signature(*before):
        return hashlib.sha256(json.dumps(before, sort_keys=True).encode()).hexdigest()

    def refuse(why):
        return 400, {"error": {"type": "invalid_request_error", "message": why}}

    def answer(body, headers):
        messages, drops = body["messages"], "block_binding" in body.get("thinking", {})
        if drops and not (has_beta and "thinking-binding" in headers.get("anthropic-beta", "")):
            return refuse("thinking.block_binding: Extra inputs are not permitted")
        for at, message in enumerate(messages):
            for place, block in enumerate(content := message["content"]):
                right = signature(messages[:at], content[:place])
                if block.get("signature", right) != right and not drops:
                    return refuse("Invalid `signature` in `thinking` block.")
        if len(messages) > 6:
            return claude(text("Done."))
        blocks = []
        for n in range(2):
            sealed = signature(messages, blocks)
            blocks.append({"type": "thinking", "thinking": "hm", "signature": sealed})
            call = {"type": "tool_use", "id": f"t{len(messages)}_{n}", "name": "read", "input": {}}
            blocks += [text("é😀"), text("And."), call, {"type": "redacted_thinking", "data": "x"}]
        return claude(*blocks[:-1])

    return answer


def test_claude_gets_its_blocks_in_their_order_after_a_kill_and_from_a_history(lab, serve):
    url, seen = serve(binding_claude(has_beta=False))
    dying = tool(lambda: lab.die(), name="read", idempotent=True)
    agent = Agent("a", AnthropicModel("m", base_url=url), tools=[dying])
    lab.kill(agent, "Go")
    messages = messages_of(lab, agent)

    @step
    async def again():
        return (await agent("More", history=messages)).text

    assert lab.run(again, run_id="again") == "Done."
    assert len(seen) == 5, "none was refused"
    kinds = [block["type"] for block in seen[-1]["messages"][1]["content"]]
    assert kinds[:6] == ["thinking", "text", "text", "tool_use", "redacted_thinking", "thinking"]


@pytest.mark.parametrize(
    ("has_beta", "kind", "refused"),
    [(True, "adaptive", 1), (False, "adaptive", 2), (True, "enabled", 1)],
)
def test_thinking_that_compaction_made_stale_does_not_fail_the_run(
    lab, serve, has_beta, kind, refused
):
    url, seen = serve(binding_claude(has_beta))
    model = AnthropicModel("m", base_url=url, params={"thinking": {"type": kind}})
    agent = Agent("a", model, tools=[read], compaction=[Microcompaction(1800, ["read"], 0)])
    assert lab.run(agent, "Go").text == "Done."
    assert len(seen) == 4 + refused, "the remedy is remembered"
    assert (lab.rebuilt().usage.input_tokens, lab.rebuilt().lower_bound) == (40, False)


def test_sampling_asks_for_a_version_that_has_it(lab, serve):
    url, _ = serve(lambda _, headers: claude(text(headers["anthropic-version"])))
    agent = Agent("a", AnthropicModel("m", base_url=url), temperature=0)
    assert lab.run(agent, "Go").text == "2023-06-01"


SIGNED = {"google": {"thought_signature": "sealed"}}
DETAIL = {"type": "reasoning.text", "index": 0}


@pytest.mark.parametrize(
    ("deltas", "fields"),
    [
        ([{"reasoning_content": "h"}, {"reasoning_content": "m"}], {"reasoning_content": "hm"}),
        ([{"reasoning": "hm"}], {"reasoning": "hm"}),
        (
            [
                {"reasoning": "h", "reasoning_details": [{**DETAIL, "text": "h"}]},
                {"reasoning_details": [{**DETAIL, "text": "m", "signature": "s"}]},
            ],
            {"reasoning_details": [{**DETAIL, "text": "hm", "signature": "s"}]},
        ),
    ],
)
def test_reasoning_goes_back_after_a_kill_and_only_to_its_source(lab, serve, deltas, fields):
    calls = [piece("read", "{}", id="a", extra_content=SIGNED), piece("read", "{}", id="b")]
    url, seen = serve(lambda *_: chunks(*deltas, *calls) if len(seen) == 1 else chunks())
    dying = tool(lambda: lab.die(), name="read", idempotent=True)
    agent = Agent("a", OpenAIModel("m", base_url=url), tools=[dying])
    lab.kill(agent, "Go")
    messages = messages_of(lab, agent)
    sent = seen[1]["messages"][1]
    assert [call.get("extra_content") for call in sent.pop("tool_calls")] == [SIGNED, None]
    assert sent == {"role": "assistant", "content": "", **fields}

    @step
    async def elsewhere():
        other = Agent("b", OpenAIModel("m", base_url=url, provider="groq"), tools=[read])
        await other("More", history=messages)

    lab.run(elsewhere, run_id="elsewhere")
    assert not any(word in json.dumps(seen[2]) for word in ("reasoning", "sealed"))


def test_deepseek_gets_the_field_even_if_it_had_no_thought(lab, serve):
    url, seen = serve(lambda *_: chunks(piece("read")) if len(seen) == 1 else chunks())
    lab.run(Agent("a", OpenAIModel("m", base_url=url, provider="deepseek"), tools=[read]), "Go")
    assert seen[1]["messages"][1]["reasoning_content"] == ""


ONE, TWO = '{"x": 1}', '{"x": 2}'


@pytest.mark.parametrize(
    ("pieces", "calls"),
    [
        ([piece("f", ONE), piece("f", TWO)], "f1 f2"),
        ([piece("f", ONE), piece("f", ONE)], "f1 f1"),
        ([piece("f"), piece(None, ONE), piece("f"), piece(None, TWO)], "f1 f2"),
        ([piece("f"), piece("g", ONE)], "f g1"),
        ([piece("f", ONE, id="a"), piece("f", TWO, id="a")], "f1 f2"),
        ([piece("f", ONE, id="a"), piece("f", ONE, id="a")], "f1"),
        ([piece("f", '{"x"'), piece("f", ": 1}"), piece("f")], "f1"),
        ([piece("f", id="a"), piece("g", id="b"), piece(None, ONE, id="a")], "f1 g"),
        ([piece("f", '{"x": "\ud83d'), piece(None, '\ude00"}')], "f😀"),
    ],
)
def test_calls_under_one_index(serve, pieces, calls):
    events = collect(OpenAIModel("m", base_url=serve(lambda *_: chunks(*pieces))[0]))
    made = [f"{call.name}{call.input.get('x', '')}" for call in only(ToolCallEnd, events)]
    assert made == calls.split()


def test_halves_of_a_character_are_joined(lab, serve):
    halves = ["a\ud83d", "\ude00", "\ude00b\ud83d"]
    deltas = [{key: half} for key in ("reasoning", "content") for half in halves]
    url, _ = serve(lambda *_: chunks(*deltas))
    reply = messages_of(lab, Agent("a", OpenAIModel("m", base_url=url)))[-1]
    assert reply.text == "a😀\ufffdb\ufffd"
    assert reply.reasoning == reply.text


def test_halves_from_a_custom_model_are_joined_too(lab):
    class Halving(Model):
        name = "halving"

        async def stream(self, request):
            for half in ("a\ud83d", "\ude00", "\ude00b\ud83d"):
                yield TextDelta(half)
            yield Stop("end_turn")

    assert messages_of(lab, Agent("a", Halving()))[-1].text == "a😀\ufffdb\ufffd"


def test_halves_in_a_custom_models_tool_call_are_joined(lab):
    class Halving(Model):
        name = "halving"

        async def stream(self, request):
            if len(request.messages) == 1:
                yield ToolCallStart("c", "say")
                yield ToolCallEnd("c", "say", {"words": [{"\ud83d" + "\ude00": "b\ud83d"}]})
            yield Stop("tool_use" if len(request.messages) == 1 else "end_turn")

    heard = []

    def say(words: list[dict[str, str]]) -> None:
        heard.append(words)

    messages_of(lab, Agent("a", Halving(), tools=[tool(say)]))
    assert heard == [[{"😀": "b\ufffd"}]]


def test_content_in_parts(lab, serve):
    parts = [{"type": "thinking", "thinking": [text("hm")]}, text("Yes.")]
    url, _ = serve(lambda *_: chunks({"content": parts}))
    reply = messages_of(lab, Agent("a", OpenAIModel("m", base_url=url)))[-1]
    assert reply == Message("assistant", "Yes.", "hm", source=reply.source)


def test_a_ping_is_a_sign_of_life(serve):
    url, _ = serve(lambda *_: [{"type": "ping"}])
    signs = []
    token = ON_SIGN_OF_LIFE.set(lambda: signs.append(1))
    with pytest.raises(Exception, match="ended before"):
        collect(AnthropicModel("m", base_url=url))
    ON_SIGN_OF_LIFE.reset(token)
    assert len(signs) >= 2, "the headers, and then the ping"


def test_a_sign_of_life_puts_off_the_idle_timeout(lab):
    class Pinging(Model):
        name = "m"

        async def stream(self, request):
            before = anyio.current_effective_deadline()
            await anyio.sleep(0.05)
            ON_SIGN_OF_LIFE.get()()
            yield TextDelta(str(anyio.current_effective_deadline() > before))
            yield Stop("end_turn")

    assert lab.run(Agent("a", Pinging(), idle_timeout=30), "Go").text == "True"


@dataclass
class Loose:
    value: Any


@pytest.mark.parametrize("output", [dict[str, int], list[dict], Loose, tuple[int, str], Any])
def test_an_output_that_claude_cannot_give_is_refused_unasked(lab, serve, output):
    url, seen = serve(lambda *_: claude(text("{}")))
    with pytest.raises(UsageError, match="cannot express"):
        lab.run(Agent("a", AnthropicModel("m", base_url=url), output=output), "Go")
    assert (seen, lab.rebuilt().lower_bound) == ([], False)


def test_openai_gets_a_tuple_in_a_form_that_it_takes(lab, serve):
    url, seen = serve(lambda *_: chunks({"content": '{"a": [1, "b"]}'}))
    agent = Agent("a", OpenAIModel("m", base_url=url), output=dict[str, tuple[int, str]])
    assert lab.run(agent, "Go").output == {"a": (1, "b")}
    schema = seen[0]["response_format"]["json_schema"]["schema"]
    assert schema["properties"] == {}
    assert len(schema["additionalProperties"]["items"]["anyOf"]) == 2


@pytest.mark.parametrize("model", [OpenAIModel, AnthropicModel])
def test_a_failure_under_http_200_is_one(lab, serve, model):
    error = {"type": "invalid_request_error", "code": 400, "message": "No such model."}
    url, seen = serve(lambda *_: (200, {"error": error}))
    for attempt in (1, 2):
        with pytest.raises(RunFailure, match="invalid_request: No such model"):
            lab.run(Agent("a", model("m", base_url=url)), "Go")
        assert len(seen) == attempt


def test_a_reply_that_was_not_streamed_is_paid_for_once(lab, serve):
    choice = {"message": {"content": "Yes."}, "finish_reason": "stop"}
    usage = {"prompt_tokens": 7, "completion_tokens": 2, "total_tokens": 12}
    url, seen = serve(lambda *_: (200, {"choices": [choice], "usage": usage}))
    assert lab.run(Agent("a", OpenAIModel("m", base_url=url)), "Go").text == "Yes."
    assert (len(seen), lab.rebuilt().usage.output_tokens) == (1, 5), "with unitemised reasoning"


def test_a_reply_that_does_not_parse_is_counted(lab, serve):
    url, _ = serve(lambda *_: claude(text("no JSON")))
    for attempt in (1, 2):
        with pytest.raises(RunFailure, match="reply is no"):
            lab.run(Agent("a", AnthropicModel("m", base_url=url), output=list[int]), "Go")
        assert (lab.rebuilt().usage.output_tokens, lab.rebuilt().lower_bound) == (
            5 * attempt,
            False,
        )


def test_a_one_hour_write_has_its_own_price(lab, serve):
    written = {"cache_creation_input_tokens": 3000}
    written["cache_creation"] = {"ephemeral_1h_input_tokens": 1000}
    url, _ = serve(lambda *_: claude(text("Yes."), **written))
    model = AnthropicModel("claude-sonnet-4-5", base_url=url, provider="anthropic")
    lab.run(Agent("a", model), "Go")
    dollars = (10 * 3 + 2000 * 3.75 + 1000 * 6 + 5 * 15) / 1e6
    assert lab.rebuilt().usage.cost_usd == pytest.approx(dollars)
    usage = TokenUsage(3010, 5, cache_write=3000, cache_write_1h=1000)
    assert Price(3, 15, cache_write=3.75).of(usage) == pytest.approx(dollars)


def test_a_service_tier_has_its_own_price(lab, serve):
    usage = {"prompt_tokens": 1000, "completion_tokens": 10}
    url, _ = serve(lambda *_: chunks(usage=usage, service_tier="flex"))
    model = OpenAIModel("gpt-5", base_url=url, provider="openai")
    lab.run(Agent("a", model), "Go")
    assert lab.rebuilt().usage.cost_usd == pytest.approx(model.cost(TokenUsage(1000, 10)) / 2)


@pytest.mark.parametrize(
    ("model", "given", "dollars"),
    [
        ("gpt-4o", {"provider": "openai", "output_tokens": 100}, 0.0035),
        ("grok-3", {"provider": "x_ai", "output_tokens": 100}, 0.0045),
        ("gpt-4o", {"provider": "openai", "output_tokens": 100, "cost_usd": 0}, 0),
        ("text-embedding-3-small", {"provider": "openai"}, 0.00002),
        ("gpt-4o", {"provider": "openai"}, None),
        ("gpt-4o", {"provider": "my-laptop", "output_tokens": 100}, None),
        ("gpt-4o", {"output_tokens": 100}, None),
    ],
)
def test_recorded_usage_finds_its_price(lab, model, given, dollars):
    lab.run(step(lambda: current_run().record_usage(model, input_tokens=1000, **given), id="ask"))
    assert lab.rebuilt().usage.cost_usd == pytest.approx(dollars)


def test_claudes_reply_through_a_gateway_that_does_not_stream(lab, serve):
    usage = {"input_tokens": 7, "output_tokens": 2}
    url, seen = serve(
        lambda *_: (200, {"content": [text("Yes.")], "stop_reason": "end_turn", "usage": usage})
    )
    assert lab.run(Agent("a", AnthropicModel("m", base_url=url)), "Go").text == "Yes."
    assert (len(seen), lab.rebuilt().usage.output_tokens) == (1, 2)
