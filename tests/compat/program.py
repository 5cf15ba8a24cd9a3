"""The program that wrote the samples. Add to it, but never change what is here."""

import os
import signal
from dataclasses import dataclass
from datetime import UTC, datetime

from noetic_otel import channel, current_run, loop, parallel, step, until
from noetic_otel.agent import Agent, tool
from noetic_otel.models import Reply, ScriptedModel

ran = []
doomed = False
jobs = channel("jobs")
inbox = channel("inbox", external=True)


@dataclass
class Order:
    items: tuple[str, ...]
    placed: datetime


@step
def load(name: str) -> Order:
    ran.append("load")
    current_run().state["seen"] = {name}
    jobs.try_send(b"\xff")
    return Order((name, "é"), datetime(2026, 1, 2, tzinfo=UTC))


@step(replay_key=str)
async def double(n: int) -> int:
    ran.append("double")
    return n * 2


@step(idempotent=False)
def charge(order: Order) -> str:
    ran.append("charge")
    return f"paid for {len(order.items)}"


@tool
def look_up(key: str) -> str:
    """Find the value of a key."""
    ran.append("look_up")
    return "42"


@tool(idempotent=True)
def think() -> str:
    """Take a moment."""
    if doomed:
        os.kill(os.getpid(), signal.SIGKILL)
    ran.append("think")
    return "done"


clerk = Agent(
    "clerk",
    ScriptedModel([Reply(calls=[("look_up", {"key": "a"})]), Reply(calls=[("think", {})]), "42."]),
    tools=[look_up, think],
)
greeter = Agent("greeter", ScriptedModel(["Hello.", "Hello again."]))


@step
async def job(name: str):
    order = load(name)
    doubled = await parallel.map("each", double)([1, 3])
    grown = await loop("grow", double, until=until.max_steps(2))(5)
    paid = charge(order)
    answer = await clerk("What is a?")
    seen, received = current_run().state["seen"], [jobs.try_recv(), inbox.try_recv()]
    return order, doubled, grown, paid, answer.text, seen, received


@step(idempotent=False, needs_approval=True)
def refund(amount: int) -> int:
    ran.append("refund")
    return amount
