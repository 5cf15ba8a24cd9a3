import functools
import threading

import anyio
import pytest

from noetic_otel import RunFailure, UsageError, channel, current_run, step
from noetic_otel._conventions import attrs
from tests.support.lab import gather


def root(body):
    return step(id="main")(body)


def drain(jobs):
    return list(iter(jobs.try_recv, None))


def warnings(lab, kind):
    found = [s.attributes for s in lab.spans("channel.warning")]
    return sum(a[attrs.CHANNEL_COUNT] for a in found if a[attrs.CHANNEL_WARNING] == kind)


def test_a_full_queue_holds_its_sender_back(each):
    jobs, order = channel("jobs", capacity=2), []

    async def produce():
        for n in (1, 2, 3):
            await jobs.send(n)
            order.append(f"sent {n}")

    async def consume():
        await anyio.wait_all_tasks_blocked()
        order.append("receiving")
        return [await jobs.recv() for _ in range(3)]

    @root
    async def main():
        return (await gather(produce, consume))[1]

    assert each.run(main) == [1, 2, 3]
    assert order == ["sent 1", "sent 2", "receiving", "sent 3"]


def test_the_longest_waiter_goes_first(each):
    jobs = channel("jobs")

    async def produce():
        await anyio.wait_all_tasks_blocked()
        for n in range(4):
            jobs.try_send(n)
        return jobs.try_recv()

    @root
    async def main():
        return await gather(jobs.recv, jobs.recv, jobs.recv, produce)

    assert each.run(main) == [0, 1, 2, 3]


def test_a_send_that_times_out_delivers_nothing(each):
    jobs = channel("jobs", capacity=1)

    @root
    async def main():
        await jobs.send(1)
        assert not jobs.try_send(2)
        with pytest.raises(RunFailure) as failure:
            await jobs.send(3, timeout=0.01)
        return failure.value.kind, drain(jobs)

    assert each.run(main) == ("channel_timeout", [1])


def test_a_value_is_read_without_being_consumed_and_replays(each):
    level = channel("level", mode="value")

    @step
    async def set_level():
        each.note("set")
        await level.send(1)
        await level.send((2,))

    @root
    async def main():
        waited = await gather(level.recv, set_level)
        each.die()
        return waited[0] in (1, (2,)), await level.recv(), level.try_recv()

    each.kill(main)
    assert (each.run(main), each.notes) == ((True, (2,), (2,)), ["set"])


@pytest.mark.slow
def test_external_sends_overflow_with_a_warning_and_stay_dropped(lab):
    jobs = channel("jobs", capacity=3, external=True)

    @root
    async def main():
        if current_run().attempt == 1:
            with lab.runtime() as outside:
                for n in range(1, 6):
                    jobs.handle(outside, "r").send(n)
        first = await jobs.recv()
        await anyio.sleep(1.5 if lab.doomed else 0)
        lab.die()
        return [first, *drain(jobs)]

    lab.kill(main)
    assert lab.run(main) == [3, 4, 5]
    assert warnings(lab, "overflow_drop") == 2
    assert lab.events("channel.warning")[0]["capacity"] == 3


def test_a_resume_gets_every_send_that_was_taken_in_time(lab):
    jobs = channel("jobs", capacity=1, external=True)

    @root
    async def main():
        got = []
        for n in range(4):
            if current_run().attempt == 1:
                jobs.handle(lab.open_runtime, "r").send(n)
            got.append(await jobs.recv())
        lab.die()
        return got

    lab.kill(main)
    assert (lab.run(main), warnings(lab, "overflow_drop")) == ([0, 1, 2, 3], 0)


def test_a_topic_reaches_those_who_wait_and_no_one_later(each):
    news = channel("news", mode="topic")

    async def announce():
        await anyio.wait_all_tasks_blocked()
        await news.send("hello")
        with pytest.raises(RunFailure, match="channel_timeout"):
            await news.recv(timeout=0.01)
        return news.try_recv("nothing")

    @root
    async def main():
        return await gather(news.recv, news.recv, announce)

    assert each.run(main) == ["hello", "hello", "nothing"]


@pytest.mark.parametrize(
    ("mode", "sends", "heard"),
    [("topic", 1001, list(range(1, 1001))), ("queue", 3, [0, 1, 2]), ("value", 3, [2])],
)
def test_an_idle_stream_drains_and_then_ends(each, mode, sends, heard):
    out = channel("out", mode=mode, external=True)

    @root
    async def main():
        for n in range(sends):
            await out.send(n)

    async def listen():
        with each.runtime() as runtime:
            stream = aiter(out.handle(runtime, "r"))
            await runtime.run(main, run_id="r")
            return [value async for value in stream]

    assert anyio.run(listen, backend=each.backend) == heard
    assert warnings(each, "subscriber_drop") == (mode == "topic")


