import os

import pytest

from noetic_otel.store import open_store
from tests.support.otlp import Receiver


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("OTEL_", "NOETIC_STORE")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")


@pytest.fixture
def store(tmp_path):
    store = open_store(tmp_path / "store.db")
    yield store
    store.close()


@pytest.fixture(params=["http", "grpc"])
def receiver(request, monkeypatch):
    """The environment points at it."""
    with Receiver(request.param) as receiver:
        for name, value in receiver.env.items():
            monkeypatch.setenv(name, value)
        yield receiver
