"""The panels, the lists and the commands tell one story of a killed and resumed run."""

import pytest

from noetic_otel import step
from noetic_otel._cli.remarks import remarks
from noetic_otel._cli.source import Source
from noetic_otel._dashboards import BOARDS
from noetic_otel._dashboards.selection import Values
from noetic_otel._rebuild import audit_run
from noetic_otel._viewer.indexes import Indexes
from noetic_otel._viewer.listing import Listing, Search
from noetic_otel._viewer.run_sources import StoredRuns
from noetic_otel._viewer.timeline import Timeline
from noetic_otel.agent import Agent, tool
from noetic_otel.models import Reply, ScriptedModel
from noetic_otel.rebuild import rebuild_run
from tests.support.command import command
from tests.support.traces import attempt, die, spend, stored_spans


@step
def summarise(email: int) -> None:
    spend(100, 0.01)


@tool(idempotent=True)
def track() -> str:
    """Fail."""
    raise ConnectionError


@tool(idempotent=True)
def find() -> str:
    """Look up."""
    die()
    return "shipped"


@step
async def main() -> None:
    for email in range(3):
        summarise(email)
    script = [Reply(calls=[("track", {})]), Reply(calls=[("find", {})]), "Shipped."]
    await Agent("clerk", ScriptedModel(script), tools=[track, find])("Where is it?")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """The agent's model has no price, and the first summary is evicted."""
    path = tmp_path_factory.mktemp("agreement") / "store.db"
    for kill in (True, False):
        attempt(path, main, run_id="ticket", kill=kill, max_entries=2)
    return path


def test_the_panels(store, new_engine):
    engine = new_engine().deliver(spans := stored_spans(store, "ticket"))
    [(key,)] = engine.rows("SELECT run_key FROM runs")

    def rows(board, title):
        sections = BOARDS[board](Values(0, 2**42, 1000, {"run": key})).sections.values()
        [sql] = [it.sql for panels in sections for it in panels if it.title == title]
        return engine.index.query(sql).dicts()

    assert rows("one-run", "Run")[0]["Totals"] == "at least"
    assert rows("runs", "Latest runs")[0]["Totals"] == "at least"

    slowest = {it["name"]: it["value"] for it in rows("runs", "Slowest steps, p95")}
    [(own,)] = engine.rows("SELECT own_seconds FROM steps WHERE step_id = 'clerk' AND attempt = 2")
    assert slowest["main · clerk"] == pytest.approx(own, abs=1e-9)
    assert "main · chat" in slowest

    run = rebuild_run(spans)
    timeline = zip(run.nodes, Timeline(run, 0).rows(audit_run(run), remarks), strict=True)
    states = [
        (node.path, "replayed failure" if row.failed else row.state)
        for node, row in timeline
        if node.kind
    ]
    bars = [
        (it["lane"], it["state"].replace("completed", "executed"))
        for it in rows("one-run", "Attempts and steps")
        if it["lane"] != "Attempts"
    ]
    assert sorted(bars) == sorted(states)
    assert ("/main#0", "rerun") in bars and "replayed failure" in dict(bars).values()


def test_a_cost_that_lacks_prices_is_marked_and_its_tokens_are_not(store):
    assert command("runs", "--store", store, "--json").json[0]["unpriced_calls"] == 3
    marked = [it for it in command("runs", "--store", store).out.split() if "≥" in it]
    assert marked == ["≥$0.04"]


def test_a_little_wasted_time_is_not_left_blank(store, monkeypatch):
    [row] = command("stats", "--store", store, "--json").json
    shown = row | {"wasted_seconds": 0.012}
    monkeypatch.setattr("noetic_otel._cli.stats.totals", lambda *_, **__: [shown])
    heading, line, *_ = command("stats", "--store", store).out.splitlines()
    assert heading.endswith("WASTED TIME") and line.endswith(" 12 ms")


def test_diff_says_what_its_figures_hold(store):
    sides = "ticket@1", "@2", "--store", store
    steps = command("diff", *sides, "--json").json["steps"]
    twice = [
        it[side]["path"] for it in steps for side in "ab" if (it[side] or {}).get("spent_twice")
    ]
    assert twice == ["/main#0/summarise#0"]
    out = command("diff", *sides).out
    assert "$0.01 (1 call with no price)\n   1 finished step ran again" in out
    assert "Steps include the original cost of replayed work" in out


def test_the_list_finds_a_run_by_its_tools_error(store, tmp_path, monkeypatch):
    monkeypatch.setenv("NOETIC_CACHE", str(tmp_path))
    with Source(str(store)) as source:
        listing = Listing(indexes := Indexes([StoredRuns(source)]), None)
        indexes.current(patience=120)
        [run] = listing.search(Search(q="connectionerror"))["runs"]
        assert run["unpriced_calls"] == 3
        assert listing.search(Search(q="KeyError"))["runs"] == []
