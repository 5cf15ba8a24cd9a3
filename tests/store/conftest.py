import pytest

from noetic_otel.store import open_store
from tests.support.postgres import postgres, postgres_url  # noqa: F401


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.db"


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
def location(request, path):
    return str(path) if request.param == "sqlite" else request.getfixturevalue("postgres_url")


@pytest.fixture
def store(location):
    store = open_store(location)
    yield store
    store.close()
