"""The attributes of runs, steps and the ledger."""

from noetic_otel._conventions.registry import attribute

_ALL = "every runtime span"
RUN_ID = attribute(
    "noetic.run.id",
    "string",
    _ALL,
    "The id of the run. Group spans by this, since a run can cover several traces.",
)
ATTEMPT = attribute(
    "noetic.attempt",
    "int",
    _ALL,
    "The number of the attempt, from 1. Each resume is a new attempt.",
)
WORKFLOW = attribute("gen_ai.workflow.name", "string", _ALL, "The id of the run's root step.")
SPAN_SEQ = attribute(
    "noetic.span.seq",
    "int",
    _ALL,
    "The span's number within its attempt, in order of start. The attempt's own span is 0, and"
    " a skipped number means that a span is missing.",
)
OUTCOME = attribute(
    "noetic.outcome",
    "string",
    _ALL,
    "How the span ended: `completed`, `replayed`, `failed`, `cancelled`, `paused`, `waiting` or"
    " `interrupted`. Another library's span has this only if a kill, a pause or the attempt's"
    " end (`unfinished`) cut it short.",
)
SPAN_UNDER = attribute(
    "noetic.span.under",
    "string",
    "runtime spans whose parent is another library's",
    "The span id of the nearest ancestor that the runtime made. It holds the tree together if"
    " the parent is lost.",
)
OPEN_NUMBER = attribute(
    "noetic.span.open",
    "int",
    "other libraries' open spans, in the store",
    "The number under which the store holds the span while it is open. It is removed when the"
    " span ends.",
)
ERROR_KIND = attribute(
    "noetic.error.kind",
    "string",
    "failed spans",
    "The `kind` of the `RunFailure`, such as `step_timeout`.",
)
ERROR_TYPE = attribute(
    "error.type",
    "string",
    "failed spans",
    "The class of the exception. A model call has the sort of error in its place, such as"
    " `rate_limit`.",
)
VIA_PROVIDER = attribute(
    "noetic.export.via_provider",
    "bool",
    "stored resources",
    "True if the spans must go through the application's own provider. It is removed when they"
    " are sent.",
)

