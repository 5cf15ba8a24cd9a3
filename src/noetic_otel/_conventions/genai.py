"""Agents, model calls and tools. Names in ``gen_ai.`` are those of the conventions, v1.41.1."""

from noetic_otel._conventions.registry import attribute, event, metric, span

INVOKE_AGENT = span(
    "invoke_agent",
    "name",
    "One run of an agent, from an input to its outcome. Its model calls and tool calls are"
    " under it.",
)
CHAT = span(
    "chat",
    "model",
    "A model call, with all of its retries. Only these spans have usage, so sums over a trace"
    " count nothing twice."
    " A wrapped SDK's other calls begin with `embeddings`, `generate_content`, `moderation` or"
    " `rerank` in place of `chat`.",
)
EXECUTE_TOOL = span(
    "execute_tool", "name", "A call of a tool. A call that was refused has a span too."
)
CALL_MODEL = span(
    "call_model",
    "id",
    "A call of a `call_model` step, which takes one turn in the run's own conversation.",
)
PROMPTED_KINDS = (INVOKE_AGENT, CALL_MODEL)
"""The steps that have a prompt and a log."""

_AGENT = "agent runs"
AGENT_NAME = attribute("gen_ai.agent.name", "string", _AGENT, "The agent's name.")
AGENT_DESCRIPTION = attribute(
    "gen_ai.agent.description",
    "string",
    _AGENT,
    "The agent's `description`, which says what it is for.",
)
AGENT_VERSION = attribute(
    "gen_ai.agent.version", "string", _AGENT, "The agent's `version`, if it was given one."
)
AGENT_OUTCOME = attribute(
    "noetic.agent.outcome",
    "string",
    _AGENT,
    "How the agent's run ended: `completed`, `max_tokens`, `max_turns`, `aborted`,"
    " `hook_stopped` or `error`.",
)
AGENT_TURNS = attribute(
    "noetic.agent.turns", "int", _AGENT, "How many turns the agent has taken, over all attempts."
)
AGENT_LOG = attribute(
    "noetic.agent.log", "string", _AGENT, "The name under which the store keeps the agent's log."
)
DELIVERY_PASSED = attribute(
    "noetic.agent.delivery_passed",
    "bool",
    _AGENT,
    "True if the agent had to deliver something, and a tool that delivers it gave a result.",
)

_CHAT = "model calls"
MAX_TOKENS = attribute(
    "gen_ai.request.max_tokens", "int", _CHAT, "The most output tokens that the request allowed."
)
TEMPERATURE = attribute(
    "gen_ai.request.temperature", "double", _CHAT, "The sampling temperature that the request set."
)
TOP_P = attribute("gen_ai.request.top_p", "double", _CHAT, "The `top_p` that the request set.")
STOP_SEQUENCES = attribute(
    "gen_ai.request.stop_sequences",
    "string[]",
    _CHAT,
    "The strings at which the model was told to stop. This is content.",
)
STREAM = attribute("gen_ai.request.stream", "bool", _CHAT, "True if the reply was streamed.")
OUTPUT_TYPE = attribute(
    "gen_ai.output.type",
    "string",
    _CHAT,
    "What was asked for: `json`, `text`, `image`, `speech` or `video`.",
)
RESPONSE_ID = attribute(
    "gen_ai.response.id", "string", _CHAT, "The id that the provider gave to the reply."
)
RESPONSE_MODEL = attribute("gen_ai.response.model", "string", _CHAT, "The model that answered.")
FINISH_REASONS = attribute(
    "gen_ai.response.finish_reasons",
    "string[]",
    _CHAT,
    "The reasons for which the model stopped writing.",
)
FIRST_CHUNK = attribute(
    "gen_ai.response.time_to_first_chunk",
    "double",
    _CHAT,
    "The seconds until the first chunk of the reply came, on the try that succeeded.",
)
REASONING_TOKENS = attribute(
    "gen_ai.usage.reasoning.output_tokens",
    "int",
    _CHAT,
    "How many of the output tokens were spent on reasoning.",
)
USAGE_REPEATED = attribute(
    "noetic.usage.repeated",
    "bool",
    "another library's model call",
    "True if a `chat` step or its replay already accounts for this span's usage. Leave such"
    " spans out of sums.",
)
SERVER_ADDRESS = attribute(
    "server.address", "string", _CHAT, "The host name of the provider's server."
)
SERVER_PORT = attribute("server.port", "int", _CHAT, "The port of the provider's server.")
TURN = attribute(
    "noetic.agent.turn",
    "int",
    _CHAT,
    "The number of the agent's turn, from 1. A call that summarises the conversation has none.",
)
INPUT_MESSAGES = attribute(
    "gen_ai.input.messages",
    "json",
    _CHAT,
    "The messages that are new to the model since its last call. This is content.",
)
MESSAGES_OMITTED = attribute(
    "noetic.chat.messages_omitted",
    "int",
    _CHAT,
    "How many earlier messages were also sent, but are left out of `gen_ai.input.messages`.",
)
OUTPUT_MESSAGES = attribute(
    "gen_ai.output.messages", "json", _CHAT, "The model's reply. This is content."
)
INSTRUCTIONS = attribute(
    "gen_ai.system_instructions",
    "json",
    _CHAT,
    "The system prompt. It is on the first call, and on any at which it changed. This is content.",
)
TOOL_DEFINITIONS = attribute(
    "gen_ai.tool.definitions",
    "json",
    _CHAT,
    "The tools that the model was offered. They are on the first call, and on any at which they"
    " changed. This is content.",
)

