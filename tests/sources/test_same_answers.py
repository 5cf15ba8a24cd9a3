"""A real run, killed and resumed, rebuilds the same wherever its spans are read from."""

import signal
import subprocess
import sys

import pytest

from noetic_otel.rebuild import audit_run, rebuild_ledger, rebuild_run
from noetic_otel.store import open_store
from tests.sources.fake_servers import jaeger, serving, tempo
from tests.sources.samples import FORMATS, read

PROGRAM = """
import os, signal, sys
from noetic_otel import Retention, Runtime, step

@step
def work(number: int) -> str:
    if number == 6 and sys.argv[2] == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    return "x" * (5000 if number == 4 else 5)

@step
def main() -> int:
    return sum(len(work(number)) for number in range(8))

retention = Retention(max_entries=3, max_entry_bytes=1000)
with Runtime(store=sys.argv[1], retention=retention) as runtime:
    runtime.run_sync(main, run_id="job")
"""


def answers(spans):
    run = rebuild_run(spans, "job")
    return rebuild_ledger(run), audit_run(run)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    path = tmp_path_factory.mktemp("run") / "store.db"
    for fate, status in [("die", -signal.SIGKILL), ("live", 0)]:
        assert subprocess.run([sys.executable, "-c", PROGRAM, path, fate]).returncode == status
    store = open_store(str(path), create=False)
    try:
        spans = list(store.spans("job"))
    finally:
        store.close()
    _, audit = answers(spans)
    assert {finding.cause for finding in audit.findings} == {"evicted", "oversize"}
    return spans


@pytest.mark.parametrize("form", FORMATS)
def test_from_a_file(form, stored, saved):
    assert answers(read(saved(FORMATS[form](stored)), run_id="job")[0]) == answers(stored)


@pytest.mark.parametrize("server", [jaeger, tempo])
def test_from_a_server(server, stored):
    with serving(server(stored)) as url:
        assert answers(read(url, run_id="job")[0]) == answers(stored)
