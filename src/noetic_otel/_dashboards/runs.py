"""Runs: what is running, failing, waiting or slow, and did a deploy make it worse?"""

from __future__ import annotations

from noetic_otel._dashboards.deploys import comparison, versions
from noetic_otel._dashboards.model import Board, Column, Graph, Number, Ranking, Table
from noetic_otel._dashboards.queries import (
    CALLER,
    COUNT,
    PATH,
    RUN,
    STEP,
    STEP_OUTCOME,
    TOTALS,
    TRACE,
    WORKFLOW,
    at_any_time,
    filters,
    in_range,
    milliseconds,
    percentile,
    rounded,
    tokens,
    when,
)
from noetic_otel._dashboards.selection import Selection


def build(selection: Selection) -> Board:
    runs = in_range(selection, "runs", "last_activity_at")
    attempts = in_range(selection, "attempts")
    steps = in_range(selection, "steps")
    worked = steps.where("outcome = 'completed' AND ran AND kind <> 'wait'")
    loops = steps.where("passes IS NOT NULL")
    warnings = in_range(selection, "channel_warnings", "warned_at")
    requests = in_range(selection, "requests", "asked_at")
    troubles = in_range(selection, "troubles")
    waiting = at_any_time(selection, "runs", "waiting_since").where("waiting_for IS NOT NULL")
    unanswered = at_any_time(selection, "requests", "asked_at").where("waiting")
    began = when("Started", "started_at")

    recent = runs.listing(
        "Latest runs",
        [
            RUN,
            WORKFLOW,
            Column("Status", "status", "state"),
            when("Last active", "last_activity_at"),
            Column("Version", "version"),
            Column("Attempts", "attempts", "count"),
            Column("Time", "seconds", "seconds"),
            Column("Tokens", tokens(), "count"),
            Column("Cost", "cost_usd", "usd"),
            TOTALS,
            TRACE,
        ],
        "The 50 runs that were last active. *Totals* says whether the usage and price of every"
        " call are known.",
        "Click a run id to open the run.",
    )
    troubled = steps.where("at_fault").listing(
        "Failed and interrupted steps",
        [
            RUN,
            PATH,
            Column("Outcome", STEP_OUTCOME, "state"),
            Column("Error", "error_type"),
            began,
            TRACE,
        ],
        "The latest 50 steps in which a failure began or a kill struck.",
        "`noetic-otel why RUN` says more. Run it again under the same id to resume.",
    )
    uneasy = troubles.listing(
        "Latest trouble",
        [
            RUN,
            Column("Step", "caller"),
            Column("Kind", "kind"),
            Column("Cause", "cause"),
            Column("Cases", "cases", "count"),
            began,
            TRACE,
        ],
        "The latest 50 kinds of trouble that runs met, whether or not they completed.",
        "`noetic-otel why RUN` explains each.",
        order="started_at DESC, kind, cause",
    )
    slow = worked.listing(
        "Slowest calls of a step",
        [RUN, PATH, Column("Own time", "own_seconds", "seconds"), began, TRACE],
        "The 50 steps that took longest, without their child steps.",
        "Open the run to see what else was going on.",
        order="own_seconds DESC",
    )
    long_loops = loops.listing(
        "Longest loops",
        [RUN, PATH, Column("Passes", "passes", "count"), Column("Outcome", "outcome", "state")],
        "The 50 loops that made most passes.",
        "Open the run and read its verdicts.",
        order="passes DESC",
        width=12,
    )
    warned = warnings.listing(
        "Latest channel warnings",
        [
            RUN,
            Column("Channel", "channel"),
            Column("Warning", "kind"),
            Column("Count", "warnings", "count"),
        ],
        "The latest 50 warnings, or bursts of like ones.",
        "Open the run to see which step was sending or waiting.",
        width=12,
    )
    waits = waiting.listing(
        "What runs wait for",
        [
            RUN,
            WORKFLOW,
            Column("Waits for", "waiting_for"),
            Column("On", "waiting_on"),
            when("Since", "waiting_since"),
            when("Until", "waiting_until"),
        ],
        "The 50 runs that have waited longest, whatever the time range.",
        "`noetic-otel pending` lists them too. Answer a request by its id, under *On*.",
        order="waiting_since",
        empty="No run waits",
        height=6,
    )
    asked = requests.listing(
        "Latest requests",
        [
            RUN,
            PATH,
            Column("Kind", "kind"),
            Column("Request", "request_id"),
            when("Asked", "asked_at"),
            Column("Answer", "answer"),
            Column("Waited", "waited_seconds", "seconds"),
        ],
        "The latest 50 questions for a person. An answer shows once an attempt has used it.",
        "Pass an open request's id to `approve`, `deny` or `resolve`.",
    )

    def status(title: str, statuses: str, means: str, action: str, behind: Table) -> Number:
        query = runs.where(f"status IN ({statuses})").value()
        warn_at = 1 if behind is troubled else None
        return Number(title, query, means, action, warn_at=warn_at, runs=behind.title)

    return Board(
        "Runs",
        "What is running, failing or waiting? What is slow? Did a deploy make it worse?",
        [*filters(selection), *versions(selection)],
        {
            "Overview": [
                Number(
                    "Runs",
                    runs.value(),
                    "Runs whose last activity is in the range.",
                    "If this is 0 while runs are going, run `noetic-otel doctor`.",
                    runs=recent.title,
                ),
                status("Completed", "'completed'", "Runs that gave a result.", "Nothing.", recent),
                status(
                    "Running",
                    "'running'",
                    "Live runs, and killed ones that no process has recovered yet.",
                    "If nothing should be running, find the dead in `noetic-otel runs` and resume.",
                    recent,
                ),
                status(
                    "Failed",
                    "'failed'",
                    "Runs whose root step raised, and that have not been resumed.",
                    "`noetic-otel why RUN` names the first failure.",
                    troubled,
                ),
                status(
                    "Interrupted",
                    "'interrupted', 'parked'",
                    "Runs that were killed or told to stop, and have not been resumed.",
                    "Find out why the process died, then resume the run.",
                    troubled,
                ),
                Number(
                    "Incomplete traces",
                    runs.where("NOT complete AND status <> 'running'").value(),
                    "Runs that have ended, and whose traces lack spans. Their figures may be low.",
                    "If it stays, `noetic-otel audit RUN` says what is missing.",
                    warn_at=1,
                    runs=recent.title,
                ),
                Graph(
                    "Attempts by outcome",
                    attempts.over_time(COUNT, "outcome"),
                    "Attempts, by when they started. Each resume is one more.",
                    "Compare a burst of failures or interruptions with your deploys.",
                    runs=recent.title,
                ),
                Ranking(
                    "Failing steps",
                    steps.where("at_fault AND outcome <> 'interrupted'").top(
                        COUNT, *CALLER, "error_type"
                    ),
                    "The steps in which failures began, with the error.",
                    "Give the step `retry` if the error is transient.",
                    runs=troubled.title,
                ),
                recent,
            ],
            "Deploys": comparison(selection),
            "Waiting": [
                Number(
                    "Waiting now",
                    waiting.value(),
                    "Runs that wait for a person, a timer, a message or a child, whatever the"
                    " time range.",
                    "See below what they wait for.",
                    runs=waits.title,
                    width=6,
                ),
                Number(
                    "Open requests",
                    unanswered.value(),
                    "Questions for a person that hold up a run, whatever the time range.",
                    "See `noetic-otel pending`.",
                    runs=waits.title,
                    width=6,
                ),
                Number(
                    "Oldest open request",
                    unanswered.value(milliseconds("min(asked_at)")),
                    "When the oldest of those was asked.",
                    "Answer it with `approve`, `deny` or `resolve`.",
                    unit="time",
                    empty="None",
                    runs=waits.title,
                    width=6,
                ),
                Number(
                    "Mean wait for an answer",
                    requests.value("avg(waited_seconds)"),
                    "How long the requests of the range waited, if they were answered.",
                    "If it is long, route the alerts to whoever answers.",
                    unit="seconds",
                    empty="None",
                    runs=asked.title,
                    width=6,
                ),
                waits,
                Ranking(
                    "Requests by step",
                    requests.top(COUNT, *STEP, "kind"),
                    "Questions for a person.",
                    "For `uncertain`, find out whether the side effect happened before you answer.",
                    runs=asked.title,
                ),
                Ranking(
                    "Wait by step and answer, p95",
                    requests.top(rounded(percentile(0.95, "waited_seconds")), *STEP, "answer"),
                    "How long answered requests had waited.",
                    "`expired` means that nobody answered in time.",
                    unit="seconds",
                    runs=asked.title,
                ),
            ],
            "Steps, loops and channels": [
                Ranking(
                    "Slowest steps, p95",
                    worked.top(rounded(percentile(0.95, "own_seconds")), *STEP),
                    "Completed steps, without their child steps. An agent's model calls are the"
                    " step `chat`.",
                    "Split a slow step: a crash then loses less of it.",
                    unit="seconds",
                    runs=slow.title,
                ),
                Ranking(
                    "Trouble inside runs",
                    troubles.top("sum(cases)", *CALLER, "kind"),
                    "Failed tools, retries, limits reached, repeated calls and undelivered work."
                    " The runs may well have completed.",
                    "`noetic-otel check` can fail a build on these.",
                    runs=uneasy.title,
                ),
                Ranking(
                    "Channel warnings",
                    warnings.top("sum(warnings)", "channel", "kind"),
                    "`overflow_drop` and `subscriber_drop` lost a message. `unbounded_wait` is a"
                    " receive with no timeout.",
                    "Raise the capacity, speed up the receiver, or give the receive a timeout.",
                    runs=warned.title,
                    width=8,
                ),
                Ranking(
                    "Mean passes by loop",
                    loops.top("avg(passes)", *STEP),
                    "A loop whose mean is at its `max_steps` stops on its budget, not its result.",
                    "Read its verdicts, and fix the body or the test before you raise the budget.",
                    runs=long_loops.title,
                    width=8,
                ),
                Ranking(
                    "Loops that failed",
                    loops.where("outcome = 'failed'").top(COUNT, *STEP),
                    "Loops that hit their ceiling with no verdict to stop, or whose body raised.",
                    "`noetic-otel why RUN` says which.",
                    runs=long_loops.title,
                    width=8,
                ),
            ],
            "The runs behind the numbers": [troubled, uneasy, asked, slow, long_loops, warned],
        },
    )
