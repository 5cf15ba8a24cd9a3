"""The program that wrote `waiting.db`, from 0.2.0 on. Add to it, but never change what is here."""

import asyncio
from datetime import timedelta

from noetic_otel import RunFailure, channel, sleep, step, uuid4
from noetic_otel.agent import Agent
from noetic_otel.models import ScriptedModel
from tests.compat.model_calls import with_the_sdk

CENTURY = timedelta(days=36_500)
ran = []
reach = {"api_key": "unused"}
payments = channel("payments", external=True)
teller = Agent("teller", ScriptedModel(["We have 40 bolts."]))


@step(idempotent=False)
def reserve(reference: str) -> str:
    ran.append("reserve")
    return reference


@step
def stock() -> int:
    ran.append("stock")
    raise LookupError("None is left.")


@step
async def quote(seconds: float) -> float:
    ran.append("quote")
    await asyncio.sleep(seconds)
    return seconds


@step
async def follow_up():
    reference = str(uuid4())
    reserved = reserve(reference) == reference
    try:
        left = stock()
    except LookupError as error:
        left = str(error)
    quotes = [await it for it in asyncio.as_completed([quote(0.2), quote(0.0)])]
    said = await with_the_sdk(reach)
    await sleep(0.01)
    try:
        early = await payments.recv(timeout=0.01)
    except RunFailure as error:
        early = error.kind
    return reserved, left, quotes, said, early, await payments.recv(timeout=CENTURY)


@step
def remind(customer: str) -> str:
    return f"reminded {customer}"
