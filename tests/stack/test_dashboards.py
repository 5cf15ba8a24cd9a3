"""The known workload reaches PostgreSQL the hard way, and every panel still gives exact answers."""

import json
import random
import signal
import urllib.request
from collections import Counter
from contextlib import closing
from urllib.parse import parse_qs, urlsplit

import psycopg
import pytest

from noetic_otel._conventions import attrs
from noetic_otel._dashboards import BOARDS
from noetic_otel._dashboards.selection import Values
from noetic_otel._index import of_files
from noetic_otel._sources.addresses import _grafana_pane
from noetic_otel._telemetry.protobuf import encode_request
from noetic_otel.rebuild import At, exposure, rebuild_ledger, rebuild_run
from noetic_otel.sources import read_spans, write_spans
from scripts.stack import Stack, free_ports
from tests.stack import workload
from tests.stack.grafana import INTERVAL, grafana
from tests.stack.queries import eventually
from tests.stack.shop import CUSTOMERS, ODD_ID
from tests.support.command import command

pytestmark = pytest.mark.stack

RUNS = dict.fromkeys(workload.RUNS, "jobs.db") | {ODD_ID: "shop.db", "t-1.1-14": "shop.db"}


def post(stack, spans):
    headers = {"content-type": "application/x-protobuf"}
    url = f"{stack.url('OTLP_HTTP')}/v1/traces"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    opener.open(urllib.request.Request(url, encode_request(spans), headers), timeout=60).close()


def ask(stack, sql, role="reader"):
    with psycopg.connect(stack.index_url(role), autocommit=True) as connection:
        return connection.execute(sql).fetchall()


def indexed(stack):
    return ask(stack, "SELECT sum(spans) FROM runs WHERE NOT EXISTS (SELECT FROM backlog)")[0][0]


@pytest.fixture(scope="module")
def spans(worked):
    return list({it.span_id: it for it in read_spans([str(worked.stack.archive)])}.values())


