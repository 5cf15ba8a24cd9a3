"""How an agent's CPU time, store and trace grow with its turns.

    python benchmarks/agent_growth.py [TURNS ...]

Each turn is one scripted model call and one call of a tool that is not idempotent, on SQLite, with
content capture on. It exits with 1 if growth is not linear, or if 100 turns pass 3 MB.
"""

import io
import sys
import tempfile
import time
from pathlib import Path

from noetic_otel import Runtime
from noetic_otel.agent import Agent, tool
from noetic_otel.models import Reply, ScriptedModel, TokenUsage
from noetic_otel.sources import write_spans
from noetic_otel.store import open_store

REPLY = Reply("I will look that up.", calls=[("look_up", {"key": "a"})], usage=TokenUsage(50, 10))


@tool
async def look_up(key: str) -> str:
    """Find the value of a key."""
    return f"The value of {key} is 42."


def measure(turns: int) -> tuple[float, int, int]:
    """CPU seconds, and the bytes of the store and of the trace as OTLP JSON."""
    model = ScriptedModel(lambda _: REPLY)
    agent = Agent("clerk", model, tools=[look_up], instructions="Be brief.", max_turns=turns)
    with tempfile.TemporaryDirectory() as folder:
        location = Path(folder, "store.db")
        with Runtime(location, capture_content=True) as runtime:
            began = time.process_time()
            result = runtime.run_sync(agent, "Look things up.", run_id="growth")
            seconds = time.process_time() - began
        assert result.turns == turns
        stored = sum(file.stat().st_size for file in Path(folder).glob("store.db*"))
        store, trace = open_store(location), io.BytesIO()
        write_spans(store.spans("growth"), trace)
        store.close()
    return seconds, stored, trace.tell()


def main() -> int:
    measure(5)
    sizes = {}
    print("turns  CPU ms/turn  store MB  trace MB")
    for turns in sorted(map(int, sys.argv[1:])) or (100, 400, 1600):
        seconds, stored, trace = min(measure(turns) for _ in range(3))
        sizes[turns] = stored + trace
        print(f"{turns:5}  {seconds / turns * 1e3:11.2f}  {stored / 1e6:8.2f}  {trace / 1e6:8.2f}")
    per_turn = [size / turns for turns, size in sizes.items()]
    return int(per_turn[-1] > 1.1 * per_turn[0] or sizes.get(100, 0) > 3e6)


if __name__ == "__main__":
    sys.exit(main())
