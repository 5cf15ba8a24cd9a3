from contextlib import contextmanager

import pytest

from scripts.stack import Stack, free_ports


@contextmanager
def _running(folder):
    """The shipped configs with other addresses. A second Jaeger takes Tempo's spans."""
    with Stack(folder / "tempo", free_ports()) as stand_in:
        stand_in.start_jaeger()
        tempo = stand_in.address("JAEGER_OTLP")
        with Stack(folder, free_ports(), tempo=tempo, scrape_interval="1s") as stack:
            stack.start()
            yield stack, stand_in


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with _running(tmp_path_factory.mktemp("stack")) as pair:
        yield pair


@pytest.fixture(scope="module")
def stack(servers):
    return servers[0]


@pytest.fixture(scope="module")
def tempo_stand_in(servers):
    return servers[1]
