"""Runs with a past: they have been through a deploy already, or have caught errors."""

import os
from contextlib import suppress
from dataclasses import dataclass
from datetime import date

import pytest

from noetic_otel import (
    Retention,
    Retry,
    RunPaused,
    Runtime,
    UsageError,
    current_run,
    rehearse,
    step,
)


def release():
    return int(os.environ["RELEASE"])


@dataclass
class Cart:
    items: list[str]
    due: date


@step
def price(number):
    return number


@step(idempotent=False)
def charge(cart):
    pass


@step(needs_approval=True)
def review(number):
    pass


@step
def other_input():
    price(release())
    review(0)


@step
def other_approval():
    review(release())


@step
def other_charge():
    charge(Cart(["tea"], date(2026, 1, release())))
    review(0)


def go_on(runtime, root, run_id, answers):
    for _ in range(answers + 1):
        with suppress(RunPaused):
            runtime.run_sync(root, run_id=run_id)
            return
        if answers:
            answers -= 1
            request = runtime.pending(run_id)[-1]
            if request.kind == "approval":
                runtime.approve(request.id)
            else:
                runtime.resolve(request.id, rerun=True)


@pytest.mark.slow
def test_what_an_earlier_deploy_left_behind_is_not_blamed_on_this_one(tmp_path, monkeypatch):
    store, roots = tmp_path / "store.db", [other_input, other_approval, other_charge]
    with Runtime(store) as runtime:
        for root in roots:
            for state in ("waits", "done"):
                run_id = f"{root.__name__} {state}"
                monkeypatch.setenv("RELEASE", "1")
                go_on(runtime, root, run_id, 0)
                monkeypatch.setenv("RELEASE", "2")
                go_on(runtime, root, run_id, (root is other_charge) + (state == "done"))
    run_ids = [f"{root.__name__} {state}" for root in roots for state in ("waits", "done")]
    assert {each.verdict for each in rehearse(*run_ids, step=roots, store=store)} == {"replays"}

    monkeypatch.setenv("RELEASE", "3")
    found = [
        (report.verdict, step.replaces.rpartition("/")[2], each.name, each.recorded, each.now)
        for report in rehearse(*run_ids[::2], step=roots, store=store)
        for step in report.steps
        for each in step.differences
    ]
    assert found == [
        ("repeats", "price#1", "number", "2", "3"),
        ("pauses", "review#1", "number", "2", "3"),
        ("pauses", "charge#1", "cart.due", '"2026-01-02"', '"2026-01-03"'),
    ]

    with pytest.raises(UsageError, match="root step 'other_inptu'"):
        rehearse(step=roots, store=store, workflow="other_inptu")


@step(retry=Retry(2, initial_delay=0))
def look_up(writes):
    assert "REHEARSED" not in os.environ
    if writes:
        current_run().state["tried"] = True
    raise KeyError("sk-secret")


@step
def falls_back(writes):
    for _ in range(2):
        try:
            return look_up(writes)
        except KeyError as error:
            missing = error.args[0]
    return price(len(missing))


def test_a_completed_run_is_given_the_errors_that_it_caught(tmp_path, monkeypatch):
    store = tmp_path / "store.db"
    with Runtime(store) as runtime:
        runtime.run_sync(falls_back, False, run_id="plain")
        runtime.run_sync(falls_back, True, run_id="writes")
    with Runtime(store, redact=lambda key, text: "") as runtime:
        runtime.run_sync(falls_back, False, run_id="redacted")
    monkeypatch.setenv("REHEARSED", "1")
    plain, *others = rehearse("plain", "writes", "redacted", step=falls_back, store=store)
    assert plain.verdict == "replays"
    assert [step.fate for step in plain.steps] == ["entered", *["replayed"] * 3]
    assert [(each.verdict, each.cause) for each in others] == [("unknown", "failed")] * 2


@step(idempotent=False, no_effect_on=KeyError)
def pay(is_declined):
    assert "REHEARSED" not in os.environ
    raise KeyError if is_declined else ConnectionError


@step
def gives_up(is_declined):
    for _ in range(1 + is_declined):
        with suppress(KeyError, ConnectionError):
            return pay(is_declined)
    return price(1) + price(2)


@step
def flaky():
    if os.environ.pop("OUTAGE", None):
        raise ConnectionError


@step
def logs_in_again():
    try:
        flaky()
    except ConnectionError:
        price(0)
        flaky()


def test_a_completed_run_is_not_said_to_pause_or_repeat_under_its_own_code(tmp_path, monkeypatch):
    store = tmp_path / "store.db"
    with Runtime(store) as runtime:
        runtime.run_sync(gives_up, True, run_id="declined")
        runtime.run_sync(gives_up, False, run_id="lost")
        monkeypatch.setenv("OUTAGE", "1")
        runtime.run_sync(logs_in_again, run_id="again")
    with Runtime(store, retention=Retention(max_entries=1)) as runtime:
        runtime.run_sync(gives_up, True, run_id="capped")
    monkeypatch.setenv("REHEARSED", "1")
    reports = rehearse(
        "declined", "lost", "capped", "again", step=[gives_up, logs_in_again], store=store
    )
    assert [(each.verdict, each.cause) for each in reports] == [
        ("replays", None),
        ("replays", None),
        ("unknown", "evicted"),
        ("unknown", "failed"),
    ]
