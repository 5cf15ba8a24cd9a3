"""A workflow that uses all that a resume needs, and that can SIGKILL itself part of the way."""

import os
import random
import signal
from dataclasses import dataclass
from pathlib import Path

from noetic_otel import Runtime, channel, current_run, parallel, step
from noetic_otel.agent import Agent, call_model, tool
from noetic_otel.models import Reply, ScriptedModel

mail = channel("mail", external=True)


def ran(name):
    with open("ran.txt", "a") as lines:
        print(name, file=lines)
    if os.path.exists(f"kill-{name}"):
        os.remove(f"kill-{name}")
        os.kill(os.getpid(), signal.SIGKILL)


def history():
    return Path("ran.txt").read_text().split()


@dataclass
class Page:
    url: str
    body: bytes


@step
def fetch(url: str) -> Page:
    ran("fetch")
    current_run().state["fetched"] = url
    return Page(url, random.Random(1).randbytes(90_000))


@step
async def quick(_):
    ran("quick")
    return "quick"


@step(idempotent=False)
def charge(amount: int) -> str:
    Path("key.txt").write_text(current_run().idempotency_key)
    ran("charge")
    return f"paid {amount}"


@step(idempotent=False)
def ship() -> str:
    ran("ship")
    return "shipped"


@step
def price() -> int:
    ran("price")
    return int(os.environ.get("PRICE", "5"))


@step
def summarise(page: Page) -> int:
    ran("summarise")
    return len(page.body)


@tool(idempotent=True)
def look(word: str) -> str:
    """Look a word up."""
    ran(f"look-{word}")
    return word.upper()


def model(*script):
    return ScriptedModel(list(script))


looks = [Reply(calls=[("look", {"word": word})]) for word in "ab"]
agent = Agent("reader", model(*looks, "read"), tools=[look])
ask = call_model("ask", model("first", "second", "third"))
race = parallel("race", [quick], mode="race")


@step
async def main(url: str):
    page = fetch(url)
    parts = [await mail.recv(), await race(), await ask("one"), (await agent("go")).text]
    parts += [await ask("two"), charge(price()), summarise(page), ship(), await ask("three")]
    return [*parts, current_run().state["fetched"]]


RESULT = ["hi", "quick", "first", "read", "second", "paid 5", 90_000, "shipped", "third", "u"]
ONCE = ["fetch", "quick", "look-a", "look-b", "price", "charge", "summarise", "ship"]


def start(store="old.db", **options):
    with Runtime(store, **{"capture_values": True, **options}) as runtime:
        mail.handle(runtime, "r").send("hi")
        return runtime.run_sync(main, "u", run_id="r")
