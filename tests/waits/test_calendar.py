"""Delayed starts, cron schedules and limits, on both stores and with a moved clock."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from noetic_otel import Runtime, UsageError, Worker, channel, cron, sleep, spawn, step
from noetic_otel._conventions import attrs
from noetic_otel._runtime.cron import Calendar
from tests.support.command import command
from tests.support.processes import wait_until
from tests.waits.conftest import DAY, HOUR

PARIS = ZoneInfo("Europe/Paris")
hook = channel("hook", external=True)


@step
def report(slot: datetime) -> str:
    return slot.isoformat()


@step
async def listen() -> str:
    return await hook.recv(timeout=HOUR)


nightly = cron("nightly", "0 3 * * *", report, timezone="Europe/Paris")


def set_to(clock, moment):
    clock.ahead = datetime.fromisoformat(moment).timestamp() - time.time()


def work(runtime, *steps):
    Worker(runtime, steps, poll=0.01).run_sync(until_idle=True)


def slots(fleet):
    return [run.run_id.partition("-")[2] for run in fleet.store.list_runs()]


@pytest.mark.parametrize("when", ["at", "delay"])
def test_a_delayed_run_starts_at_its_time_whatever_is_sent_to_it(fleet, clock, when):
    later = {"at": datetime.now(PARIS) + timedelta(hours=9), "delay": timedelta(hours=9)}
    handle = fleet.runtime.submit(listen, run_id="r", **{when: later[when]})
    hook.handle(fleet.runtime, "r").send("early")
    clock.ahead = 7 * HOUR
    fleet.runtime.submit(listen, run_id="r", delay=DAY)
    work(fleet.runtime, listen)
    assert (handle.status, fleet.store.counts().queued) == ("scheduled", 0)
    clock.ahead = 11 * HOUR
    work(fleet.runtime, listen)
    assert handle.result_sync(0) == "early"
    (waited,) = (span.attributes for span in fleet.spans("wait start"))
    assert waited[attrs.WAIT_UNTIL] - waited[attrs.WAIT_SINCE] == pytest.approx(9 * HOUR, 0.01)
    assert fleet.audit() == ("clean", [])


def test_the_index_says_when_a_delayed_run_starts(tmp_path):
    with Runtime(store := tmp_path / "runs.db") as runtime:
        runtime.submit(listen, at=(moment := datetime(2199, 1, 31, 9, tzinfo=UTC)))
    query = "SELECT waiting_for, epoch_us(waiting_until) // 1000000 AS until FROM runs"
    rows = command("sql", query, "--store", store, "--json").json
    assert rows == [{"waiting_for": "start", "until": moment.timestamp()}]


def test_a_delayed_run_can_be_cancelled_or_brought_forward(fleet):
    cancelled, hurried = (fleet.runtime.submit(report, datetime.min, delay=DAY) for _ in "ab")
    assert fleet.runtime.cancel(cancelled.run_id) == "cancelled"
    fleet.runtime.requeue(hurried.run_id)
    work(fleet.runtime, report)
    assert (cancelled.status, hurried.status) == ("cancelled", "completed")


@pytest.mark.parametrize(
    ("expression", "first", "hours", "expected"),
    [
        # The clocks go from 02:00 to 03:00, so 02:30 is made up for at 03:00.
        ("30 2 * * *", "2027-03-27T00:00Z", 50, ["27T0130", "28T0100", "29T0030"]),
        # They go back from 03:00 to 02:00, and 02:30 comes twice.
        ("30 2 * * *", "2027-10-30T00:00Z", 50, ["30T0030", "31T0030", "01T0130"]),
        ("30 * * * *", "2027-10-30T23:00Z", 4, ["30T2330", "31T0030", "31T0130", "31T0230"]),
        ("30 * * * *", "2027-03-27T23:00Z", 3, ["27T2330", "28T0030", "28T0130"]),
    ],
)
@pytest.mark.parametrize("missed", ["latest", "all"])
def test_each_slot_has_one_run_across_a_change_of_the_clocks_and_restarts(
    fleet, clock, expression, first, hours, expected, missed
):
    schedule = cron("job", expression, report, timezone=PARIS, missed=missed)
    set_to(clock, first)
    steady = Calendar(fleet.runtime._engine, [schedule])
    for _ in range(hours * 3 + 1):
        Calendar(fleet.runtime._engine, [schedule]).start_due()
        steady.start_due()
        clock.ahead += 20 * 60
    assert [slot[6:13] for slot in slots(fleet)] == expected


@pytest.mark.parametrize(("day", "hours"), [("2027-03-27", 23), ("2027-10-30", 25)])
def test_a_sleep_until_the_same_time_tomorrow_goes_by_the_local_clocks(fleet, clock, day, hours):
    noon = datetime.fromisoformat(f"{day}T12:00").replace(tzinfo=PARIS)

    @step
    async def main() -> None:
        await sleep(until=noon + timedelta(days=1))
        await sleep(timedelta(days=1))

    set_to(clock, noon.isoformat())
    fleet.runtime.submit(main, run_id="r")
    work(fleet.runtime, main)
    assert fleet.run().wake_at == noon.timestamp() + hours * HOUR
    clock.ahead += hours * HOUR
    work(fleet.runtime, main)
    assert fleet.run().waits[0].until - fleet.run().waits[0].since == pytest.approx(DAY)


def test_many_workers_start_a_slot_once_and_its_step_gets_the_slot(fleet, clock):
    set_to(clock, "2027-06-01T00:00Z")
    with ExitStack() as workers:
        for _ in range(3):
            workers.enter_context(fleet.working(nightly))
        wait_until(lambda: fleet.store.get_value("cron:nightly"))
        clock.ahead += 2 * HOUR
        run = fleet.reaches("completed", "nightly-20270601T010000Z")
    assert [each.attempt for each in fleet.store.list_runs()] == [1]
    assert fleet.runtime.requeue(run.run_id).result_sync(0) == "2027-06-01T03:00:00+02:00"
    assert fleet.spans("invoke_workflow", run.run_id)[0].attributes[attrs.CRON_ID] == "nightly"
    fleet.runtime.clear(run.run_id)
    work(fleet.runtime, nightly)
    assert fleet.store.list_runs() == []


@pytest.mark.parametrize(
    ("options", "days"),
    [
        ({}, ["03", "04"]),
        ({"missed": "all"}, ["01", "02", "03", "04"]),
        ({"missed": "skip"}, ["04"]),
        ({"overlap": "skip"}, ["03"]),
    ],
)
def test_the_rules_for_missed_slots_and_overlaps(fleet, clock, options, days):
    schedule = cron("job", "0 3 * * *", listen, **options)
    for moment in ("01T00:00:00", "03T12:00:00", "04T03:00:05"):
        set_to(clock, f"2027-06-{moment}Z")
        Calendar(fleet.runtime._engine, [schedule]).start_due()
    assert [slot[6:8] for slot in slots(fleet)] == days


def test_the_worker_command_keeps_a_modules_schedules(fleet, clock, store):
    set_to(clock, "2027-06-01T00:00Z")
    for target in (__name__, f"{__name__}:nightly"):
        worked = command("worker", target, "--until-idle", "--limit", "report=1", "--store", store)
        assert worked.status == 0
        clock.ahead += DAY
    assert [run.status for run in fleet.store.list_runs()] == ["completed"]


@pytest.mark.parametrize(
    "options",
    [
        {"expression": "0 3 * *"},
        {"expression": "0 25 * * *"},
        {"expression": "0 0 30 2 *"},
        {"expression": None},
        {"timezone": "Paris"},
        {"timezone": ""},
        {"step": step(lambda one, two: None, id="two")},
    ],
)
def test_a_schedule_that_could_never_run_is_refused(options):
    with pytest.raises(UsageError, match="INVALID_CRON"):
        cron(**{"id": "job", "expression": "@daily", "step": report, **options})


def test_a_schedule_lists_its_slots():
    first = next(nightly.slots(datetime(2027, 1, 1, tzinfo=UTC)))
    assert first == datetime(2027, 1, 1, 3, tzinfo=PARIS)


def test_simultaneous_claims_never_pass_a_limit(fleet, store):
    for _ in range(8):
        fleet.runtime.submit(listen)
    with ExitStack() as closing, ThreadPoolExecutor(6) as pool:
        stores = [closing.enter_context(Runtime(store))._store for _ in range(6)]
        taken = pool.map(lambda each: each.claim(["listen"], limits={"listen": 2}), stores)
        assert sum(run is not None for run in taken) == 2


def test_a_limit_holds_across_workers_and_for_children_but_holds_up_no_other_step(fleet):
    inside, most, go = [], [0], threading.Event()

    @step
    def scarce(_=None) -> None:
        inside.append(1)
        most[0] = max(most[0], len(inside))
        go.wait(60)
        inside.pop()

    @step
    async def parent() -> None:
        await (await spawn.detached("start", scarce)()).wait()

    handles = [fleet.runtime.submit(each) for each in (scarce, scarce, scarce, parent, scarce)]
    other = fleet.runtime.submit(report, datetime.min)
    options = {"limits": {scarce: 2}}
    with fleet.working(scarce, parent, **options), fleet.working(scarce, report, **options):
        try:
            other.result_sync(60)
            wait_until(lambda: len(inside) >= 2 and len(fleet.store.list_runs()) == 7)
        finally:
            go.set()
        for handle in handles:
            handle.result_sync(60)
    assert most == [2]


def test_a_schedule_gives_its_runs_its_labels(fleet, runtime, clock):
    labelled = cron("daily", "@midnight", report, labels={"team": "billing"})
    work(runtime, labelled)
    clock.ahead += DAY
    work(runtime, labelled)
    assert [run.labels for run in fleet.store.list_runs()] == [{"team": "billing"}]
    with pytest.raises(UsageError, match="INVALID_LABEL"):
        cron("daily", "@daily", report, labels={"team": ""})
