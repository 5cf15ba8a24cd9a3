"""Runs that a released version left waiting, scheduled or streamed still go on."""

import shutil
import time
from pathlib import Path

import anyio
import pytest

from noetic_otel import Runtime, Worker
from tests.compat import waiting
from tests.compat.model_calls import SAID
from tests.support.command import command
from tests.support.providers import ProviderServer

STORES = sorted((Path(__file__).parent / "samples").glob("*/waiting.db"))


@pytest.fixture(params=STORES, ids=lambda path: path.parent.name)
def store(request, tmp_path):
    waiting.ran.clear()
    return shutil.copy(request.param, tmp_path)


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
def test_a_waiting_run_wakes_and_repeats_nothing(store):
    with ProviderServer() as server, Runtime(store) as runtime:
        waiting.reach["base_url"] = f"{server.url}/v1"
        assert waiting.payments.handle(runtime, "waiting").send("receipt")
        Worker(runtime, [waiting.follow_up]).run_sync(until_idle=True)
        result = runtime.submit(waiting.follow_up, run_id="waiting").result_sync()

    assert result == (True, "None is left.", [0.0, 0.2], SAID, "channel_timeout", "receipt")
    assert (waiting.ran, server.requests) == ([], [])


def test_a_scheduled_run_keeps_its_time(store):
    with Runtime(store) as runtime:
        run = runtime.submit(waiting.remind, "acme", run_id="scheduled")
        Worker(runtime, [waiting.remind]).run_sync(until_idle=True)
        assert run.status == "scheduled"
        runtime.requeue("scheduled")
        Worker(runtime, [waiting.remind]).run_sync(until_idle=True)
        assert run.result_sync() == "reminded acme"


def test_labels_are_read(store):
    query = "SELECT run_id, name, value FROM labels"
    assert command("sql", query, "--store", store, "--json").json == [
        {"run_id": "waiting", "name": "customer", "value": "acme"}
    ]


def test_a_stream_is_read(store, clock):
    # Events are kept for minutes only.
    clock.ahead = -time.time() / 2

    async def text():
        with Runtime(store) as runtime:
            events = runtime.events("streamed")
            return "".join([it.data["text"] async for it in events if it.type == "text_delta"])

    assert anyio.run(text) == "We have 40 bolts."
