"""The metrics. The Collector derives most from spans; workers report the gauges of a store.

No label holds a run id, a path or a request id, so series grow with the code and not with use.
"""

from typing import Literal, NamedTuple

from noetic_otel._conventions import attrs, context, failures, genai
from noetic_otel._conventions.registry import attribute, metric

Instrument = Literal["counter", "histogram", "gauge"]


class Metric(NamedTuple):
    name: str
    instrument: Instrument
    unit: str
    labels: tuple[str, ...]
    meaning: str


def _declare(
    name: str, instrument: Instrument, unit: str, labels: tuple[str, ...], meaning: str
) -> Metric:
    metric(name, instrument, ", ".join(labels), meaning)
    return Metric(name, instrument, unit, labels, meaning)


COLLECTOR = attribute(
    "noetic.collector.id",
    "string",
    "metrics derived from spans",
    "The id of the Collector process that counted. A restart begins new series, so no series"
    " ever resets.",
)
DROP_REASON = attribute(
    "noetic.drop.reason",
    "string",
    "metrics",
    "Why the entries were lost, as in the `reason` of the `ledger.drop` event.",
)
TOKEN_TYPE = attribute(
    "noetic.token.type",
    "string",
    "metrics",
    "Which tokens are counted: `input`, `output`, `cache_read` or `cache_write`. The last two"
    " are parts of `input`.",
)
STORE_ID = attribute(
    "noetic.store.id",
    "string",
    "gauges",
    "The id of the store. All workers on one store report the same id.",
)
SERVICE = "service.name"

_RUN = (attrs.WORKFLOW,)
_STEP = (attrs.WORKFLOW, attrs.NODE_ID)
_MODEL = (attrs.PROVIDER, attrs.MODEL)

ATTEMPTS_STARTED = _declare(
    "noetic.attempts.started", "counter", "{attempt}", _RUN, "How many attempts have started."
)
ATTEMPT_DURATION = _declare(
    "noetic.attempt.duration",
    "histogram",
    "s",
    (*_RUN, attrs.OUTCOME, failures.INTERRUPTED_BY),
    "The seconds that each attempt took, counted when it ends.",
)
STEP_DURATION = _declare(
    "noetic.step.duration",
    "histogram",
    "s",
    (*_STEP, attrs.STEP_KIND, attrs.OUTCOME),
    "The seconds that each step took to run, including its children's time.",
)
LOOP_LENGTH = _declare(
    "noetic.loop.length",
    "histogram",
    "{pass}",
    (*_STEP, attrs.OUTCOME),
    "The number of passes that each loop made.",
)
CHANNEL_WARNINGS = _declare(
    "noetic.channel.warnings",
    "counter",
    "{warning}",
    (*_RUN, attrs.CHANNEL_NAME, attrs.CHANNEL_WARNING),
    "How many channel warnings there were. Each warning in a burst counts.",
)
PAUSES = _declare(
    "noetic.request.pauses",
    "counter",
    "{pause}",
    (*_STEP, attrs.REQUEST_KIND),
    "How many times a step stopped to wait for a person. Each attempt that reaches the step"
    " counts once.",
)
REQUEST_WAIT = _declare(
    "noetic.request.wait",
    "histogram",
    "s",
    (*_STEP, attrs.REQUEST_KIND, attrs.REQUEST_ANSWER),
    "The seconds that each answered request had waited.",
)

REPLAYS = _declare(
    "noetic.replays", "counter", "{step}", _STEP, "How many steps were served from the ledger."
)
STALE_REPLAYS = _declare(
    "noetic.replays.stale",
    "counter",
    "{step}",
    _STEP,
    "How many replays served a value that was made before the step's code was edited.",
)
SAVED_TIME = _declare("noetic.saved.time", "counter", "s", _STEP, "The seconds that replays saved.")
SAVED_TOKENS = _declare(
    "noetic.saved.tokens",
    "counter",
    "{token}",
    (*_STEP, TOKEN_TYPE),
    "The tokens that replays saved.",
)
SAVED_COST = _declare(
    "noetic.saved.cost", "counter", "{USD}", _STEP, "The US dollars that replays saved."
)
RERUNS = _declare(
    "noetic.reruns",
    "counter",
    "{step}",
    (*_STEP, attrs.RERUN_CAUSE),
    "How many steps ran again after they had run in an earlier attempt.",
)

