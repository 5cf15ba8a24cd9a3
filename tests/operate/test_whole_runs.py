"""What holds of a run as a whole: its result, its id, its caps and its last commit."""

import asyncio
import math
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import pytest

from noetic_otel import (
    Retention,
    RunFailure,
    RunPaused,
    StoreError,
    UsageError,
    Worker,
    channel,
    current_run,
    fork,
    restore,
    spawn,
    step,
)
from noetic_otel._conventions import attrs
from noetic_otel._store.writer import SqlWriter
from noetic_otel.rebuild import exposure
from tests.support.command import command
from tests.support.lab import failing_commits

inbox = channel("whole-runs-inbox", mode="queue", external=True)


def drawing(lab, **options):
    @step
    def part(number: int) -> int:
        lab.note("part")
        return number

    @step(**options)
    def main() -> str:
        lab.note("main")
        current_run().record_usage("m", cost_usd=0.5)
        return f"{sum(map(part, range(3)))} after {len(lab.notes)} notes"

    return main


@pytest.mark.parametrize(
    ("first", "caps", "later"),
    [
        ({}, Retention(), {"version": "2"}),
        ({"durable": False}, Retention(max_entries=1), {"durable": False}),
        ({}, Retention(max_entry_bytes=1), {}),
    ],
)
def test_a_completed_run_gives_its_result_and_runs_nothing(each, first, caps, later):
    result = each.run(drawing(each, **first), retention=caps)
    notes, ledger, main = each.notes, each.ledger(), drawing(each, **later)

    assert each.run(main, strict=True) == result
    with each.runtime() as runtime:
        assert runtime.resume_sync("r") == runtime.run_sync(main, run_id="r") == result
        assert runtime.requeue("r").result_sync(0) == result
        Worker(runtime, [main]).run_sync(until_idle=True)
        assert runtime.stats("r").exposure.steps == 0
        assert runtime._engine.stored("r").usage.cost_usd == 0.5

    assert each.notes == notes
    assert (each.findings(), exposure(each.rebuilt()).steps) == ([], ())
    assert (each.ledger().entries, each.ledger().stats) == (ledger.entries, ledger.stats)
    assert each.values(attrs.SAVED_COST, "replay main") == [0.5] * 3


def test_so_does_one_that_received_a_message(lab):
    @step
    async def main() -> str:
        lab.note("ran")
        return await inbox.recv()

    with lab.runtime() as runtime:
        inbox.handle(runtime, "r").send("hello")
    assert (lab.run(main), lab.run(main), lab.notes) == ("hello", "hello", ["ran"])


def test_and_one_whose_parameters_were_renamed(lab):
    assert lab.run(step(id="main")(lambda text, twice=False: text), "a") == "a"
    assert lab.run(step(id="main")(lambda word, twice=True: word * 2), "a") == "a"
    with pytest.raises(UsageError, match="other arguments"):
        lab.run(step(id="main")(lambda word: word), "b")


@pytest.mark.parametrize("moment", [0, 1])
def test_a_kill_as_it_is_called_again_leaves_it_completed(lab, moment):
    main = drawing(lab, durable=False)
    result, notes = lab.run(main), lab.notes
    assert lab.kill_at(moment, main)
    assert (lab.run(main), lab.notes, lab.findings()) == (result, notes, [])


def test_a_result_that_was_not_stored_is_an_error_and_no_second_run(lab):
    @step
    def main():
        lab.note("ran")
        return threading.Lock()

    lab.run(main)
    for _ in range(2):
        with pytest.raises(UsageError, match=r"RESULT_UNREADABLE.*new run_id"):
            lab.run(main)
    assert (lab.notes, lab.audit().through_attempt) == (["ran"], 1)


def test_a_reader_of_its_events_is_not_left_waiting(lab):
    main = drawing(lab, durable=False)
    lab.run(main)

    async def watch(runtime):
        running = asyncio.create_task(runtime.run(main, run_id="r"))
        names = [event.name async for event in runtime.events("r")]
        await running
        return names

    with lab.runtime() as runtime:
        assert asyncio.run(watch(runtime)) == ["main:step_replayed"]


