"""Totals and comparisons across runs, on both engines and through the command."""

import contextlib
import itertools
import re
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest

from noetic_otel import Retry, Runtime, step
from noetic_otel._dashboards import BOARDS, deploys
from noetic_otel._dashboards.selection import Values
from noetic_otel._index.comparison import comparison_sql
from noetic_otel._index.totals import totals
from noetic_otel.agent import Agent
from noetic_otel.models import ScriptedModel
from noetic_otel.sources import read_spans
from tests.support.command import command
from tests.support.fleet import HOUR, fleet, shuffled
from tests.support.traces import START, spend, write_trace

PLANTED = {
    "slow": ("step_5", "seconds", lambda facts, rng: {"seconds": facts["seconds"] * 2}),
    "slow_tail": (
        "step_5",
        "seconds",
        lambda facts, rng: {"seconds": 99} if rng.random() < 0.3 else {},
    ),
    "dear": ("step_3", "cost_usd", lambda facts, rng: {"usd": facts["usd"] * 1.8}),
    "failing": ("step_7", "failed", lambda facts, rng: {"fails": rng.random() < 0.25}),
    "flaky": ("step_2", "retried", lambda facts, rng: {"retried": rng.random() < 0.35}),
}
VERSIONS = ["old", *PLANTED]


def plant(version, name, facts, rng):
    if version in PLANTED and name == PLANTED[version][0]:
        facts |= PLANTED[version][2](facts, rng)