def test_a_stream_hears_a_run_as_it_goes_and_a_thread_can_answer(each):
    questions, answers = channel("q", external=True), channel("a", external=True)

    @root
    async def main():
        await questions.send(20)
        return await answers.recv()

    async def converse():
        with each.runtime() as runtime:

            async def listen():
                async for question in questions.handle(runtime, "r"):
                    reply = answers.handle(runtime, "r").send
                    threading.Thread(target=reply, args=(question + 1,)).start()

            return await gather(listen, lambda: runtime.run(main, run_id="r"))

    assert anyio.run(converse, backend=each.backend) == [None, 21]


def test_an_endless_wait_warns_once_and_a_cancelled_one_consumes_nothing(each):
    jobs = channel("jobs")

    @root
    async def main():
        async with anyio.create_task_group() as group:
            group.start_soon(lambda: jobs.recv(timeout=0))
            await anyio.wait_all_tasks_blocked()
            group.cancel_scope.cancel()
        with pytest.raises(UsageError, match="INVALID_CHANNEL_TIMEOUT"):
            await jobs.recv(timeout=-1)
        await jobs.send(1)
        with anyio.CancelScope() as scope:
            scope.cancel()
            await jobs.recv()
        return drain(jobs)

    assert each.run(main) == [1]
    assert warnings(each, "unbounded_wait") == 1
    assert each.events("channel.warning")[0]["operation"] == "recv"


@pytest.mark.parametrize("together", [False, True])
def test_a_replayed_producer_sends_again_what_its_consumer_had_taken(each, together):
    jobs = channel("jobs")

    @step
    async def produce():
        each.note("produced")
        for n in (1, 2, 3):
            await jobs.send(n)
            await anyio.sleep(0.005)

    @step
    async def consume():
        got = [await jobs.recv(), await jobs.recv()]
        await anyio.sleep(0.3 if each.doomed else 0)
        each.die()
        return [*got, await jobs.recv()]

    @root
    async def main():
        return (
            (await gather(consume, produce))[0] if together else await produce() or await consume()
        )

    each.kill(main)
    assert (each.run(main), each.notes) == ([1, 2, 3], ["produced"])
    assert each.causes("step consume") == ["interrupted"]


def test_a_step_that_received_runs_again_but_one_that_fed_itself_replays(lab):
    jobs = channel("jobs")

    @step
    async def take():
        return await jobs.recv()

    @step
    async def closed_circuit():
        await jobs.send("own")
        return await take()

    @root
    async def main():
        own = await closed_circuit()
        await jobs.send("outer")
        outer = await take()
        lab.die()
        return own, outer, drain(jobs)

    lab.kill(main)
    assert lab.run(main) == ("own", "outer", [])
    assert [span.name for span in lab.spans("replay")] == ["replay closed_circuit"]
    assert (lab.causes("step take"), lab.findings()) == (["received"], [])


def test_an_external_send_survives_a_kill_and_the_end_closes_the_channel(lab):
    jobs = channel("jobs", external=True)

    @root
    async def main():
        got = await jobs.recv()
        lab.die()
        return [got, *drain(jobs)]

    with lab.runtime() as runtime:
        jobs.handle(runtime, "r").send(("a", 1))
    lab.kill(main)

    assert lab.run(main) == [("a", 1)]
    with lab.runtime() as runtime, pytest.raises(RunFailure, match="channel_closed"):
        assert jobs.handle(runtime, "r").closed
        jobs.handle(runtime, "r").send(2)


@pytest.mark.parametrize("shared", [False, True])
def test_runs_see_each_others_items_only_on_a_shared_channel(lab, shared):
    jobs = channel("jobs", shared=shared)

    @step
    async def give():
        await jobs.send(1)

    @step
    async def take():
        return drain(jobs)

    with lab.runtime() as runtime:
        for _ in range(2):
            runtime.run_sync(give, run_id="giver")
        assert runtime.run_sync(take) == ([1] if shared else [])


@pytest.mark.parametrize(
    ("code", "mistake"),
    [
        ("CHANNEL_TYPE_MISMATCH", lambda _: channel("c", type=int).try_send("1")),
        (
            "CHANNEL_MODE_CONFLICT",
            lambda _: [channel("c", mode=m).try_recv() for m in ("queue", "value")],
        ),
        ("CHANNEL_NOT_EXTERNAL", lambda runtime: channel("c").handle(runtime, "r")),
        (
            "INVALID_MESSAGE",
            lambda runtime: channel("c", external=True).handle(runtime, "r").send(len),
        ),
    ],
)
def test_misuse(lab, code, mistake):
    with lab.runtime() as runtime, pytest.raises(UsageError, match=code):
        runtime.run_sync(root(functools.partial(mistake, runtime)), run_id="r")


def test_a_message_with_no_encoding_is_delivered_but_its_sender_is_not_recorded(lab):
    jobs, item = channel("jobs"), object()

    @step
    async def give():
        await jobs.send(item)

    @root
    async def main():
        await give()
        return await jobs.recv() is item

    assert lab.run(main)
    assert lab.values(attrs.LEDGER_OUTCOME) == ["recorded", "unserialisable"]
