"""A real PostgreSQL server on loopback, for tests marked ``postgres``.

Import the fixtures into a conftest. ``postgres_url`` is an empty store of the test's own, and
``postgres`` is the server, which a test may stop, start or crash.
"""

import glob
import itertools
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tests.support.otlp import free_port
from tests.support.processes import wait_until

_ROOT = Path(__file__).parents[2]


def find_binaries():
    """The folder of the server's programs. `make test-postgres` installs them if need be."""
    on_path = shutil.which("initdb")
    for initdb in (
        *glob.glob(f"{_ROOT}/.cache/postgres/bin/initdb"),
        *sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb"), reverse=True),
        *([on_path] if on_path else []),
    ):
        return Path(initdb).resolve().parent
    raise RuntimeError("PostgreSQL is not installed. Run `make test-postgres`.")


class Postgres:
    def __init__(self):
        self.port = free_port()
        self.password = f"pw{secrets.token_hex(8)}"
        self._binaries = find_binaries()
        self._schemas = itertools.count()
        # The server refuses to run as root.
        self._user = "nobody" if os.geteuid() == 0 else None

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="noetic-postgres-"))
        (self._folder / "password").write_text(self.password)
        if self._user:
            shutil.chown(self._folder, self._user)
            shutil.chown(self._folder / "password", self._user)
        self._run(
            "initdb", "--no-sync", "--username=noetic", "--pwfile=password", "--encoding=UTF8",
            "--locale=C", "--auth=scram-sha-256",
        )  # fmt: skip
        self.start()
        return self

    def __exit__(self, *_):
        self.stop(crash=True, check=False)
        shutil.rmtree(self._folder)

    @property
    def url(self):
        return f"postgresql://noetic:{self.password}@127.0.0.1:{self.port}/postgres"

    def new_store_url(self):
        schema = f"store_{next(self._schemas)}"
        self.execute(f"CREATE SCHEMA {schema}")
        return f"{self.url}?options=-csearch_path%3D{schema}"

    def execute(self, sql, url=None):
        import psycopg

        with psycopg.connect(url or self.url, autocommit=True) as connection:
            cursor = connection.execute(sql)
            return cursor.fetchall() if cursor.description else None

    def has_a_lock_wait(self):
        return bool(self.execute("SELECT 1 FROM pg_stat_activity WHERE wait_event_type = 'Lock'"))

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k '' -c max_connections=200"
        self._run("pg_ctl", "start", "--wait", "--log=log", "-o", options)

    def stop(self, *, crash=False, check=True):
        """A crash skips the checkpoint, so the next start recovers from the write-ahead log."""
        self._run("pg_ctl", "stop", f"--mode={'immediate' if crash else 'fast'}", check=check)

    @contextmanager
    def crash_before_flushing(self):
        """As the block ends, the server crashes with whatever no commit in it has waited for."""
        sql = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'walwriter'"
        wait_until(lambda: self.execute(sql))
        ((writer,),) = self.execute(sql)
        wait_until(lambda: _stopped_while_idle(writer, self.execute))
        try:
            yield
        finally:
            os.kill(writer, signal.SIGKILL)
            self.stop(crash=True)
            self.start()

    def _run(self, program, *arguments, check=True):
        done = subprocess.run(
            [self._binaries / program, *arguments, "-D", self._folder / "data"],
            cwd=self._folder,
            user=self._user,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0 or not check, done.stdout + done.stderr


def _stopped_while_idle(pid, execute):
    """Stopped in the midst of a write, it would hold a lock that every commit needs."""
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    if execute(f"SELECT wait_event FROM pg_stat_activity WHERE pid = {pid}") == [
        ("WalWriterMain",)
    ]:
        return True
    os.kill(pid, signal.SIGCONT)
    return False


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    return postgres.new_store_url()
