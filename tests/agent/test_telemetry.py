"""An agent's spans and metrics, against the GenAI conventions."""

import json
import subprocess
import sys
from pathlib import Path
from typing import TypedDict

import msgspec
import pytest

from noetic_otel import RunFailure
from noetic_otel._conventions.span import CLIENT, INTERNAL
from noetic_otel.agent import Agent, tool
from noetic_otel.models import Price, Reply, ScriptedModel, TokenUsage
from tests.support.command import command
from tests.support.providers import WIRES, Answer, ProviderServer

ROOT = Path(__file__).parents[2]
REGISTRY = ROOT.parent / "shared" / "genai-registry.json"
TYPES = {"string": str, "int": int, "double": float, "boolean": bool, "string[]": list, "any": str}
USAGE = {"input": 100, "output": 20, "cache_read": 60, "cache_write": 10, "reasoning": 7}


@tool
def look_up(key: str) -> str:
    """Find a value."""
    return "SECRET result"


@pytest.fixture(params=WIRES)
def traced(request, harness):
    harness.options = {"capture_content": True}
    script = [Answer("Looking.", [("c1", "look_up", {"key": "k"})], "hm", USAGE), Answer("{}")]
    with ProviderServer(script) as server:
        model = server.model(request.param, prices={"test-model": Price(1e4, 1e5)})
        options = {"temperature": 1, "top_p": 1, "max_tokens": 50, "stop_sequences": ["END"]}
        agent = Agent(
            "clerk",
            model,
            tools=[look_up],
            instructions="Be brief.",
            output=TypedDict("Found", {"value": str}, total=False),
            version=2,
            description="Looks up.",
            **options,
        )
        harness.run(agent, "go", session_id="s")
    return harness


@pytest.mark.skipif(not REGISTRY.exists(), reason="needs the conventions' registry")
def test_spans_follow_the_released_conventions(traced):
    registry = json.loads(REGISTRY.read_text())
    for prefix, group in [
        ("invoke_agent", "gen_ai.invoke_agent.internal"),
        ("chat", "gen_ai.inference.client"),
        ("execute_tool", "gen_ai.execute_tool.internal"),
    ]:
        rules, spans = registry["spans"][group], traced.spans(prefix)
        assert spans
        for span in spans:
            assert span.kind == {"client": CLIENT, "internal": INTERNAL}[rules["kind"]]
            assert span.attributes["gen_ai.operation.name"] == prefix
            assert set(rules["required"]) <= set(span.attributes)
            for key, value in span.attributes.items():
                if key.startswith("gen_ai."):
                    declared = registry["attributes"][key]
                    assert not declared["deprecated"]
                    assert type(value) is TYPES[declared["type"]], key
                    assert value in (declared["members"] or [value])


def test_usage_cost_and_content(traced):
    first, second = (span.attributes for span in traced.spans("chat test-model"))
    counted = {key: value for key, value in first.items() if key.startswith("gen_ai.usage.")}
    assert sorted(counted.values()) == sorted(USAGE.values())
    assert first["noetic.cost.usd"] == pytest.approx(3)
    assert first["gen_ai.response.time_to_first_chunk"] > 0
    assert (first["server.address"], first["gen_ai.conversation.id"]) == ("127.0.0.1", "s")
    assert "gen_ai.usage.cache_read.input_tokens" not in second
    assert (
        sum(span.attributes.get("gen_ai.usage.input_tokens", 0) for span in traced.spans()) == 110
    )
    shown = command("show", "r", "--store", traced.location, "--json").json
    assert (shown["usage"]["input_tokens"], shown["usage"]["output_tokens"]) == (110, 25)

    assert json.loads(first["gen_ai.system_instructions"]) == [
        {"type": "text", "content": "Be brief."}
    ]
    assert json.loads(first["gen_ai.output.messages"]) == [
        {
            "role": "assistant",
            "finish_reason": "tool_call",
            "parts": [
                {"type": "reasoning", "content": "hm"},
                {"type": "text", "content": "Looking."},
                {"type": "tool_call", "id": "c1", "name": "look_up", "arguments": {"key": "k"}},
            ],
        }
    ]
    response = {"type": "tool_call_response", "id": "c1", "response": "SECRET result"}
    assert json.loads(second["gen_ai.input.messages"]) == [{"role": "tool", "parts": [response]}]
    assert second["noetic.chat.messages_omitted"] == 2
    assert not {"gen_ai.system_instructions", "gen_ai.tool.definitions"} & set(second)


