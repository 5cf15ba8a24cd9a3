"""The list of runs, and what a run's tabs say of agents, failures and payments."""

import re

import pytest
from playwright.sync_api import expect

from tests.viewer import fleet
from tests.viewer.looking import details, lines, open_report, selected, tab

pytestmark = pytest.mark.browser

FOREIGN = "ab" * 16
CLIPPED = """(parts) => parts
    .filter((it) => it.scrollWidth > it.clientWidth + 1 || it.offsetHeight > 24)
    .map((it) => it.textContent)"""


def ids(page):
    return page.locator("a.run .id")


def test_filters_and_order_are_in_the_address(page, fleet_served):
    page.goto(fleet_served.url)
    page.get_by_label("Status").select_option("failed")
    # It started before all others, and failed again last.
    expect(ids(page)).to_have_text(["nightly-1", "payout-1"])
    page.get_by_role("button", name="Attempts").click()
    expect(ids(page)).to_have_text(["payout-1", "nightly-1"])
    page.get_by_label("Label").fill("customer=acme")
    page.keyboard.press("Enter")
    expect(page).to_have_url(re.compile("status=failed&.*sort=-attempts.*label=customer%3Dacme"))
    page.reload()
    expect(ids(page)).to_have_text(["nightly-1"])

    for title, choice, found in [
        ("Workflow", "clerk", ["clerk-1"]),
        ("Version", "2.1", [FOREIGN]),
        ("Trouble", "any", [FOREIGN, "payout-1", "clerk-1"]),
    ]:
        page.get_by_role("link", name="Clear the filters").click()
        page.get_by_label(title).select_option(choice)
        expect(ids(page)).to_have_text(found)
    page.get_by_label("Last activity").select_option("between")
    page.get_by_label("To", exact=True).fill("2001-01-01T00:00")
    expect(page.get_by_text("No run matches")).to_be_visible()
    expect(page).to_have_url(re.compile("until=200"))

    page.get_by_role("link", name="Clear the filters").click()
    page.get_by_role("searchbox").fill("Meteorologist")
    expect(page.locator("a.run b")).to_have_text(["POST /ask · meteorologist"])
    page.goto(fleet_served.address("runs", session="ticket-42"))
    expect(ids(page)).to_have_text([re.compile("ticket-42-2"), re.compile("ticket-42-1")])


def test_the_list_shows_and_searches_labels_and_takes_a_typed_address(page, fleet_served):
    page.goto(fleet_served.address("runs", q="ACME valueerror"))
    expect(page.locator("a.run .name")).to_have_text(["nightly-1 · customer=acme"])
    expect(page.locator(".title")).to_contain_text("1 matching")
    page.goto(fleet_served.address("runs", range="3h"))
    expect(page.get_by_role("link", name="All runs")).to_be_visible()
    expect(ids(page)).to_have_count(0)
    page.goto(fleet_served.address("runs", until="1969-01-01"))
    expect(page.get_by_text("No run matches")).to_be_visible()
    page.goto(fleet_served.address("runs", page=9))
    expect(page.get_by_text("There is no page 9")).to_be_visible()


def test_back_and_the_breadcrumb_keep_the_filters_and_the_place(page, fleet_served):
    page.goto(fleet_served.address("runs", workflow="add_one"))
    page.get_by_role("button", name="Next").click()
    run = page.get_by_role("link", name="fill-020")
    for leave in (page.go_back, page.get_by_role("link", name="Runs").click):
        run.click()
        expect(page.get_by_role("tree")).to_be_visible()
        leave()
        expect(run).to_be_in_viewport()
        expect(page).to_have_url(re.compile("workflow=add_one&page=2"))