ENTRY_SIZE = _declare(
    "noetic.ledger.entry.size",
    "histogram",
    "By",
    (*_STEP, attrs.LEDGER_OUTCOME),
    "The size of each entry in bytes, whether it was recorded or refused.",
)
ENTRIES_HELD = _declare(
    "noetic.ledger.held",
    "histogram",
    "{entry}",
    _RUN,
    "The number of entries that a run's ledger held after each write.",
)
DROPS = _declare(
    "noetic.ledger.drops",
    "counter",
    "{entry}",
    (*_STEP, DROP_REASON),
    "How many entries were refused or removed. They count under the step whose commit did it.",
)
EXPOSED_EVICTIONS = _declare(
    "noetic.ledger.exposed_evictions",
    "counter",
    "{entry}",
    _STEP,
    "How many evicted entries were covered by no ancestor's entry or receipt.",
)
EXPOSED_STEPS = _declare(
    "noetic.exposed.steps",
    "counter",
    "{step}",
    (*_RUN, attrs.OUTCOME),
    "How many finished steps a resume would run again, added up over the ends of all attempts.",
)
ENTRY_CAP = _declare(
    "noetic.ledger.entry_cap",
    "gauge",
    "{entry}",
    _RUN,
    "The `max_entries` of the workflow's latest attempt that had one.",
)
SIZE_CAP = _declare(
    "noetic.ledger.size_cap",
    "gauge",
    "By",
    _RUN,
    "The `max_entry_bytes` of the workflow's latest attempt that had one.",
)

MODEL_DURATION = _declare(
    "noetic.model.duration",
    "histogram",
    "s",
    (*_MODEL, attrs.ERROR_TYPE),
    "The seconds that each model call took. Any library's GenAI spans count.",
)
MODEL_TOKENS = _declare(
    "noetic.model.tokens",
    "counter",
    "{token}",
    (*_MODEL, TOKEN_TYPE),
    "The tokens that model calls reported.",
)
MODEL_COST = _declare(
    "noetic.model.cost",
    "counter",
    "{USD}",
    _MODEL,
    "The US dollars that model calls cost, where their price is known.",
)
UNPRICED_CALLS = _declare(
    "noetic.model.unpriced",
    "counter",
    "{call}",
    _MODEL,
    "How many model calls reported usage but have no known price.",
)
TOOL_DURATION = _declare(
    "noetic.tool.duration",
    "histogram",
    "s",
    (genai.TOOL_NAME, attrs.ERROR_TYPE),
    "The seconds that each tool call took. Any library's GenAI spans count.",
)
UNDELIVERED = _declare(
    "noetic.agent.undelivered",
    "counter",
    "{run}",
    _STEP,
    "How many agent runs had to deliver something, and ended without it.",
)
REANCHORS = _declare(
    "noetic.context.reanchors",
    "counter",
    "{epoch}",
    (*_MODEL, context.REANCHOR_REASON, context.REANCHOR_LAYER),
    "How many new epochs began. Each one pays for the prompt's prefix again.",
)

_STORE = (STORE_ID,)
RUNS_QUEUED = _declare(
    "noetic.runs.queued", "gauge", "{run}", _STORE, "How many runs wait for a worker to take them."
)
RUNS_RUNNING = _declare(
    "noetic.runs.running", "gauge", "{run}", _STORE, "How many runs a live process is running."
)
RUNS_WAITING = _declare(
    "noetic.runs.waiting", "gauge", "{run}", _STORE, "How many runs wait for a person's answer."
)
OLDEST_WAIT = _declare(
    "noetic.runs.oldest_wait",
    "gauge",
    "s",
    _STORE,
    "The age in seconds of the oldest unanswered request, or 0 if there is none.",
)
UNSENT_SPANS = _declare(
    "noetic.spans.unsent",
    "gauge",
    "{span}",
    _STORE,
    "How many stored spans have yet to be exported.",
)
STORE_GAUGES = (RUNS_QUEUED, RUNS_RUNNING, RUNS_WAITING, OLDEST_WAIT, UNSENT_SPANS)
