import functools
from dataclasses import dataclass
from datetime import UTC, datetime

import anyio
import pytest

from noetic_otel import UsageError, current_run, loop, step, until
from noetic_otel._conventions import attrs
from tests.support.lab import failing_commits, gather


def attempt():
    return current_run().attempt


@pytest.fixture
def double(lab):
    @step
    async def double(n: int) -> int:
        lab.note(n)
        return n * 2

    return double


def test_a_resume_replays_what_finished_and_runs_the_rest(each):
    @step
    async def work(n):
        each.note(n)
        each.die(n == 4)
        return n

    @step
    async def main():
        return [await work(n) for n in range(1, 6)]

    each.kill(main)

    assert each.run(main) == [1, 2, 3, 4, 5]
    assert each.notes == [1, 2, 3, 4, 4, 5]
    assert len(each.spans("replay")) == 3
    assert each.causes("step work") == ["interrupted"]
    assert each.audit().verdict == "clean"


def test_a_def_root_needs_no_event_loop(lab):
    @step
    def part(n):
        lab.note(n)
        return n

    @step
    def main():
        total = part(1) + part(2)
        lab.die()
        return total

    lab.kill(main)
    with lab.runtime() as runtime:
        assert runtime.run_sync(main, run_id="r") == 3
    assert lab.notes == [1, 2]


def test_gathered_steps_replay_in_whatever_order_they_come(each):
    @step
    async def fetch(n):
        each.die(n == 7)
        return f"page {n} of attempt {attempt()}"

    @step
    async def main():
        order = range(1, 11) if attempt() == 1 else range(10, 0, -1)
        return await gather(*(functools.partial(fetch, n) for n in order))

    each.kill(main)

    assert each.run(main) == [f"page {n} of attempt {1 if n < 7 else 2}" for n in range(10, 0, -1)]
    paths = each.values(attrs.STEP_PATH, "replay")
    assert sorted(paths) == [f"/main#0/fetch#{n}" for n in range(6)]


def test_a_changed_argument_is_never_served_the_old_value(lab, double):
    @step
    async def main():
        value = await double(attempt())
        lab.die()
        return value

    lab.kill(main)

    assert lab.run(main) == 4
    assert [drop["reason"] for drop in lab.events("ledger.drop")] == ["diverged"]
    assert lab.findings() == [("rerun", "input_changed")]


def caller(lab, child):
    @step
    async def main():
        value = await child()
        lab.die()
        return value

    return main


def test_a_raised_version_runs_again(lab):
    def versioned(version):
        @step(version=version)
        async def parse():
            return version

        return caller(lab, parse)

    lab.kill(versioned(1))

    assert lab.run(versioned(2)) == 2
    assert lab.findings() == [("rerun", "definition_changed")]


def test_an_edited_body_replays_under_its_version_and_the_audit_says_so(lab):
    @step(id="parse", version=1)
    async def before():
        return "old"

    @step(id="parse", version=1)
    async def after():
        return "new"

    lab.kill(caller(lab, before))

    assert lab.run(caller(lab, after)) == "old"
    assert [kind for kind, _ in lab.findings()] == ["stale_code"]


def test_a_new_step_before_recorded_ones_is_all_that_runs(lab, double):
    @step
    async def main():
        for n in [0, 1, 2, 3] if attempt() == 2 else [1, 2, 3]:
            await double(n)
        lab.die()

    lab.kill(main)
    lab.run(main)

    assert lab.notes == [1, 2, 3, 0]
    assert lab.findings() == []


@dataclass
class Charge:
    amount: int


@dataclass
class Refund:
    amount: int


@pytest.mark.parametrize("value", [Charge(1), (1, "a"), datetime(2026, 1, 1, tzinfo=UTC), b"\xff"])
def test_a_value_replays_with_its_type(lab, value):
    @step
    async def make() -> type(value):
        lab.note("ran")
        return value

    lab.kill(main := caller(lab, make))
    replayed = lab.run(main)

    assert (replayed, type(replayed), lab.notes) == (value, type(value), ["ran"])


