"""One run: its attempts and steps over time, what it wasted, and its ledger at any moment."""

from __future__ import annotations

from noetic_otel._dashboards import ledger
from noetic_otel._dashboards.model import Board, Column, Number, Ranking, Timeline, Variable
from noetic_otel._dashboards.queries import (
    ATTEMPT,
    LISTED,
    PATH,
    RUN,
    STEP_OUTCOME,
    TOTALS,
    TRACE,
    WORKFLOW,
    Rows,
    costs,
    milliseconds,
    tokens,
    total,
    when,
)
from noetic_otel._dashboards.replay import WASTE
from noetic_otel._dashboards.selection import Selection

_LANES = 40
_ROWS = 1000


def build(selection: Selection) -> Board:
    this_run = f"run_key = {selection.text('run')}"

    def rows(table: str, time: str = "started_at") -> Rows:
        return Rows(selection, table, time, (this_run,))

    run = rows("runs")

    def figure(title: str, amount: str, means: str, action: str) -> Number:
        query = run.value(f"max({amount})")
        return Number(title, query, means, action, unit="usd", empty="None known")

    return Board(
        "One run",
        "What happened in this run, and what did its ledger hold?",
        [
            Variable("run_id", "Run id", "text"),
            Variable("run", "Run", "choice", _runs_on_offer(selection)),
            Variable("moment", "Moment", "text"),
        ],
        {
            "The run": [
                run.listing(
                    "Run",
                    [
                        RUN,
                        WORKFLOW,
                        Column("Status", "status", "state"),
                        Column("Waits for", "waiting_for || coalesce(' ' || waiting_on, '')"),
                        when("Until", "waiting_until"),
                        when("Started", "started_at"),
                        Column("Version", "version"),
                        Column("Labels", _LABELS),
                        Column("Spans", _COMPLETE),
                        TOTALS,
                        TRACE,
                    ],
                    "The chosen run. *Spans* says whether its trace is whole, and *Totals* whether"
                    " the usage and price of every call are known.",
                    "In Grafana, click its id to fit the time range to it.",
                    empty="No run has this id",
                    height=4,
                ),
                Number(
                    "Time",
                    run.value("max(seconds)"),
                    "The time in attempts, without the waits between them.",
                    "`noetic-otel why RUN` gives the critical path.",
                    unit="seconds",
                    empty="None",
                ),
                Number(
                    "Tokens",
                    run.value(f"max({tokens()})"),
                    "Input and output tokens, over all attempts.",
                    "If it is low, have steps that call a model report their usage.",
                    empty="None",
                ),
                figure(
                    "Cost",
                    "cost_usd",
                    "The cost of the model calls whose price is known.",
                    "See below which steps spent it.",
                ),
                figure(
                    "Saved by replay",
                    "saved_cost_usd",
                    "What the replayed steps had cost.",
                    "Nothing: this is work that was not repeated.",
                ),
                figure(
                    "Spent twice",
                    "spent_twice_cost_usd",
                    "What finished steps cost when they ran again.",
                    "See the findings below.",
                ),
                figure(
                    "Lost to failed tries",
                    "lost_cost_usd",
                    "What tries cost that failed, were cancelled or were killed.",
                    "See below in which steps.",
                ),
                Timeline(
                    "Attempts and steps",
                    _timeline(this_run),
                    f"Each attempt, and up to {_LANES} steps: those that failed, were killed or"
                    " ran again, and then the longest.",
                    "For every span, follow a trace id.",
                ),
                rows("attempts").listing(
                    "Attempts",
                    [
                        ATTEMPT,
                        Column("Outcome", "outcome", "state"),
                        when("Started", "started_at"),
                        Column("Ran", "executed", "count"),
                        Column("Replayed", "replayed", "count"),
                        *costs(),
                        Column("Held", "entries_held", "count"),
                        Column("Exposed", "exposed_steps", "count"),
                        ledger.moment_at_end(this_run),
                        TRACE,
                    ],
                    f"Up to {_ROWS:,} attempts, with the entries held and the steps exposed at the"
                    " end of each.",
                    "Click a moment to see the ledger as that attempt left it.",
                    order="attempt",
                    limit=_ROWS,
                    height=6,
                ),
                Ranking(
                    "Cost by step",
                    rows("model_calls").top(total("cost_usd"), "caller", "model"),
                    "Model calls, by the step or agent that made them.",
                    "Shorten the top step's prompt, or give it a cheaper model.",
                    unit="usd",
                    width=8,
                ),
                Ranking(
                    "Money wasted by step",
                    rows(WASTE).top(total("cost_usd"), "caller", "cause"),
                    "What was spent twice or lost to failed tries, with the cause.",
                    "`noetic-otel audit RUN` says what would have prevented it.",
                    unit="usd",
                    width=8,
                ),
                Ranking(
                    "Time wasted by step",
                    rows(WASTE).top(total("seconds"), "caller", "cause"),
                    "The time of the same work, without child steps.",
                    "Split a long step that is often interrupted.",
                    unit="seconds",
                    width=8,
                ),
            ],
            "The ledger": ledger.panels(selection, this_run),
            "Findings, verdicts and warnings": [
                rows("findings").listing(
                    "Findings",
                    [ATTEMPT, PATH, Column("Kind", "kind"), Column("Cause", "cause"), *costs()],
                    f"The audit's first {_ROWS:,}: work that ran again, gave another value or was"
                    " discarded.",
                    "`noetic-otel audit RUN` says what would have prevented each.",
                    order="attempt, started_at, kind, cause, path",
                    limit=_ROWS,
                    height=7,
                ),
                rows("troubles").listing(
                    "Trouble",
                    [
                        PATH,
                        Column("Kind", "kind"),
                        Column("Cause", "cause"),
                        Column("Cases", "cases", "count"),
                        *costs(),
                        TRACE,
                    ],
                    "Failed tools, retries, limits reached and the like, even in a completed run.",
                    "`noetic-otel why RUN` explains each.",
                    order="started_at, kind, cause",
                    limit=_ROWS,
                    height=5,
                ),
                rows("verdicts").listing(
                    "Loop verdicts",
                    [
                        ATTEMPT,
                        Column("Loop", "path", "path"),
                        Column("Pass", "iteration", "count"),
                        Column("Verdict", "CASE WHEN stop THEN 'stop' ELSE 'go on' END"),
                        Column("Reason", "reason"),
                    ],
                    f"What `until` said after each of the latest {_ROWS:,} passes.",
                    "The last reason tells a loop that converged from one that ran out of budget.",
                    order="given_at DESC",
                    limit=_ROWS,
                    width=12,
                    height=7,
                ),
                rows("channel_warnings").listing(
                    "Channel warnings",
                    [
                        PATH,
                        Column("Channel", "channel"),
                        Column("Warning", "kind"),
                        Column("Count", "warnings", "count"),
                    ],
                    f"The latest {_ROWS:,} warnings of lost messages, or receives with no timeout.",
                    "Raise the capacity, speed up the receiver, or give the receive a timeout.",
                    order="warned_at DESC",
                    limit=_ROWS,
                    width=12,
                    height=7,
                ),
                rows("requests").listing(
                    "Requests",
                    [
                        PATH,
                        Column("Kind", "kind"),
                        Column("Request", "request_id"),
                        when("Asked", "asked_at"),
                        Column("Answer", "answer"),
                        Column("Waited", "waited_seconds", "seconds"),
                    ],
                    f"The latest {_ROWS:,} questions for a person.",
                    "Pass an open request's id to `approve`, `deny` or `resolve`.",
                    order="asked_at DESC, request_id",
                    limit=_ROWS,
                    height=5,
                ),
            ],
        },
        ranged=False,
    )


