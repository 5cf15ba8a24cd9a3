"""The few shapes of query that panels have, in SQL that DuckDB and PostgreSQL answer alike.

The two differ in where they sort nulls, and in the order in which they add. So every ordering
here is total, and goes by rounded sums.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Final

from noetic_otel._dashboards.model import Column, Table, Variable
from noetic_otel._dashboards.selection import Selection

LISTED: Final = 50
RANKED: Final = 10
OFFERED: Final = 1000
COUNT: Final = "count(*)"
STEP: Final = ("workflow", "step_id")
CALLER: Final = ("workflow", "caller")
"""As ``STEP``, but with a model call under the agent or the step that made it."""
STEP_OUTCOME: Final = "CASE WHEN at_fault AND outcome = 'completed' THEN 'failed' ELSE outcome END"
"""To the ledger, a tool that raised has completed: its error is its result."""
LABEL: Final = "name || '=' || value"

RUN: Final = Column("Run", "run_id", link="run")
WORKFLOW: Final = Column("Workflow", "workflow")
ATTEMPT: Final = Column("Attempt", "attempt", "count")
PATH: Final = Column("Step", "path", "path")
TRACE: Final = Column("Trace", "trace_id", link="trace")
TOTALS: Final = Column(
    "Totals", "CASE WHEN lower_bound OR unpriced_calls > 0 THEN 'at least' ELSE 'exact' END"
)


def milliseconds(time: str) -> str:
    return f"date_part('epoch', {time}) * 1000"


def when(title: str, time: str) -> Column:
    return Column(title, milliseconds(time), "time")


def rounded(amount: str) -> str:
    return f"round(({amount}) * 1e9) / 1e9"


def total(amount: str) -> str:
    return rounded(f"sum({amount})")


def plus(*amounts: str) -> str:
    """A sum that is null only if all its parts are unknown."""
    known = " + ".join(f"coalesce({amount}, 0)" for amount in amounts)
    return f"CASE WHEN coalesce({', '.join(amounts)}) IS NOT NULL THEN {known} END"


def tokens(prefix: str = "") -> str:
    return plus(f"{prefix}input_tokens", f"{prefix}output_tokens")


def percentile(rank: float, amount: str) -> str:
    return f"percentile_cont({rank}) WITHIN GROUP (ORDER BY {amount})"


def costs(prefix: str = "") -> list[Column]:
    return [
        Column("Time", f"{prefix}seconds", "seconds"),
        Column("Tokens", tokens(prefix), "count"),
        Column("Cost", f"{prefix}cost_usd", "usd"),
    ]


def select(columns: Sequence[Column]) -> str:
    return "SELECT " + ", ".join(f'{column.sql} AS "{column.title}"' for column in columns)


def _name(parts: Sequence[str]) -> str:
    return f"coalesce(nullif(concat_ws(' · ', {', '.join(parts)}), ''), '(none)')"


@dataclass(frozen=True)
class Rows:
    """Some rows of one of the index's tables, which conditions may call ``t``."""

    selection: Selection
    table: str
    time: str
    conditions: tuple[str, ...]

    def where(self, condition: str) -> Rows:
        return replace(self, conditions=(*self.conditions, f"({condition})"))

    @property
    def source(self) -> str:
        return f"FROM {self.table} t WHERE {' AND '.join(self.conditions)}"

    def value(self, aggregate: str = COUNT) -> str:
        return f"SELECT {aggregate} AS value {self.source}"

    def top(self, aggregate: str, *by: str) -> str:
        """The largest values above zero."""
        groups = f"SELECT {_name(by)} AS name, {aggregate} AS value {self.source}"
        return (
            f"SELECT name, value FROM ({groups} GROUP BY {', '.join(by)}) g"
            f" WHERE value > 0 ORDER BY value DESC, name LIMIT {RANKED}"
        )

    def over_time(self, lines: str | dict[str, str], *by: str) -> str:
        """``lines`` is an aggregate, or several by the word that ends the names of their lines."""
        step = self.selection.interval()
        bucket = f"floor({milliseconds(self.time)} / {step}) * {step}"
        named = {"": lines} if isinstance(lines, str) else lines
        values = ", ".join(f"{each} AS v{at}" for at, each in enumerate(named.values()))
        keys = "".join(f", {each} AS k{at}" for at, each in enumerate(by))
        names = [f"k{at}" for at in range(len(by))]
        groups = f"SELECT {bucket} AS time{keys}, {values} {self.source}"
        points = " UNION ALL ".join(
            f"SELECT time, {_name([*names, repr(word)] if word else names)} AS metric,"
            f" v{at} AS value FROM g WHERE v{at} IS NOT NULL"
            for at, word in enumerate(named)
        )
        return f"WITH g AS ({groups} GROUP BY {', '.join(['1', *by])}) {points} ORDER BY 1, 2"

    def listing(
        self,
        title: str,
        columns: Sequence[Column],
        means: str,
        action: str,
        *,
        order: str = "",
        limit: int = LISTED,
        **style: Any,
    ) -> Table:
        """A table of the latest rows, with the hidden columns that its links need."""
        links = {column.link for column in columns}
        span = "NULL" if self.table == "runs" else "span_id"
        # As text, because Grafana would put a number in a link as it shows it.
        hidden = {"run": ("run_key", "run_from", "run_to"), "trace": ("run_id", "span_id")}
        columns = [
            *columns,
            *(
                Column(name, f"CAST({span if name == 'span_id' else name} AS TEXT)", hidden=True)
                for link, names in hidden.items()
                for name in names
                if link in links
            ),
        ]
        ties = "run_key" if self.table == "runs" else "run_key, span_id"
        ordering = f"ORDER BY {order or self.time + ' DESC'}, {ties}"
        source = f"{self.source} {ordering} LIMIT {limit}"
        if "run" in links:
            source = f"FROM (SELECT * {source}) t JOIN ({_EXTENTS}) r USING (run_key) {ordering}"
        return Table(title, f"{select(columns)} {source}", means, action, columns=columns, **style)

    def choices(self, expression: str) -> str:
        return (
            f"SELECT DISTINCT {expression} AS value {self.source} AND {expression} <> ''"
            f" ORDER BY 1 LIMIT {OFFERED}"
        )