def test_a_completed_run_can_still_be_restored_and_forked_after_a_second_call(lab, tmp_path):
    main = drawing(lab)
    result = lab.run(main, capture_values=True)
    lab.run(main)
    restored = restore(lab.spans(), store=tmp_path / "other.db")
    assert (restored.status, restored.history_lost) == ("completed", False)
    assert command("resume", "r", "--store", restored.store).json == result
    made = fork("r", at="/main#0/part#2", store=lab.store)
    assert (made.history_lost, lab.run(main, run_id=made.run_id)) == (False, "3 after 6 notes")
    assert lab.run(main, run_id=made.run_id) == "3 after 6 notes"


def root_in(module, text="@step\ndef main(): return __name__"):
    scope = {"__name__": module, "step": step}
    exec(text, scope)
    return scope["main"]


LOCAL = "def make():\n    @step\n    def main(): return __name__\n    return main\nmain = make()"


@pytest.mark.parametrize("options", [(), (LOCAL,)])
@pytest.mark.parametrize(
    ("first", "second"),
    [("backup", "billing"), ("backup.jobs", "billing.jobs"), ("a.__main__", "b.__main__")],
)
def test_another_modules_root_is_refused_the_id(lab, first, second, options):
    assert lab.run(root_in(first, *options)) == first
    other = root_in(second, *options)
    with pytest.raises(UsageError, match=f"of {first}, not that of {second}"):
        lab.run(other)
    with lab.runtime() as runtime, pytest.raises(UsageError, match="RUN_ARGUMENTS_CHANGED"):
        runtime.submit(other, run_id="r")


ORDERS = """
@dataclass
class Order:
    id: int
    {field}

@step(idempotent=False, needs_approval=True)
def refund(number: int) -> int:
    lab.note(number)
    return number

def make(held):
    @step
    def main(order: Order, {parameter}) -> int:
        return refund(order.id) if held else 0
    return main
"""


@pytest.mark.parametrize("way", ["same call", "resume", "worker"])
@pytest.mark.parametrize(
    "gain", [{"field": "note: str = ''"}, {"parameter": "lang: str = 'en'"}, {"held": "other"}]
)
def test_a_root_that_gains_a_default_or_holds_another_value_resumes(lab, monkeypatch, gain, way):
    def deploy(field="", parameter="", held="first"):
        module = ModuleType("orders")
        monkeypatch.setitem(sys.modules, "orders", module)
        vars(module).update(step=step, dataclass=dataclass, lab=lab)
        exec(ORDERS.format(field=field, parameter=parameter), vars(module))
        return module.make(held), module.Order

    main, order = deploy()
    (request,) = lab.pause(main, order(7))
    lab.answer("approve", request)
    main, order = deploy(**gain)
    with lab.runtime() as runtime:
        with pytest.raises(UsageError, match="other arguments"):
            runtime.run_sync(main, order(8), run_id="r")
        if way == "worker":
            Worker(runtime, [main]).run_sync(until_idle=True)
        elif way == "resume":
            runtime.resume_sync("r", main)
        else:
            runtime.run_sync(main, order(7), run_id="r")
        assert runtime.submit(main, order(7), run_id="r").result_sync(0) == 7
    assert lab.notes == [7]


def test_a_new_parameter_that_is_given_another_value_makes_another_call(lab):
    lab.pause(step(id="main", needs_approval=True)(lambda number: number), 1)
    with pytest.raises(UsageError, match="other arguments"):
        lab.run(step(id="main")(lambda number, lang="en": number), 1, "fr")


APPLICATION = """
import os
from noetic_otel import Runtime, step

@step
def main() -> str:
    if not os.path.exists("go"):
        raise ConnectionError("not yet")
    return "done"

if __name__ == "__main__":
    with Runtime() as runtime:
        print(runtime.run_sync(main, run_id="job"))
"""


@pytest.mark.slow
def test_one_file_is_one_root_however_it_is_run_and_wherever_it_is_said_to_move(processes, store):
    def said(*arguments):
        process = processes.python(*arguments, env={"NOETIC_STORE": store})
        process.wait()
        return process.said()

    Path("shop").mkdir()
    Path("shop/__init__.py").touch()
    Path("shop/orders.py").write_text(APPLICATION)
    resume = "-m", "noetic_otel", "resume", "job"
    for way in (["shop/orders.py"], ["-m", "shop.orders"], resume):
        assert "ConnectionError: not yet" in said(*way)

    Path("shop/orders.py").rename("sales.py")
    assert "resume job --step" in said("sales.py")
    assert "ConnectionError: not yet" in said(*resume, "--step", "sales.py:main")
    Path("go").touch()
    assert said("sales.py") == "done\n"


