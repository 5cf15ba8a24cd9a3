import copy
import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from noetic_otel import UsageError, find_step, step
from noetic_otel.agent import AcpAgent
from noetic_otel.workflow import Registry, document_schema, read_document, workflow
from tests.workflow.documents import EVERY_KIND, doc, node, registry_of, say, seq, use

PUBLISHED = Path(__file__).parents[2] / "schemas" / "workflow.schema.json"
CODE = node("run_code", "c", execute="print(1)")


@pytest.fixture
def registry(lab):
    workflows = {
        "inner": doc(say("m")),
        "coded": doc(CODE),
        "ping": doc(node("subflow", "a", ref="pong")),
        "pong": doc(node("subflow", "b", ref="ping")),
        "broken": doc({"kind": "sequence", "id": "s"}),
    }
    return registry_of(lab, workflows=workflows, acp_agents=[AcpAgent("coder", ["coder"])])


def refusal(*arguments, **options):
    with pytest.raises(UsageError) as caught:
        workflow(*arguments, **options)
    return caught.value


def nested(depth):
    root = say("leaf")
    for level in range(depth):
        root = seq(f"s{level}", root)
    return doc(root)


def test_the_published_schema_is_fresh_and_standard():
    """Refresh it with `make schema`."""
    published = json.loads(PUBLISHED.read_text())
    assert published == document_schema()
    Draft202012Validator.check_schema(published)
    Draft202012Validator(published).validate(EVERY_KIND)
    kinds = {name[5:] for name in published["$defs"] if name.startswith("node.")}
    assert kinds == {"sequence"} | {each["kind"] for each in EVERY_KIND["root"]["steps"]}


@pytest.mark.parametrize(
    ("document", "said"),
    [
        ({"version": 2, "root": say("a")}, "$.version: The value (2) is not known"),
        ({"version": True, "root": say("a")}, "$.version"),
        ({"version": 1}, "$: 'root' is a required"),
        ([], "$: The value (an array) must be of type object"),
        (doc(seq("s", say("a"), node("lop", "b"))), '$.root.steps[1].kind: The kind "lop"'),
        (doc(node("lop", "b")), 'Did you mean "loop"?'),
        (doc({"id": "a"}), "$.root: It has no kind"),
        (doc(say("a") | {"tool": []}), "$.root.tool: The field is not known"),
        (doc(node("parallel", "p", mode="any", paths=[say("a")])), "$.root.mode: The value"),
        (doc(node("parallel", "p", mode="all")), "exactly one of paths and each"),
        (doc(node("parallel", "p", mode="all", paths=[say("a")], over="x")), "'each' is a dep"),
        (doc(seq("s", say("a"), say("a"))), 'steps[1].id: The id "a" is already that of $.root.st'),
        (doc(seq("s", say("m-x"), node("subflow", "x", ref="inner"))), 'The id "m-x" is already'),
        (doc(say("a\x1b[2J")), "$.root.id: The id 'a\\x1b[2J'"),
        (doc(say(" ")), "$.root.id"),
        (doc(node("loop", "l", body=say("a"), until={"kind": "custom"})), "$.root.until.kind"),
        (doc(node("subflow", "s", ref="broken")), "workflows.broken.root: 'steps' is a required"),
        (doc(use("t", "echo", value=float("nan"))), "$.root.args.value: nan is no JSON number"),
        (doc(use("t", "echo", value={1})), "not JSON: it holds a set"),
        (json.dumps(doc(say("a", "\ud800"))), "$.root.instructions: The text holds half"),
        ('{"version": 1, "version": 1}', '$: The key "version" appears twice'),
        ('{"version": 1,\n"root": }', "line 2, column 9"),
        (b'{"a": "\xe9"}', "not Unicode"),
        (nested(6), "$.root" + ".steps[0]" * 6 + ": It is nested past the limit (max_depth=5)"),
        (
            doc(
                node(
                    "route_switch",
                    "r",
                    question={"kind": "boolean", "text": "?"},
                    cases={"true": say("a")},
                    uncertain=say("b"),
                )
            ),
            "$.root: The route_switch 'r' has the cases ['true']",
        ),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) and value.isascii() else "",
)
def test_a_fault_is_named_with_its_place(document, said, registry, lab):
    error = refusal(document, registry)
    assert error.code == "WORKFLOW_VALIDATION_FAILED"
    assert said in error.message
    assert error.message.isprintable()
    assert lab.notes == []


