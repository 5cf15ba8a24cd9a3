"""The comparison of two versions, by the query that ``stats --compare`` uses."""

from __future__ import annotations

from noetic_otel._dashboards.model import AnyPanel, Column, Table, Variable
from noetic_otel._dashboards.queries import (
    OFFERED,
    Rows,
    at_any_time,
    narrowed,
    select,
    total,
    when,
)
from noetic_otel._dashboards.selection import Selection
from noetic_otel._index.comparison import BEGUN, comparison_sql

_MEASURE = (
    "CASE measure WHEN 'seconds' THEN 'time in s' WHEN 'cost_usd' THEN 'cost in USD'"
    " WHEN 'waste_usd' THEN 'waste in USD' ELSE replace(measure, '_', ' ') END || ', ' ||"
    " CASE statistic WHEN 'share' THEN '% of runs' ELSE statistic || ' per run' END"
)
_SCALE = "CASE statistic WHEN 'share' THEN 100 ELSE 1 END"


def _runs(selection: Selection) -> Rows:
    """Under its latest version, one old run's resume would make that version look the oldest."""
    return at_any_time(selection, BEGUN, "started_at").where("version IS NOT NULL")


def versions(selection: Selection) -> list[Variable]:
    """The newest version, and the one that it replaced."""
    runs = _runs(selection)
    after = selection.text("after")
    began = f"(SELECT min(started_at) {runs.source} AND version = {after})"
    newest_first = f"min(started_at) DESC, version LIMIT {OFFERED}"
    return [
        Variable(
            "after",
            "Compare",
            "choice",
            f"SELECT version {runs.source} GROUP BY version ORDER BY {newest_first}",
        ),
        Variable(
            "before",
            "With",
            "choice",
            f"SELECT version {runs.source} AND version <> {after} GROUP BY version"
            f" ORDER BY min(started_at) > {began}, {newest_first}",
        ),
    ]


def comparison(selection: Selection) -> list[AnyPanel]:
    runs = _runs(selection)
    columns = [
        Column("Version", "version"),
        when("First run", "min(started_at)"),
        Column("Runs", "count(*)", "count"),
        Column("Failed", "count(*) FILTER (WHERE status = 'failed')", "count"),
        Column("Cost", total("cost_usd"), "usd"),
        Column("Cost per run", "sum(cost_usd) / count(*)", "usd"),
        Column("Time per run", "avg(seconds)", "seconds"),
    ]
    changes = [
        Column("Change", "change", "state"),
        Column("Workflow", "workflow"),
        Column("In", "subject || ' ' || name"),
        Column("Measure", _MEASURE),
        Column("Before", f'"before" * {_SCALE}', "number"),
        Column("After", f'"after" * {_SCALE}', "number"),
        Column("Runs before", "before_count || ' of ' || before_runs"),
        Column("Runs after", "after_count || ' of ' || after_runs"),
    ]
    before, after = (
        " AND ".join([f"r.version = {selection.text(side)}", *narrowed(selection, "r")])
        for side in ("before", "after")
    )
    return [
        Table(
            "What changed",
            f"{select(changes)} FROM ({comparison_sql(before, after)}) c",
            "What differs between the runs of the two versions by more than chance explains, worst"
            " first, whatever the time range. `noetic-otel stats --compare` gives the same.",
            "Start with the first row. With few runs, only a large change can show.",
            columns=changes,
            empty="No change beyond chance, or too few runs of two versions",
            height=9,
        ),
        Table(
            "Versions",
            f"{select(columns)} {runs.source} GROUP BY version"
            " ORDER BY min(started_at) DESC, version LIMIT 20",
            "The latest 20 values of `service.version`, whatever the time range. A run counts"
            " whole under the version that it began with. Costs leave out calls with no price.",
            "Choose two under *Compare* and *With*.",
            columns=columns,
            empty="No run has a service.version",
            height=5,
        ),
    ]
