"""The index's tables, defined once, in the SQL that DuckDB and PostgreSQL both take."""

from __future__ import annotations

from typing import Final, Literal, NamedTuple

ColumnType = Literal["TEXT", "BIGINT", "DOUBLE PRECISION", "BOOLEAN", "TIMESTAMPTZ", "BYTEA"]

TEXT: Final = "TEXT"
INT: Final = "BIGINT"
REAL: Final = "DOUBLE PRECISION"
BOOL: Final = "BOOLEAN"
TIME: Final = "TIMESTAMPTZ"
"""Rows give it in nanoseconds since the epoch."""
BLOB: Final = "BYTEA"


class Column(NamedTuple):
    name: str
    type: ColumnType
    meaning: str = ""


class Table(NamedTuple):
    name: str
    meaning: str
    columns: tuple[Column, ...]
    lookups: tuple[str, ...] = ()
    """What PostgreSQL indexes. DuckDB skips blocks by their ranges, and needs no index."""


Spec = tuple[str, ColumnType, str]


def _table(name: str, meaning: str, *columns: Spec, lookups: tuple[str, ...] = ()) -> Table:
    return Table(name, meaning, tuple(Column(*column) for column in columns), lookups)


def _cost(prefix: str, meaning: str) -> tuple[Spec, ...]:
    return (
        (f"{prefix}seconds", REAL, meaning),
        (f"{prefix}input_tokens", INT, ""),
        (f"{prefix}output_tokens", INT, ""),
        (f"{prefix}cost_usd", REAL, ""),
    )


OF_RUN: Final[tuple[Spec, ...]] = (
    ("run_key", TEXT, "The run. Join on this, since unrelated runs can share an id."),
    ("run_id", TEXT, "Its id, or the trace id of another framework's trace."),
    ("workflow", TEXT, "Its root step's id, or the name of such a trace's root span."),
)
OF_SPAN: Final[tuple[Spec, ...]] = (
    *OF_RUN,
    ("service", TEXT, "The `service.name` of the process that made the span."),
    ("version", TEXT, "Its `service.version`."),
    ("attempt", INT, "From 1. It is 0 in another framework's trace."),
    ("trace_id", TEXT, "The trace, in Jaeger or Tempo."),
    ("span_id", TEXT, "The span, within that trace."),
)


def _of_spans(name: str, meaning: str, *columns: Spec, by: str = "", rare: str = "") -> Table:
    """``by`` is the time that panels choose rows by. Few rows meet the condition ``rare``."""
    lookups = ("(run_key)", by and f"({by})", rare and f"(run_key) WHERE {rare}")
    return _table(name, meaning, *OF_SPAN, *columns, lookups=tuple(filter(None, lookups)))


_EXTENT: Final[tuple[Spec, ...]] = (
    ("started_at", TIME, "When it started."),
    ("ended_at", TIME, "When it ended, or null while it runs."),
    ("seconds", REAL, "How long it took."),
)
_IN_STEP: Final[tuple[Spec, ...]] = (
    ("step_id", TEXT, "The step that it is, or is in."),
    ("path", TEXT, "That step's path."),
)
_CALLER: Final[Spec] = (
    "caller",
    TEXT,
    "The step, agent or tool that it is, or that made the model call. Group costs by this.",
)
_CALL_ENDING: Final[tuple[Spec, ...]] = (
    ("outcome", TEXT, "How it ended, such as `completed` or `failed`."),
    ("interrupted_by", TEXT, "Its attempt's `interrupted_by`, if its outcome is `interrupted`."),
)
_TOKENS: Final[tuple[Spec, ...]] = (
    ("input_tokens", INT, "Input tokens, cached ones included."),
    ("output_tokens", INT, "Tokens that models wrote."),
    ("cache_read_tokens", INT, "Input tokens that the provider's cache served."),
    ("cache_write_tokens", INT, "Input tokens that were written to that cache."),
    ("cost_usd", REAL, "Of the calls whose price is known."),
)

