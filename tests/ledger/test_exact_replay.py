"""A replay gives what running the step would give, or the step runs."""

import asyncio
import contextlib
import importlib
import sys
from dataclasses import dataclass, field

import anyio
import pytest

from noetic_otel import RunFailure, UsageError, current_run, parallel, schedule, step
from noetic_otel._core import completion
from tests.support.lab import gather

PROGRAM = """
from noetic_otel import step

ran, stop = [], False

@step{options}
def rate():
    {comment}
    ran.append("rate")
    return {rate}

@step
def untouched():
    ran.append("untouched")
    return 100

@step{above}
def total():
    ran.append("total")
    return untouched() * rate()

@step
def main():
    amount = total()
    if stop:
        raise ConnectionError
    return amount
"""


@pytest.fixture
def deploy(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def deploy(**edits):
        parts = {"options": "", "above": "", "comment": "", "rate": "200"} | edits
        (tmp_path / "deployed.py").write_text(PROGRAM.format(**parts))
        sys.modules.pop("deployed", None)
        importlib.invalidate_caches()
        return importlib.import_module("deployed")

    yield deploy
    del sys.modules["deployed"]


V1, V2, EFFECT = "(version=1)", "(version=2)", "(idempotent=False)"


@pytest.mark.parametrize(
    ("before", "after", "result", "ran"),
    [
        ({}, {"rate": "2"}, 200, ["total", "rate"]),
        ({}, {"comment": "'Now explained.'  # twice", "rate": "(200)"}, 20_000, []),
        ({"options": V1}, {"rate": "2"}, 20_000, []),
        ({"options": V1}, {"rate": "2", "options": V2}, 200, ["total", "rate"]),
        ({"above": V1}, {"rate": "2"}, 20_000, []),
    ],
    ids=["edit", "layout", "version", "new version", "version above"],
)
def test_an_edit_runs_the_step_and_those_above_it(lab, deploy, before, after, result, ran):
    program = deploy(**before)
    program.stop = True
    with pytest.raises(ConnectionError):
        lab.run(program.main)

    program = deploy(**before | after)
    assert (lab.run(program.main), program.ran) == (result, ran)
    assert lab.causes("step total") == ["code_changed"] * bool(ran)
    assert bool(lab.findings()) == bool(ran)


@pytest.mark.parametrize(
    ("rate", "found"), [("200", []), ("2", [("stale_code", "source_changed")])]
)
def test_an_edited_side_effect_under_a_finished_step_is_reported(lab, deploy, rate, found):
    (program := deploy(options=EFFECT)).stop = True
    with pytest.raises(ConnectionError):
        lab.run(program.main)

    program = deploy(options=EFFECT, rate=rate)
    assert (lab.run(program.main), program.ran, lab.findings()) == (20_000, [], found)


def test_strict_refuses_to_run_edited_work_again(lab, deploy):
    (program := deploy()).stop = True
    with pytest.raises(ConnectionError):
        lab.run(program.main)
    with pytest.raises(RunFailure, match="code_changed"):
        lab.run(deploy(rate="2").main, strict=True)


class Account:
    def __init__(self, name):
        self.name, self.calls, self.token = name, 0, object().__hash__()

    @step(ignore=["self", "self.token"])
    def owner(self):
        self.calls += 1
        return self.name


def greeter(name):
    @step
    def greet():
        return name

    return greet


@pytest.mark.parametrize("call", [lambda n: Account(n).owner(), lambda n: greeter(n)()])
def test_calls_that_hold_other_values_are_other_calls(lab, call):
    @step
    def main():
        said = [call(name) for name in (["ann"] if lab.doomed else ["ben", "ann"])]
        lab.die()
        return said

    lab.kill(main)
    assert (lab.run(main), len(lab.spans("replay"))) == (["ben", "ann"], 1)
    assert "ann" not in repr(lab.spans())


def test_a_side_effect_that_differs_only_so_asks(lab):
    @step
    def main():
        name = "ann" if lab.doomed else "ben"
        step(id="charge", idempotent=False)(lambda: lab.note(name))()
        lab.die()

    lab.kill(main)
    (request,) = lab.pause(main)
    assert ("belongs in ignore=" in request.question, lab.notes) == (True, ["ann"])


def test_what_a_root_holds_never_refuses_its_resume(lab):
    pay = step(id="pay", idempotent=False)(lambda: lab.note("paid"))

    def root(token):
        return step(id="main")(lambda: (pay(), lab.die(), token)[-1])

    lab.kill(root("old"))
    assert (lab.run(root("new")), lab.notes) == ("new", ["paid"])


@dataclass
class Cart:
    cents: int
    lines: list = field(default_factory=list)


@pytest.mark.parametrize("idempotent", [True, False])
def test_a_replay_changes_the_arguments_as_the_step_did(lab, idempotent):
    @step(idempotent=idempotent)
    def discount(cart):
        lab.note("ran")
        cart.cents -= 400
        cart.lines.append("discount")
        return cart

    @step
    def main():
        lines = (cart := Cart(1000)).lines
        same = discount(cart) is cart
        lab.die()
        return cart.cents, lines, same

    lab.kill(main)
    assert (lab.run(main), lab.notes) == ((600, ["discount"], True), ["ran"])


def test_so_does_a_combinators(lab):
    @step
    async def main():
        carts = [Cart(1), Cart(2)]
        await parallel.map("each", step(id="zero")(lambda cart: setattr(cart, "cents", 0)))(carts)
        lab.die()
        return [cart.cents for cart in carts]

    lab.kill(main)
    assert (lab.run(main), len(lab.spans("replay"))) == ([0, 0], 1)


@pytest.mark.parametrize("idempotent", [True, False])
def test_concurrent_changes_to_one_argument_are_not_replayed(lab, idempotent):
    @step(idempotent=idempotent)
    async def add(found, n):
        await asyncio.sleep(0.05 - n * 0.02)
        found.append(n)

    @step
    async def main():
        found = []
        await asyncio.gather(*(add(found, n) for n in range(3)))
        lab.die()
        return sorted(found)

    lab.kill(main)
    if idempotent:
        assert lab.run(main) == [0, 1, 2]
    else:
        assert {request.cause for request in lab.pause(main)} == {"value_lost"}


def append(item):
    state = current_run().state
    state["seen"] = [*state.get("seen", []), item]


@pytest.mark.parametrize("idempotent", [True, False])
@pytest.mark.parametrize("blind", [False, True])
def test_state_written_under_gather_comes_back_as_it_was(each, idempotent, blind):
    @step(idempotent=idempotent)
    async def work(n):
        await anyio.sleep(0.1 - n * 0.03)
        current_run().state.update(seen=[n]) if blind else append(n)

    @step
    async def main():
        await gather(*(lambda n=n: work(n) for n in range(3)))
        each.note(current_run().state["seen"])
        each.die()

    each.kill(main)
    each.run(main)
    assert (each.notes[1], len(each.spans("replay"))) == (each.notes[0], 3)


@pytest.mark.parametrize("moment", range(7, 19, 2))
@pytest.mark.parametrize("twice", [False, True])
def test_no_kill_loses_or_doubles_such_a_write(lab, moment, twice):
    @step
    async def work(n):
        await asyncio.sleep(0.03 - n * 0.01)
        append(n)
        await asyncio.sleep(0.03 * n)
        if twice:
            append(n)

    @step
    async def main():
        await asyncio.gather(*map(work, range(3)))
        return sorted(current_run().state["seen"])

    lab.kill_at(moment, main)
    assert lab.run(main) == sorted([0, 1, 2] * (1 + twice))


def test_nor_does_another_order_of_calls(lab):
    add = step(id="add")(lambda n: append(n))

    @step
    def main():
        for n in [1, 2] if lab.doomed else [3, 2, 1]:
            add(n)
        lab.die()
        return current_run().state["seen"]

    lab.kill(main)
    assert lab.run(main) == [3, 2, 1]


def test_what_a_failed_try_left_in_the_state_makes_no_step_run_again(lab):
    @step
    def flaky():
        append("try")
        if len(current_run().state["seen"]) == 1:
            raise ConnectionError

    @step
    def main():
        with contextlib.suppress(ConnectionError):
            flaky()
        flaky()
        step(id="pay", idempotent=False)(lambda: append("paid"))()
        lab.die()
        return current_run().state["seen"]

    lab.kill(main)
    assert (lab.run(main), len(lab.spans("replay"))) == (["try", "try", "paid"], 2)


def test_with_no_cap_a_resume_repeats_nothing(lab):
    @step
    def work(n):
        return "x" * 200_000 if n == 0 else n

    @step
    def main():
        for n in range(1100):
            work(n)
        lab.die()

    lab.kill(main)
    lab.run(main)
    assert (len(lab.spans("replay")), lab.findings()) == (1100, [])


def test_with_no_cap_a_schedules_settled_ticks_still_go(lab):
    @step
    def tick(_):
        lab.note(None)
        lab.die(len(lab.notes) == 20)

    lab.kill(schedule("s", tick, interval=0))
    assert len(lab.ledger().entries) == 1


@pytest.mark.parametrize("size", [98, 99])
def test_an_entry_past_the_hard_limit_is_an_error(lab, monkeypatch, size):
    monkeypatch.setattr(completion, "LARGEST_ENTRY", 100)
    big = step(id="big")(lambda: "x" * size)
    if size == 98:
        assert len(lab.run(big)) == size
    else:
        with pytest.raises(UsageError, match="VALUE_TOO_LARGE"):
            lab.run(big)
