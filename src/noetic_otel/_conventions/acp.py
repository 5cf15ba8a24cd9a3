"""What is added to ``invoke_agent`` for a turn of an Agent Client Protocol agent."""

from noetic_otel._conventions.registry import attribute

_ON = "an ACP agent's turn"
STOP_REASON = attribute(
    "noetic.acp.stop_reason",
    "string",
    _ON,
    "Why the agent ended its turn: `end_turn`, `max_tokens`, `max_turn_requests`, `refusal` or"
    " `cancelled`.",
)
REUSED = attribute(
    "noetic.acp.reused", "bool", _ON, "True if the agent's session had already had a turn."
)
TOOL_CALLS = attribute(
    "noetic.acp.tool_calls", "int", _ON, "How many tool calls the agent reported."
)
REFUSED_REQUESTS = attribute(
    "noetic.acp.refused_requests",
    "int",
    _ON,
    "How many of the agent's requests for a file or a terminal were refused.",
)
EXIT_STATUS = attribute(
    "noetic.acp.exit_status",
    "int",
    _ON,
    "The exit status of the agent's process, if it died during the turn. It is negative if a"
    " signal ended the process.",
)
