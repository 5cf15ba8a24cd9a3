"""A run that is woken comes back by the way it went."""

import asyncio

import anyio
import pytest

from noetic_otel import RunFailure, channel, current_run, parallel, sleep, spawn, step
from noetic_otel._core import cuts
from noetic_otel._store.records import LogLine
from tests.support.processes import wait_until
from tests.waits.conftest import DAY

hook = channel("hook", external=True)
other = channel("other", external=True)
progress = channel("progress", mode="topic", external=True)
seen = []
"""What each attempt's code between the steps has found."""


@pytest.fixture(autouse=True)
def forget(monkeypatch):
    seen.clear()
    monkeypatch.setattr(cuts, "MARGIN_SECONDS", 0.2)


def wake_twice(fleet, clock, root, meanwhile=lambda: None):
    submitted = fleet.runtime.submit(root, run_id="r")
    with fleet.working(root, work):
        wait_until(lambda: seen)
        fleet.reaches("waiting")
        meanwhile()
        clock.ahead += 2 * DAY
        value = submitted.result_sync(timeout=60)
    assert len(seen) > 1 and all(each == value for each in seen), seen
    return value


async def under_wait_for():
    return await asyncio.wait_for(hook.recv(timeout=0), 0.5)


async def under_a_timeout():
    async with asyncio.timeout(0.5):
        return await asyncio.gather(hook.recv(timeout=0), sleep(60))


async def under_a_scope():
    with anyio.fail_after(0.5):
        return await sleep(60)


async def with_the_default_timeout():
    return await asyncio.wait_for(hook.recv(), 0.5)


@step
async def quicker_later(fails=False):
    await asyncio.sleep(60 if current_run().attempt == 1 else 0)
    return 1 / 0 if fails else "in time"


async def a_step():
    return await asyncio.wait_for(quicker_later(), 0.5)


async def a_failing_step():
    return await asyncio.wait_for(quicker_later(fails=True), 0.5)


@pytest.mark.parametrize(
    "limited",
    [
        under_wait_for,
        under_a_timeout,
        under_a_scope,
        with_the_default_timeout,
        a_step,
        a_failing_step,
    ],
)
def test_a_call_that_a_timer_cut_short_is_cut_short_again(fleet, clock, limited):
    @step
    async def root():
        try:
            seen.append(await limited())
        except TimeoutError:
            seen.append("too late")
        await sleep(DAY)
        return seen[-1]

    def send():
        hook.handle(fleet.runtime, "r").send("late")

    assert wake_twice(fleet, clock, root, send) == "too late"


def test_a_poll_that_timed_out_is_not_given_the_value_of_the_next(fleet, clock):
    @step
    async def root():
        for number in range(5):  # noqa: B007
            try:
                await a_step()
                break
            except TimeoutError:
                await sleep(DAY)
        seen.append(number)
        await sleep(DAY)
        return number

    submitted = fleet.runtime.submit(root, run_id="r")
    with fleet.working(root):
        for attempt in (1, 2):
            fleet.reaches("waiting", attempt=attempt)
            clock.ahead += DAY
        assert submitted.result_sync(timeout=60) == 1 and seen == [1, 1]


def test_a_run_that_failed_of_such_a_timer_takes_the_message_on_a_resume(runtime):
    @step
    async def root():
        if current_run().attempt > 1:
            await hook.send("in time")
        try:
            return await under_wait_for()
        except TimeoutError:
            await sleep(0)
            raise

    with pytest.raises(TimeoutError):
        runtime.run_sync(root, run_id="r")
    assert runtime.run_sync(root, run_id="r") == "in time"


@step
async def work(number):
    await asyncio.sleep(number / 5)
    return number


async def a_sleep(number):
    await sleep(number / 5)
    return number


async def a_chain(number):
    for _ in range(4 - number):
        await work(0)
    return await work(number)


child = spawn.detached("child", work)


async def a_child(number):
    return await (await child(3 * number)).wait() // 3


@pytest.mark.parametrize("branch", [work, a_sleep, a_chain, a_child])
def test_concurrent_calls_end_in_the_same_order(fleet, clock, branch):
    @step
    async def root():
        tasks = [asyncio.create_task(branch(number)) for number in (3, 1, 2)]
        order = [await each for each in asyncio.as_completed(tasks)]
        seen.append(order)
        await sleep(DAY)
        return order

    assert sorted(wake_twice(fleet, clock, root)) == [1, 2, 3]


