import pytest

from noetic_otel.store import open_store
from noetic_otel.testing.store_conformance import StoreConformance


class TestMemory(StoreConformance):
    @pytest.fixture
    def connect(self):
        store = open_store(":memory:")
        return lambda: store


class TestSqlite(StoreConformance):
    @pytest.fixture
    def connect(self, path):
        return lambda: open_store(path)


@pytest.mark.postgres
class TestPostgres(StoreConformance):
    @pytest.fixture
    def connect(self, postgres_url):
        return lambda: open_store(postgres_url)