RUNS: Final = _table(
    "runs",
    "A run, over all of its attempts.",
    *OF_RUN,
    ("status", TEXT, "The run's status, as `noetic-otel runs` shows it."),
    ("attempts", INT, "The number of the last attempt seen."),
    ("complete", BOOL, "Whether its trace is whole; null if the trace cannot tell. See `gaps`."),
    ("started_at", TIME, "When it started."),
    ("last_activity_at", TIME, "The last sign of life."),
    ("seconds", REAL, "The time in attempts, without the waits between them."),
    ("service", TEXT, "The `service.name` of its latest attempt."),
    ("version", TEXT, "The `service.version` of its latest attempt."),
    ("session_id", TEXT, "The session that it belongs to."),
    ("resource_id", TEXT, "Whose session it is."),
    ("agents", TEXT, "The names of the agents in it, one on each line."),
    ("parent_run_id", TEXT, "The run that detached it, or that it forks."),
    ("trace_id", TEXT, "The trace of its latest attempt."),
    ("error_type", TEXT, "The class of the exception that ended that attempt."),
    (
        "waiting_for",
        TEXT,
        "What it waits for: `approval`, `uncertain`, `timer`, `message`, `child` or `start`.",
    ),
    ("waiting_on", TEXT, "The request's id, the channel, or the child's run id."),
    ("waiting_since", TIME, "When the wait began."),
    ("waiting_until", TIME, "When the wait ends by itself, if it does."),
    ("spans", INT, "How many spans it has."),
    ("executed", INT, "Steps whose body ran."),
    ("replayed", INT, "Steps served from the ledger."),
    ("failed_steps", INT, "Steps that failed."),
    ("retries", INT, "Tries that failed and were followed by another, within an attempt."),
    ("model_calls", INT, "Calls to models."),
    ("model_errors", INT, "Those that failed."),
    ("tool_calls", INT, "Calls to tools."),
    ("tool_errors", INT, "Those that failed."),
    ("channel_warnings", INT, "Warnings from its channels."),
    ("entries_held", INT, "The entries that its ledger holds at the end of the trace."),
    ("drops", INT, "Entries refused or removed, covered ones included."),
    ("findings", INT, "Findings of `audit`."),
    *_TOKENS,
    ("unpriced_calls", INT, "Model calls that `cost_usd` leaves out, for want of a price."),
    ("unmetered_calls", INT, "Model calls that were cut short, or have no usage."),
    ("lower_bound", BOOL, "It has unmetered calls, so it may have used more tokens."),
    *_cost("saved_", "What replays saved."),
    *_cost("spent_twice_", "What finished work cost when it ran again: the `rerun` findings."),
    *_cost("lost_", "What was lost to failed tries: the sum of `steps.lost_*`."),
    ("exposed_steps", INT, "Finished steps that a resume would run again."),
    *_cost("exposed_", "What those cost."),
    lookups=("(run_key)", "USING hash (run_id)", "(last_activity_at)", "(started_at)"),
)
LABELS: Final = _table(
    "labels",
    "One label of a run.",
    *OF_RUN,
    ("name", TEXT, "The label's name."),
    ("value", TEXT, "Its value."),
    lookups=("(run_key)",),
)
ATTEMPTS: Final = _of_spans(
    "attempts",
    "The part of a run that one process makes. Each resume is a new attempt.",
    ("outcome", TEXT, "`running`, `completed`, `failed`, `cancelled`, `paused`, `waiting`…"),
    ("interrupted_by", TEXT, "`kill`, `shutdown` or `exit`, if its outcome is `interrupted`."),
    ("error_type", TEXT, "The type of its error, if it had one."),
    *_EXTENT,
    ("executed", INT, "Steps whose body ran."),
    ("replayed", INT, "Steps served from the ledger."),
    ("spans", INT, "How many spans it has."),
    *_TOKENS,
    ("max_entries", INT, "The cap, if there was one."),
    ("max_entry_bytes", INT, "The cap, if there was one."),
    ("entries_loaded", INT, "What the ledger held at its start."),
    ("entries_held", INT, "What it held at its end."),
    ("exposed_steps", INT, "Finished steps that a resume after it would run again."),
    by="started_at",
)
STEPS: Final = _of_spans(
    "steps",
    "A step that ran or was replayed, once for each time. Its tokens and cost leave out those of"
    " its child steps, so sums count nothing twice.",
    ("step_id", TEXT, "The step's id."),
    ("path", TEXT, "Its place in the run, the same in every attempt."),
    ("kind", TEXT, "`code`, `loop`, `parallel`, `chat`…"),
    ("position", INT, "Sort by this for the order of the run's tree."),
    ("depth", INT, "How many spans are above it."),
    _CALLER,
    ("at_fault", BOOL, "A failure began here, or a kill struck here, and not in a child step."),
    ("outcome", TEXT, "How it ended: as an attempt can, or `replayed`."),
    ("ran", BOOL, "False if it was replayed, denied or answered for, or waits for a person."),
    ("error_type", TEXT, "The type of its error, if it had one."),
    *_EXTENT,
    ("own_seconds", REAL, "How long it took, without its child steps."),
    ("input_tokens", INT, "Tokens that models read."),
    ("output_tokens", INT, "Tokens that models wrote."),
    ("cost_usd", REAL, "The cost of those tokens, where the price is known."),
    ("retries", INT, "Tries that failed and were followed by another."),
    ("rerun_cause", TEXT, "Why it ran again, if it did."),
    ("side_effect", BOOL, "Whether it is marked as not idempotent."),
    ("passes", INT, "How many passes a loop made."),
    ("agent_outcome", TEXT, "How an agent ended: `completed`, `max_turns`…"),
    ("delivered", BOOL, "Whether an agent that had to deliver did."),
    (
        "ledger_outcome",
        TEXT,
        "`recorded`, `skipped`, or why its entry was refused.",
    ),
    ("entry_bytes", INT, "The size of its entry, recorded or refused."),
    *_cost("saved_", "What a replay saved."),
    *_cost(
        "lost_",
        "Its own cost if it failed, was cancelled or interrupted, or had to start again. Otherwise"
        " that of its tries before the last. What was spent twice is not here too.",
    ),
    by="started_at",
    rare="at_fault",
)
MODEL_CALLS: Final = _of_spans(
    "model_calls",
    "A model call, once however many libraries report it.",
    *_IN_STEP,
    _CALLER,
    ("waste", TEXT, "`spent_twice` or `lost`, if its cost is a part of that figure of the run."),
    ("provider", TEXT, "Who served it."),
    ("model", TEXT, "The model's name."),
    *_CALL_ENDING,
    ("error_type", TEXT, "The type of its error, if it had one."),
    *_EXTENT,
    *_TOKENS,
    ("metered", BOOL, "False if it may have cost more than it reported."),
    ("retries", INT, "Tries that failed and were followed by another."),
    ("reanchor_reason", TEXT, "Why it paid for the prompt's prefix again, if it did."),
    ("reanchor_layer", TEXT, "The layer that caused that."),
    by="started_at",
    rare="outcome = 'failed' OR attempt = 0",
)
TOOL_CALLS: Final = _of_spans(
    "tool_calls",
    "A tool call that ran or was refused. One that waits for a person is in `requests`.",
    *_IN_STEP,
    ("tool", TEXT, "The tool's name."),
    *_CALL_ENDING,
    ("failed", BOOL, "It raised, or its result was an error. A denial is no failure."),
    ("error_type", TEXT, "The type of its error, if it had one."),
    ("error_kind", TEXT, "`invalid_input`, `precondition`, `transient` or `fatal`."),
    ("decision", TEXT, "`approved`, `denied` or `expired`."),
    *_EXTENT,
    by="started_at",
)
VERDICTS: Final = _of_spans(
    "verdicts",
    "What `until` said after a loop's pass.",
    ("step_id", TEXT, "The loop."),
    ("path", TEXT, "The loop's path."),
    ("iteration", INT, "The pass's number."),
    ("stop", BOOL, "Whether the loop was to stop."),
    ("reason", TEXT, "The predicate's reason."),
    ("given_at", TIME, "When the verdict was given."),
)
CHANNEL_WARNINGS: Final = _of_spans(
    "channel_warnings",
    "A channel warning, or a burst of like ones.",
    *_IN_STEP,
    ("channel", TEXT, "The channel's name."),
    ("kind", TEXT, "`overflow_drop`, `subscriber_drop` or `unbounded_wait`."),
    ("warnings", INT, "How many the row stands for."),
    ("warned_at", TIME, "When the warning was given."),
)
REQUESTS: Final = _of_spans(
    "requests",
    "A question for a person, with the last span that mentions it.",
    *_IN_STEP,
    ("request_id", TEXT, "The id that `approve`, `deny` and `resolve` take."),
    ("kind", TEXT, "`approval` or `uncertain`."),
    ("cause", TEXT, "Why the run had to ask."),
    ("asked_at", TIME, "When it was first asked."),
    ("pauses", INT, "How often a step stopped for it."),
    ("waiting", BOOL, "The run is paused for it. An answer shows once an attempt has used it."),
    ("answer", TEXT, "`approved`, `denied`, `expired`, `rerun`, `abandoned` or `result`."),
    ("answered_at", TIME, "When it was answered."),
    ("waited_seconds", REAL, "How long it waited for the answer."),
)
LEDGER_ENTRIES: Final = _of_spans(
    "ledger_entries",
    "An entry that the ledger ever held. At a moment `t` it held those with"
    " `recorded_at <= t AND (held OR dropped_at > t)`.",
    ("step_id", TEXT, "The step's id."),
    ("path", TEXT, "The step's path."),
    ("seq", INT, "The entry's number in the ledger."),
    ("kind", TEXT, "The step's kind, such as `code`."),
    ("bytes", INT, "The entry's size."),
    ("output_digest", TEXT, "A keyed digest of the step's value."),
    ("recorded_at", TIME, "When it was written."),
    ("dropped_at", TIME, "When it was dropped."),
    ("drop_reason", TEXT, "`evicted`, `diverged`, `corrupt`, or `replaced` by a newer entry."),
    ("held", BOOL, "It is there at the end of the trace."),
    ("held_after", INT, "How many entries the ledger held once this one was written."),
    by="recorded_at",
)
LEDGER_DROPS: Final = _of_spans(
    "ledger_drops",
    "An entry that was refused or removed, with the span whose commit did it.",
    ("step_id", TEXT, "The entry's step."),
    ("path", TEXT, "The entry's path."),
    ("seq", INT, "The entry's number, or null if it was refused."),
    (
        "reason",
        TEXT,
        "`evicted`, `diverged`, `corrupt`, `oversize`, `unserialisable` or `write_failed`.",
    ),
    ("covered", BOOL, "An ancestor's entry stood for it, so nothing was lost."),
    ("bytes", INT, "The entry's size."),
    ("limit_bytes", INT, "The cap that an oversize entry passed."),
    ("dropped_at", TIME, "When it was dropped."),
    *_cost("", "What its step had cost, without child steps."),
    by="dropped_at",
)
EXPOSURES: Final = _of_spans(
    "exposures",
    "A time during which a resume would have run a finished step again. At a moment `t` those with"
    " `exposed_at <= t AND (ended_at IS NULL OR ended_at > t)` were exposed.",
    ("step_id", TEXT, "The step's id."),
    ("path", TEXT, "The step's path."),
    ("cause", TEXT, "Why it had no entry."),
    ("exposed_at", TIME, "When the step became exposed."),
    ("ended_at", TIME, "Null if it still is exposed."),
    *_cost("", "What the step had cost, without child steps."),
)
FINDINGS: Final = _of_spans(
    "findings",
    "A finding of `audit`.",
    ("step_id", TEXT, "The step's id."),
    ("path", TEXT, "The step's path."),
    ("kind", TEXT, "`rerun`, `discarded`, `orphaned_effect`, `stale_code` or `value_changed`."),
    ("cause", TEXT, "Why it happened, such as `evicted`."),
    ("started_at", TIME, "When its span started."),
    *_cost("", "What it cost."),
    ("remedy", TEXT, "What would have prevented it."),
)
TROUBLES: Final = _of_spans(
    "troubles",
    "What `why` names as trouble: all of a run's cases of one kind and cause at one caller.",
    _CALLER,
    ("path", TEXT, "The path of the first case."),
    ("kind", TEXT, "`tool_failed`, `retried`, `loop_limit`, `repeated_call`, `undelivered`…"),
    ("cause", TEXT, "An error's type, or a limit's name."),
    ("cases", INT, "How many times it happened."),
    ("started_at", TIME, "When the first case's span started."),
    *_cost("", "Of the work that it is about, which other rows may count too."),
    ("message", TEXT, "A sentence that describes it."),
    by="started_at",
)
GAPS: Final = _table(
    "gaps",
    "A reason why a run's trace is not complete.",
    *OF_RUN,
    ("attempt", INT, "The attempt that it is in."),
    ("kind", TEXT, "What is missing, such as `spans` or `attempts`."),
    ("message", TEXT, "A sentence that describes it."),
    lookups=("(run_key)",),
)
CONTENT: Final = _of_spans(
    "content",
    "An attribute that is otherwise left out, such as a prompt. Empty without `--content`.",
    *_IN_STEP,
    ("event", TEXT, "The event that has it, if the span itself does not."),
    ("name", TEXT, "The attribute's name."),
    ("value", TEXT, "As JSON, unless it is a string."),
)
BACKLOG: Final = _table(
    "backlog",
    "Spans that are kept, but are not yet in the other tables. The oldest row is the index's lag.",
    ("id", INT, "The batch's number."),
    ("trace_id", TEXT, "The trace that the spans are in."),
    ("spans", INT, "How many spans it has."),
    ("received_at", TIME, "When they arrived."),
    lookups=("(id)", "(trace_id)", "(received_at, id)"),
)

