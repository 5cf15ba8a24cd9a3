import sys

import pytest

from noetic_otel import Runtime
from tests.support.processes import Processes


@pytest.fixture
def processes(tmp_path):
    with Processes(tmp_path) as started:
        yield started


@pytest.fixture
def store(tmp_path, monkeypatch):
    """Loading a step adds its folder to the path, which must not outlast the test."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("NOETIC_STORE", str(tmp_path / "runs.db"))
    return str(tmp_path / "runs.db")


@pytest.fixture
def runtime(store):
    with Runtime(store) as opened:
        yield opened
