"""The causes that the audit derives, on real runs."""

import asyncio
import contextlib
import sqlite3

import pytest
from msgspec.structs import replace

from noetic_otel import Retry, RunPaused, Runtime, current_run, parallel, schedule, step
from noetic_otel._conventions import attrs
from noetic_otel._rebuild.ledger import ledger_changes
from noetic_otel._rebuild.waste import wasted_steps
from noetic_otel.rebuild import (
    advise,
    audit_run,
    diff_runs,
    exposure,
    rebuild_ledger,
    rebuild_run,
    rebuild_runs,
    summarise,
)
from tests.support.traces import attempt, die, spend, stored_spans


@pytest.fixture
def store(tmp_path):
    return tmp_path / "runs.db"


def resumed(store, main, then=None, **options):
    attempt(store, main, kill=True, **options)
    attempt(store, then or main, **options)
    return audit_run(rebuild_run(stored_spans(store)))


def let_complete(store, main):
    with Runtime(store) as runtime:
        with pytest.raises(RunPaused) as pause:
            runtime.run_sync(main, run_id="job")
        runtime.resolve(*pause.value.request_ids, rerun=True)
        runtime.run_sync(main, run_id="job")
    return audit_run(rebuild_run(stored_spans(store)))


def found(audit):
    assert audit.complete, audit.gaps
    return [(finding.kind, finding.cause, finding.path) for finding in audit.findings]


def main_of(body):
    """Each is the same root step to the runtime, which kills its first attempt at the end."""

    def main() -> None:
        body()
        die()

    return step(main)


@step
def f(number: int) -> int:
    spend(100, 0.25)
    return number


def test_an_interrupted_step_is_no_finding(store):
    audit = resumed(store, main_of(lambda: f(1)))
    assert (audit.verdict, audit.saved.cost_usd) == ("clean", 0.25)
    assert [(restart.path, restart.cause) for restart in audit.restarts] == [
        ("/main#0", "interrupted")
    ]


def test_a_changed_input_is_priced_with_all_that_is_under_it(store):
    both = step(id="both")(lambda number: f(number) + f(0))
    audit = resumed(store, main_of(lambda: both(current_run().attempt)))
    assert found(audit) == [("rerun", "input_changed", "/main#0/both#1")]
    assert audit.spent_twice.cost_usd == 0.5


def test_only_the_changed_call_among_many_is_a_finding(store):
    audit = resumed(store, main_of(lambda: [f(1), f(2)]), main_of(lambda: [f(3), f(1), f(4)]))
    assert found(audit) == [("rerun", "input_changed", "/main#0/f#2")]


def test_a_new_version(store):
    newer = step(version=2)(f.__wrapped__)
    audit = resumed(store, main_of(lambda: f(1)), main_of(lambda: newer(1)))
    assert found(audit) == [("rerun", "definition_changed", "/main#0/f#1")]


def test_an_edited_body(store):
    @step(id="f")
    def edited(number: int) -> int:
        return number + 1

    audit = resumed(store, main_of(lambda: f(1)), main_of(lambda: edited(1)))
    assert found(audit) == [
        ("rerun", "code_changed", "/main#0/f#0"),
        ("value_changed", "output_changed", "/main#0/f#0"),
    ]


@pytest.mark.parametrize(
    ("calls", "paid_twice"),
    [
        (lambda: [f(1), f(3)], 0.25),
        (lambda: [f(1), step(id="g")(f.__wrapped__)(2)], 0.25),
        (lambda: [f(1), step(id="f", replay_key=str)(f.__wrapped__)(2)], 0.25),
        (lambda: [f(1), f(2), f(3)], 0),
    ],
    ids=["other input", "other step", "other key", "added"],
)
def test_an_edit_pays_for_the_calls_that_replace_finished_ones(store, calls, paid_twice):
    old = step(id="both")(lambda: [f(1), f(2)])
    audit = resumed(store, main_of(lambda: old()), main_of(lambda: step(id="both")(calls)()))
    run = rebuild_run(stored_spans(store))
    wasted = [node for node, it in wasted_steps(run, audit).items() if it.kind == "spent_twice"]
    assert (audit.spent_twice.cost_usd or 0) == paid_twice
    assert sum(run.own_cost(node).cost_usd or 0 for node in wasted) == paid_twice


