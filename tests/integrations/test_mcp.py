"""Tools from a real MCP server, in a process of its own."""

import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import anyio
import psutil
import pytest

import noetic_otel
from noetic_otel import RunFailure, UsageError, step
from noetic_otel._conventions.span import ERROR
from noetic_otel.agent import Agent, ToolError
from noetic_otel.integrations.mcp import mcp_tools
from noetic_otel.models import Image, Reply, ScriptedModel, Text

SERVER = [sys.executable, Path(__file__).with_name("mcp_server.py")]


def job(*script, server=SERVER, **options):
    """A root step that runs an agent on the server's tools, and that agent's model."""
    model = ScriptedModel(script if not callable(script[0]) else script[0])

    @step
    async def main() -> str:
        async with mcp_tools(server, **options) as tools:
            return (await Agent("clerk", model, tools=tools)("Go.")).text

    return main, model


def calls(*pairs):
    return Reply(calls=[(pair, {}) if isinstance(pair, str) else pair for pair in pairs])


def results(model):
    return [message.content for message in model.requests[-1].messages if message.role == "tool"]


def charges():
    return Path("charges").read_text().split()


def test_every_page_of_tools_is_offered_and_every_kind_of_result_comes_back(each, caplog):
    asked = [("add", {"a": 1, "context": 2}), ("add", {"a": "1"}), "picture", "counts", "fails"]
    main, model = job(calls(*asked, "refuses", "whoami"), "Done.", env={"KEY": "given"})

    assert each.run(main) == "Done."

    offered = [spec.name for spec in model.requests[0].tools]
    assert offered == ["add", "charge", "whoami", "picture", "counts", "fails", "refuses"]
    assert "'unfit' is left out" in caplog.text
    total, unfit, picture, counts, failed, refused, whoami = results(model)
    assert (total, counts) == ("3", '{"n":3}')
    assert "do not fit the schema" in unfit
    assert picture == (
        Image(data="iVBORw0KGgo=", media_type="image/png"),
        Text("[Content of type audio/wav was left out.]"),
        Text("A note."),
        Text("[Resource more: file:///more]"),
    )
    assert failed.startswith("The card was declined.") and refused.startswith("Not like that.")
    (failure,), (refusal,) = each.spans("execute_tool fails"), each.spans("execute_tool refuses")
    assert (failure.status, failure.attributes["error.type"]) == (ERROR, "tool_error")
    assert refusal.attributes["rpc.response.status_code"] == "-32602"
    assert refusal.attributes["noetic.tool.error_kind"] == "invalid_input"
    assert json.loads(whoami)["key"] == "given"
    assert not psutil.pid_exists(json.loads(whoami)["pid"])


def test_the_server_hangs_under_the_tool_span_and_the_sdk_adds_no_second_one(lab):
    main, model = job(calls("whoami"), "Done.")

    def traced():
        noetic_otel.configure()
        lab.run(main)
        lab.note(json.loads(results(model)[0]))

    child = multiprocessing.get_context("fork").Process(target=traced)
    child.start()
    child.join()

    (span,) = lab.spans("execute_tool")
    assert lab.notes[0]["traceparent"] == f"00-{span.trace_id}-{span.span_id}-01"
    assert span.attributes["mcp.method.name"] == "tools/call"
    assert span.attributes["network.transport"] == "pipe"
    assert span.attributes["mcp.protocol.version"] >= "2025"
    methods = lab.values("mcp.method.name")
    assert methods.count("tools/call") == 1 and "tools/list" in methods


@pytest.mark.slow
def test_a_kill_during_a_call_asks_a_person_and_no_charge_repeats(lab):
    second = {"order": "B", "kill": "client"}
    main, model = job(calls(("charge", {"order": "A"})), calls(("charge", second)), "Done.")

    lab.kill(main)
    (request,) = lab.pause(main)
    lab.answer("resolve", request, result="It went through.")

    assert lab.run(main) == "Done."
    assert (request.kind, charges()) == ("uncertain", ["A", "B"])
    assert results(model) == ["Charged.", "It went through."]
    assert len(model.requests) == 1
    assert lab.values("mcp.method.name", attempt=1) == ["tools/call"] * 2
    assert lab.findings() == []


@pytest.mark.slow
def test_a_server_that_dies_during_a_side_effect_pauses_the_run_at_once(lab):
    main, model = job(calls(("charge", {"order": "A", "kill": "server"})), "Done.")

    (request,) = lab.pause(main)
    assert (request.kind, request.step_id, charges()) == ("uncertain", "charge", ["A"])
    lab.answer("resolve", request, rerun=True)

    assert lab.run(main) == "Done."
    assert (charges(), results(model), lab.pending()) == (["A", "A"], ["Charged."], [])
    assert lab.audit().verdict != "incomplete"