@step
def counting(count: int) -> None:
    for number in range(count):
        echo(number)
    raise ConnectionError


@step
def echo(number: int) -> int:
    return number


def test_caps_hold_on_every_resume_that_names_none(lab, tmp_path):
    def caps(run_id="r"):
        return lab.values(attrs.MAX_ENTRIES, run_id=run_id)

    with lab.runtime(retention=Retention(max_entries=2), capture_values=True) as runtime:
        runtime.submit(counting, 4, run_id="r")
    with lab.runtime() as runtime:
        Worker(runtime, [counting]).run_sync(until_idle=True)
        with pytest.raises(ConnectionError):
            runtime.resume_sync("r")
        with pytest.raises(ConnectionError):
            runtime.run_sync(counting, 4, run_id=fork("r", at="echo", store=lab.store).run_id)
        *_, forked = runtime._store.list_runs()
    assert (caps(), caps(forked.run_id), len(lab.ledger().entries)) == ([2, 2], [2], 2)

    command("resume", "r", "--queue", "--max-entries", 3, "--store", lab.store)
    with lab.runtime() as runtime:
        Worker(runtime, [counting]).run_sync(until_idle=True)
    assert caps() == [2, 2, 3]

    spans, lab.store = lab.spans(), str(tmp_path / "other.db")
    restore(spans, store=lab.store)
    for retention in (None, Retention(max_entries=math.inf), None):
        with pytest.raises(ConnectionError):
            lab.run(counting, 4, retention=retention)
    assert (caps(), len(lab.ledger().entries)) == ([2, 2, 3, 3], 4)


def test_a_detached_child_has_its_parents_stored_caps(lab):
    start = spawn.detached("aside", echo)

    @step
    async def main() -> str:
        lab.die()
        child = await start(1)
        await child.wait()
        return child.id

    lab.kill(main, retention=Retention(max_entries=7))
    assert lab.values(attrs.MAX_ENTRIES, run_id=lab.run(main)) == [7]


def is_last(commit):
    return commit.run is not None and commit.run.status not in ("running", "queued")


@step
def refusing() -> None:
    raise ConnectionError


@pytest.mark.parametrize(
    ("root", "outcome"),
    [
        (step(id="fine")(lambda: 1), "completed"),
        (step(id="asking", needs_approval=True)(lambda: 1), "paused"),
        (refusing, "failed"),
    ],
)
def test_an_attempt_whose_last_commit_fails_raises(each, root, outcome):
    with failing_commits(is_last), pytest.raises(StoreError) as raised:
        each.run(root)
    assert raised.value.code == "STORE_FULL"
    assert f"ended as {outcome}, but that could not be stored" in raised.value.message
    causes = {"completed": type(None), "paused": RunPaused, "failed": ConnectionError}
    assert isinstance(raised.value.__cause__, causes[outcome])
    assert each.audit().status == "interrupted"


def test_so_does_one_that_loses_its_lease_at_that_commit(lab, monkeypatch):
    commit = SqlWriter.commit

    def losing(writer, pending):
        if is_last(pending):
            raise RunFailure("lease_lost", "Another worker has it.")
        commit(writer, pending)

    monkeypatch.setattr(SqlWriter, "commit", losing)
    with pytest.raises(RunFailure, match="lease_lost"):
        lab.run(echo, 1)


def test_commands_and_workers_report_a_failed_last_commit(runtime, caplog):
    Path("one_step.py").write_text("import noetic_otel\n@noetic_otel.step\ndef one(): return 1\n")
    runtime.submit(echo, 1, run_id="queued")
    runtime.submit(refusing, run_id="unwanted")
    with failing_commits(is_last):
        Worker(runtime, [echo]).run_sync(until_idle=True)
    assert "'queued' did not complete: STORE_FULL" in caplog.text
    with failing_commits(is_last):
        for done in (command("run", "one_step.py"), command("cancel", "unwanted")):
            assert (done.status, done.out) == (2, "")
            assert "could not be stored" in " ".join(done.err.split())


def test_a_key_namespace_comes_from_the_option_or_the_environment(lab, monkeypatch):
    monkeypatch.setenv("NOETIC_KEY_NAMESPACE", "staging")
    for given, kept in ((None, "staging"), ("eu", "eu"), ("", "")):
        with lab.runtime(key_namespace=given) as runtime:
            assert runtime._engine.settings.namespace == kept
    with pytest.raises(UsageError, match="key namespace"):
        lab.runtime(key_namespace=7)