def test_work_under_an_unfinished_parent_whose_version_is_raised_is_discarded(store):
    def parent() -> None:
        f(1)
        die()

    old, new = step(parent), step(version=2)(parent)
    audit = resumed(store, main_of(lambda: old()), main_of(lambda: new()))
    assert found(audit) == [("discarded", "unclaimed", "/main#0/parent#0/f#0")]
    assert audit.findings[0].cost.cost_usd == 0.25


def test_an_evicted_step_with_a_new_value_changes_later_inputs(store):
    roll = step(id="roll")(lambda: current_run().attempt)
    audit = resumed(store, main_of(lambda: f(roll())), max_entries=1)
    assert [cause for _, cause, _ in found(audit)] == ["evicted", "output_changed", "input_changed"]


def test_gathered_steps_killed_twice_changed_no_input(store):
    @step
    async def g(number: int) -> int:
        if number == 2:
            die()
        return number

    @step
    async def main() -> None:
        order = (1, 2) if current_run().attempt == 1 else (2, 1)
        await asyncio.gather(*map(g, order))

    attempt(store, main, kill=True)
    attempt(store, main, kill=True)
    assert found(audit_run(rebuild_run(stored_spans(store)))) == []
    attempt(store, main)
    assert found(audit_run(rebuild_run(stored_spans(store)))) == []


def test_a_step_that_is_not_durable_is_no_finding(store):
    fresh = step(id="fresh", durable=False)(lambda: f(1) + f(2))
    audit = resumed(store, main_of(lambda: fresh()))
    assert found(audit) == []
    assert "not_durable" in {restart.cause for restart in audit.restarts}


def test_lost_entries_name_their_remedy(store):
    large = step(id="large")(lambda: "x" * 500)
    opaque = step(id="opaque")(lambda client: 1)
    audit = resumed(store, main_of(lambda: [large(), opaque(object())]), max_entry_bytes=100)
    assert [cause for _, cause, _ in found(audit)] == ["oversize", "unserialisable"]
    assert "max_entry_bytes=502" in audit.findings[0].remedy
    assert "ignore=" in audit.findings[1].remedy


def test_a_side_effect_on_a_branch_not_taken_is_orphaned(store):
    pay = step(id="pay_backup", idempotent=False)(lambda: 1)
    attempt(store, main_of(lambda: pay()), kill=True)
    audit = let_complete(store, main_of(lambda: f(1)))
    assert found(audit) == [("orphaned_effect", "never_claimed", "/main#0/pay_backup#0")]


def test_keyed_steps_under_another_parent_are_no_finding(store):
    keyed = step(id="keyed", replay_key=str)(lambda number: number)

    def first() -> None:
        keyed(1), keyed(2)
        die()

    a, b = step(first), step(id="second")(lambda: keyed(2) + keyed(1))
    assert found(resumed(store, main_of(lambda: a()), main_of(lambda: b()))) == []


def test_a_races_losers_are_neither_exposed_nor_discarded(store):
    @step
    async def slow(_: None) -> int:
        f(1), f(2), f(3)
        try:
            await asyncio.sleep(60)
        finally:
            die()
        return 0

    @step
    async def fast(_: None) -> int:
        return 1

    @step
    async def main() -> int:
        return await parallel("race", [slow, fast], mode="race")(None)

    attempt(store, main, kill=True, max_entries=1)
    assert exposure(rebuild_run(stored_spans(store))).steps == ()
    attempt(store, main, max_entries=1)
    assert found(audit_run(rebuild_run(stored_spans(store)))) == []


def test_a_rerun_that_the_trace_does_not_explain_is_still_found(store):
    resumed(store, main_of(lambda: [f(1), f(2)]), max_entries=1)
    spans = stored_spans(store)
    for span in spans:
        span.attributes.pop(attrs.RERUN_CAUSE, None)
    assert found(audit_run(rebuild_run(spans))) == [("rerun", "unknown", "/main#0/f#0")]


