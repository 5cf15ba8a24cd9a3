"""`wait` and `as_completed` give their futures in one order, however a resume batches them."""

import asyncio
import concurrent.futures as futures
import copy

import anyio
import pytest

from noetic_otel import step
from noetic_otel._core import turns
from noetic_otel._core.races import OrderedSet
from tests.support.processes import wait_until

ENDED = [5, 2, 7, 0, 3, 6, 1, 4]
made = {}
loops = pytest.mark.parametrize("backend", ["asyncio", "uvloop"])


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    made.clear()
    monkeypatch.setattr(turns, "_SLACK_SECONDS", 30)
    monkeypatch.setattr(turns, "_PATIENCE_SECONDS", 30)


def may_end(number):
    return all(each in made and made[each].done() for each in ENDED[: ENDED.index(number)])


@step
def work(number):
    wait_until(lambda: may_end(number))
    return number


@step
async def async_work(number):
    while not may_end(number):
        await asyncio.sleep(0)
    return number


@step
def use(value):
    return value


def when(lab):
    """All end before the first attempt looks, whereas the resume sees them end one by one."""
    return futures.ALL_COMPLETED if lab.doomed else futures.FIRST_COMPLETED


def start_tasks():
    made.update({number: asyncio.create_task(async_work(number)) for number in range(8)})
    return set(made.values())


def killed_and_resumed(lab, main):
    lab.kill(main)
    result = lab.run(main)
    assert lab.findings() == []
    return result


@loops
def test_tasks_are_drained_in_the_order_of_their_ends(lab, backend):
    lab.backend = backend

    @step
    async def main():
        pending, found = start_tasks(), []
        while pending:
            done, pending = await asyncio.wait(pending, return_when=when(lab))
            found += [task.result() for task in done]
        use(found)
        lab.die()
        return found

    assert killed_and_resumed(lab, main) == ENDED


def test_the_winner_is_the_first_that_ended_and_the_rest_are_as_they_were_started(lab):
    @step
    async def main():
        done, pending = await asyncio.wait(start_tasks(), return_when=when(lab))
        winner = use(done.pop().result())
        rest = await asyncio.gather(*pending)
        lab.die()
        return winner, rest

    winner, rest = killed_and_resumed(lab, main)
    assert winner == ENDED[0] and rest == sorted(rest) != []


def test_a_pool_is_drained_in_the_order_of_its_ends(lab):
    @step
    def main():
        with futures.ThreadPoolExecutor(8) as pool:
            made.update({number: pool.submit(work, number) for number in range(8)})
            pending, found = made.values(), []
            while pending:
                done, pending = futures.wait(pending, return_when=when(lab))
                found += [future.result() for future in done]
        use(found)
        lab.die()
        return found

    assert killed_and_resumed(lab, main) == ENDED


@loops
def test_bare_coroutines_start_in_the_order_given(lab, backend):
    lab.backend = backend

    @step
    async def draw() -> int:
        lab.note("drawn")
        return len(lab.notes)

    @step
    async def main():
        room = asyncio.Semaphore(1)

        async def ask(number):
            async with room:
                return [number, await draw()]

        # Their addresses are in another order in each attempt.
        asks = {number: ask(number) for number in (ENDED if lab.doomed else ENDED[::-1])}
        found = [await each for each in asyncio.as_completed([asks[n] for n in range(8)])]
        use(found)
        lab.die()
        return found

    assert killed_and_resumed(lab, main) == [[number, number + 1] for number in range(8)]


def test_a_choice_by_how_many_had_ended_is_reported(lab):
    @step
    async def main():
        done, pending = await asyncio.wait(start_tasks(), return_when=when(lab))
        use(len(done))
        await asyncio.gather(*pending)
        lab.die()

    lab.kill(main)
    lab.run(main)
    assert lab.findings() == [("rerun", "input_changed")]


def test_a_wait_that_times_out_or_has_plain_futures_still_splits_them(lab):
    @step
    async def main():
        early, late, never = (asyncio.get_running_loop().create_future() for _ in range(3))
        early.set_result(None)
        asyncio.get_running_loop().call_soon(late.cancel)
        done, pending = await asyncio.wait([never, late, early], timeout=0)
        return list(done) == [early, late] and pending == {never}

    assert lab.run(main)


def test_outside_a_run_the_sets_are_plain():
    async def main():
        return await asyncio.wait([asyncio.create_task(asyncio.sleep(0)) for _ in range(2)])

    assert {type(each) for each in (*asyncio.run(main()), *futures.wait([]))} == {set}


def test_an_ordered_set_is_still_a_set():
    numbers = OrderedSet([1, 2, 3, 4], lambda number: -number)
    assert list(copy.copy(numbers)) == [4, 3, 2, 1] and numbers.pop() == 4
    numbers.discard(3)
    numbers |= {0}
    assert numbers == {0, 1, 2} and [numbers.pop() for _ in range(3)] == [2, 1, 0]
    with pytest.raises(KeyError):
        numbers.pop()


@pytest.mark.parametrize("backend", ["asyncio", "uvloop", "trio"])
def test_a_turn_waits_for_what_the_last_one_set_going(lab, backend):
    """An idle loop cuts a turn short, but not one that still has rounds to run."""
    lab.backend, seen = backend, []

    @step
    async def after(number):
        while len(seen) < number:
            await anyio.sleep(0)
        return number

    async def call(number, rounds):
        await after(number)
        for _ in range(rounds):
            await anyio.sleep(0)
        seen.append(number)

    @step
    async def main():
        async with anyio.create_task_group() as group:
            for number, rounds in (2, 0), (1, 3), (0, 6):
                group.start_soon(call, number, rounds)
        lab.die()
        return seen

    assert killed_and_resumed(lab, main) == [0, 1, 2]
