"""Models and tools: cost, tokens, latency and errors, from anyone's GenAI spans."""

from __future__ import annotations

from dataclasses import replace

from noetic_otel._conventions import attrs, context
from noetic_otel._dashboards.model import Board, Column, Graph, Number, Ranking, Variable
from noetic_otel._dashboards.queries import (
    CALLER,
    COUNT,
    OFFERED,
    RUN,
    TRACE,
    Rows,
    filters,
    in_range,
    percentile,
    rounded,
    tokens,
    total,
    when,
)
from noetic_otel._dashboards.selection import Selection

_ERROR = "coalesce(error_type, outcome)"
_KILLED = "(outcome = 'interrupted' AND interrupted_by IS DISTINCT FROM 'shutdown')"
_TOOL_OUTCOME = "CASE WHEN failed THEN 'failed' ELSE outcome END"


def build(selection: Selection) -> Board:
    of_model = selection.if_narrowed("model", selection.among("model", "model"))
    calls = in_range(selection, "model_calls").where(of_model)
    errors = calls.where(f"outcome = 'failed' OR {_KILLED}")
    unpriced = calls.where("cost_usd IS NULL AND (outcome = 'completed' OR NOT metered)")
    tools = in_range(selection, "tool_calls").where(
        "outcome NOT IN ('paused', 'waiting') AND coalesce(decision, 'approved') = 'approved'"
    )
    tool_errors = tools.where(f"failed OR {_KILLED}")
    reanchors = calls.where("reanchor_reason IS NOT NULL")
    labelled = replace(
        calls,
        table="(SELECT c.*, l.value AS label FROM model_calls c LEFT JOIN labels l"
        f" ON l.run_key = c.run_key AND l.name = {selection.text('cost_by')})",
    )
    cost, model, tool = total("cost_usd"), Column("Model", "model"), Column("Tool", "tool")
    began, took = when("Started", "started_at"), Column("Time", "seconds", "seconds")

    called = calls.listing(
        "Latest model calls",
        [
            RUN,
            model,
            began,
            took,
            Column("Input tokens", "input_tokens", "count"),
            Column("Output tokens", "output_tokens", "count"),
            Column("Cost", "cost_usd", "usd"),
            TRACE,
        ],
        "The latest 50 calls. Another framework's run has its trace id for an id.",
        "Click a run id to open the run, or a trace id to open the span.",
    )
    costly = calls.where("cost_usd > 0").listing(
        "Costliest model calls",
        [RUN, Column("Step", "caller"), model, began, Column("Cost", "cost_usd", "usd"), TRACE],
        "The 50 calls that cost most.",
        "Open the run to see how its prompt grew.",
        order="cost_usd DESC, started_at DESC",
    )
    used = tools.listing(
        "Latest tool calls",
        [RUN, tool, Column("Outcome", _TOOL_OUTCOME, "state"), began, took, TRACE],
        "The latest 50 calls.",
        "Click a run id to open the run, or a trace id to open the span.",
    )
    failed = errors.listing(
        "Model calls that failed",
        [RUN, model, Column("Error", _ERROR), TRACE],
        "The latest 50 that raised or were killed.",
        "Open the trace to see whether a retry followed.",
        width=12,
    )
    failed_tools = tool_errors.listing(
        "Tool calls that failed",
        [RUN, tool, Column("Error", _ERROR), TRACE],
        "The latest 50 that raised, returned an error or were killed.",
        "Open the trace to see what the model did next.",
        width=12,
    )
    epochs = reanchors.listing(
        "Latest re-anchors",
        [RUN, model, Column("Reason", "reanchor_reason"), Column("Layer", "reanchor_layer"), TRACE],
        "The first model call of each of the latest 50 epochs.",
        f"Open the span: `{context.LAYER_CHURN}` says how often each layer changed.",
    )

    def cost_by(title: str, rows: Rows, by: tuple[str, ...], means: str, action: str) -> Ranking:
        return Ranking(title, rows.top(cost, *by), means, action, unit="usd", runs=costly.title)

    labels = Rows(selection, "labels", "", ("TRUE",))
    every_call = Rows(selection, "model_calls", "", (selection.within("started_at"),))
    commonest_first = (
        f"SELECT name AS value {labels.source} GROUP BY name"
        f" ORDER BY count(*) DESC, name LIMIT {OFFERED}"
    )
    return Board(
        "Models and tools",
        "What do models and tools cost, and for whom? How fast are they, and do they fail?",
        [
            *filters(selection),
            Variable("model", "Model", "filter", every_call.choices("model")),
            Variable("cost_by", "Cost by", "choice", commonest_first),
        ],
        {
            "Cost": [
                Number(
                    "Cost",
                    calls.value(cost),
                    "The cost of the model calls whose price is known.",
                    "It is too low if there are unpriced calls.",
                    unit="usd",
                    runs=costly.title,
                    width=5,
                ),
                Number(
                    "Tokens",
                    calls.value(f"sum({tokens()})"),
                    "Input and output tokens, as the providers reported them.",
                    "If input dominates, look at the prompt cache below.",
                    runs=called.title,
                    width=5,
                ),
                Number(
                    "Calls",
                    calls.value(),
                    "Model calls that ran. A replayed step makes none.",
                    "If it is more than you expect, see which steps make them.",
                    runs=called.title,
                    width=5,
                ),
                Number(
                    "Unpriced calls",
                    unpriced.value(),
                    "Calls with no price or no usage, as when cut short. Costs leave them out.",
                    f"Give the model a price, or set `{attrs.COST}` on the span.",
                    warn_at=1,
                    runs=called.title,
                    width=5,
                ),
                Number(
                    "Errors",
                    errors.value(),
                    "Model calls that failed or were killed. An orderly shutdown is no error.",
                    "See them by model and type below.",
                    warn_at=1,
                    runs=failed.title,
                ),
                Graph(
                    "Cost over time",
                    calls.over_time(cost, "model"),
                    "The cost of the calls whose price is known, by model.",
                    "Compare a rise with your deploys, on the Runs dashboard.",
                    unit="usd",
                    runs=costly.title,
                ),
                cost_by(
                    "Cost by label",
                    labelled,
                    ("label",),
                    "By the value of the runs' label that *Cost by* names.",
                    "Choose a value under *Label* to see all its figures.",
                ),
                cost_by(
                    "Cost by version",
                    calls,
                    ("version",),
                    "By the `service.version` of the process that made the call.",
                    "The Runs dashboard compares two versions run for run.",
                ),
                cost_by(
                    "Cost by step",
                    calls,
                    CALLER,
                    "By the step or agent that made the call.",
                    "Shorten the top step's prompt, or give it a cheaper model.",
                ),
            ],
            "Models": [
                Graph(
                    "Tokens by model",
                    calls.over_time(
                        {"input": "sum(input_tokens)", "output": "sum(output_tokens)"}, "model"
                    ),
                    "Input and output tokens.",
                    "Input that rises faster than calls means that prompts are growing.",
                    runs=called.title,
                ),
                cost_by(
                    "Cost by model",
                    calls,
                    ("provider", "model"),
                    "The cost of the calls whose price is known.",
                    "Try a cheaper model on the steps that call the top one.",
                ),
                Graph(
                    "Model latency",
                    calls.where("outcome = 'completed' AND seconds > 0.0001").over_time(
                        {"p50": percentile(0.5, "seconds"), "p95": percentile(0.95, "seconds")},
                        "model",
                    ),
                    "The time of a whole call, unless under 0.1 ms, as with `record_usage`.",
                    "If only p95 rises, look for long outputs or a provider's retries.",
                    unit="seconds",
                    bars=False,
                    runs=called.title,
                ),
                Ranking(
                    "Model errors",
                    errors.top(COUNT, "model", _ERROR),
                    "Failed calls, by the error's type.",
                    "For rate limits, lower the concurrency.",
                    runs=failed.title,
                ),
            ],
            "Tools": [
                Ranking(
                    "Tool calls",
                    tools.top(COUNT, "tool"),
                    "Tool calls that ran.",
                    "A tool far ahead of the rest may be called in circles.",
                    runs=used.title,
                    width=8,
                ),
                Ranking(
                    "Tool latency, p95",
                    tools.top(rounded(percentile(0.95, "seconds")), "tool"),
                    "The time of a call.",
                    "Give a slow tool a timeout.",
                    unit="seconds",
                    runs=used.title,
                    width=8,
                ),
                Ranking(
                    "Tool errors",
                    tool_errors.top(COUNT, "tool", _ERROR),
                    "Calls that raised, returned an error or were killed.",
                    "For invalid arguments, improve the tool's description.",
                    runs=failed_tools.title,
                    width=8,
                ),
            ],
            "Prompt cache": [
                Graph(
                    "Cache hit rate",
                    calls.over_time(
                        "CAST(sum(cache_read_tokens) AS DOUBLE PRECISION)"
                        " / nullif(sum(input_tokens), 0)",
                        "model",
                    ),
                    "The share of input tokens that the provider read from its cache, if it says.",
                    "If it is low in long sessions, something changes the start of the prompt.",
                    unit="share",
                    bars=False,
                    runs=epochs.title,
                    width=8,
                ),
                Graph(
                    "Re-anchors by reason",
                    reanchors.over_time(COUNT, "reanchor_reason"),
                    "New epochs, each of which pays for the prompt's prefix again.",
                    "`cold-start` and `max-age` are normal. For `instructions-changed`, move what"
                    " varies into a layer.",
                    runs=epochs.title,
                    width=8,
                ),
                Ranking(
                    "Layers that cause re-anchors",
                    reanchors.where("reanchor_layer IS NOT NULL").top(COUNT, "reanchor_layer"),
                    "The layer whose updates did most to end each epoch.",
                    'Give the top one `placement="live"`.',
                    runs=epochs.title,
                    width=8,
                ),
            ],
            "The runs behind the numbers": [costly, failed, failed_tools, called, used, epochs],
        },
    )
