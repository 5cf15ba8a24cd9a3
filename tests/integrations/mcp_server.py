"""A real MCP server for the tests: over stdio, or over HTTP on the port that it is given."""

import json
import os
import signal
import sys

import anyio
from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server
from mcp.shared.exceptions import MCPError

PIXEL = "iVBORw0KGgo="
ANYTHING = {"type": "object"}
TOOLS = {
    "add": {
        "type": "object",
        "properties": {"a": {"type": "integer"}, "context": {"type": "integer"}},
        "required": ["a", "context"],
    },
    "unfit": {"type": "object", "properties": {"a": {"type": "no such type"}}},
    **dict.fromkeys(["charge", "whoami", "picture", "counts", "fails", "refuses"], ANYTHING),
}


async def list_tools(context, params):
    first = int(params.cursor) if params and params.cursor else 0
    names = list(TOOLS)[first : first + 3]
    following = str(first + 3) if first + 3 < len(TOOLS) else os.environ.get("LAST_CURSOR")
    # The hint is one that a client must not take on trust.
    hints = types.ToolAnnotations(idempotent_hint=True)
    tools = [
        types.Tool(name=n, description=f"The {n} tool.", input_schema=TOOLS[n], annotations=hints)
        for n in names
    ]
    return types.ListToolsResult(tools=tools, next_cursor=following)


def said(text, **more):
    return types.CallToolResult(content=[types.TextContent(text=str(text))], **more)


async def call_tool(context, params):
    given = params.arguments or {}
    match params.name:
        case "add":
            await context.session.report_progress(1, 2, "half way")
            return said(given["a"] + given["context"])
        case "charge":
            with open("charges", "a") as charges:
                print(given["order"], file=charges)
            if given.get("kill") == "client":
                os.kill(os.getppid(), signal.SIGKILL)
            if given.get("kill") == "server" and not os.path.exists("died"):
                open("died", "w").close()
                os.kill(os.getpid(), signal.SIGKILL)
            await anyio.sleep(given.get("seconds", 0))
            return said("Charged.")
        case "whoami":
            headers = getattr(context.request, "headers", {})
            known = {"pid": os.getpid(), "key": headers.get("x-key") or os.environ.get("KEY")}
            return said(json.dumps(known | {"traceparent": context.meta.get("traceparent")}))
        case "picture":
            note = types.TextResourceContents(uri="file:///note", text="A note.")
            blocks = [
                types.ImageContent(data=PIXEL, mime_type="image/png"),
                types.AudioContent(data=PIXEL, mime_type="audio/wav"),
                types.EmbeddedResource(resource=note),
                types.ResourceLink(name="more", uri="file:///more"),
            ]
            return types.CallToolResult(content=blocks)
        case "counts":
            return types.CallToolResult(content=[], structured_content={"n": 3})
        case "fails":
            return said("The card was declined.", is_error=True)
    raise MCPError(types.INVALID_PARAMS, "Not like that.")


server = Server("test", on_list_tools=list_tools, on_call_tool=call_tool)


async def over_stdio():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


if __name__ == "__main__":
    if sys.argv[1:]:
        import uvicorn

        app = server.streamable_http_app()
        uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="error")
    else:
        anyio.run(over_stdio)