def secretive(**options):
    calls = [("look_up", {"key": "SECRET key"}), ("SECRET tool", {}), ("fail", {})]
    script = [Reply("SECRET text", calls=calls, thinking="SECRET"), ValueError("SECRET error")]
    fail = tool(lambda: {}["SECRET"], name="fail")
    return Agent(
        "a", ScriptedModel(script), tools=[look_up, fail], instructions="SECRET", **options
    )


@pytest.mark.parametrize(
    ("options", "marker"),
    [
        ({"capture_content": False}, False),
        ({"capture_content": True, "redact": lambda _, text: text.replace("SECRET", "***")}, True),
    ],
)
def test_no_content_gets_past_capture_or_redaction(harness, options, marker):
    harness.options = options
    with pytest.raises(RunFailure):
        harness.run(secretive(), "SECRET input")
    exported = msgspec.json.encode(harness.spans())
    assert b"SECRET" not in exported
    assert (b"*** result" in exported) is marker


def test_the_whole_history_on_request(harness):
    harness.options = {"capture_content": True}
    with pytest.raises(RunFailure):
        harness.run(secretive(capture_history=True), "go")
    last = harness.spans("chat")[-1].attributes
    assert len(json.loads(last["gen_ai.input.messages"])) == 5
    assert "gen_ai.tool.definitions" in last


def test_what_is_not_reported_or_priced_is_absent(harness):
    model = ScriptedModel([Reply("ok", usage=TokenUsage(output_tokens=3))], price=Price(1, 1))
    harness.run(Agent("a", model), "go")
    attributes = harness.spans("chat")[0].attributes
    assert attributes["gen_ai.usage.output_tokens"] == 3
    assert not {"gen_ai.usage.input_tokens", "noetic.cost.usd"} & set(attributes)


WITH_GLOBAL_PROVIDERS = """
import json
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from noetic_otel import Runtime
from noetic_otel.agent import Agent
from noetic_otel.store import open_store
from tests.support.providers import Answer, ProviderServer

metrics.set_meter_provider(MeterProvider([reader := InMemoryMetricReader()]))
trace.set_tracer_provider(TracerProvider())
store = open_store(":memory:")
with ProviderServer([Answer("two halves")]) as server, Runtime(store) as runtime:
    for _ in range(2):
        runtime.run_sync(Agent("a", server.model("anthropic")), "go", run_id="r")
(scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
print(json.dumps({
    "metrics": {m.name: [[p.count, p.sum] for p in m.data.data_points] for m in scope.metrics},
    "counted": [s.name for s in store.spans("r") if "gen_ai.usage.input_tokens" in s.attributes],
}))
"""


@pytest.mark.slow
def test_client_metrics_and_an_sdk_that_traces_itself_count_a_call_once():
    command = [sys.executable, "-c", WITH_GLOBAL_PROVIDERS]
    found = json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)
    assert found["counted"] == ["chat test-model"]
    assert found["metrics"].pop("gen_ai.client.token.usage") == [[1, 10], [1, 5]]
    assert {name: points[0][0] for name, points in found["metrics"].items()} == {
        "gen_ai.client.operation.duration": 1,
        "gen_ai.client.operation.time_to_first_chunk": 1,
        "gen_ai.client.operation.time_per_output_chunk": 1,
    }


def test_a_prompt_cannot_be_guessed_from_its_hash(tmp_path):
    from tests.agent.harness import Harness

    def sources(name):
        with Harness(tmp_path / name) as harness:
            for pin in ("1234", "5678"):
                harness.run(Agent("a", ScriptedModel(["ok"]), instructions=pin), "go")
            found = [span.attributes.items() for span in harness.spans()]
        return {value for pairs in found for key, value in pairs if key.endswith(".source")}

    first, second = sources("1.db"), sources("2.db")
    assert len(first) == 2 and not first & second
