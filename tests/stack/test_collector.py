"""How the shipped Collector config counts and keeps spans, whoever sends them."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError

import pytest

from noetic_otel._conventions import attrs, failures, genai, metrics
from noetic_otel.sources import read_spans
from scripts.stack import Stack, StackError, fetch, free_ports
from tests.stack.queries import counted, eventually
from tests.stack.senders import chat, make_spans, send, tool

pytestmark = pytest.mark.stack

FIGURES = {
    "Calls": (metrics.MODEL_DURATION, (), {}),
    "Tokens": (metrics.MODEL_TOKENS, (), {metrics.TOKEN_TYPE: "input|output"}),
    "Cached tokens": (metrics.MODEL_TOKENS, (), {metrics.TOKEN_TYPE: "cache_read"}),
    "Cost": (metrics.MODEL_COST, (), {}),
    "Cost by model": (metrics.MODEL_COST, (attrs.PROVIDER, attrs.MODEL), {}),
    "Tool calls": (metrics.TOOL_DURATION, (genai.TOOL_NAME,), {}),
}


def ids(spans):
    return {f"{span.context.span_id:016x}" for span in spans}


def ids_in_jaeger(stack, spans):
    try:
        reply = fetch(f"{stack.url('JAEGER_HTTP')}/api/traces/{spans[0].context.trace_id:032x}")
    except HTTPError:
        return set()
    return {span["spanID"] for span in json.loads(reply)["data"][0]["spans"]}


def expect(stack, service, figure, expected):
    metric, by, where = FIGURES[figure]
    eventually(lambda: counted(stack, service, metric, *by, where=where), expected)


def test_concurrent_senders_lose_no_counts(stack):
    batches = [make_spans("crowd", chat("m", 10, 1)) for _ in range(400)]
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda spans: send(stack, spans), batches))
    expect(stack, "crowd", "Calls", {(): 400})
    expect(stack, "crowd", "Tokens", {(): 4400})


def test_a_span_delivered_twice_counts_twice(stack):
    spans = make_spans("twice", chat("m", 10, 1))
    send(stack, spans)
    send(stack, spans)
    expect(stack, "twice", "Tokens", {(): 22})


def test_older_names_count_and_an_agents_own_usage_does_not(stack):
    older = {
        "gen_ai.system": "old",
        "gen_ai.request.model": "m",
        "gen_ai.usage.prompt_tokens": 8,
        "gen_ai.usage.completion_tokens": 2,
        "gen_ai.usage.cached_input_tokens": 4,
        "gen_ai.cost": 0.5,
    }
    agent = {"gen_ai.operation.name": "invoke_agent", "gen_ai.usage.input_tokens": 8}
    calls = [("llm.call", older), ("tool.call", {"tool.name": "grep"}), ("invoke_agent a", agent)]
    send(stack, make_spans("older", *calls))
    expect(stack, "older", "Tokens", {(): 10})
    expect(stack, "older", "Cost by model", {("old", "m"): 0.5})
    expect(stack, "older", "Cached tokens", {(): 4})
    expect(stack, "older", "Tool calls", {("grep",): 1})

    [kept] = [each for each in read_spans([str(stack.archive)]) if each.name == "llm.call"]
    assert kept.attributes == older


def test_a_shutdown_is_counted_apart_from_a_kill(stack):
    killed = {attrs.SPAN_SEQ: 0, attrs.WORKFLOW: "w", attrs.OUTCOME: "interrupted"}
    stopped = killed | {failures.INTERRUPTED_BY: "shutdown"}
    send(stack, make_spans("deployed", ("a", killed), ("b", stopped), ("c", stopped)))

    def attempts(by):
        where = {failures.INTERRUPTED_BY: by}
        return counted(stack, "deployed", metrics.ATTEMPT_DURATION, where=where)

    eventually(lambda: (attempts(""), attempts("shutdown")), ({(): 1}, {(): 2}))


def test_odd_values_spoil_no_other_count(stack):
    calls = [
        chat("m", "many", -5, {"noetic.cost.usd": float("nan")}),
        chat("m", "7", 1.0, {"noetic.cost.usd": 1}),
        chat("m", [1], None, {"noetic.cost.usd": float("inf")}),
        chat("m", 10, 1, {"noetic.cost.usd": 0.5}),
        tool("t"),
    ]
    send(stack, make_spans("odd", *calls))
    expect(stack, "odd", "Calls", {(): 4})
    expect(stack, "odd", "Tokens", {(): 19})
    expect(stack, "odd", "Cost", {(): 1.5})


def test_a_request_too_large_for_the_back_ends_is_split(stack, tempo_stand_in):
    spans = make_spans("large", *[("part", {"text": "x" * 100_000})] * 100)
    send(stack, spans)
    eventually(lambda: ids_in_jaeger(stack, spans), ids(spans))
    eventually(lambda: ids_in_jaeger(tempo_stand_in, spans), ids(spans))


def test_counts_add_up_across_a_collector_restart(stack):
    send(stack, make_spans("restart", *[chat("m", 1, 1)] * 3))
    expect(stack, "restart", "Calls", {(): 3})
    stack.stop("collector", signal.SIGKILL)
    stack.start_collector()
    send(stack, make_spans("restart", *[chat("m", 1, 1)] * 5))
    expect(stack, "restart", "Calls", {(): 8})


def test_tempo_being_down_holds_up_nothing_and_loses_nothing(stack, tempo_stand_in):
    tempo_stand_in.stop("jaeger")
    spans = make_spans("outage", chat("m", 1, 1))
    send(stack, spans)
    eventually(lambda: ids_in_jaeger(stack, spans), ids(spans))
    tempo_stand_in.start_jaeger()
    eventually(lambda: ids_in_jaeger(tempo_stand_in, spans), ids(spans))


def test_accepted_spans_outlive_a_kill_while_jaeger_is_down(tmp_path):
    before, after = (make_spans("queued", *[chat("m", 1, 1)] * 50) for _ in range(2))
    with Stack(tmp_path, free_ports()) as stack:
        stack.start_collector()
        send(stack, before)
        stack.stop("collector", signal.SIGKILL)
        stack.start_collector()
        send(stack, after)
        stack.start_jaeger()
        eventually(lambda: ids_in_jaeger(stack, before), ids(before))
        eventually(lambda: ids_in_jaeger(stack, after), ids(after))
    assert {span.span_id for span in read_spans([str(stack.archive)])} == ids(before) | ids(after)


def test_a_port_in_use_is_named(tmp_path):
    ports = free_ports()
    with Stack(tmp_path, ports) as first, Stack(tmp_path, ports) as second:
        first.start_collector()
        with pytest.raises(StackError, match=r"collector needs 127\.0\.0\.1:\d+, which is in use"):
            second.start_collector()