_LABELS = (
    "(SELECT string_agg(name || '=' || value, ', ' ORDER BY name) FROM labels l"
    " WHERE l.run_key = t.run_key)"
)
_COMPLETE = (
    "CASE WHEN complete THEN 'complete' WHEN status = 'running' THEN 'so far'"
    " WHEN NOT complete THEN 'incomplete' END"
)


def _runs_on_offer(selection: Selection) -> str:
    """Those with the id or key that was given, as an id can be shared; or else the latest."""
    typed = selection.text("run_id")
    return (
        "SELECT concat_ws(' · ', run_id, workflow, status) AS __text, run_key AS __value FROM runs"
        f" WHERE {typed} = '' OR run_id IN ({typed}, trim({typed})) OR run_key = {typed}"
        f" ORDER BY last_activity_at DESC, run_key LIMIT {LISTED}"
    )


def _timeline(this_run: str) -> str:
    calls = " UNION ALL ".join(
        f"SELECT coalesce({name}, '{name}'), 0, outcome, started_at, ended_at FROM {name}_calls"
        f" WHERE {this_run} AND path IS NULL"
        for name in ("model", "tool")
    )
    state = (
        f"CASE WHEN at_fault OR outcome <> 'completed' THEN {STEP_OUTCOME}"
        " WHEN NOT ran THEN 'skipped' WHEN rerun_cause IS NOT NULL OR span_id IN (SELECT span_id"
        f" FROM findings WHERE {this_run} AND kind = 'rerun') THEN 'rerun' ELSE outcome END"
    )
    # A replay serves what the lane's last execution gave.
    drawn = (
        "CASE WHEN state = 'replayed' AND max(started_at) FILTER (WHERE state = 'failed') OVER w"
        " = max(started_at) FILTER (WHERE state <> 'replayed') OVER w"
        " THEN 'replayed failure' ELSE state END"
    )
    last_seen = f"(SELECT max(last_activity_at) FROM runs WHERE {this_run})"
    return (
        f"WITH bars AS (SELECT path AS lane, depth, {state} AS state, started_at, ended_at"
        f" FROM steps WHERE {this_run} UNION ALL {calls}),"
        " lanes AS (SELECT lane, min(started_at) AS began, min(depth) AS depth FROM bars"
        " GROUP BY lane ORDER BY min(CASE WHEN state IN ('completed', 'replayed') THEN 2"
        " WHEN state = 'rerun' THEN 1 ELSE 0 END),"
        f" max(coalesce(ended_at, {last_seen}) - started_at) DESC, lane LIMIT {_LANES})"
        f" SELECT lane, {milliseconds('started_at')} AS time,"
        f" {milliseconds(f'coalesce(ended_at, {last_seen})')} AS timeend, state FROM ("
        "SELECT 'Attempts' AS lane, outcome AS state, started_at, ended_at,"
        f" CAST(NULL AS TIMESTAMPTZ) AS began, 0 AS depth FROM attempts WHERE {this_run}"
        f" UNION ALL SELECT lane, {drawn}, started_at, ended_at, began, lanes.depth"
        " FROM bars JOIN lanes USING (lane) WINDOW w AS (PARTITION BY lane ORDER BY started_at)"
        ") t ORDER BY began NULLS FIRST, depth, lane, started_at, state"
    )