@pytest.mark.slow
def test_an_idempotent_call_is_retried_on_a_server_that_is_started_again(lab):
    retry = noetic_otel.Retry(2, initial_delay=0)
    main, model = job(
        calls(("shop_charge", {"order": "A", "kill": "server"})),
        "Done.",
        only=["charge"],
        prefix="shop_",
        options={"*": {"idempotent": True}, "charge": {"retry": retry}},
    )

    assert lab.run(main) == "Done."
    assert (charges(), results(model)) == (["A", "A"], ["Charged."])
    assert lab.values("error.type") == []


@pytest.mark.slow
def test_from_code_a_tool_outlives_an_idle_death_and_a_cancellation_but_not_its_block(lab):
    async def cancel_once_charged(scope):
        while not Path("charges").exists():
            await anyio.sleep(0.01)
        scope.cancel()

    @step
    async def main() -> None:
        with anyio.CancelScope() as scope:
            only, options = ["charge", "whoami", "fails"], {"whoami": {"idempotent": True}}
            async with mcp_tools(SERVER, only=only, options=options) as tools:
                charge, whoami, fails = tools
                with pytest.raises(ToolError, match="declined"):
                    await fails()
                pid = json.loads(await whoami())["pid"]
                os.kill(pid, signal.SIGKILL)
                while psutil.pid_exists(pid):
                    await anyio.sleep(0.01)
                # Another thread reaps it, so the loop may not yet have read the end of its pipe.
                for _ in range(5):
                    await anyio.sleep(0.02)
                    await anyio.wait_all_tasks_blocked()
                async with anyio.create_task_group() as group:
                    group.start_soon(cancel_once_charged, scope)
                    lab.note(await charge(order="A", seconds=0.2))
        with pytest.raises(UsageError, match="after its server had been closed"):
            await whoami()

    lab.run(main)
    assert (charges(), lab.notes) == (["A"], ["Charged."])


def test_over_http_with_headers_and_progress_until_the_server_is_gone(lab):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = subprocess.Popen([*SERVER, str(port)])

    def script(request):
        if len(request.messages) == 1:
            return calls("whoami", ("add", {"a": 1, "context": 1}))
        server.kill()
        server.wait()
        return calls(("charge", {"order": "A"})) if len(request.messages) == 4 else "Done."

    main, model = job(script, server=f"http://127.0.0.1:{port}/mcp", headers={"x-key": "k"})
    progress = []

    async def watch(runtime):
        async with anyio.create_task_group() as group:
            group.start_soon(lambda: runtime.run(main, run_id="r"))
            async for event in runtime.events("r"):
                if event.name == "clerk:tool_progress":
                    progress.append(event.data["value"])

    try:
        while server.poll() is None and not psutil.Process(server.pid).net_connections():
            time.sleep(0.05)
        with lab.runtime() as runtime:
            anyio.run(watch, runtime)
    finally:
        server.kill()
        server.wait()

    whoami, total, charged = results(model)
    (span,) = lab.spans("execute_tool whoami")
    assert json.loads(whoami)["key"] == "k" and span.span_id in json.loads(whoami)["traceparent"]
    assert (span.attributes["network.transport"], span.attributes["server.port"]) == ("tcp", port)
    assert (total, progress) == ("2", [{"progress": 1, "total": 2, "message": "half way"}])
    # Nothing was sent, so there is nothing to ask a person, and no caution for the model.
    assert "cannot be reached" in charged and "partly applied" not in charged


async def listed(server, **options):
    async with mcp_tools(server, **options) as tools:
        return tools


@pytest.mark.parametrize(
    ("server", "options", "cause"),
    [
        (["no-such-program", "--key=secret"], {}, "No such file"),
        ([sys.executable, "-c", "pass"], {}, "closed"),
        ([sys.executable, "-c", "import sys; sys.stdin.read()"], {"connect_timeout": 0.2}, "0.2 s"),
        (SERVER, {"env": {"LAST_CURSOR": "3"}}, "circle"),
    ],
)
def test_a_server_that_gives_no_tools_is_a_failure_that_says_why(server, options, cause):
    with pytest.raises(RunFailure, match=cause) as raised:
        anyio.run(lambda: listed(server, **options))
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("server", "options", "code"),
    [
        ("python server.py", {}, "INVALID_MCP_SERVER"),
        ([], {}, "INVALID_MCP_SERVER"),
        (SERVER, {"headers": {"a": "b"}}, "INVALID_MCP_SERVER"),
        (SERVER, {"env": {"KEY": None}}, "INVALID_MCP_SERVER"),
        (SERVER, {"options": {"chrage": {"needs_approval": True}}}, "UNKNOWN_TOOL"),
    ],
)
def test_misuse_is_refused(server, options, code):
    with pytest.raises(UsageError) as raised:
        anyio.run(lambda: listed(server, **options))
    assert raised.value.code == code


def test_a_list_that_ends_with_an_empty_cursor_is_whole():
    from mcp import types

    from noetic_otel._integrations.mcp.listing import _pages

    class Server:
        async def list_tools(self, cursor):
            listed = types.Tool(name="only", input_schema={"type": "object"})
            return types.ListToolsResult(tools=[listed], next_cursor="")

    assert list(anyio.run(_pages, Server())) == ["only"]