def test_nothing_is_cut_off_at_900_pixels(page, fleet_served):
    page.set_viewport_size({"width": 900, "height": 800})
    page.goto(fleet_served.url)
    expect(page.get_by_role("button", name="Findings").last).to_be_in_viewport(ratio=1)
    assert page.locator("a.run b").evaluate_all(CLIPPED) == [fleet.LONG]
    for view, shown in [("workflow", "not run"), ("effects", "never began"), ("diff", "other")]:
        page.goto(fleet_served.address(view, run="payout-1"))
        expect(page.locator(".badge, .chip").filter(has_text=shown).first).to_be_visible()
        assert page.locator(".badge, .chip").evaluate_all(CLIPPED) == []

    page.goto(fleet_served.address("diff", run="clerk-1"))
    expect(page.locator(".half .of-span").first).to_be_visible()
    assert page.locator(".sides .name, .of-span > span").evaluate_all(CLIPPED) == []

    page.goto(fleet_served.address("ledger", run="deep-1"))
    entry = page.locator(".entry", has_text="add_one")
    expect(entry.locator(".time")).to_have_text(re.compile(r"\d\d:\d\d:\d\d\.\d{3}"))
    expect(entry.get_by_text("/add_one#0", exact=True)).to_be_in_viewport(ratio=0.99)
    (cut,) = entry.locator(".path span").evaluate_all(CLIPPED)
    assert cut.startswith(f"/{fleet.LONG}")


def test_one_run_keeps_names_and_draws_a_replayed_failure(page, fleet_served):
    page.set_viewport_size({"width": 900, "height": 800})
    page.goto(fleet_served.address("dashboards", board="one-run", run_id="clerk-1"))
    expect(page.locator(".lanes .track .replayed.of-failure")).to_have_count(1)
    names = page.locator(".lanes .kept")
    assert "/courier" in names.all_text_contents() and names.evaluate_all(CLIPPED) == []
    expect(page.locator('[data-panel="Run"] .about em')).to_have_text(["Spans", "Totals"])


def test_a_diff_marks_a_replayed_failure_and_offers_no_idle_button(page, fleet_served):
    page.goto(fleet_served.address("diff", run="clerk-1"))
    outcomes = page.locator(".half", has_text="stock").locator(".outcome")
    expect(outcomes).to_have_text(["failed", "failed · replayed"])
    expect(page.get_by_text("original cost of replayed work")).to_be_visible()
    expect(page.get_by_role("button", name="Show unchanged")).to_have_count(0)


def test_two_runs_with_one_id_open_apart(page, fleet_served):
    page.goto(fleet_served.address("runs", q="nightly-1"))
    expect(ids(page)).to_have_text(["nightly-1"] * 2)
    page.get_by_role("link", name="nightly nightly-1").click()
    tab(page, "Audit")
    expect(page.get_by_role("heading", level=1)).to_have_text("nightly")
    page.locator(".notice").get_by_role("link", name="item").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("item")
    # This one is both stored and received.
    assert fleet_served.run_ids(q="deep-1") == ["deep-1"]


@pytest.fixture(params=["server", "report"])
def clerk(request, page, fleet_served, fleet_store, tmp_path):
    if request.param == "report":
        open_report(page, tmp_path, "clerk-1", "--store", fleet_store)
    else:
        page.goto(fleet_served.address("timeline", run="clerk-1"))
    return page


def test_a_killed_agents_conversation_failure_and_text(clerk):
    lines(clerk, "replay stock").get_by_text("replay stock").click()
    expect(selected(clerk).get_by_role("img", name="failed")).to_be_visible()
    expect(details(clerk)).to_contain_text(
        re.compile(r"KeyError.*at .*fleet.py:\d+ in stock", re.S)
    )

    clerk.get_by_role("searchbox").fill("THAT FAILED, so")
    expect(details(clerk)).to_contain_text("That failed, so I will ask the courier.")
    details(clerk).get_by_role("link", name="The conversation up to here").click()
    said = [
        "Help with orders",
        "When does my lampshade",
        "Let me check",
        re.compile("stock.*failed.*KeyError", re.S),
        "That failed",
        re.compile("courier.*interrupted"),
        "Thursday, by noon",
        "Your lampshade comes",
    ]
    expect(clerk.get_by_role("article")).to_have_count(5)
    clerk.get_by_role("link", name="Show all").click()
    expect(clerk.get_by_role("article")).to_contain_text(said)
    expect(clerk.get_by_role("article")).to_have_count(len(said))
    expect(clerk.locator(".divider")).to_have_text("Attempt 2")