# The rest are the index's own, and may change in any release.
FACTS: Final = _table(
    "index_facts",
    "What `runs`, `check` and `advise` need of a run.",
    ("run_key", TEXT, ""),
    ("place", INT, "Its place in a list of runs."),
    ("summary", BLOB, ""),
    ("evidence", BLOB, ""),
    ("needs", BLOB, ""),
    lookups=("(run_key)", "(place)"),
)
ORIGINS: Final = _table(
    "index_origins",
    "What a run was built from: each of its traces, or its row in a store.",
    ("run_key", TEXT, ""),
    ("run_id", TEXT, ""),
    ("origin", TEXT, "A trace id, or what changes whenever the stored run does."),
    ("number", INT, "The run's first attempt in that trace, or its key in the store."),
    ("due", REAL, "Not to be built again before this time, unless somebody waits for it."),
    lookups=("(run_key)", "USING hash (run_id)", "(origin)", "(due)"),
)
SPANS: Final = _table(
    "index_spans",
    "Spans of one trace that came together, kept so that a late one can mend its run.",
    ("trace_id", TEXT, ""),
    ("file", TEXT, "The file that they were read from."),
    ("batch", INT, "When they came, in nanoseconds, so rows lie in about this order."),
    ("last_activity_at", TIME, ""),
    ("spans", INT, ""),
    ("data", BLOB, ""),
    lookups=("(trace_id)", "(last_activity_at)"),
)
FILES: Final = _table(
    "index_files", "How far a file has been read.", ("file", TEXT, ""), ("state", BLOB, "")
)
META: Final = _table("index_meta", "What made the tables.", ("made_by", TEXT, ""))

PER_RUN: Final = (
    RUNS,
    LABELS,
    ATTEMPTS,
    STEPS,
    MODEL_CALLS,
    TOOL_CALLS,
    VERDICTS,
    CHANNEL_WARNINGS,
    REQUESTS,
    LEDGER_ENTRIES,
    LEDGER_DROPS,
    EXPOSURES,
    FINDINGS,
    TROUBLES,
    GAPS,
    CONTENT,
)
PUBLIC: Final = (*PER_RUN, BACKLOG)
DERIVED: Final = (*PER_RUN, FACTS, ORIGINS)
"""Made from spans, and made again whenever they or the release change."""
KEPT: Final = (SPANS, BACKLOG, FILES, META)


def definition(table: Table) -> str:
    columns = ", ".join(f"{column.name} {column.type}" for column in table.columns)
    return f"CREATE TABLE {table.name} ({columns})"