@pytest.fixture(scope="module")
def stack(spans, tmp_path_factory):
    """A second Collector and index. One span comes only when all the others are in."""
    rng = random.Random(0)
    late = next(
        span
        for span in spans
        if span.attributes.get(attrs.RUN_ID) == "evicting"
        and attrs.LEDGER_EVICTED in span.attributes
    )
    rest = [span for span in spans if span is not late]
    rest += rng.sample(rest, len(rest) // 3)
    rng.shuffle(rest)
    batches = [rest[at : at + 20] for at in range(0, len(rest), 20)]
    batches += rng.sample(batches, len(batches) // 3)
    rng.shuffle(batches)
    whole = "SELECT complete FROM runs WHERE run_id = 'evicting'"

    with Stack(tmp_path_factory.mktemp("index"), free_ports()) as stack:
        stack.start_index()
        stack.start_collector()
        for number, batch in enumerate(batches):
            post(stack, batch)
            if number == len(batches) // 3:
                eventually(lambda: bool(ask(stack, "SELECT FROM runs")), True)
            if number == len(batches) // 2:
                stack.stop("index", signal.SIGKILL)
        stack.start_index()
        eventually(lambda: indexed(stack), len(spans) - 1)
        assert ask(stack, whole) == [(False,)]
        post(stack, [late])
        eventually(lambda: indexed(stack), len(spans))
        assert ask(stack, whole) == [(True,)]
        yield stack


@pytest.fixture(scope="module")
def team(stack, spans):
    start = min(span.start_ns for span in spans) // 10**6
    with grafana(stack.index_url(), start, max(it.end_ns for it in spans) // 10**6 + 1) as opened:
        yield opened


@pytest.fixture(scope="module")
def embedded(spans, tmp_path_factory):
    with (path := tmp_path_factory.mktemp("embedded") / "spans.jsonl").open("wb") as file:
        write_spans(spans, file)
    with closing(of_files([str(path)])) as index:
        index.update()
        yield index


def panels_of(board, team, **chosen):
    values = Values(team.start, team.end, INTERVAL, team.choose(board, **chosen))
    return [panel for panels in BOARDS[board](values).sections.values() for panel in panels]


def near(value, slack):
    return pytest.approx(value, abs=slack, rel=1e-15) if type(value) is float else value


def compare(board, team, embedded, **chosen):
    """Gives the titles of the panels that have something to show."""
    results = team.results(board, **chosen)
    panels = panels_of(board, team, **chosen)
    answers = embedded.query_each([panel.sql for panel in panels])
    for panel, (columns, rows) in zip(panels, answers, strict=True):
        # Grafana's bars last at least a millisecond.
        slack = 1 if "timeend" in columns else 1e-8
        close = [tuple(near(value, slack) for value in row) for row in rows]
        assert results[panel.title] == (columns, close), panel.title
    return {title for title, (_, rows) in results.items() if rows and rows != [(None,)]}


@pytest.mark.parametrize("board", [name for name in BOARDS if name != "one-run"])
def test_every_panel_has_the_same_rows_on_both_engines(team, embedded, board):
    every = {panel.title for panel in panels_of(board, team)}
    assert compare(board, team, embedded) == every
    odd = {"service": "shop", "workflow": "answer", "label": f"customer={CUSTOMERS[-1]}"}
    assert compare(board, team, embedded, model="large", **odd)


def test_so_has_every_panel_of_one_run(team, embedded, spans):
    foreign = next(
        it.trace_id for it in spans if it.resource["service.name"] == "another-framework"
    )
    filled = compare("one-run", team, embedded, run_id=ODD_ID, moment="5")
    for run in ("evicting", "clean", "flooded", "support", "t-1.1-14", foreign):
        filled |= compare("one-run", team, embedded, run_id=run)
    assert filled == {panel.title for panel in panels_of("one-run", team)}


def report(worked, name, run, *more):
    return command(name, run, "--store", worked.stack.folder / RUNS[run], *more, "--json").json


def figures(results):
    return {title: rows[0][0] for title, (columns, rows) in results.items() if columns == ["value"]}


def table(results, title, *wanted):
    columns, rows = results[title]
    return [tuple(row[columns.index(name)] for name in wanted) for row in rows]


def tokens(cost):
    return (cost["input_tokens"] or 0) + (cost["output_tokens"] or 0)


@pytest.mark.parametrize("run", RUNS)
def test_one_run_equals_its_audit_and_its_stored_ledger(worked, team, run):
    audit, ledger = report(worked, "audit", run), report(worked, "ledger", run, "--stored")
    results = team.results("one-run", run_id=run)
    shown = figures(results)

    assert table(results, "Run", "Run", "Status", "Spans") == [(run, audit["status"], "complete")]
    assert table(results, "Attempts", "Attempt", "Outcome", "Ran", "Replayed") == [
        (it["number"], it["outcome"], it["executed"], it["replayed"]) for it in audit["attempts"]
    ]
    assert (shown["Time"], shown["Tokens"] or 0) == (
        audit["spent"]["seconds"],
        tokens(audit["spent"]),
    )
    assert [shown["Cost"], shown["Saved by replay"], shown["Spent twice"]] == [
        audit[name]["cost_usd"] for name in ("spent", "saved", "spent_twice")
    ]
    assert Counter(table(results, "Findings", "Step", "Kind", "Cause")) == Counter(
        (it["path"], it["kind"], it["cause"]) for it in audit["findings"]
    )
    assert table(results, "Entries", "Entry", "Step", "Size") == [
        (it["seq"], it["path"], it["bytes"]) for it in ledger["entries"]
    ]
    assert shown["Entries held"] == len(ledger["entries"])


def test_the_totals_equal_the_audits(worked, team):
    audits = [report(worked, "audit", run) for run in workload.RUNS]
    stats = [report(worked, "ledger", run, "--stored")["stats"] for run in workload.RUNS]
    shown = {}
    for board in ("runs", "replay", "retention", "models"):
        shown |= figures(team.results(board, service=workload.SERVICE))
    kinds = Counter(finding["kind"] for audit in audits for finding in audit["findings"])

    def total(name, figure):
        return pytest.approx(sum(audit[name][figure] or 0 for audit in audits))

    expected = {
        "Runs": len(audits),
        "Completed": sum(audit["status"] == "completed" for audit in audits),
        "Failed": sum(audit["status"] == "failed" for audit in audits),
        "Incomplete traces": 0,
        "Steps replayed": sum(it["replayed"] for audit in audits for it in audit["attempts"]),
        "Time saved": total("saved", "seconds"),
        "Tokens saved": sum(tokens(audit["saved"]) for audit in audits),
        "Cost saved": total("saved", "cost_usd"),
        "Finished work that ran again": kinds["rerun"],
        "Replays from other code": kinds["stale_code"],
        "Spent twice": total("spent_twice", "cost_usd"),
        "Evicted": sum(each["evicted"] for each in stats),
        "Oversize": sum(each["dropped_oversize"] for each in stats),
        "Unserialisable": sum(each["dropped_unserialisable"] for each in stats),
        "Tokens": sum(tokens(audit["spent"]) for audit in audits),
        "Cost": total("spent", "cost_usd"),
    }
    assert {title: shown[title] for title in expected} == expected


@pytest.mark.parametrize("run", ["evicting", "refused", "damaged", "redeployed"])
def test_the_ledger_at_every_moment_is_the_rebuilt_one(team, spans, run):
    rebuilt = rebuild_run(spans, run)
    states = []
    for commits in range(len(rebuilt.commits) + 1):
        entries = [entry.seq for entry in rebuild_ledger(rebuilt, At(commits=commits)).entries]
        states.append(
            (entries, sorted(it.path for it in exposure(rebuilt, At(commits=commits)).steps))
        )

    graph = team.results("one-run", run_id=run)["Entries held and steps exposed"][1]
    shown = []
    for moment, held, exposed in [(0, 0, 0), *graph]:
        results = team.results("one-run", run_id=run, moment=str(moment))
        entries = [seq for (seq,) in table(results, "Entries", "Entry")]
        paths = sorted(path for (path,) in table(results, "Exposed steps", "Step"))
        assert (len(entries), len(paths)) == (held, exposed)
        shown.append((entries, paths))

    def changes(found):
        return [
            state for state, before in zip(found, [None, *found], strict=False) if state != before
        ]

    assert changes(shown) == changes(states)


def test_the_spans_as_they_were_first_sent_give_the_same(worked, team, spans):
    eventually(lambda: indexed(worked.stack), len(spans))
    for name in ("runs", "steps", "ledger_entries", "exposures", "findings"):
        sql = f"SELECT * FROM {name} t ORDER BY t"
        assert ask(worked.stack, sql) == team._run(sql)[1]


def test_cost_is_split_by_label_and_version(team):
    results = team.results("models", workflow="answer", cost_by="customer")
    by_label, by_version = (dict(results[f"Cost by {it}"][1]) for it in ("label", "version"))
    assert set(by_label) == set(CUSTOMERS)
    assert list(by_version) == ["1.1", "1.0"]
    cost = figures(results)["Cost"]
    assert [sum(by_label.values()), sum(by_version.values())] == pytest.approx([cost, cost])

    two = [team.menu("models", "label")[f"customer={name}"] for name in CUSTOMERS[-2:]]
    assert two[0] == "customer=initech"
    link = team.link("models", "Cost", label=two)
    assert parse_qs(urlsplit(link).query)["var-label"] == two
    narrowed = figures(team.results("models", label=two))["Cost"]
    assert narrowed == pytest.approx(sum(by_label[name] for name in CUSTOMERS[-2:]))
    assert figures(team.results("models", label=[]))["Calls"] == 0


def test_the_dearer_step_leads_the_comparison(team):
    assert team.choose("runs").items() >= {"before": "1.0", "after": "1.1"}.items()
    changes = table(team.results("runs"), "What changed", "Change", "In", "Measure")
    assert changes[0] == ("worse", "step draft", "cost in USD, mean per run")


def test_a_waiting_run_says_what_for_and_until_when(team):
    waits = table(team.results("runs"), "What runs wait for", "Run", "Waits for", "Since", "Until")
    assert [wait[:2] for wait in waits] == [("refund", "approval"), ("reminder", "timer")]
    assert waits[1][3] - waits[1][2] == pytest.approx(2 * 86_400_000, abs=1000)


def test_a_runs_link_opens_it_whatever_its_id(team):
    [row] = team.shown("runs", "Latest runs", workflow="digest")
    assert not {"run_key", "run_from", "span_id"} & set(row)
    assert (row["Run"]["text"], row["Status"]["text"]) == (ODD_ID, "interrupted")
    link = urlsplit(*row["Run"]["links"])
    query = {key: value for key, [value] in parse_qs(link.query).items()}
    assert link.path == "/d/noetic-one-run"
    assert team.offered("one-run", "run", run_id=query["var-run_id"]) == [query["var-run"]]

    chosen = {"run_id": query["var-run_id"], "run": query["var-run"]}
    bars = team.results("one-run", **chosen)["Attempts and steps"][1]
    assert all(int(query["from"]) <= start < end <= int(query["to"]) for _, start, end, _ in bars)
    for title in ("Attempts", "Entries held and steps exposed"):
        last = team.shown("one-run", title, **chosen)[-1]["Moment"]
        query = parse_qs(urlsplit(*last["links"]).query)
        assert (query["var-run"], query["var-moment"]) == ([chosen["run"]], ["6"])


def test_a_trace_id_leads_to_jaeger_and_tempo(worked, team):
    jaeger = worked.stack.url("JAEGER_HTTP")
    [row] = team.shown("runs", "Latest runs", workflow="clean", jaeger=jaeger)
    in_jaeger, in_tempo = row["Trace"]["links"]
    assert in_jaeger == f"{jaeger}/trace/{row['Trace']['text']}?uiFind="
    assert json.loads(command("audit", "--from", in_jaeger, "--json").out)["run_id"] == "clean"
    assert _grafana_pane(urlsplit(in_tempo)) == ("tempo", row["Trace"]["text"])


def test_numbers_and_bars_are_named_and_have_units(team):
    assert team.shown("replay", "Spent twice", workflow="evicting")[0][1].startswith("$")
    assert team.shown("models", "Cost", workflow="flooded")[0][1] == "0"
    assert team.shown("runs", "Loops that failed") == [["endless · spin", "1"]]
    assert [name for name, _ in team.shown("models", "Cost by version", workflow="answer")] == [
        "1.1",
        "1.0",
    ]


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM runs",
        "CREATE TABLE mine (n int)",
        "CREATE TEMPORARY TABLE mine (n int)",
        "SELECT lo_create(0)",
        "SET ROLE receiver",
    ],
)
def test_grafanas_role_can_only_read(stack, sql):
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        ask(stack, sql)