_ATTEMPT = "the attempt"
_BOTH = "the attempt and its `attempt.start`"
OPERATION = attribute(
    "gen_ai.operation.name",
    "string",
    "attempts, agents, model and tool calls",
    "The GenAI operation, such as `invoke_workflow`, `invoke_agent`, `chat` or `execute_tool`.",
)
ATTEMPT_SPANS = attribute(
    "noetic.attempt.spans",
    "int",
    _ATTEMPT,
    "How many spans the runtime made in the attempt, this one included. Readers use it to tell"
    " whether the trace is whole.",
)
SESSION_ID = attribute(
    "noetic.session.id", "string", _BOTH, "The thread id of the session that the run belongs to."
)
CONVERSATION_ID = attribute(
    "gen_ai.conversation.id",
    "string",
    _BOTH,
    "The session's thread id again, under the name that GenAI tools look for.",
)
RESOURCE_ID = attribute(
    "noetic.resource.id",
    "string",
    _BOTH,
    "The id of the user or account that the session belongs to.",
)
PARENT_RUN = attribute(
    "noetic.run.parent",
    "string",
    _BOTH,
    "The id of the run that started this one as a detached child, or that this one is a fork of.",
)
CRON_ID = attribute(
    "noetic.cron.id", "string", _BOTH, "The id of the cron schedule that started the run."
)
CHILD_RUN = attribute(
    "noetic.run.child",
    "string",
    "detached spawns",
    "The id of the child run that the spawn started.",
)
FORKED_AT = attribute(
    "noetic.run.forked_at",
    "string",
    "a fork's first attempt",
    "The path of the step at which the run was forked. This attempt runs nothing, and only"
    " takes over the old run's entries.",
)
CUT_OFF = attribute(
    "noetic.run.cut_off",
    "bool",
    _ATTEMPT,
    "True if the run was restored from a trace that ends in mid-attempt, so the original may"
    " have done more.",
)
PARKED = attribute(
    "noetic.run.parked",
    "bool",
    _ATTEMPT,
    "True if the run was parked because its process died too often at one step.",
)
TOTAL_RECORDED = attribute(
    "noetic.ledger.total.recorded",
    "int",
    _ATTEMPT,
    "How many entries the run has written, over all attempts so far.",
)
TOTAL_OVERSIZE = attribute(
    "noetic.ledger.total.dropped_oversize",
    "int",
    _ATTEMPT,
    "How many entries were refused for their size, over all attempts so far.",
)
TOTAL_UNSERIALISABLE = attribute(
    "noetic.ledger.total.dropped_unserialisable",
    "int",
    _ATTEMPT,
    "How many entries were refused because they could not be encoded, over all attempts so far.",
)
TOTAL_EVICTED = attribute(
    "noetic.ledger.total.evicted",
    "int",
    _ATTEMPT,
    "How many entries were evicted, over all attempts so far.",
)
TOTAL_HELD = attribute(
    "noetic.ledger.total.held",
    "int",
    _ATTEMPT,
    "How many entries the ledger held when the attempt ended.",
)
EXPOSURE_STEPS = attribute(
    "noetic.exposure.steps",
    "int",
    _ATTEMPT,
    "How many finished steps a resume would run again, because the ledger has no entry for"
    " them. These are the exposed steps.",
)
EXPOSURE_SECONDS = attribute(
    "noetic.exposure.seconds",
    "double",
    _ATTEMPT,
    "The seconds that the exposed steps took, without their child steps.",
)
EXPOSURE_INPUT = attribute(
    "noetic.exposure.input_tokens", "int", _ATTEMPT, "The input tokens that the exposed steps used."
)
EXPOSURE_OUTPUT = attribute(
    "noetic.exposure.output_tokens",
    "int",
    _ATTEMPT,
    "The output tokens that the exposed steps used.",
)
EXPOSURE_COST = attribute(
    "noetic.exposure.cost_usd", "double", _ATTEMPT, "What the exposed steps cost, in US dollars."
)

_START = "`attempt.start`"
MAX_ENTRIES = attribute(
    "noetic.retention.max_entries",
    "int",
    _START,
    "The most entries that the ledger may hold. It is absent if there is no cap.",
)
MAX_ENTRY_BYTES = attribute(
    "noetic.retention.max_entry_bytes",
    "int",
    _START,
    "The largest size that an entry may have, in bytes. It is absent if there is no cap.",
)
STRICT = attribute(
    "noetic.retention.strict",
    "bool",
    _START,
    "True if the attempt must stop rather than run finished work again.",
)
LOADED = attribute(
    "noetic.ledger.loaded",
    "int",
    _START,
    "How many entries the ledger held when the attempt began.",
)
NEXT_SEQ = attribute(
    "noetic.ledger.next_seq", "int", _START, "The number that the next entry will get."
)

