import pytest

from noetic_otel import Runtime


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture
def runtime(tmp_path):
    with Runtime(tmp_path / "store.db") as made:
        yield made
