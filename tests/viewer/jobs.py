"""Real runs for the viewer to show. Their models are scripted, so their prices are made up."""

import asyncio
import time
from contextlib import suppress

from noetic_otel import RunPaused, loop, parallel, step, until
from noetic_otel.agent import Agent, tool
from noetic_otel.models import Price, Reply, ScriptedModel
from tests.support.traces import attempt, die, spend

TOPICS = ["pricing", "latency", "security", "support"]


@step
async def plan(question: str) -> list[str]:
    await asyncio.sleep(0.06)
    spend(1800, 0.0071)
    return TOPICS


@step
async def search(topic: str) -> str:
    await asyncio.sleep(0.02 + 0.012 * TOPICS.index(topic))
    return topic


@step
async def summarise(topic: str) -> str:
    await asyncio.sleep(0.11 - 0.01 * len(topic))
    spend(900 * len(topic), 0.003 * len(topic))
    return topic.title()


@step
async def read_up(topic: str) -> str:
    return await summarise(await search(topic))


@step
async def draft(notes: list[str]) -> str:
    await asyncio.sleep(0.1)
    spend(14_000, 0.063)
    return " ".join(notes) * 200


@step
async def revise(version: int) -> int:
    await asyncio.sleep(0.05)
    if version == 2:
        # Its last sign of life is then well after its start.
        await search(TOPICS[0])
        die()
    spend(5200, 0.024)
    return version + 1


sources = parallel.map("sources", read_up, concurrency=4)
review = loop("review", revise, until=until.max_steps(4))


@step
async def research(question: str) -> int:
    await draft(await sources(await plan(question)))
    return await review(0)


def killed_research(store, run_id="research-1"):
    """Killed in its loop and resumed. Its draft is too large for the ledger, so it runs twice."""
    for kill in (True, False):
        attempt(store, research, "Which vendor?", run_id=run_id, kill=kill, max_entry_bytes=4096)


@step
def item(number: int) -> int:
    spend(1000, 0.01)
    return number


@step
def batch(count: int) -> int:
    total = sum(item(number) for number in range(count))
    die()
    return total


def evicting_batch(store, run_id="batch-1"):
    """Twelve steps against a cap of eight, and a kill."""
    for kill in (True, False):
        attempt(store, batch, 12, run_id=run_id, kill=kill, max_entries=8)


@step
def add_one(number: int) -> int:
    return number + 1


count_up = loop("count_up", add_one, until=until.max_steps(300))


def long_loop(store, run_id="loop-1"):
    attempt(store, count_up, 0, run_id=run_id)


@step(idempotent=False, needs_approval=True)
def refund(order: str) -> str:
    return order


@step
def handle_claim(order: str) -> str:
    add_one(1)
    return refund(order)


def paused_claim(store, run_id="claim-1"):
    with suppress(RunPaused):
        attempt(store, handle_claim, "A-17", run_id=run_id)


@step
def parse(text: str) -> int:
    time.sleep(0.002)
    return int(text)


@step
def import_rows(rows: list[str]) -> int:
    return sum(parse(row) for row in rows)


def imports(store):
    """Two runs that part at their third step, where the second fails."""
    attempt(store, import_rows, ["1", "2", "3", "4"], run_id="import-1")
    with suppress(ValueError):
        attempt(store, import_rows, ["1", "2", "x", "4"], run_id="import-2", capture_content=True)


@tool(idempotent=True)
def find_order(order: str) -> dict[str, str]:
    """Look an order up."""
    return {"order": order, "status": "shipped", "arrives": "Friday"}


def support_turn(store, run_id, question, session_id="ticket-88"):
    script = [Reply("Let me look.", calls=[("find_order", {"order": "A-17"})]), "It comes Friday."]
    model = ScriptedModel(script, price=Price(input=3, output=15))
    agent = Agent("support", model, tools=[find_order], instructions="Help with orders.")
    attempt(store, agent, question, run_id=run_id, session_id=session_id, capture_content=True)


def routed_workflow(store, run_id="triage-1"):
    from noetic_otel.workflow import Registry, workflow

    def ask(name):
        return {"kind": "call_model", "id": name, "instructions": name}

    route = {"kind": "conditional", "id": "route", "default": ask("answer")}
    route["routes"] = [{"match": "refund", "target": ask("escalate")}]
    root = {"kind": "sequence", "id": "triage", "steps": [ask("classify"), route]}
    registry = Registry(model=ScriptedModel(lambda request: "question"))
    attempt(store, workflow({"version": 1, "root": root}, registry), "Hello", run_id=run_id)
