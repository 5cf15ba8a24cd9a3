"""The queries in the committed dashboards, as Grafana would send them."""

import json
import re
import time
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode

from scripts.stack import ROOT, fetch

BOARDS = {
    path.stem: json.loads(path.read_text())
    for path in sorted(Path(ROOT, "dashboards", "json").glob("*.json"))
}
VARIABLES = {
    "__range": "21600s",
    "__interval": "1m",
    "service": ".*",
    "workflow": ".*",
    "model": ".*",
    "run_id": "job-1",
    "first_entry": "0",
}


class Query(NamedTuple):
    board: str
    panel: str
    text: str
    is_range: bool

    def __str__(self):
        return f"{self.board}: {self.panel}"


def panels(board):
    return [panel for panel in BOARDS[board]["panels"] if panel["type"] != "row"]


def _queries(key):
    return [
        Query(board, panel["title"], target[key], target.get("range", False))
        for board in BOARDS
        for panel in panels(board)
        for target in panel["targets"]
        if key in target and panel["type"] != "traces"
    ]


PROMQL = _queries("expr")
TRACEQL = _queries("query")


def interpolate(text, **variables):
    def value(match):
        found = (VARIABLES | variables)[match["name"] or match["bare"]]
        return json.dumps(found) if match["format"] == "doublequote" else found

    return re.sub(r"\$\{(?P<name>\w+):(?P<format>\w+)\}|\$(?P<bare>\w+)", value, text)


def prometheus(stack, path, **parameters):
    url = f"{stack.url('PROMETHEUS')}/api/v1/{path}?{urlencode(parameters)}"
    return json.loads(fetch(url))["data"]


def values(stack, expression):
    """Each series' value now, by its labels' values in the order of their names."""
    return {
        tuple(value for _, value in sorted(each["metric"].items())): float(each["value"][1])
        for each in prometheus(stack, "query", query=expression)["result"]
    }


def shown(stack, board, title, **variables):
    """What a panel with one query shows over the whole range."""
    [query] = [each for each in PROMQL if (each.board, each.panel) == (board, title)]
    return values(stack, interpolate(query.text, **{"__interval": "6h"} | variables))


def eventually(read, expected):
    """Spans reach a back end some time after they are accepted."""
    deadline = time.monotonic() + 60
    while (found := read()) != expected and time.monotonic() < deadline:
        time.sleep(0.2)
    assert found == expected, f"{found} is not {expected}"