def test_a_value_that_belies_its_annotation_is_not_recorded(lab, caplog):
    @step
    async def make() -> list:
        return (1, 2)

    assert lab.run(caller(lab, make)) == (1, 2)
    assert lab.values(attrs.LEDGER_OUTCOME, "step make") == ["unserialisable"]
    assert "annotation" in caplog.text


def test_an_entry_of_another_type_than_is_now_annotated_runs_again(lab):
    def returning(value):
        @step
        async def make() -> type(value):
            return value

        return caller(lab, make)

    lab.kill(returning(Charge(1)))

    assert lab.run(returning(Refund(1))) == Refund(1)
    assert lab.findings() == [("rerun", "corrupt"), ("value_changed", "output_changed")]


def test_digests_cover_types(lab):
    @step
    async def book(order):
        return type(order).__name__

    main = caller(lab, lambda: book(Refund(1) if attempt() == 1 else Charge(1)))
    lab.kill(main)

    assert lab.run(main) == "Charge"


def test_every_spelling_of_a_call_is_the_same_call(lab):
    @step
    async def add(a, b=2):
        lab.note("ran")
        return a + b

    main = caller(lab, lambda: add(1) if attempt() == 1 else add(b=2, a=1))
    lab.kill(main)

    assert (lab.run(main), lab.notes) == (3, ["ran"])


def test_a_replay_key_stands_in_for_position_and_arguments(lab):
    @step(replay_key=lambda item, when: item)
    async def process(item, when):
        lab.note(item)
        return f"{item} at {when}"

    @step
    async def batch(items):
        done = [await process(item, attempt()) for item in items]
        lab.die()
        return done

    main = caller(lab, lambda: batch(["a", "b/#[", "c"][:: 1 if attempt() == 1 else -1]))
    lab.kill(main)

    assert lab.run(main) == ["c at 1", "b/#[ at 1", "a at 1"]
    assert len(lab.notes) == len(lab.spans("replay")) == 3
    assert (
        lab.values(attrs.STEP_PATH, "replay") == lab.values(attrs.STEP_PATH, "step process")[::-1]
    )
    assert lab.findings() == []


def test_concurrent_calls_with_one_key_run_once(each):
    @step(replay_key=lambda: "only")
    async def once():
        each.note("ran")
        await anyio.sleep(0.02)
        return 7

    assert each.run(caller(each, lambda: gather(once, once, once))) == [7, 7, 7]
    assert each.notes == ["ran"]


def test_a_replay_key_that_raises_leaves_the_call_unrecorded(lab, caplog):
    @step(replay_key=lambda: 1 / 0)
    async def keyed():
        return 1

    assert lab.run(caller(lab, keyed)) == 1
    assert lab.values(attrs.LEDGER_SKIPPED) == ["not_durable"]
    assert "ZeroDivisionError" in caplog.text


def test_a_step_that_is_not_durable_runs_again_while_its_children_replay(lab, double):
    @step(durable=False)
    async def fresh():
        return await double(1) + await double(2)

    lab.kill(main := caller(lab, fresh))

    assert lab.run(main) == 6
    assert lab.causes("step fresh") == ["not_durable"]
    assert (lab.notes, lab.findings()) == ([1, 2], [])


def five(lab, double):
    @step
    async def main():
        values = [await double(n) for n in range(5)]
        lab.die()
        return values

    return main


@pytest.mark.parametrize("table", ["noetic_entries", "noetic_starts"])
def test_a_corrupt_row_costs_at_most_its_own_step(lab, double, table):
    lab.kill(main := five(lab, double))
    lab.sql(f"UPDATE {table} SET data = x'00' WHERE path = ?", b"/main#0/double#2")

    assert lab.run(main) == [0, 2, 4, 6, 8]
    if table == "noetic_entries":
        assert lab.notes[5:] == [2]
        assert lab.findings() == [("rerun", "corrupt")]
    else:
        assert lab.notes[5:] == []


def test_a_failed_write_costs_resumability_but_not_the_run(lab, double):
    main = five(lab, double)
    with failing_commits(lambda commit: any(e.path.endswith("#2") for e in commit.entries)):
        lab.kill(main)

    assert [entry.seq for entry in lab.ledger().entries] == [0, 1, 2, 3]
    assert lab.run(main) == [0, 2, 4, 6, 8]
    assert lab.notes[5:] == [2]
    assert lab.findings() == [("rerun", "write_failed")]


