import pytest

from tests.support.command import command
from tests.viewer import jobs
from tests.viewer.harness import viewer


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("viewer") / "store.db"
    jobs.long_loop(path)
    jobs.imports(path)
    jobs.paused_claim(path)
    jobs.support_turn(path, "turn-1", "Where is order A-17?")
    jobs.evicting_batch(path)
    jobs.support_turn(path, "turn-2", "And now?")
    demo = command("demo", "--store", path)
    assert demo.status == 0, demo.err
    return path


@pytest.fixture(scope="session")
def served(store):
    with viewer(store.parent, "--store", store, "--otlp") as running:
        yield running