_TOOL = "tool calls"
TOOL_NAME = attribute(
    "gen_ai.tool.name",
    "string",
    _TOOL,
    "The name of the tool. It is `unknown` if the model called one that does not exist.",
)
TOOL_TYPE = attribute(
    "gen_ai.tool.type", "string", _TOOL, "The type of the tool, which is always `function`."
)
TOOL_DESCRIPTION = attribute(
    "gen_ai.tool.description", "string", _TOOL, "The first paragraph of the tool's description."
)
TOOL_CALL_ID = attribute(
    "gen_ai.tool.call.id",
    "string",
    _TOOL,
    "The id that the provider gave to the call. Two calls may have the same one.",
)
TOOL_ARGUMENTS = attribute(
    "gen_ai.tool.call.arguments", "json", _TOOL, "The arguments of the call. This is content."
)
TOOL_RESULT = attribute(
    "gen_ai.tool.call.result", "string", _TOOL, "The result of the call. This is content."
)
TOOL_NEEDS_APPROVAL = attribute(
    "noetic.tool.needs_approval",
    "bool",
    _TOOL,
    "True if every call of the tool needs a person's approval.",
)
TOOL_DECISION = attribute(
    "noetic.tool.decision",
    "string",
    _TOOL,
    "Whether the call was allowed: `approved`, `denied` or `expired`.",
)
TOOL_DECIDED_BY = attribute(
    "noetic.tool.decided_by",
    "string",
    _TOOL,
    "Who made that decision. It names a policy or a person, or is `on_pre_tool` or `default`.",
)
TOOL_ERROR_KIND = attribute(
    "noetic.tool.error_kind",
    "string",
    _TOOL,
    "The kind of error, if the result is one: `invalid_input`, `precondition`, `transient` or"
    " `fatal`.",
)

DRAFT_ABANDONED = event(
    "agent.draft_abandoned",
    "the agent run",
    "void_from_seq, reason",
    "A reply was cut short before it was stored whole, and so is left out of the conversation.",
)
RECEIPT_REPAIRED = event(
    "agent.receipt_repaired",
    "the agent run",
    "invocation_seq, execution_id",
    "The agent's log lacked the result of a tool that had finished, so the result was taken"
    " from the tool's receipt.",
)
COMPACTION = event(
    "agent.compaction",
    "the agent run",
    "form, tokens_before, tokens_after, tokens_saved",
    "The conversation was shortened. `form` is `compacted`, `microcompacted` or `summarized`,"
    " and the token counts are estimates.",
)
DELIVERY = event(
    "agent.delivery",
    "the agent run",
    "passed, producer_calls, completed_producers, claimed_in_text",
    "The agent was checked for what it had to deliver. `passed` says whether a tool delivered it.",
)

TOKEN_TYPE = attribute(
    "gen_ai.token.type",
    "string",
    "client metrics",
    "Which tokens are counted: `input` or `output`.",
)
_LABELS = "gen_ai.operation.name, gen_ai.provider.name, gen_ai.request.model"
_IN_PROCESS = " It is recorded on the application's meter provider."
TOKEN_USAGE = metric(
    "gen_ai.client.token.usage",
    "histogram",
    f"{_LABELS}, gen_ai.token.type",
    f"The tokens that each model call used.{_IN_PROCESS}",
)
OPERATION_DURATION = metric(
    "gen_ai.client.operation.duration",
    "histogram",
    f"{_LABELS}, error.type",
    f"The seconds that each model call took.{_IN_PROCESS}",
)
TIME_TO_FIRST_CHUNK = metric(
    "gen_ai.client.operation.time_to_first_chunk",
    "histogram",
    _LABELS,
    f"The seconds until a stream's first event.{_IN_PROCESS}",
)
TIME_PER_CHUNK = metric(
    "gen_ai.client.operation.time_per_output_chunk",
    "histogram",
    _LABELS,
    f"The seconds between one piece of a stream's output and the next.{_IN_PROCESS}",
)