_STEP = "steps and replays"
NODE_ID = attribute(
    "noetic.node.id",
    "string",
    "steps, replays, passes, ticks and paths",
    "The id of the step. A pass, a tick or a path has the id of the step that it is part of.",
)
STEP_KIND = attribute(
    "noetic.step.kind",
    "string",
    _STEP,
    "The kind of step: `code` for a function of yours, or else the prefix of its span, such as"
    " `loop` or `chat`.",
)
STEP_PATH = attribute(
    "noetic.step.path",
    "string",
    "steps, replays, passes, ticks and paths",
    "The call's place in the run, such as `/main#0/fan#0[2]/fetch#0`. It is the same in every"
    " attempt. A call with a replay key has `/fetch#key:` and a keyed hash of that key.",
)
STEP_VERSION = attribute(
    "noetic.step.version", "string", _STEP, "The step's `version`, if it was given one."
)
STEP_SETTINGS = attribute(
    "noetic.step.settings",
    "string",
    _STEP,
    "A digest of a combinator's settings and children. An entry replays only while it stays the"
    " same.",
)
STEP_SOURCE = attribute(
    "noetic.step.source",
    "string",
    _STEP,
    "A hash of the function's source code. For an agent, it is a digest of the prompt, the"
    " model and the tools.",
)
STEP_IDEMPOTENT = attribute(
    "noetic.step.idempotent",
    "bool",
    _STEP,
    "False if the step is a side effect. Other steps do not have this attribute.",
)
INPUT_DIGEST = attribute(
    "noetic.input.digest",
    "string",
    _STEP,
    "A keyed digest of the call's arguments. Within one store, equal arguments give equal digests.",
)
HELD_DIGEST = attribute(
    "noetic.input.held_digest",
    "string",
    _STEP,
    "A keyed digest of the immutable values in the function's closure or `self`, if there are any.",
)
KEY_DIGEST = attribute(
    "noetic.step.key_digest",
    "string",
    "side effects",
    "A keyed digest of the call's idempotency key.",
)
STEP_RAN = attribute(
    "noetic.step.ran",
    "bool",
    "steps and tool calls",
    "False if the body did not start, because the call waits, was refused, or was answered by a"
    " person.",
)
NO_EFFECT = attribute(
    "noetic.step.no_effect",
    "bool",
    "side effects",
    "True if the step failed with an error that is listed in `no_effect_on`, so its effect did"
    " not happen.",
)
ERROR_REPLAYED = attribute(
    "noetic.step.error_replayed",
    "bool",
    "side effects, and steps that failed before a wait or a model's fallback",
    "True if the step did not run, but raised again the error that it had raised before.",
)
OUTPUT_DIGEST = attribute(
    "noetic.output.digest", "string", _STEP, "A keyed digest of the value that the step returned."
)
RERUN_CAUSE = attribute(
    "noetic.rerun.cause",
    "string",
    "a step that ran in an earlier attempt and runs again",
    "Why the step runs again. The expected causes are `interrupted`, `failed`, `cancelled`,"
    " `paused`, `waiting`, `not_durable`, `received`, `descendant_open`, `resolved` and"
    " `unparsed`. Finished work was lost if it is `evicted`, `oversize`, `unserialisable`,"
    " `write_failed`, `corrupt`, `diverged`, `code_changed` or `state_changed`.",
)

_DONE = "steps that completed"
LEDGER_OUTCOME = attribute(
    "noetic.ledger.outcome",
    "string",
    _DONE,
    "What became of the step's entry: `recorded`, `oversize`, `unserialisable`, `write_failed`"
    " or `skipped`.",
)
LEDGER_SKIPPED = attribute(
    "noetic.ledger.skipped",
    "string",
    _DONE,
    "Why the entry was skipped: the step is not durable (`not_durable`), it received a message"
    " (`received`), or a step under it was still open (`descendant_open`).",
)
LEDGER_SEQ = attribute(
    "noetic.ledger.seq",
    "int",
    _DONE,
    "The number of the step's entry. The entry replaces any earlier one at the same path.",
)
LEDGER_BYTES = attribute(
    "noetic.ledger.bytes", "int", _DONE, "The size of the step's entry, in bytes."
)
LEDGER_ENTRIES = attribute(
    "noetic.ledger.entries",
    "int",
    _DONE,
    "How many entries the ledger held once this one was written.",
)
LEDGER_RECEIPT = attribute(
    "noetic.ledger.receipt",
    "bool",
    _DONE,
    "True if the value is also kept in a receipt, which retention never drops.",
)
_CAUSE = "the span whose commit caused it"
LEDGER_EVICTED = attribute(
    "noetic.ledger.evicted", "int", _CAUSE, "How many entries this commit evicted."
)
LEDGER_EVICTED_EXPOSED = attribute(
    "noetic.ledger.evicted_exposed",
    "int",
    _CAUSE,
    "How many of the evicted entries were covered by no ancestor's entry or receipt, so that a"
    " resume would run their steps again.",
)
LEDGER_DIVERGED = attribute(
    "noetic.ledger.diverged",
    "int",
    _CAUSE,
    "How many entries were dropped because the run took another course and never called their"
    " steps.",
)
LEDGER_CORRUPT = attribute(
    "noetic.ledger.corrupt",
    "int",
    _CAUSE,
    "How many entries were dropped because they could not be read.",
)

