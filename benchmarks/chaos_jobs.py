"""The work of ``benchmarks/chaos.py``: orders that each take one payment."""

import os
import time

import anyio

from noetic_otel import current_run, parallel, step
from tests.support.payments import pay


@step
async def price(item: int) -> int:
    await anyio.sleep(0.05 + item % 7 / 50)
    return item * 3


prices = parallel.map("prices", price, concurrency=2)


def take_payment(order: int) -> str:
    time.sleep(0.15)
    receipt = pay(int(os.environ["BANK_PORT"]), order, current_run().idempotency_key)
    time.sleep(0.15)
    return receipt


@step(idempotent=False, needs_approval=lambda order: order % 10 == 0)
async def charge(order: int) -> str:
    return await anyio.to_thread.run_sync(take_payment, order)


@step(idempotent=False)
def charge_sync(order: int) -> str:
    return take_payment(order)


@step
def pack(item: int) -> int:
    time.sleep(0.1)
    return item * 3


@step
async def order(number: int) -> tuple[int, str]:
    total = sum(await prices([number, number + 1, number + 2]))
    receipt = await charge(number)
    return total + await price(number + 3), receipt


@step
def order_sync(number: int) -> tuple[int, str]:
    total = sum(pack(number + offset) for offset in range(3))
    receipt = charge_sync(number)
    return total + pack(number + 3), receipt
