"""A call that a deploy cuts short is no error of a model's or a tool's. One that is killed is."""

import os
import signal
from contextlib import closing

import anyio
import pytest

from noetic_otel import Runtime, _index
from noetic_otel._dashboards import BOARDS
from noetic_otel._dashboards.selection import Values
from noetic_otel._runtime.driving import shutdown
from noetic_otel._store import open_store
from noetic_otel.agent import Agent, tool
from noetic_otel.models import Reply, ScriptedModel


def cut_short(store, where, number):
    def reply(request):
        os.kill(os.getpid(), number)
        return Reply("Never", delay=3600)

    @tool
    async def search() -> str:
        """Search."""
        os.kill(os.getpid(), number)
        await anyio.sleep_forever()

    model = ScriptedModel(reply if where == "model" else [Reply(calls=[("search", {})])])
    if not (child := os.fork()):
        try:
            shutdown._CUT_SECONDS = 600
            agent = Agent("helper", model=model, tools=[search])
            Runtime(store, shutdown_grace=0).run_sync(agent, "Hello", run_id=number.name)
        finally:
            os._exit(0)
    os.waitpid(child, 0)


@pytest.mark.parametrize("where", ["model", "tool"])
def test_only_a_killed_call_is_an_error(tmp_path, where):
    for number in (signal.SIGTERM, signal.SIGKILL):
        cut_short(tmp_path / "store.db", where, number)
    board = BOARDS["models"](Values(0, 2**42, 1000, {}))
    panels = {it.title: it.sql for section in board.sections.values() for it in section}
    with closing(open_store(tmp_path / "store.db")) as store, Runtime(store):
        (index := _index.of_store(store)).update()
        # With no type of their own, the Collector gives them the one that the alert leaves out.
        cut = f"SELECT interrupted_by, error_type FROM {where}_calls WHERE outcome = 'interrupted'"
        assert sorted(index.query(cut).rows) == [("kill", None), ("shutdown", None)]
        assert [row[-1] for row in index.query(panels[f"{where.title()} errors"]).rows] == [1]
        assert index.query(panels["Errors"]).rows == [(int(where == "model"),)]
        # Either model call may have been billed. The scripted model has no price.
        assert index.query(panels["Unpriced calls"]).rows == [(2,)]
