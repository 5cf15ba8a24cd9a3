import pytest

from noetic_otel import Runtime
from tests.operate.conftest import processes  # noqa: F401
from tests.support.postgres import postgres, postgres_url  # noqa: F401


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
def store(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if request.param == "postgres":
        return request.getfixturevalue("postgres_url")
    return str(tmp_path / "runs.db")


@pytest.fixture
def runtime(store):
    with Runtime(store) as opened:
        yield opened
