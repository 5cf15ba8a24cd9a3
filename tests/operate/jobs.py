"""Steps for the operating tests. They talk to a test through files in the current folder."""

import os
import signal
import time
from dataclasses import dataclass
from datetime import date
from pathlib import Path

import anyio

from noetic_otel import spawn, step


@dataclass
class Order:
    item: str
    cents: int


def note(line):
    with open("notes", "a") as notes:
        notes.write(f"{line}\n")


def notes():
    return Path("notes").read_text().split() if Path("notes").exists() else []


@step
def describe(order: Order, due: date, label: str, *tags: int) -> dict:
    print("This is no part of the result.")
    return {"total": order.cents + sum(tags), "year": due.year, "label": label}


@step(idempotent=False, needs_approval=True)
def pay(order: Order) -> str:
    note("paid")
    return f"paid {order.cents}"


@step(idempotent=False)
def ship(item: str) -> Order:
    note("shipped")
    if not Path("go").exists():
        raise ConnectionError("the carrier hung up")
    return Order(item, 1)


@step
def first() -> int:
    note("first")
    return 1


@step
def poison() -> int:
    note("poison")
    if not Path("go").exists():
        os.kill(os.getpid(), signal.SIGKILL)
    return 2


@step
def crashes() -> int:
    return first() + poison()


def hold():
    note("holding")
    while not Path("go").exists():
        time.sleep(0.01)


async def hold_async():
    note("holding")
    while not Path("go").exists():
        await anyio.sleep(0.01)


@step
def wait_sync() -> int:
    hold()
    return 2


@step
async def wait_async() -> int:
    await hold_async()
    return 2


@step(idempotent=False)
def effect_sync() -> int:
    hold()
    note("effect")
    return 2


@step(idempotent=False)
async def effect_async() -> int:
    await hold_async()
    note("effect")
    return 2


@step
def last() -> int:
    note("last")
    return 4


@step
def sync_root(effect: bool) -> int:
    return first() + (effect_sync if effect else wait_sync)() + last()


@step
async def async_root(effect: bool) -> int:
    return first() + await (effect_async if effect else wait_async)() + last()


@step
def swallows(effect: bool) -> int:
    try:
        return wait_sync()
    except BaseException:
        return -1


@step
def tick(number: int) -> int:
    return number


@step
def busy(count: int) -> int:
    note("holding")
    return sum(tick(number) for number in range(count))


@step
def poisons_later() -> None:
    time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGKILL)


@step
def waits_then_ships() -> Order:
    hold()
    return ship("tea")


@step
async def wait_apart(_: int) -> int:
    return await wait_async()


in_subprocess = spawn("in_subprocess", wait_apart, subprocess=True)
detach = spawn.detached("detach", wait_apart)


@step
async def with_children(_: bool) -> int:
    child = await detach(1)
    return await in_subprocess(2) + await child.wait()
