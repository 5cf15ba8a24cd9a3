"""The committed dashboards on PostgreSQL, as Grafana would run and show them.

Its page's part is done by its own libraries, in ``grafana.js``. Its server's part is two macros.
"""

import json
import os
import re
import subprocess
from contextlib import contextmanager
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import psycopg

from scripts.stack import CACHE
from tests.stack.queries import BOARDS, panels

INTERVAL = 10_000


class Grafana:
    def __init__(self, page, connection, start, end):
        self._page, self._connection = page, connection
        self.start, self.end = start, end

    def choose(self, board, **chosen):
        """The values given, with each drop-down that has no "All" at its first unless given."""
        chosen = {"index": "noetic-index", "tempo": "tempo", **chosen}
        for variable in BOARDS[board]["templating"]["list"]:
            if variable["type"] == "query" and not variable.get("includeAll"):
                offered = self.offered(board, variable["name"], **chosen)
                chosen.setdefault(variable["name"], offered[0] if offered else "")
        return chosen

    def offered(self, board, name, /, **chosen):
        return list(self.menu(board, name, **chosen).values())

    def menu(self, board, name, /, **chosen):
        """A variable's values, by the text that is shown for each."""
        [query] = [it["query"] for it in BOARDS[board]["templating"]["list"] if it["name"] == name]
        [sql] = self._ask(board, chosen, texts=[query])
        return dict(self._run(sql)[1])

    def link(self, board, title, /, **chosen):
        """The address of the runs behind a panel."""
        [url] = [it["links"][0]["url"] for it in panels(board) if it["title"] == title]
        return self._ask(board, self.choose(board, **chosen), texts=[url], links=True)[0]

    def results(self, board, /, **chosen):
        """The columns and rows of each panel, by its title."""
        queries = [panel["targets"][0]["rawSql"] for panel in panels(board)]
        filled = self._ask(board, self.choose(board, **chosen), texts=queries)
        return {p["title"]: self._run(sql) for p, sql in zip(panels(board), filled, strict=True)}

    def shown(self, board, title, /, **chosen):
        """Pairs of a name and a text; or for a table, rows of cells with their text and links."""
        [panel] = [panel for panel in panels(board) if panel["title"] == title]
        chosen = self.choose(board, **chosen)
        [sql] = self._ask(board, chosen, texts=[panel["targets"][0]["rawSql"]])
        columns, rows = self._run(sql)
        return self._ask(board, chosen, panel=panel, columns=columns, rows=rows)

    def _ask(self, board, values, **request):
        variables = {"templating": BOARDS[board]["templating"]}
        request |= {"board": variables, "values": values, "start": self.start, "end": self.end}
        print(json.dumps(request), file=self._page.stdin, flush=True)
        return json.loads(self._page.stdout.readline())

    def _run(self, sql):
        start, end = (datetime.fromtimestamp(it / 1000, UTC) for it in (self.start, self.end))
        sql = re.sub(r"\$__timeFilter\((\w+)\)", rf"\1 BETWEEN '{start}' AND '{end}'", sql)
        cursor = self._connection.execute(sql.replace("$__interval_ms", str(INTERVAL)))
        rows = [tuple(float(it) if type(it) is Decimal else it for it in row) for row in cursor]
        return [column.name for column in cursor.description], rows


@contextmanager
def grafana(url, start, end):
    with (
        subprocess.Popen(
            ["node", Path(__file__).with_suffix(".js")],
            env=os.environ | {"NODE_PATH": str(CACHE / "node_modules")},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as page,
        psycopg.connect(url, autocommit=True) as connection,
    ):
        yield Grafana(page, connection, start, end)
