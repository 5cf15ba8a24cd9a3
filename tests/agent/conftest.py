import pytest

from tests.agent.harness import Harness


@pytest.fixture
def harness(tmp_path):
    with Harness(tmp_path / "store.db") as made:
        yield made


@pytest.fixture(params=["asyncio", "trio"])
def either_loop(request, harness):
    harness.backend = request.param
