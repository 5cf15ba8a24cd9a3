"""The dashboards' answers, and their drawing in Chromium."""

from urllib.parse import urlencode

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from noetic_otel._cli.source import Source
from noetic_otel._conventions import attrs
from noetic_otel._dashboards import BOARDS
from noetic_otel._telemetry.protobuf import encode_request
from noetic_otel._viewer.boards import Boards, OfBoard, OfSection
from noetic_otel._viewer.indexes import Indexes
from noetic_otel._viewer.run_sources import StoredRuns
from tests.support.command import command
from tests.support.traces import attempt, stored_spans
from tests.viewer import jobs
from tests.viewer.harness import viewer
from tests.viewer.test_browser import MARKUP


def described(served, board, **values):
    while "progress" in (found := served.api("board", board=board, values=urlencode(values))):
        pass
    return found


def rows_of(served, board, **values):
    found = described(served, board, **values)
    return {
        each["panel"]["title"]: each["rows"]
        for section in range(len(found["sections"]))
        for each in served.api("section", board=board, section=section, **found["selection"])
    }


def test_one_run_agrees_with_the_commands(served, store):
    audit = command("audit", "demo-1", "--store", store, "--json").json
    ledger = command("ledger", "demo-1", "--store", store, "--stored", "--json").json
    rows = rows_of(served, "one-run", run_id=" demo-1 ", moment="soon")
    assert rows["Cost"] == [[audit["spent"]["cost_usd"]]]
    assert rows["Saved by replay"] == [[audit["saved"]["cost_usd"]]]
    assert [row[:2] for row in rows["Entries"]] == [
        [e["seq"], e["path"]] for e in ledger["entries"]
    ]


def test_the_dashboards_count_the_stores_runs(served, store):
    runs = len(command("runs", "--store", store, "--json").json)
    rows = {}
    for board in ("runs", "replay", "retention", "models"):
        rows |= rows_of(served, board)
    assert rows["Runs"] == [[runs]]
    assert rows["Open requests"] == [[1]]
    assert rows["Steps replayed"][0][0] > 0 and rows["Evicted"][0][0] > 0 and rows["Cost by model"]


def test_a_filters_value_stays_text(served):
    selection = described(served, "replay", workflow="' OR ''='\0")["selection"]
    assert served.api("section", board="replay", section=0, **selection)[0]["rows"] == [[0]]


def test_an_idle_page_is_told_that_nothing_has_changed(served):
    version = described(served, "runs")["version"]
    assert served.request(f"api/board?board=runs&version={version}").status == 204
    assert served.request("api/board?board=rnus").json["code"] == "UNKNOWN_DASHBOARD"


def test_a_query_that_fails_leaves_the_rest_of_its_section(tmp_path, monkeypatch):
    def broken(selection):
        board = BOARDS["runs"](selection)
        first = next(iter(board.sections.values()))
        first[1] = replace(first[1], sql="SELECT CAST(run_id AS INTEGER) FROM runs")
        return board

    monkeypatch.setenv("NOETIC_CACHE", str(tmp_path))
    monkeypatch.setitem(BOARDS, "broken", broken)
    attempt(path := tmp_path / "store.db", jobs.item, 1)
    with Source(str(path)) as source:
        boards = Boards(indexes := Indexes([StoredRuns(source)]))
        indexes.current(patience=120)
        selection = boards.describe(OfBoard("broken"))["selection"]
        runs, failed, *rest = boards.section(OfSection("broken", 0, **selection))
    assert runs["rows"] == [(1,)] and all("rows" in it for it in rest)
    assert "Conversion Error" in failed["error"]


def panel(page, title):
    return page.locator(f'[data-panel="{title}"]')


@pytest.mark.browser
def test_a_panel_says_that_its_query_failed(page, served):
    def spoil(route):
        first, *rest = route.fetch().json()
        route.fulfill(json=[{"panel": first["panel"], "error": "Out of Memory"}, *rest])

    page.route("**/api/section?*section=0*", spoil)
    page.goto(served.address("dashboards"))
    expect(panel(page, "Runs")).to_contain_text("query failed. Out of Memory")
    expect(panel(page, "Completed").locator(".value")).to_be_visible()
    page.unroute_all(behavior="ignoreErrors")


@pytest.mark.browser
def test_every_dashboard_is_drawn(page, served):
    page.goto(served.url)
    page.get_by_role("link", name="Dashboards").click()
    for board in BOARDS:
        page.get_by_role("navigation").get_by_text(described(served, board)["title"]).click()
        expect(page.locator(".panel h3")).to_have_text(list(rows_of(served, board)))
        expect(page.locator(".notice")).to_have_count(0)


@pytest.mark.browser
def test_a_run_leads_to_its_ledger_at_any_moment_and_to_its_spans(page, served, store):
    page.goto(served.address("dashboards", range="24h"))
    panel(page, "Latest runs").get_by_role("link", name="demo-1").click()
    attempts = panel(page, "Attempts")
    attempts.locator("tbody button").first.click()
    held = command("ledger", "demo-1", "--store", store, "--at", "attempt:1", "--json").json[
        "entries"
    ]
    expect(panel(page, "Entries held").locator(".value")).to_have_text(str(len(held)))
    expect(panel(page, "Entries").locator("tbody tr")).to_have_count(len(held))

    page.locator(".choosing").click(position={"x": 1, "y": 50})
    expect(panel(page, "Entries held").locator(".value")).to_have_text("0")
    attempts.locator("tbody a").last.click()
    expect(page.locator(".details h2")).to_have_text("Attempt 2")


@pytest.mark.browser
def test_received_runs_appear_and_their_text_stays_text(page, store, tmp_path):
    spans = stored_spans(store, "demo-1")
    for span in spans:
        span.attributes[attrs.WORKFLOW] = MARKUP
    with viewer(tmp_path, "--otlp") as served:
        page.goto(served.address("dashboards"))
        expect(page.get_by_text("No runs yet")).to_be_visible()
        headers = {"content-type": "application/x-protobuf"}
        assert served.request("v1/traces", encode_request(spans), headers).status == 200
        expect(panel(page, "Latest runs")).to_contain_text(MARKUP)
        page.get_by_label("Workflow").last.select_option(MARKUP)
        expect(panel(page, "Completed").locator(".value")).to_have_text("1")
        assert page.evaluate("window.ran") is None

        # A store that appears later is a second source.
        command("demo", "--store", tmp_path / ".noetic" / "store.db")
        expect(page.get_by_label("Source").last.locator("option")).to_have_count(2)