@pytest.fixture(scope="module")
def spans():
    return list(fleet(100 * len(VERSIONS), 8, 1, lambda number: VERSIONS[number // 100], plant))


def changes(engine, before, after):
    found = engine.index.query(comparison_sql(before, after)).dicts()
    return [(it["change"], it["name"], it["measure"]) for it in found]


def test_a_planted_regression_ranks_first_and_no_other_step_is_blamed(new_engine, spans):
    engine = new_engine().deliver(spans)
    for version, (name, measure, _) in PLANTED.items():
        found = changes(engine, "r.version = 'old'", f"r.version = '{version}'")
        assert found[0] == ("worse", name, measure)
        assert {it[1] for it in found} <= {name, "main", "m"}
    assert changes(engine, "r.version = 'dear'", "r.version = 'old'")[0][:2] == ("better", "step_3")
    for salt in range(3):
        assert changes(engine, *shuffled(salt, "8")) == []


def test_noise_in_many_steps_is_no_change_however_the_runs_are_split(new_engine):
    engine = new_engine().deliver(list(fleet(80, 60, 2, lambda number: "1")))
    for salt, cut in enumerate("8841"):
        assert changes(engine, *shuffled(salt, cut)) == []


def test_one_failure_among_a_few_new_runs_proves_nothing_and_many_do(new_engine):
    fails = iter([False] * 300 + [True] + [False] * 4 + [True] * 5)
    versions = ["old"] * 300 + ["unlucky"] * 5 + ["broken"] * 5
    made = fleet(310, 1, 3, versions.__getitem__, lambda *it: it[2].update(fails=next(fails)))
    engine = new_engine().deliver(list(made))
    assert changes(engine, "r.version = 'old'", "r.version = 'unlucky'") == []
    assert ("worse", "step_0", "failed") in changes(
        engine, "r.version = 'old'", "r.version = 'broken'"
    )


def test_a_model_with_no_price_is_not_cheaper(new_engine):
    made = list(fleet(100, 1, 4, lambda number: str(number // 50)))
    for span in made:
        if span.resource["service.version"] == "1":
            span.attributes.pop("noetic.cost.usd", None)
    assert changes(new_engine().deliver(made), "r.version = '0'", "r.version = '1'") == []


def test_money_adds_up_to_the_runs_under_any_keys(new_engine, workload):
    engine = new_engine().deliver(workload.spans)
    [(cost, lost, twice)] = engine.rows(
        "SELECT SUM(cost_usd), SUM(lost_cost_usd), SUM(spent_twice_cost_usd) FROM runs"
    )
    starts = sorted(
        span.start_ns for span in workload.spans if "noetic.cost.usd" in span.attributes
    )
    mid = starts[len(starts) // 2] / 1e9
    for keys in ([], ["workflow"], ["step"], ["model", "version"], ["run", "step"], ["label:x"]):
        rows = totals(engine.index, keys, "TRUE", [])
        sums = [sum(row[name] or 0 for row in rows) for name in ("cost_usd", "wasted_cost_usd")]
        assert sums == pytest.approx([cost, lost + twice]), keys
        parts = [totals(engine.index, keys, "TRUE", [], it) for it in ((None, mid), (mid, None))]
        assert all(parts), keys
        for name in ("cost_usd", "wasted_seconds", "seconds", "retries", "failed"):
            shared = sum(row[name] or 0 for part in parts for row in part)
            assert shared == pytest.approx(sum(row[name] or 0 for row in rows), abs=1e-6), name
    [whole] = totals(engine.index, [], "TRUE", [])
    [of_runs] = engine.rows(
        "SELECT SUM(retries), SUM(lost_seconds) + SUM(spent_twice_seconds) FROM runs"
    )
    assert [whole["retries"], whole["wasted_seconds"]] == pytest.approx(list(of_runs))
    first = totals(engine.index, ["run", "step"], "TRUE", [], limit=1)
    assert [(it["run"], it["step"], it["lost_cost_usd"]) for it in first] == [
        ("wasteful", "report", 2)
    ]


@pytest.mark.slow
def test_the_command_finds_its_sides(spans, tmp_path):
    trace = write_trace(
        tmp_path / "t.jsonl", [it for it in spans if it.start_ns < START + 200 * HOUR]
    )
    deploy = datetime.fromtimestamp((START + 100 * HOUR) / 1e9, UTC).isoformat()

    def compare(*sides):
        return command("stats", "--from", trace, "--compare", *sides)

    for sides in ([], ["slow"], ["old", "slow"], [deploy], [f"..{deploy}", f"{deploy}.."]):
        first = compare(*sides, "--json").json["changes"][0]
        assert (first["change"], first["name"]) == ("worse", "step_5"), sides
    assert "worse step step_5 time, median per run 1.1 s (85 runs) 2.0 s" in " ".join(
        compare().out.split()
    )
    assert (compare().status, compare("--exit-code").status) == (0, 1)
    assert compare("slow", "old", "--exit-code").status == 0
    for sides in (
        ["old", "old"],
        ["old", "x'y"],
        ["1d..2d", "1d.."],
        ["2d..", "1d.."],
        ["old", "1d.."],
    ):
        assert "BAD_SIDES" in compare(*sides).err, sides
    assert "NOTHING_TO_COMPARE" in compare("old").err


def test_waste_and_cost_go_to_the_step_and_the_label_that_caused_them(lab):
    tries = itertools.count()

    @step
    def research():
        spend(100, 0.25)

    @step(retry=Retry(2, initial_delay=0))
    async def answer():
        research()
        await Agent("clerk", ScriptedModel(["Hello."]))("Hi.")
        if next(tries) == 0:
            raise ConnectionError

    with Runtime(lab.store) as runtime:
        for customer in ("o'hara", "acme"):
            runtime.run_sync(answer, labels={"customer": customer})

    def stats(*arguments):
        return command("stats", "--store", lab.store, *arguments)

    rows = stats("--by", "customer", "--json").json
    assert [(it["label:customer"], it["cost_usd"], it["wasted_cost_usd"]) for it in rows] == [
        ("o'hara", 0.5, 0.25),
        ("acme", 0.25, None),
    ]
    rows = stats("--by", "step", "--label", "customer=acme", "--json").json
    assert [it["step"] for it in rows if it["input_tokens"]] == ["research", "clerk"]
    assert "2 runs, 0 failed, ≥$0.75, $0.25 wasted" in stats("--by", "label").out
    assert "The labels are: customer." in stats("--by", "costumer").err

    with Runtime(lab.store) as runtime:
        runtime.run_sync(research, labels={"beta": "yes"})
    values = Values(0, time.time_ns() // 10**6 + 1000, 1000, {})
    sections = BOARDS["replay"](values).sections.values()
    [wasted] = [it for panels in sections for it in panels if it.title == "Money wasted by step"]
    [cost_by] = [it for it in BOARDS["models"](values).variables if it.name == "cost_by"]
    panel, offered = (
        command("sql", it.sql, "--store", lab.store, "--json").json for it in (wasted, cost_by)
    )
    assert panel == [{"name": "answer · research · ran again", "value": 0.25}]
    assert [it["value"] for it in offered] == ["customer", "beta"]


def test_a_failure_stays_with_the_version_under_which_the_run_began(lab, monkeypatch):
    broken = [True]

    @step
    def main():
        assert not broken

    def run_all(version, run_ids):
        monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", f"service.version={version}")
        with Runtime(lab.store) as runtime:
            for run_id in run_ids:
                with contextlib.suppress(AssertionError):
                    runtime.run_sync(main, run_id=str(run_id))

    run_all("1", range(12))
    broken.clear()
    run_all("2", range(24))
    first = command("stats", "--store", lab.store, "--compare", "--json").json["changes"][0]
    counts = [first[key] for key in ("before_count", "before_runs", "after_count", "after_runs")]
    assert (first["change"], first["measure"], counts) == ("better", "failed", [12, 12, 0, 12])


def test_old_runs_that_a_deploy_resumes_or_asks_again_leave_the_versions_in_order(
    lab, monkeypatch, new_engine, tmp_path
):
    @step(version=1)
    def main(run_id):
        spend(100, price)
        assert run_id != "stuck" or version == "3"

    batches = {"1": ["stuck"], "2": range(30), "3": ["stuck", *range(60)]}
    for version, run_ids in batches.items():
        price = 0.5 if version == "3" else 0.25
        monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", f"service.version={version}")
        with Runtime(lab.store) as runtime:
            for run_id in map(str, run_ids):
                with contextlib.suppress(AssertionError):
                    runtime.run_sync(main, run_id, run_id=run_id)

    found = command("stats", "--store", lab.store, "--compare", "--json").json
    assert (found["before"], found["after"]) == ("version 2", "version 3")
    first = found["changes"][0]
    figures = [first[key] for key in ("change", "before", "before_runs", "after", "after_runs")]
    assert figures == ["worse", 0.25, 30, 0.5, 30]

    command("export", "--all", "--store", lab.store, "-o", trace := tmp_path / "t.jsonl")
    engine = new_engine().deliver(list(read_spans([str(trace)])))
    values = Values(0, 0, 1, {"before": "2", "after": "3"})
    assert [engine.rows(it.sql)[0][0] for it in deploys.versions(values)] == ["3", "2"]
    changed, versions = (engine.index.query(it.sql).dicts() for it in deploys.comparison(values))
    assert (changed[0]["Measure"], changed[0]["After"]) == ("cost in USD, mean per run", 0.5)
    assert [(it["Version"], it["Runs"]) for it in versions] == [("3", 30), ("2", 30), ("1", 1)]


def test_periods_share_out_a_run_that_spans_them(lab):
    prices = iter([1, 2, 4])

    @step(retry=Retry(2, initial_delay=0))
    def main():
        spend(100, price := next(prices))
        assert price == 4

    labels = {"customer": "acme", "Customer": "ACME"}
    with Runtime(lab.store) as runtime:
        with pytest.raises(AssertionError):
            runtime.run_sync(main, run_id="long", labels=labels, resource_id="ada")
        turn = datetime.now(UTC).isoformat()
        runtime.run_sync(main, run_id="long")

    def stats(*arguments):
        return command("stats", "--store", lab.store, *arguments)

    def figures(*arguments):
        [row] = stats(*arguments, "--json").json
        return row["runs"], row["cost_usd"], row["wasted_cost_usd"]

    for key in ("customer", "step", "model", "resource"):
        assert figures("--by", key, "--until", turn) == (1, 3, 3), key
        assert figures("--by", key, "--since", turn) == (1, 4, None), key
    assert [stats(it, turn, "--json").json[0]["retries"] for it in ("--until", "--since")] == [1, 0]
    assert "In all: 1 run, 0 failed, $4.00." in stats("--since", turn).out
    assert figures("--since", "yesterday") == (1, 7, 3)
    assert "No run matches." in stats("--until", "Yesterday").out
    assert "yesterday has" in stats("--compare", "yesterday", "today").err
    assert re.search("acme +ACME +ada", stats("--by", "customer,Customer,resource").out)


def documented_runs():
    def deploy(version, name, facts, rng):
        if version == "1.5" and name == "draft":
            facts["usd"] *= 1.6
        if version == "1.5" and name == "look_up":
            facts["fails"] = rng.random() < 0.2

    steps, gap = ["triage", "look_up", "rank", "draft", "send"], HOUR // 10
    start = time.time_ns() - 400 * gap + gap // 2
    return fleet(
        400, steps, 5, lambda at: "1.4" if at < 250 else "1.5", deploy, start=start, gap=gap
    )


def test_the_page_shows_what_the_commands_print(tmp_path):
    trace = write_trace(tmp_path / "t.jsonl", list(documented_runs()))
    page = (Path(__file__).parents[2] / "docs/guides/monitor/stats.md").read_text()
    examples = re.findall(r"```console\n\$ noetic-otel (.*?)\n(.*?)```", page, re.DOTALL)
    assert len(examples) == 3
    for typed, shown in examples:
        assert command(*typed.split(), "--from", trace).out == shown


def test_a_deploys_shutdowns_are_no_regression_and_kills_are(new_engine):
    def cut_short(version, name, facts, rng):
        facts["fails"] = version != "old" and name == "step_1"

    versions = "old", "shutdown", "kill"
    spans = list(fleet(90, 2, 1, lambda number: versions[number // 30], cut_short))
    for span in spans:
        if span.attributes["noetic.outcome"] == "failed":
            span.attributes["noetic.outcome"] = "interrupted"
            del span.attributes["error.type"]
            if span.parent_id is None and span.resource["service.version"] == "shutdown":
                span.attributes["noetic.interrupted.by"] = "shutdown"
    engine = new_engine().deliver(spans)
    assert changes(engine, "r.version = 'old'", "r.version = 'shutdown'") == []
    assert set(changes(engine, "r.version = 'old'", "r.version = 'kill'")) == {
        ("worse", "main", "killed"),
        ("worse", "step_1", "killed"),
    }