def test_a_sessions_turns_and_what_no_span_holds(page, fleet_served, fleet_store, tmp_path):
    second, first = fleet_served.run_ids(session="ticket-42")
    page.goto(fleet_served.address("conversation", run=second))
    expect(page.locator("[data-role=user] p")).to_have_text(["Where is my order?", "Order A-17."])
    expect(page.locator(".missing")).to_have_count(0)
    page.get_by_title("Open its span").first.click()
    expect(page.locator(".identity")).to_contain_text(first)

    open_report(page, tmp_path, second, "--store", fleet_store)
    tab(page, "Conversation")
    expect(page.locator(".missing")).to_contain_text("2 earlier messages that no span here holds")


def test_another_frameworks_traceback_logs_and_history(page, fleet_served):
    page.goto(fleet_served.address("timeline", run=FOREIGN))
    page.get_by_role("searchbox").fill("no station")
    expect(selected(page)).to_contain_text("forecast")
    expect(details(page).locator("pre").first).to_have_text(re.compile("^at /srv/app/tools.py:12"))
    lines(page, "POST /ask").click()
    expect(page.locator(".log")).to_contain_text(re.compile("WARN.*forecast.*no station answers"))
    tab(page, "Conversation")
    said = ["Rain in Zürich?", "I will look.", "Go on.", "I could not tell."]
    expect(page.locator(".message-entry p")).to_have_text(said)
    page.goto(fleet_served.address("timeline", run=FOREIGN))
    page.get_by_role("searchbox").fill("in zürich")
    expect(selected(page)).to_contain_text("chat")


def test_why_leads_to_the_failure(page, fleet_served):
    (run,) = fleet_served.listed(workflow="nightly")["runs"]
    page.goto(fleet_served.address("timeline", run="nightly-1", key=run["key"]))
    page.get_by_role("link", name="Go there").click()
    expect(selected(page)).to_contain_text("step parse")
    page.keyboard.press("w")
    expect(page.locator(".why")).to_contain_text(re.compile("invalid literal.*resume nightly-1"))


def test_a_payment_made_once_and_one_denied(page, fleet_served):
    page.goto(fleet_served.address("workflow", run="payout-1"))
    expect(page.locator(".workflow h2")).to_contain_text(["of attempts 1, 2", "of attempt 3"])
    expect(page.locator(".step", has_text="pay_40")).to_contain_text(["1 executed", "1 replayed"])
    expect(page.locator(".step", has_text="pay_900").last.locator(".badge")).to_have_text("denied")
    expect(page.locator(".step", has_text="pay_900").filter(has_text="executed")).to_have_count(0)
    tab(page, "Side effects")
    expect(page.locator(".effect")).to_contain_text(
        [
            re.compile("began once.*completed.*approved by finance.*paid 40"),
            re.compile("never began.*denied by finance"),
        ]
    )


def test_diff_finds_a_run_past_the_newest_200(page, fleet_served):
    page.goto(fleet_served.address("diff", run="fill-204"))
    page.get_by_label("Search all runs").fill("fill-000")
    expect(page.get_by_text("1 run to choose from")).to_be_visible()
    page.keyboard.press("Enter")
    expect(page.locator(".sides .name")).to_have_text(["fill-000", "fill-204"])


def test_a_report_offers_only_the_comparisons_that_it_holds(page, fleet_store, tmp_path):
    open_report(page, tmp_path, "payout-1", "--store", fleet_store, "--against", "deep-1")
    tab(page, "Diff")
    expect(page.get_by_role("option")).to_have_count(4)
    for at, left in enumerate(["attempt 1", "attempt 1", "attempt 2", "deep-1"]):
        page.get_by_label("Comparison").select_option(index=at)
        expect(page.locator(".sides .name").first).to_contain_text(left)