def test_every_fault_is_reported_up_to_a_limit():
    error = refusal(doc(seq("s", node("call_model", "a"), say("b") | {"model": 3}, "c")))
    places = [fault.place for fault in error.faults]
    assert places == ["$.root.steps[0]", "$.root.steps[1].model", "$.root.steps[2]"]
    error = refusal(doc(seq("s", *[3] * 1000)))
    assert len(error.faults) == 20 and error.message.endswith("There are more faults.")


@pytest.mark.parametrize(
    ("root", "code", "said"),
    [
        (use("t", "ecko"), "UNKNOWN_TOOL_REFERENCE", "Known: echo, boom, die, charge, refund."),
        (say("a") | {"tools": ["echo", "x"]}, "UNKNOWN_TOOL_REFERENCE", "$.root.tools[1]"),
        (say("a") | {"model": "x"}, "UNKNOWN_MODEL_REFERENCE", "$.root.model"),
        (node("spawn", "s", child=say("a"), layers=["x"]), "UNKNOWN_LAYER_REFERENCE", "(none)"),
        (node("acp_agent", "a", agent="x"), "UNKNOWN_ACP_AGENT_REFERENCE", "Known: coder."),
        (node("acp_agent", "a", agent="coder", reuse="k"), "ACP_REUSE_WITHOUT_KEEPALIVE", "$.root"),
        (CODE, "CODE_NODE_NOT_ALLOWED", "$.root:"),
        (node("subflow", "s", document=doc(CODE)), "CODE_NODE_NOT_ALLOWED", "$.root.document.root"),
        (node("subflow", "s", ref="coded"), "CODE_NODE_NOT_ALLOWED", "workflows.coded.root"),
        (node("subflow", "s", ref="ping"), "WORKFLOW_CYCLE", '"ping" > "pong" > "ping"'),
    ],
)
def test_names_and_code_are_refused_before_anything_runs(root, code, said, registry):
    error = refusal(doc(root), registry)
    assert (error.code, said in error.message) == (code, True), error


def test_an_unknown_subprocess_and_a_missing_model():
    error = refusal(doc(CODE | {"subprocess": "box"}), allow_code=True)
    assert error.code == "UNKNOWN_SUBPROCESS_REFERENCE"
    assert refusal(doc(say("a"))).code == "MISSING_MODEL"


def test_the_limits(registry, lab):
    assert lab.run(workflow(nested(5), registry), "x") == "leaf(x)"
    assert lab.run(workflow(nested(24), registry, max_depth=24), "x", run_id="deep") == "leaf(x)"
    assert refusal(nested(1), registry, max_depth=25).code == "INVALID_LIMIT"
    assert "4 MiB" in refusal(doc(say("a", "x" * 2**22))).message
    assert "100,000 JSON values" in refusal(doc(seq("s", *[say("a")] * 30_000))).message
    assert "80 levels" in refusal("[" * 100_000).message
    assert "80 levels" in refusal(nested(45)).message
    until = {"kind": "never"}
    for _ in range(38):
        until = {"kind": "any", "predicates": [until]}
    workflow(doc(node("loop", "l", body=say("a"), until=until)), registry)
    looped = {"version": 1}
    looped["root"] = looped
    assert "not JSON" in refusal(looped).message


