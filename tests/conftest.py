import os

import pytest

from tests.support.lab import Lab

# Whatever the developer's shell exports, no test may send spans to it or write to that store.
for name in [name for name in os.environ if name.startswith("OTEL_") or name == "NOETIC_STORE"]:
    del os.environ[name]


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path)


@pytest.fixture(params=["asyncio", "trio"])
def each(tmp_path, request):
    """A lab on each event loop."""
    return Lab(tmp_path, request.param)