_EXTENTS: Final = (
    f"SELECT run_key, CAST(floor({milliseconds('started_at')}) AS BIGINT) AS run_from,"
    f" CAST(floor({milliseconds('last_activity_at')}) AS BIGINT) + 2 AS run_to FROM runs"
)


def filters(selection: Selection) -> list[Variable]:
    """The variables that ``narrowed`` obeys."""
    runs = Rows(selection, "runs", "last_activity_at", ("TRUE",))
    labels = replace(runs, table="labels")
    return [
        Variable("service", "Service", "filter", runs.choices("service")),
        Variable("workflow", "Workflow", "filter", runs.choices("workflow")),
        Variable("label", "Label", "filter", labels.choices(LABEL)),
    ]


def narrowed(selection: Selection, row: str = "t") -> tuple[str, ...]:
    """Conditions: the row is of a run that the filters let through."""

    def among(variable: str) -> str:
        return selection.if_narrowed(variable, selection.among(variable, f"{row}.{variable}"))

    label = f"l.run_key = {row}.run_key AND {selection.among('label', LABEL)}"
    labelled = selection.if_narrowed("label", f"EXISTS (SELECT 1 FROM labels l WHERE {label})")
    return among("service"), among("workflow"), labelled


def in_range(selection: Selection, table: str, time: str = "started_at") -> Rows:
    return Rows(selection, table, time, (selection.within(time), *narrowed(selection)))


def at_any_time(selection: Selection, table: str, time: str) -> Rows:
    return Rows(selection, table, time, narrowed(selection))
