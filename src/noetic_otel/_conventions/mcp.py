"""What a call to an MCP server adds to its tool's span, as the MCP conventions name it."""

from noetic_otel._conventions.registry import attribute, metric

_ON = "calls of MCP tools"
METHOD = attribute(
    "mcp.method.name", "string", _ON, "The MCP method, which is always `tools/call`."
)
PROTOCOL_VERSION = attribute(
    "mcp.protocol.version",
    "string",
    _ON,
    "The version of the protocol that the client and the server agreed on.",
)
TRANSPORT = attribute(
    "network.transport",
    "string",
    _ON,
    "How the server is reached: `pipe` for stdio, or `tcp` for HTTP.",
)
STATUS_CODE = attribute(
    "rpc.response.status_code",
    "string",
    _ON,
    "The code of the JSON-RPC error, if the server answered with one.",
)

OPERATION_DURATION = metric(
    "mcp.client.operation.duration",
    "histogram",
    "mcp.method.name, gen_ai.tool.name, network.transport, error.type",
    "The seconds that each call to an MCP server took. It is recorded on the application's"
    " meter provider.",
)