def test_references_cannot_multiply_or_chain_past_the_limits():
    fans = {
        f"w{n}": doc(seq("s", *(node("subflow", f"{k}", ref=f"w{n + 1}") for k in range(10))))
        for n in range(9)
    }
    fans["w9"] = doc(say("a"))
    assert "10,000 nodes" in refusal(fans["w0"], Registry(workflows=fans)).message
    chain = {f"w{n}": doc(node("subflow", "s", ref=f"w{n + 1}")) for n in range(2000)}
    assert "past the limit (24)" in refusal(chain["w0"], Registry(workflows=chain)).message


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    document = doc(say("grüß", "naïve ✓")) | {"$schema": "workflow.schema.json"}
    text = json.dumps(document, ensure_ascii=False, indent=1).replace("\n", "\r\n")
    (file := tmp_path / "w.json").write_bytes(text.encode(encoding))
    assert read_document(file) == document


def test_a_path_given_as_text_or_missing_says_so(tmp_path):
    assert "pathlib.Path" in refusal("flow.json").hint
    assert refusal(tmp_path / "none.json").code == "WORKFLOW_NOT_READABLE"


@pytest.mark.parametrize(
    "fields",
    [{"tools": [print]}, {"model": "gpt"}, {"subprocesses": {"a": "python"}}, {"workflows": []}],
)
def test_a_bad_registry_is_refused(fields):
    with pytest.raises(UsageError, match="INVALID_REGISTRY"):
        Registry(**fields)


def test_a_node_does_not_displace_a_step_of_the_same_id(registry):
    @step(id="precious")
    def mine(): ...

    workflow(doc(say("precious")), registry)
    assert find_step("precious") is mine


JUNK = [None, True, 0, -1, 1.5, 2.0, 10**30, "", " ", "m", "all", "\0", "é" * 200, [], {}, [[]]]


def slots(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from slots(value[key])


def test_fuzzed_documents_build_or_are_refused_as_the_published_schema_says(registry):
    chance, standard, built = random.Random(8), Draft202012Validator(document_schema()), 0
    workflow(EVERY_KIND, registry, allow_code=True)
    nodes = EVERY_KIND["root"]["steps"]
    donors = [holder[key] for holder, key in slots(EVERY_KIND)]
    for turn in range(900):
        document = copy.deepcopy(doc(chance.choice(nodes)))
        holder, key = chance.choice(list(slots(document)))
        if chance.random() < 0.2:
            del holder[key]
        else:
            holder[key] = copy.deepcopy(chance.choice(chance.choice([JUNK, donors])))
        try:
            workflow(document, registry, allow_code=True)
            built += 1
        except UsageError as error:
            assert error.message.startswith(("$", "workflows")) and error.message.isprintable()
        if turn % 10 == 0:
            assert standard.is_valid(document) == accepted(document), document
    assert 50 < built < 600


def accepted(document):
    try:
        return bool(read_document(document))
    except UsageError:
        return False


def test_fuzzed_bytes_never_escape_as_another_error(registry):
    chance, whole, refused = random.Random(9), json.dumps(EVERY_KIND).encode(), 0
    for _ in range(300):
        data, at = bytearray(whole), chance.randrange(len(whole))
        data[at : at + chance.randrange(8)] = chance.randbytes(chance.randrange(3))
        try:
            workflow(bytes(data), registry, allow_code=True)
        except UsageError:
            refused += 1
    assert refused > 200


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces this limit.")
def test_the_limits_hold_under_a_memory_cap(tmp_path):
    program = """
import json, pathlib, resource, psutil
from noetic_otel import UsageError
from noetic_otel.workflow import Registry, workflow

def doubling(level):
    refs = [{"kind": "subflow", "id": id, "ref": f"w{level + 1}"} for id in "abcdefgh"]
    return {"version": 1, "root": {"kind": "sequence", "id": "s", "steps": refs}}

with open("huge.json", "wb") as file:
    file.truncate(2**32)
registry = Registry(workflows={f"w{level}": doubling(level) for level in range(11)})
room = psutil.Process().memory_info().vms + 400 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (room, room))
for given in (pathlib.Path("huge.json"), "[" * 2**21, "[" + "{}," * 2**19 + "{}]", doubling(0)):
    try:
        workflow(given, registry)
    except UsageError as error:
        print(error.code)
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert done.stdout.split() == [b"WORKFLOW_VALIDATION_FAILED"] * 4, done.stderr
