"""One run's ledger as it stood at a chosen moment.

Moments are numbered from 1, one for each time at which the entries or the exposure changed. A
number is easy to type and to link to, and keeps its meaning as a live run goes on.
"""

from __future__ import annotations

from noetic_otel._dashboards.model import AnyPanel, Column, Moments, Number, Table, Unit
from noetic_otel._dashboards.queries import (
    COUNT,
    PATH,
    Rows,
    costs,
    milliseconds,
    select,
    total,
    when,
)
from noetic_otel._dashboards.selection import Selection

_POINTS = 1000
_ROWS = 10_000
_BEFORE, _AFTER = 3, 50


def panels(selection: Selection, this_run: str) -> list[AnyPanel]:
    moments, typed = _moments(this_run), selection.number("moment")
    chosen = f"FROM {moments} m WHERE {typed} IS NULL OR moment <= {typed}"
    now = f"(SELECT max(happened) {chosen})"
    held = Rows(selection, "ledger_entries", "", (this_run,)).where(
        f"recorded_at <= {now} AND (held OR dropped_at > {now})"
    )
    exposed = Rows(selection, "exposures", "", (this_run,)).where(
        f"exposed_at <= {now} AND (ended_at IS NULL OR ended_at > {now})"
    )
    dropped = Rows(selection, "ledger_drops", "", (this_run,)).where(f"dropped_at <= {now}")
    entry, size = Column("Entry", "seq", "count"), Column("Size", "bytes", "bytes")

    def figure(title: str, query: str, means: str, action: str, unit: Unit = "count") -> Number:
        warn_at = 1 if title == "Steps exposed" else None
        return Number(title, query, means, action, unit=unit, warn_at=warn_at)

    changes = [
        Column("Moment", "CAST(moment AS TEXT)", link="moment"),
        when("At", "happened"),
        Column("Change", "change"),
        entry,
        PATH,
    ]
    return [
        Moments(
            "Entries held and steps exposed",
            'SELECT moment AS "Moment", held AS "Entries held", exposed AS "Steps exposed" FROM'
            " (SELECT moment, sum(held) OVER w AS held, sum(exposed) OVER w AS exposed,"
            f" count(*) OVER () AS moments FROM {moments} m WINDOW w AS (ORDER BY moment)) g"
            f" WHERE mod(moments - moment, CAST(ceil(moments / {_POINTS}.0) AS BIGINT)) = 0"
            " ORDER BY moment",
            f"The ledger after each change, or after {_POINTS:,} evenly spaced ones. A step"
            " is not exposed while it runs again, so that line can dip between two entries.",
            "Click a point, or type its number under *Moment*. With none, the panels show the end.",
        ),
        figure(
            "Moment",
            f"SELECT max(moment) AS value {chosen}",
            "The moment that the panels here show. 0 is before the first change.",
            "Click the graph, or a moment in a table.",
        ),
        Number(
            "At",
            f"SELECT {milliseconds('max(happened)')} AS value {chosen}",
            "The time of that moment.",
            "Use it to find the moment in your logs.",
            unit="time",
            empty="None",
        ),
        figure(
            "Entries held",
            held.value(COUNT),
            "The entries that a resume would have found.",
            "If it stays at `max_entries`, see whether the evictions were covered.",
        ),
        figure(
            "Size",
            held.value("sum(bytes)"),
            "Their size.",
            "Have the largest steps return a reference to their data.",
            "bytes",
        ),
        figure(
            "Steps exposed",
            exposed.value(COUNT),
            "Finished steps that a resume would have run again, after a kill at that moment.",
            "Raise the cap that their cause names.",
        ),
        figure(
            "Cost exposed",
            exposed.value(total("cost_usd")),
            "What those steps had cost.",
            "Call them in batches from a parent step, whose entry then covers them.",
            "usd",
        ),
        held.listing(
            "Entries",
            [entry, PATH, size, Column("Later", "drop_reason")],
            f"The entries held at that moment, up to {_ROWS:,}. *Later* says why one went.",
            "`noetic-otel ledger RUN` gives the same in a terminal.",
            order="seq",
            limit=_ROWS,
            width=12,
        ),
        exposed.listing(
            "Exposed steps",
            [PATH, Column("Cause", "cause"), *costs()],
            f"The finished steps that had no entry at that moment, up to {_ROWS:,}.",
            "Raise the cap that the cause names, or return a smaller, plainer value.",
            order="cost_usd DESC NULLS LAST, path",
            limit=_ROWS,
            empty="Nothing is exposed",
            width=12,
        ),
        Table(
            "Changes around that moment",
            f"{select(changes)} FROM ({_changes(this_run)}) c JOIN {moments} m USING (happened)"
            f" WHERE moment - coalesce((SELECT max(moment) {chosen}), 0)"
            f" BETWEEN -{_BEFORE} AND {_AFTER} ORDER BY m.moment, place, seq, path LIMIT {_ROWS}",
            f"What came and went, from {_BEFORE} moments before it to {_AFTER} after.",
            "Click a moment to go to it.",
            columns=changes,
            width=12,
        ),
        dropped.listing(
            "Drops",
            [
                entry,
                PATH,
                Column("Reason", "reason"),
                Column("Covered", "CASE WHEN covered THEN 'yes' ELSE 'no' END"),
                size,
            ],
            f"The entries refused or removed by that moment, latest first, up to {_ROWS:,}.",
            "A covered eviction costs nothing. For the rest, see `noetic-otel audit RUN`.",
            order="dropped_at DESC, seq DESC NULLS FIRST",
            limit=_ROWS,
            width=12,
        ),
    ]


def moment_at_end(this_run: str) -> Column:
    """For a row of ``attempts``."""
    moment = (
        f"WITH m AS MATERIALIZED {_moments(this_run)}"
        " SELECT max(moment) FROM m WHERE happened <= t.ended_at"
    )
    known = f"CASE WHEN t.ended_at IS NOT NULL THEN coalesce(({moment}), 0) END"
    return Column("Moment", f"CAST({known} AS TEXT)", link="moment")


def _moments(this_run: str) -> str:
    """Each moment, with what it added to the entries held and to the steps exposed."""
    events = " UNION ALL ".join(
        f"SELECT {time} AS happened, {held} AS held, {exposed} AS exposed FROM {table}"
        f" WHERE {this_run} AND {time} IS NOT NULL"
        for table, time, held, exposed in (
            ("ledger_entries", "recorded_at", 1, 0),
            ("ledger_entries", "dropped_at", -1, 0),
            ("ledger_drops", "dropped_at", 0, 0),
            ("exposures", "exposed_at", 0, 1),
            ("exposures", "ended_at", 0, -1),
        )
    )
    return (
        "(SELECT row_number() OVER (ORDER BY happened) AS moment, happened, sum(held) AS held,"
        f" sum(exposed) AS exposed FROM ({events}) e GROUP BY happened)"
    )


def _changes(this_run: str) -> str:
    kinds = (
        ("ledger_entries", "recorded_at", "'recorded'", "seq"),
        ("ledger_drops", "dropped_at", "reason", "seq"),
        ("exposures", "exposed_at", "'exposed'", "NULL"),
        ("exposures", "ended_at", "'not exposed'", "NULL"),
    )
    return " UNION ALL ".join(
        f"SELECT {time} AS happened, {place} AS place, {change} AS change, {seq} AS seq, path"
        f" FROM {table} WHERE {this_run}"
        for place, (table, time, change, seq) in enumerate(kinds)
    )
