"""Through a real PgBouncer in transaction mode, where no transaction has the last one's session."""

import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psycopg
import pytest

from noetic_otel import Runtime
from noetic_otel.store import open_store
from noetic_otel.testing.store_conformance import StoreConformance
from tests.operate import jobs
from tests.support.command import command
from tests.support.otlp import free_port
from tests.support.processes import wait_until

PGBOUNCER = Path(__file__).parents[2] / ".cache" / "pgbouncer" / "pgbouncer"

pytestmark = [
    pytest.mark.postgres,
    pytest.mark.skipif(not PGBOUNCER.exists(), reason="`make test-postgres` found no PgBouncer"),
]


@pytest.fixture
def pooled_url(postgres, postgres_url, tmp_path):
    port, schema = free_port(), postgres_url.rpartition("%3D")[2]
    (tmp_path / "users").write_text(f'"noetic" "{postgres.password}"\n')
    (tmp_path / "pgbouncer.ini").write_text(f"""
[databases]
shop = host=127.0.0.1 port={postgres.port} dbname=postgres connect_query='SET search_path={schema}'
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = plain
auth_file = {tmp_path / "users"}
pool_mode = transaction
server_round_robin = 1
""")

    def listens():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    # It refuses to go on as root.
    user = ["--user=nobody"] if os.geteuid() == 0 else []
    with subprocess.Popen([PGBOUNCER, "--quiet", *user, tmp_path / "pgbouncer.ini"]) as pooler:
        try:
            wait_until(listens)
            url = f"postgresql://noetic:{postgres.password}@127.0.0.1:{port}/shop"
            # Two transactions at once leave it two sessions, which it then lends in turn.
            with psycopg.connect(url) as one, psycopg.connect(url) as two:
                one.execute("SELECT 1"), two.execute("SELECT 1")
            yield url
        finally:
            pooler.kill()


class TestThroughAPooler(StoreConformance):
    @pytest.fixture
    def connect(self, pooled_url):
        return lambda: open_store(pooled_url)


def test_two_runtimes_that_share_the_sessions_finish_their_runs(pooled_url):
    with Runtime(pooled_url) as one, Runtime(pooled_url) as two, ThreadPoolExecutor(12) as threads:

        def run(number):
            return (one, two)[number % 2].run_sync(jobs.tick, number, run_id=f"run-{number}")

        assert list(threads.map(run, range(12))) == list(range(12))
    assert command("audit", "run-11", "--store", pooled_url, "--json").json["verdict"] == "clean"