_REPLAY = "replays"
REPLAY_SEQ = attribute(
    "noetic.replay.seq", "int", _REPLAY, "The number of the entry that was served."
)
REPLAY_SOURCE = attribute(
    "noetic.replay.source",
    "string",
    _REPLAY,
    "The hash of the source code that made the value. It is present only if the function has"
    " been edited since.",
)
SAVED_SECONDS = attribute(
    "noetic.replay.saved_seconds",
    "double",
    _REPLAY,
    "The seconds that the step took when it ran, which the replay saved.",
)
SAVED_INPUT = attribute(
    "noetic.replay.saved_input_tokens",
    "int",
    _REPLAY,
    "The input tokens that the step used when it ran, which the replay saved.",
)
SAVED_OUTPUT = attribute(
    "noetic.replay.saved_output_tokens",
    "int",
    _REPLAY,
    "The output tokens that the step used when it ran, which the replay saved.",
)
SAVED_COST = attribute(
    "noetic.replay.saved_cost_usd",
    "double",
    _REPLAY,
    "The US dollars that the step cost when it ran, which the replay saved.",
)

_ASKS = "a step that waits or was answered"
REQUEST_ID = attribute(
    "noetic.request.id",
    "string",
    _ASKS,
    "The id of the request to a person, as `noetic-otel pending` shows it.",
)
REQUEST_KIND = attribute(
    "noetic.request.kind",
    "string",
    _ASKS,
    "What the person is asked: `approval` before a call, or `uncertain` about a side effect"
    " that may have happened.",
)
REQUEST_ANSWER = attribute(
    "noetic.request.answer",
    "string",
    _ASKS,
    "How the request was answered: `approved`, `denied`, `expired`, `rerun`, `abandoned` or"
    " `result`.",
)
REQUEST_EXPIRES = attribute(
    "noetic.request.expires_at",
    "double",
    _ASKS,
    "When the request expires, in Unix seconds. It is absent if the request never does.",
)
REQUEST_WAITED = attribute(
    "noetic.request.waited_seconds",
    "double",
    _ASKS,
    "How many seconds the request waited for its answer, or has waited so far.",
)

_WAIT = "waits, and attempts that end as `waiting`"
WAIT_FOR = attribute(
    "noetic.wait.for",
    "string",
    _WAIT,
    "What is waited for: `timer`, `message` or `child`. An attempt with several waits names the"
    " one whose deadline is first.",
)
WAIT_ON = attribute(
    "noetic.wait.on",
    "string",
    _WAIT,
    "The name of the channel, or the run id of the child, that is waited for.",
)
WAIT_SINCE = attribute(
    "noetic.wait.since", "double", _WAIT, "When the wait began, in Unix seconds."
)
WAIT_UNTIL = attribute(
    "noetic.wait.until", "double", _WAIT, "The wait's deadline in Unix seconds, if it has one."
)
WAIT_BESIDE_CODE = attribute(
    "noetic.wait.beside_code",
    "bool",
    "waits",
    "True if other code of the run may be at work during the wait. A kill then counts as a"
    " crash, towards parking the run.",
)
_LAST = "the span in which a wait ended"
WAIT_ENDED_BY = attribute(
    "noetic.wait.ended_by",
    "string",
    _LAST,
    "What ended the wait: `deadline`, `message` or `child`.",
)
WAIT_SECONDS = attribute(
    "noetic.wait.seconds", "double", _LAST, "How many seconds the wait lasted, over all attempts."
)

