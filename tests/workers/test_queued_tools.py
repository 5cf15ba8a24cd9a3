"""A run that is taken over while a side effect waits for a thread."""

import anyio
import pytest

from noetic_otel import RunFailure, Runtime
from noetic_otel.agent import Agent, tool
from noetic_otel.models import Reply, ScriptedModel

pytestmark = pytest.mark.postgres

LEASE = 1.0


@pytest.fixture
def runtime(postgres_url, monkeypatch):
    monkeypatch.setenv("NOETIC_LEASE_SECONDS", str(LEASE))
    with Runtime(postgres_url) as runtime:
        yield runtime


@pytest.mark.parametrize("is_taken", [True, False])
def test_a_tool_that_waited_for_a_thread_begins_only_if_the_run_is_still_ours(
    runtime, postgres, postgres_url, is_taken
):
    paid = []

    @tool
    def pay() -> None:
        """Pay."""
        paid.append(1)

    model = ScriptedModel([Reply(calls=[("pay", {})]), Reply("done")])

    async def hog(threads):
        async with threads:
            while not threads.statistics().tasks_waiting:
                await anyio.sleep(0.01)
            if is_taken:
                postgres.execute("UPDATE noetic_runs SET token = token + 1", postgres_url)
            await anyio.sleep(LEASE * 0.6)

    async def main():
        threads = anyio.to_thread.current_default_thread_limiter()
        threads.total_tokens = 1
        async with anyio.create_task_group() as group:
            group.start_soon(hog, threads)
            try:
                return (await runtime.run(Agent("clerk", model, tools=[pay]), "go")).text
            except RunFailure as failure:
                return failure.kind

    assert (anyio.run(main), paid) == (("lease_lost", []) if is_taken else ("done", [1]))