def test_a_store_that_fails_for_a_while_loses_no_span(lab, double, caplog):
    from noetic_otel import Retention

    with failing_commits(lambda _: 2 <= len(lab.notes) <= 3):
        assert lab.run(five(lab, double), retention=Retention(2)) == [0, 2, 4, 6, 8]

    outcomes = lab.values(attrs.LEDGER_OUTCOME, "step double")
    assert outcomes == ["recorded", "write_failed", "write_failed", "recorded", "recorded"]
    assert lab.ledger().complete
    assert caplog.text.count("could not be written") == 2


@pytest.mark.parametrize("ignore", [(), ["client"]])
def test_an_argument_with_no_encoding(lab, double, caplog, ignore):
    @step(ignore=ignore)
    async def fetch(client):
        return await double(1) + await double(2)

    lab.kill(main := caller(lab, lambda: fetch(object())))

    assert (lab.run(main), lab.notes) == (6, [1, 2])
    if ignore:
        assert [span.name for span in lab.spans("replay")] == ["replay fetch"]
    else:
        assert lab.causes("step fetch") == ["unserialisable"]
        assert len(lab.spans("replay double")) == 2
        lab.run(main, run_id="other")
        assert caplog.text.count("ignore=['client']") == 1


def test_loops_that_differ_only_in_settings_each_replay_their_own(lab, double):
    short, long = (loop("grow", double, until=until.max_steps(n)) for n in (2, 5))

    async def both():
        order = [short, long] if attempt() == 1 else [long, short]
        return await gather(*(functools.partial(grow, 1) for grow in order))

    lab.kill(main := caller(lab, both))

    assert lab.run(main) == [32, 4]
    assert len(lab.notes) == 7


def test_raising_an_unfinished_loops_budget_loses_no_work(lab):
    @step
    async def grow(n):
        lab.die(n == 3)
        lab.note(n)
        return n + 1

    lab.kill(loop("main", grow, until=until.max_steps(4)), 0)

    assert lab.run(loop("main", grow, until=until.max_steps(6)), 0) == 6
    assert (lab.notes, lab.findings()) == ([0, 1, 2, 3, 4, 5], [])


def test_a_new_version_of_an_unfinished_parent_discards_its_children(lab, double):
    def versioned(version):
        @step(version=version)
        async def parent():
            await double(1)
            lab.die()

        return caller(lab, parent)

    lab.kill(versioned(1))
    lab.run(versioned(2))

    assert lab.notes == [1, 1]
    assert [kind for kind, _ in lab.findings()] == ["discarded"]


def test_gathered_steps_killed_twice_have_no_changed_input(lab):
    @step
    async def f(n):
        lab.die(n == 2)
        return n

    main = caller(
        lab, lambda: gather(*(functools.partial(f, n) for n in (1, 2)[:: 3 - 2 * attempt()]))
    )
    lab.kill(main)
    lab.kill(main)

    assert lab.run(caller(lab, lambda: gather(lambda: f(1), lambda: f(2)))) == [1, 2]
    assert lab.findings() == []


def test_a_finished_run_called_again_runs_nothing(lab, double):
    assert lab.run(double, 2) == lab.run(double, 2) == 4
    assert lab.notes == [2]

    before = lab.spans()
    with pytest.raises(UsageError) as refusal:
        lab.run(double, 3)
    assert refusal.value.code == "RUN_ARGUMENTS_CHANGED"
    assert lab.spans() == before


def test_a_path_of_any_depth_fits_in_a_trace(lab):
    @step(id="é" * 60)
    def down(depth):
        lab.note(depth)
        lab.die(depth == 0)
        return depth and down(depth - 1) + 1

    lab.kill(down, 40)

    assert lab.run(down, 40) == 40
    assert max(len(path.encode()) for path in lab.values(attrs.STEP_PATH)) < 2048
    assert set(lab.causes()) == {"interrupted"}
    assert len(lab.causes()) == 41
