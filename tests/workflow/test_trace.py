import json
import random

import msgspec
import pytest

from noetic_otel import RunFailure
from noetic_otel.rebuild import declared_workflows, rebuild_run
from noetic_otel.sources import read_spans, write_spans
from noetic_otel.workflow import workflow
from tests.support.command import command
from tests.support.otlp import Receiver
from tests.support.processes import Processes
from tests.workflow.documents import doc, node, registry_of, say, seq, use

BRANCHED = doc(
    seq(
        "s",
        node("conditional", "c", routes=[{"match": "z", "target": say("chat")}], default=say("a")),
        node("loop", "l", body=say("b"), until={"kind": "max_steps", "count": 2}),
        use("k", "die"),
        use("f", "boom"),
        say("never"),
    )
)


def overlay(spans):
    [found] = declared_workflows(rebuild_run(spans))
    return found


def fates(found):
    return {node.id: (node.status, node.executed, node.replayed) for node in found.nodes}


def cut(spans):
    """As Tempo does."""

    def short(value):
        return value.encode()[:2048].decode(errors="ignore") if isinstance(value, str) else value

    assert max(len(span.attributes) for span in spans) <= 128
    return [
        msgspec.structs.replace(span, attributes={k: short(v) for k, v in span.attributes.items()})
        for span in spans
    ]


def test_what_ran_is_laid_over_what_was_declared_across_a_kill(lab):
    flow = workflow(BRANCHED, registry_of(lab))
    lab.kill(flow, "x")
    assert fates(overlay(lab.spans()))["k"] == ("interrupted", 1, 0)
    assert lab.values("noetic.workflow.node_count", "invoke_workflow") == [9]
    with pytest.raises(ValueError, match="boom"):
        lab.run(flow, "x")
    found = overlay(lab.spans())
    assert fates(found) == {
        "s": ("failed", 2, 0),
        "c": ("replayed", 1, 1),
        "chat": ("not_run", 0, 0),
        "a": ("completed", 1, 0),
        "l": ("replayed", 1, 1),
        "b": ("completed", 2, 0),
        "k": ("completed", 2, 0),
        "f": ("failed", 1, 0),
        "never": ("not_run", 0, 0),
    }
    assert (found.document, found.problems) == (None, ())
    assert found.nodes[0].cost.input_tokens == lab.rebuilt().usage.input_tokens
    assert overlay(lab.spans()[::-1] * 2) == found
    shown = command("show", "--store", lab.store).out
    assert "Declared by workflow  9 nodes" in shown and "never call_model  not run" in shown
    listed = command("show", "--store", lab.store, "--json").json["workflows"][0]["nodes"]
    assert [each["parent"] for each in listed[:3]] == [None, "s", "c"]


def test_a_trace_with_a_gap_does_not_say_that_a_node_never_ran(lab):
    lab.run(workflow(doc(seq("s", say("a"), say("b"))), registry_of(lab)), "x")
    spans = [span for span in lab.spans() if span.name != "call_model b"]
    assert fates(overlay(spans))["b"][0] == "unknown"


def test_a_document_of_500_nodes_comes_back_from_strings_cut_at_2048_bytes(lab, tmp_path):
    chance = random.Random(1)
    routes = [
        {"match": f"<{n}>", "target": say(f"nœud-{n}", "é" + chance.randbytes(500).hex())}
        for n in range(499)
    ]
    document = doc(node("conditional", "c", routes=routes))
    lab.run(workflow(document, registry_of(lab)), "<321>", capture_content=True)
    with open(tmp_path / "trace.jsonl", "wb") as file:
        write_spans(cut(lab.spans()), file)
    spans = list(read_spans([tmp_path / "trace.jsonl"]))
    found = overlay(spans)
    assert json.loads(found.document) == document
    assert (found.node_count, len(found.nodes), found.problems) == (500, 500, ())
    assert [node.id for node in found.nodes if node.executed] == ["c", "nœud-321"]
    assert "460 more nodes" in command("show", "--from", tmp_path / "trace.jsonl").out

    holder = next(span for span in spans if "noetic.workflow.document.chunk.100" in span.attributes)
    lost = overlay([span for span in spans if span is not holder])
    assert lost.document is None and "Chunk 100" in lost.problems[0] and len(lost.nodes) == 500


@pytest.mark.parametrize("edges", ['[{"from":"a","to":"s"},{"from":"s","to":"a"}]', "[{", "[]", 3])
def test_a_damaged_graph_is_reported(lab, edges):
    lab.run(workflow(doc(seq("s", say("a"))), registry_of(lab)), "x")
    spans = lab.spans()
    next(s for s in spans if s.name == "workflow workflow").attributes["noetic.workflow.edges"] = (
        edges
    )
    assert (overlay(spans).nodes, len(overlay(spans).problems)) == ((), 1)


