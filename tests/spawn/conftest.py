import pytest

from noetic_otel import Runtime


@pytest.fixture
def runtime():
    with Runtime(":memory:") as made:
        yield made