def test_no_wrong_value_crashes_anything_or_passes_for_a_whole_ledger(store):
    resumed(store, main_of(lambda: [f(1), f(2), f(current_run().attempt + 2)]), max_entries=2)
    spans = stored_spans(store)
    whole = rebuild_run(spans)
    wrongs = ("text", -1, 2**70, 10**15, float("nan"), [1], {"a": 1}, None, True, "\ud800")
    seen = set()
    for at, span in enumerate(spans):
        places = [span.attributes, *(event.attributes for event in span.events)]
        for found_in, key in [(place, key) for place in places for key in place]:
            if (span.name, key) in seen:
                continue
            seen.add((span.name, key))
            right = found_in[key]
            for wrong in wrongs:
                found_in[key] = wrong
                for run in rebuild_runs([*spans[:at], replace(span), *spans[at + 1 :]]):
                    summarise(run), exposure(run), advise([run]), ledger_changes(run)
                    diff_runs(whole, run)
                    if key in (attrs.LEDGER_SEQ, attrs.SPAN_SEQ) and wrong in ("text", -1, None):
                        assert not rebuild_ledger(run).complete
            found_in[key] = right


def test_a_failure_that_is_retried_by_resuming_is_no_finding(store):
    @step
    def main() -> None:
        f(1)
        if current_run().attempt == 1:
            raise ValueError

    for _ in range(3):
        with contextlib.suppress(ValueError):
            attempt(store, main)
    audit = audit_run(rebuild_run(stored_spans(store)))
    assert [(it.outcome, it.executed, it.replayed) for it in audit.attempts] == [
        ("failed", 2, 0),
        ("completed", 1, 1),
        ("completed", 0, 1),
    ]
    assert found(audit) == []


def test_the_repeats_of_a_retry_are_no_finding(store):
    failures = [ValueError()]

    @step(retry=Retry(max_attempts=2, initial_delay=0))
    def flaky() -> None:
        f(1)
        die()
        if failures:
            raise failures.pop()

    assert found(resumed(store, main_of(lambda: flaky()))) == []


def test_a_schedules_settled_ticks_are_neither_exposed_nor_findings(store):
    ticks = []

    @step
    def tick(_: None) -> None:
        ticks.append(f(1))
        if len(ticks) == 4:
            die()

    @step
    async def main() -> None:
        await schedule("poll", tick, interval=0)(None)

    for _ in range(2):
        attempt(store, main, kill=True, max_entries=1)
    run = rebuild_run(stored_spans(store))
    assert (exposure(run).steps, found(audit_run(run))) == ((), [])
    assert advise([run]).max_entries == 1


def test_a_corrupt_row(store):
    main = main_of(lambda: [f(1), f(2)])
    attempt(store, main, kill=True)
    stored_spans(store)
    with contextlib.closing(sqlite3.connect(store)) as database, database:
        database.execute("UPDATE noetic_entries SET crc = crc + 1 WHERE path = ?", [b"/main#0/f#0"])
    attempt(store, main)
    audit = audit_run(rebuild_run(stored_spans(store)))
    assert found(audit) == [("rerun", "corrupt", "/main#0/f#0")]


def test_an_uncertain_effect_that_a_person_reruns_is_no_finding(store):
    pay = step(id="pay", idempotent=False)(lambda: die())
    main = main_of(lambda: pay())
    attempt(store, main, kill=True)
    with pytest.raises(RunPaused) as paused:
        attempt(store, main)
    with Runtime(store=store) as runtime:
        runtime.resolve(paused.value.request_ids[0], rerun=True)
    attempt(store, main)
    audit = audit_run(rebuild_run(stored_spans(store)))
    assert found(audit) == []
    assert ("/main#0/pay#0", "resolved") in {(it.path, it.cause) for it in audit.restarts}


def test_a_retry_can_orphan_a_side_effect_within_one_attempt(store):
    pay, failures = step(id="pay", idempotent=False)(lambda: 1), [ValueError()]

    @step(retry=Retry(max_attempts=2, initial_delay=0))
    def main() -> None:
        if failures:
            pay()
            raise failures.pop()

    audit = let_complete(store, main)
    assert found(audit) == [("orphaned_effect", "never_claimed", "/main#0/pay#0")]