_PASS = "loop passes"
LOOP_ITERATION = attribute("noetic.loop.iteration", "int", _PASS, "The number of the pass, from 1.")
LOOP_STOP = attribute(
    "noetic.loop.stop", "bool", _PASS, "True if the loop's `until` said to stop after this pass."
)
LOOP_PASSES = attribute("noetic.loop.passes", "int", "loops", "How many passes the loop made.")
LOOP_LIMIT = attribute(
    "noetic.loop.limit",
    "string",
    "loops",
    "The limit that ended the loop short of its goal. It is `max_iterations`, or else the"
    " `max_steps`, `max_cost` or `max_duration` in an `until.any` that also has a goal.",
)
_PARALLEL = "parallel steps and paths"
PARALLEL_ID = attribute("noetic.parallel.id", "string", _PARALLEL, "The id of the parallel step.")
PARALLEL_MODE = attribute(
    "noetic.parallel.mode",
    "string",
    _PARALLEL,
    "How the paths are joined: `all`, `race` or `settle`.",
)
PARALLEL_INDEX = attribute(
    "noetic.parallel.index",
    "int",
    "paths",
    "The position of the path in its parallel step, from 0.",
)
PARALLEL_WINNER = attribute(
    "noetic.parallel.winner",
    "int",
    "races",
    "The position of the path that won the race. A resume runs no other path.",
)
TICK_NUMBER = attribute("noetic.schedule.tick", "int", "ticks", "The number of the tick, from 1.")
TICK_SETTLED = attribute(
    "noetic.schedule.settled",
    "bool",
    "ticks",
    "True if the tick has been counted as over, so that no resume will run it again.",
)
_WARNING = "channel warnings"
CHANNEL_NAME = attribute("noetic.channel.name", "string", _WARNING, "The name of the channel.")
CHANNEL_WARNING = attribute(
    "noetic.channel.warning",
    "string",
    _WARNING,
    "The kind of warning: `overflow_drop`, `subscriber_drop` or `unbounded_wait`.",
)
CHANNEL_COUNT = attribute(
    "noetic.channel.count",
    "int",
    _WARNING,
    "How many warnings the span stands for, since a burst of like ones shares a span.",
)
OVERFLOW = attribute(
    "noetic.overflow",
    "bool",
    "overflow spans",
    "True on a span that only carries events or chunks for its parent.",
)

_CHAT = "model calls"
MODEL = attribute("gen_ai.request.model", "string", _CHAT, "The model that was asked for.")
PROVIDER = attribute(
    "gen_ai.provider.name",
    "string",
    _CHAT,
    "The provider of the model, such as `openai` or `anthropic`.",
)
INPUT_TOKENS = attribute(
    "gen_ai.usage.input_tokens",
    "int",
    _CHAT,
    "The number of input tokens, including those read from the cache or written to it.",
)
OUTPUT_TOKENS = attribute(
    "gen_ai.usage.output_tokens",
    "int",
    _CHAT,
    "The number of output tokens, including those spent on reasoning.",
)
CACHE_READ_TOKENS = attribute(
    "gen_ai.usage.cache_read.input_tokens",
    "int",
    _CHAT,
    "How many of the input tokens were read from the provider's cache.",
)
CACHE_WRITE_TOKENS = attribute(
    "gen_ai.usage.cache_creation.input_tokens",
    "int",
    _CHAT,
    "How many of the input tokens were written to the provider's cache.",
)
COST = attribute(
    "noetic.cost.usd",
    "double",
    _CHAT,
    "What the call cost, in US dollars. It is absent if the model's price is unknown.",
)
