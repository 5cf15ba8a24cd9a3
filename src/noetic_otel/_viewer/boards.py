"""Answers the dashboards' queries from the index of one of the viewer's sources."""

from __future__ import annotations

import hashlib
import math
import time
from typing import Annotated, Any
from urllib.parse import parse_qsl, urlencode

import msgspec
from msgspec import Meta, Struct

from noetic_otel._dashboards import BOARDS
from noetic_otel._dashboards.model import Board, Panel, Variable
from noetic_otel._dashboards.queries import milliseconds
from noetic_otel._dashboards.selection import Values
from noetic_otel._index import Index
from noetic_otel._viewer.indexes import Indexes
from noetic_otel._viewer.listing import HOURS, Range
from noetic_otel.errors import UsageError

_DAY = 86_400
_INTERVALS = (1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 3 * 3600, 6 * 3600, 12 * 3600, _DAY)
_POINTS = 80
_STATE = (
    f"SELECT count(*), {milliseconds('min(started_at)')}, {milliseconds('max(last_activity_at)')},"
    " sum(spans), count(*) FILTER (WHERE status = 'running') FROM runs"
)
_Time = Annotated[int, Meta(ge=0, le=2**46)]


class OfBoard(Struct):
    board: str
    range: Range = ""
    values: str = ""
    """The variables, as a query string."""
    version: str = ""


class OfSection(Struct):
    board: str
    section: Annotated[int, Meta(ge=0)]
    start: _Time
    end: _Time
    interval: Annotated[int, Meta(gt=0, le=2**46)]
    values: str = ""


class Boards:
    def __init__(self, indexes: Indexes) -> None:
        self._indexes = indexes
        self._states: tuple[str, dict[str, tuple[Any, ...]]] = "", {}

    def describe(self, query: OfBoard) -> dict[str, Any] | None:
        """All but the panels' rows; or ``None`` if nothing has changed since ``version``."""
        if (now := self._indexes.current()) is None:
            return {"progress": self._indexes.progress, "unfinished": True}
        indexes, values = now.indexes, dict(parse_qsl(query.values))
        if self._states[0] != now.version:
            found = {label: index.query(_STATE).rows[0] for label, index in indexes.items()}
            self._states = now.version, found
        states = self._states[1]
        filled = [label for label, state in states.items() if state[0]]
        if values.get("source") not in filled:
            values["source"] = filled[0] if filled else ""
        state = states.get(values["source"], (0, None, None))
        start, end, interval = _period(query.range, *state[1:3])
        version = hashlib.sha256(
            repr((states, end, now.behind and now.version)).encode()
        ).hexdigest()[:16]
        if version == query.version:
            return None

        selection = Values(start, end, interval, values)
        variables = []
        if len(filled) > 1:
            options = [(label, label) for label in filled]
            variables.append(_shown(Variable("source", "Source", "choice"), options, values))
        for at in range(len(_board(query.board, selection).variables) if filled else 0):
            # Built anew, as its query may depend on what was just chosen for an earlier one.
            variable = _board(query.board, selection).variables[at]
            rows = indexes[values["source"]].query(variable.sql).rows if variable.sql else []
            variables.append(_shown(variable, [(row[-1], row[0]) for row in rows], values))
        board = _board(query.board, selection)
        return {
            "name": query.board,
            "title": board.title,
            "question": board.question,
            "ranged": board.ranged,
            "boards": [(name, build(selection).title) for name, build in BOARDS.items()],
            "runs": state[0],
            "variables": variables,
            "sections": list(board.sections),
            "selection": {
                "start": start,
                "end": end,
                "interval": interval,
                "values": urlencode(values),
            },
            "warnings": self._indexes.warnings(),
            "behind": now.behind,
            "version": version,
        }

    def section(self, query: OfSection) -> list[dict[str, Any]]:
        values = dict(parse_qsl(query.values))
        index = self._indexes.last.indexes.get(values.get("source", ""))
        selection = Values(query.start, query.end, query.interval, values)
        sections = list(_board(query.board, selection).sections.values())
        if index is None or query.section >= len(sections):
            raise UsageError("UNKNOWN_SECTION", "There is no such section.", "Reload the page.")
        panels = sections[query.section]
        try:
            results = index.query_each([panel.sql for panel in panels])
        except UsageError as error:
            if error.code != "BAD_QUERY":
                raise
            return [_alone(index, panel) for panel in panels]
        return [{"panel": it, **found._asdict()} for it, found in zip(panels, results, strict=True)]


def _alone(index: Index, panel: Panel) -> dict[str, Any]:
    try:
        return {"panel": panel, **index.query(panel.sql)._asdict()}
    except UsageError as error:
        if error.code != "BAD_QUERY":
            raise
        return {"panel": panel, "error": error.message}


def _board(name: str, selection: Values) -> Board:
    if name not in BOARDS:
        raise UsageError(
            "UNKNOWN_DASHBOARD", f"There is no dashboard {name!r}.", f"Try: {', '.join(BOARDS)}."
        )
    return BOARDS[name](selection)


def _shown(
    variable: Variable, options: list[tuple[str, str]], values: dict[str, str]
) -> dict[str, Any]:
    """As in Grafana, a choice that is not on offer gives way to the first that is."""
    value, offered = values.get(variable.name, ""), [each for each, _ in options]
    if variable.kind == "choice" and value not in offered:
        value = values[variable.name] = offered[0] if offered else ""
    elif variable.kind == "filter" and value and value not in offered:
        options = [(value, value), *options]
    return msgspec.structs.asdict(variable) | {"value": value, "options": options}


def _period(name: str, first: float | None, last: float | None) -> tuple[int, int, int]:
    """Its start, its end and a graph's interval. With no name, it is that of all the runs."""
    now = time.time() * 1000
    start, end = (now - HOURS[name] * 3_600_000, now) if name else (first or 0, last or 0)
    rough = (end - start) / _POINTS / 1000
    interval = 1000 * next((it for it in _INTERVALS if it >= rough), math.ceil(rough / _DAY) * _DAY)
    if name:
        # On whole intervals, so that an idle page does not ask for its panels at every poll.
        end = (end // interval + 1) * interval
        start = end - HOURS[name] * 3_600_000
    return math.floor(start), math.ceil(end), interval
