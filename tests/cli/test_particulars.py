"""What `show` and the viewer say of failures and values, and what only a store can give."""

from dataclasses import dataclass
from decimal import Decimal

import pytest

from noetic_otel import step
from noetic_otel._cli.remarks import remarks
from noetic_otel._stored_runs import load_run
from noetic_otel._stored_values import StoredValues
from noetic_otel._viewer.views import RunView
from noetic_otel.agent import Agent, tool
from noetic_otel.models import Reply, ScriptedModel
from tests.support.command import command
from tests.support.lab import die

MARKS = ("IN-RUN", "OUT-PRICE", "IN-TOOL", "IN-TICKET", "REJECTED")


@tool(idempotent=True)
def stock(sku: str):
    return {}[sku]


CALLS = [("stock", {"sku": f"IN-TOOL{number}"}) for number in range(3)]
clerk = Agent("clerk", ScriptedModel([Reply(calls=CALLS), "sorry"]), tools=[stock])


@step
def price():
    return "OUT-PRICE"


@step(idempotent=False)
def file_ticket(text):
    raise ValueError("rejected\x1b[2J".upper())


@step
async def main(order):
    price()
    await clerk("hello")
    file_ticket("in-ticket".upper())


def show(lab, *words):
    return command("show", "--store", lab.store, *words)


@pytest.fixture
def failed(lab):
    with pytest.raises(ValueError, match="REJECTED"):
        lab.run(main, "IN-RUN")
    return lab


def test_show_gives_each_failure_once_with_its_traceback_and_input(failed):
    out = show(failed).out
    ticket, tools = (out.index(f"{name} failed  /") for name in ("file_ticket", "stock"))
    assert ticket < tools and out.count("ValueError: REJECTED") == 1 and "\x1b" not in out
    frames = [line.split(" in ")[1] for line in out[ticket:tools].splitlines() if "  at " in line]
    assert frames == ["file_ticket", "main"]
    assert '{"text":"IN-TICKET"}' in out[ticket:tools]
    assert "and 2 more like it" in out[tools:] and '{"sku":"IN-TOOL0"}' in out[tools:]
    assert '["IN-RUN"]' in out and "OUT-PRICE" not in out
    assert "✓ execute_tool" not in out and "✗ execute_tool stock" in out


@dataclass
class Bill:
    total: Decimal
    note: str = ""


def test_values_are_shown_without_the_ledgers_tags(lab):
    @step(idempotent=False)
    def pay(bill):
        return Bill(bill.total, "x" * 30_000)

    @step
    def settle(bill):
        return pay(bill).total, 1

    lab.run(settle, Bill(Decimal("1.50")))
    out = show(lab, "--values").out
    assert '"$"' not in out
    for plain in ('[{"total":"1.50",', '{"bill":{"total":"1.50",', '"note":"xxx', '["1.50",1]'):
        assert plain in out


@pytest.mark.parametrize("words", [["--values"], ["--all"], ["--values", "--json"]])
def test_show_gives_all_that_the_store_holds_when_asked(failed, words):
    out = show(failed, *words).out
    assert [mark for mark in (*MARKS, "IN-TOOL2") if mark not in out] == []


def test_what_is_passed_on_has_the_places_and_none_of_the_text(failed, tmp_path):
    command("export", "--store", failed.store, "-o", trace := tmp_path / "trace.jsonl")
    outs = [
        trace.read_text(),
        show(failed, "--json").out,
        command("report", "--store", failed.store, "-o", "-").out,
        command("show", "--from", trace, "--all").out,
    ]
    for out in outs:
        assert "test_particulars.py" in out
        assert [mark for mark in MARKS if mark in out] == []


def test_the_viewer_gives_the_same_from_a_store(failed):
    with failed.opened() as store:
        run = load_run(store, store.get_run("r"), private=True)
        view = RunView(run, remarks, None, StoredValues(store, run))
        rows = {row.name: row for row in view.overview()["rows"]}
        details = view.details(rows["execute_tool stock"].key)
    assert rows["execute_tool stock"].state == "failed"
    assert details["error"]["message"] == "'IN-TOOL2'" and "in stock" in details["error"]["stack"]
    assert details["values"]["input"] == '{"sku":"IN-TOOL2"}'
    assert details["defined"].startswith(__file__)


@pytest.mark.parametrize("how", ["waits", "was interrupted"])
def test_show_gives_the_input_of_the_call_at_which_a_run_stopped(lab, how):
    refund = step(
        lambda order: lab.die(), id="refund", idempotent=False, needs_approval=how == "waits"
    )
    lab.kill_at(None, step(lambda: refund(7), id="main"))
    assert f'step refund {how}  /main#0/refund#0\n  input   {{"order":7}}' in show(lab).out


def test_a_live_run_is_running_and_not_incomplete(lab):
    @step
    def look():
        for name in ("show", "runs", "audit", "check", "ledger", "advise", "diff r r"):
            lab.note(command(*name.split(), "--store", lab.store).out.lower())
        assert command("check", "--store", lab.store).status == 3

    lab.run(look)
    for out in lab.notes:
        assert "running" in out
        assert "incomplete" not in out
        assert "gap:" not in out


def test_an_attempt_that_has_ended_is_whole_while_the_next_one_runs(lab):
    @step
    def main():
        die(lab.doomed)
        found = command("diff", "r@1", "@2", "--store", lab.store, "--json").json
        return [[found[side]["complete"], found[side]["live"]] for side in "ab"]

    lab.kill(main)
    assert lab.run(main) == [[True, False], [False, True]]
