import pytest

from tests.support.postgres import Postgres


@pytest.fixture(scope="module")
def postgres():
    """A server on which nobody else's commit flushes the log."""
    with Postgres() as server:
        server.execute("ALTER SYSTEM SET autovacuum = off")
        server.execute("SELECT pg_reload_conf()")
        yield server


@pytest.fixture(autouse=True)
def quiet_heartbeat(monkeypatch):
    """Each beat waits for the disk, and takes all earlier commits there with it."""
    monkeypatch.setenv("NOETIC_LEASE_SECONDS", "3600")