def test_a_message_that_came_second_does_not_come_first(fleet, clock):
    @step
    async def root():
        late = asyncio.create_task(hook.recv(timeout=0))
        early = asyncio.create_task(other.recv(timeout=0))
        done, _ = await asyncio.wait([late, early], return_when=asyncio.FIRST_COMPLETED)
        seen.append(first := sorted(task.result() for task in done))
        await late
        await sleep(DAY)
        return first

    def send():
        attempt = fleet.run().attempt
        hook.handle(fleet.runtime, "r").send("late")
        fleet.reaches("waiting", attempt=attempt + 1)

    other.handle(fleet.runtime, "r").send("early")
    assert wake_twice(fleet, clock, root, send) == ["early"]


def test_a_task_in_the_background_gets_as_far_as_before(fleet, clock):
    @step
    async def root():
        sent = []

        async def remind():
            sent.extend([await work(0), await work(0)])
            seen.append(sent)
            await sleep(9 * DAY)

        reminding = asyncio.create_task(remind())
        await hook.recv(timeout=0)
        reminding.cancel()
        seen.append(list(sent))
        await sleep(DAY)
        return sent

    def send():
        hook.handle(fleet.runtime, "r").send("paid")
        fleet.reaches("waiting", attempt=2)

    assert wake_twice(fleet, clock, root, send) == [0, 0]


def test_followers_hear_each_report_once(fleet, clock):
    @step
    async def root():
        for number in range(3):
            await progress.send(number)
            await sleep(100)

    async def heard():
        events = fleet.runtime.events("r")
        return [event.data["value"] async for event in events if event.type == "topic_message"]

    fleet.runtime.submit(root, run_id="r")
    with fleet.working(root):
        for attempt in (1, 2, 3):
            fleet.reaches("waiting", attempt=attempt)
            clock.ahead += 100
        fleet.reaches("completed")
        assert anyio.run(heard) == [0, 1, 2]


jobs = channel("jobs", external=True, shared=True)
rush = channel("rush", external=True, shared=True)
latest = channel("latest", mode="value", external=True, shared=True)


def through_an_outage(fleet, root, meanwhile):
    submitted = fleet.runtime.submit(root, run_id="r")
    with fleet.working(root):
        fleet.reaches("waiting")
    meanwhile()
    with fleet.working(root):
        return submitted.result_sync(timeout=60)


@pytest.mark.parametrize("shared", [jobs, latest], ids=["queue", "value"])
@pytest.mark.parametrize("days", [0, 2])
def test_a_shared_message_is_received_only_if_it_was_sent_in_time(fleet, clock, shared, days):
    @step
    async def root():
        try:
            return await shared.recv(timeout=DAY), None
        except RunFailure:
            return "too late", shared.try_recv()

    def send():
        clock.ahead += days * DAY
        shared.handle(fleet.runtime).send("job")
        clock.ahead += 2 * DAY

    assert through_an_outage(fleet, root, send) == (("too late", "job") if days else ("job", None))


@pytest.mark.parametrize("rival", ["timer", "shared", "external"])
def test_a_late_message_loses_its_race_and_stays_on_the_channel(fleet, clock, rival):
    @step
    async def job(_):
        return await jobs.recv(timeout=0)

    @step
    async def first(_):
        if rival == "timer":
            await sleep(DAY)
            return "first"
        return await (rush if rival == "shared" else hook).recv(timeout=0)

    race = parallel("race", [job, first], mode="race")

    @step
    async def root():
        return await race(None), jobs.try_recv()

    def send():
        rush.handle(fleet.runtime).send("first")
        hook.handle(fleet.runtime, "r").send("first")
        clock.ahead += 2 * DAY
        jobs.handle(fleet.runtime).send("late")

    assert through_an_outage(fleet, root, send) == ("first", "late")


@pytest.mark.parametrize("source", [jobs, hook], ids=["shared", "external"])
def test_the_default_timeout_is_raised_again_after_a_wait(fleet, clock, monkeypatch, source):
    monkeypatch.setattr("noetic_otel._channels.channel._DEFAULT_SECONDS", 0.01)

    @step
    async def root():
        try:
            seen.append(await source.recv())
        except RunFailure:
            seen.append("too late")
        await sleep(DAY)
        return seen[-1]

    def send():
        source.handle(fleet.runtime, "r").send("late")

    assert wake_twice(fleet, clock, root, send) == "too late"


def test_a_shared_message_of_format_1_is_in_time_for_any_deadline(runtime):
    @step
    async def root():
        return await jobs.recv(timeout=1e-6)

    runtime._store.append_log([LogLine("shared:queue:jobs", 0, b'+"old"')])
    assert runtime.run_sync(root) == "old"
