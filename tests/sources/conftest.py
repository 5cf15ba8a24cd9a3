import pytest


@pytest.fixture
def saved(tmp_path):
    """Saves bytes under a name that gives nothing away."""

    def save(content, name="trace.dat"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        return path

    return save
