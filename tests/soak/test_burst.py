"""A burst of steps against each bad endpoint, beside the same burst with no endpoint.

The bounds are loose, since they must hold on a busy machine: they catch a run that waits for the
endpoint, or a backlog kept in memory.
"""

import json
from contextlib import closing
from types import SimpleNamespace

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from noetic_otel import Runtime
from noetic_otel.store import open_store
from tests.support import otlp
from tests.support.otlp import Answer, Receiver
from tests.support.processes import Processes

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1800)]

ANSWERS = {
    "slow": Answer(delay=0.5),
    "hanging": Answer(hang=True),
    "429": Answer(429, retry_after=2),
    "503": Answer(503),
    "partial": Answer(reject=3),
}
TAKE_NOTHING = ("down", "hanging", "429", "503")


def run_burst(folder, scale, env):
    with Processes(folder) as processes:
        process = processes.python("-m", "tests.soak.burst", scale.steps, scale.patience, env=env)
        assert process.wait() == 0, process.said()
    return json.loads((folder / "costs.json").read_text()), process.said()


@pytest.fixture(scope="module")
def unexported(tmp_path_factory, scale):
    return run_burst(tmp_path_factory.mktemp("unexported"), scale, {})[0]


def ids_and_names(body):
    """Decoding whole spans would make the receiver the slowest part."""
    return [
        SimpleNamespace(span_id=span.span_id.hex(), name=span.name)
        for group in ExportTraceServiceRequest.FromString(body).resource_spans
        for scope in group.scope_spans
        for span in scope.spans
    ]


@pytest.mark.parametrize("fault", [*TAKE_NOTHING, "slow", "413", "partial", "one_400", "one_500"])
def test_every_span_arrives_or_is_reported(
    tmp_path, monkeypatch, scale, figures, unexported, fault
):
    monkeypatch.setattr(otlp, "decode_request", ids_and_names)
    with Receiver(max_bytes=64 << 10 if fault == "413" else None) as receiver:
        receiver.always(ANSWERS.get(fault))
        if fault == "down":
            receiver.stop()
        elif fault.startswith("one_"):
            # This is a run's first span, so all the others are behind it.
            receiver.refuse = lambda span: span.name.startswith("attempt.start")
            receiver.refusal = int(fault[-3:])
        env = receiver.env | {"OTEL_BSP_SCHEDULE_DELAY": "500"}
        patience = scale.patience if fault in TAKE_NOTHING else 30
        costs, said = run_burst(tmp_path, scale._replace(patience=patience), env)

        with closing(open_store(tmp_path / "store.db")) as store:
            stored = {span.span_id for span in store.spans("burst")}
            waiting = store.counts().unsent
            receiver.always(None)
            if fault == "down":
                receiver.start()
            Runtime(store, endpoint=receiver.url).close()
            counts = store.counts()
    arrived = {span.span_id for span in receiver.spans}
    figures.update(
        costs, waited=waiting, arrived=len(arrived), refused=counts.refused, unexported=unexported
    )

    assert len(stored) == scale.steps + 3
    assert arrived <= stored
    assert (len(stored - arrived), counts.unsent) == (counts.refused, 0)
    assert ("refused" in said) == bool(counts.refused) == fault.startswith(("one_", "partial"))
    assert counts.refused == 1 or not fault.startswith("one_")
    if fault in TAKE_NOTHING:
        assert f"{len(stored):,} spans could not be sent" in said
        assert costs["close_seconds"] < (0 if fault == "down" else patience) + 10
    else:
        assert waiting == 0
    assert costs["cpu_us_per_step"] < 2.5 * unexported["cpu_us_per_step"]
    assert costs["asleep_seconds"] < costs["run_seconds"] / 2 + 1
    assert costs["peak_mb"] < unexported["peak_mb"] + 40