SECRETIVE = doc(
    seq(
        "s",
        say("a", "SECRET") | {"params": {"stop_sequences": ["SECRET"]}},
        use("t", "echo", value="SECRET"),
        node("conditional", "c", routes=[{"match": "SECRET", "target": say("b")}]),
        node("loop", "l", body=say("d"), until={"kind": "output_contains", "text": "SECRET"}),
        node("subflow", "sub", document=doc(say("e")), input="SECRET"),
        node(
            "parallel",
            "p",
            mode="settle",
            paths=[
                node(
                    "decide",
                    "q",
                    questions={"q": {"kind": "choice", "text": "SECRET", "options": ["SECRET"]}},
                )
            ],
        ),
        node("run_code", "code", execute="raise ValueError('SECRET')"),
    )
)


@pytest.mark.parametrize("capture", [False, True])
def test_no_document_text_is_in_a_span_unless_captured_and_redacted(lab, capture):
    flow = workflow(SECRETIVE, registry_of(lab), allow_code=True)
    options = {"capture_content": capture, "redact": lambda _, text: text.replace("SECRET", "***")}
    with Receiver("http") as receiver, pytest.raises(RunFailure, match="SECRET"):
        lab.run(flow, "SECRET", endpoint=receiver.url, **options)
    assert receiver.bodies and not any(b"SECRET" in body for body in receiver.bodies)
    assert b"SECRET" not in msgspec.json.encode(lab.spans())
    assert lab.values("error.type", "step code") == ["RunFailure"]
    document = overlay(lab.spans()).document
    assert ("***" in document and "SECRET" not in document) if capture else document is None


KIT = """
import os, pathlib, signal
from noetic_otel.agent import tool
from noetic_otel.workflow import Registry

@tool
def charge():
    with open(pathlib.Path(__file__).with_name("charges"), "a") as file:
        file.write("x")
    return "paid"

@tool(idempotent=True)
def ship():
    if os.environ.get("DIE"):
        os.kill(os.getpid(), signal.SIGKILL)
    return "shipped"

registry = Registry(tools=[charge, ship])
"""


@pytest.mark.slow
def test_the_command_runs_a_document_and_resumes_it_after_a_kill(tmp_path):
    shout = node("run_code", "shout", execute="print(input().upper())")
    root = seq("s", use("pay", "charge"), use("ship", "ship"), shout)
    (tmp_path / "order.json").write_text(json.dumps(doc(root)))
    (tmp_path / "order_kit.py").write_text(KIT)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    store = ("--store", tmp_path / "store.db")
    with Processes(tmp_path) as here, Processes(elsewhere) as there:
        words = ["run", "order.json", "hi", "--registry=order_kit", "--run-id=o", "--allow-code"]
        first = here.command(*words, *store, env={"DIE": "1"})
        assert first.wait() == -9, first.said()
        unallowed = there.command("resume", "o", *store)
        assert unallowed.wait() == 2 and "CODE_NODE_NOT_ALLOWED" in unallowed.said()
        resumed = there.command("resume", "o", "--allow-code", *store)
        assert resumed.wait() == 0 and '"SHIPPED"' in resumed.said(), resumed.said()
    assert (tmp_path / "charges").read_text() == "x"
    assert command("audit", *store).status == 0


def test_a_worker_takes_a_submitted_document(tmp_path):
    (file := tmp_path / "w.json").write_text(json.dumps(doc(node("run_code", "c", execute="pass"))))
    words = (file, "--allow-code", "--store", tmp_path / "store.db")
    assert command("submit", *words).status == 0
    assert command("worker", *words, "--until-idle").status == 0
    assert command("runs", *words[2:], "--json").json[0]["status"] == "completed"


def test_the_command_checks_a_document_and_prints_the_schema(tmp_path):
    (file := tmp_path / "w.json").write_text(json.dumps(doc(seq("s", use("a", "x"), say("b")))))
    result = command("workflow", "check", file)
    assert result.status == 2
    assert "UNKNOWN_TOOL_REFERENCE $.root.steps[0].tool_name" in result.err
    assert "MISSING_MODEL $.root.steps[1]" in result.err
    store = tmp_path / "store.db"
    assert command("run", file, "--store", store).status == 2 and not store.exists()
    file.write_text(json.dumps(doc(node("run_code", "c", execute="pass"))))
    assert "1 node" in command("workflow", "check", file, "--allow-code").out
    assert "node.loop" in command("workflow", "schema").json["$defs"]
