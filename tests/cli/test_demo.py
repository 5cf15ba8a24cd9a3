import shlex

import pytest

from tests.support.command import command


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_demo_shows_every_kind_of_thing_and_its_next_steps_work():
    first = command("demo")

    assert first.status == 0, first.err
    for sight in (
        "parallel.path",
        "verdict",
        "channel.warning",
        "replay",
        "ledger drop",
        "SIGKILL",
    ):
        assert sight in first.out
    audit = command("audit", "--json").json
    assert [attempt["outcome"] for attempt in audit["attempts"]] == ["interrupted", "completed"]
    for line in first.out.partition("Try next")[2].strip().splitlines():
        result = command(*shlex.split(line, comments=True)[1:])
        assert result.status == (1 if "audit" in line.split() else 0), result.err


def test_it_runs_twice_and_on_a_folder_of_one_file(tmp_path):
    (folder := tmp_path / "notes").mkdir()
    (folder / "only.txt").write_text("just these words\n")
    (folder / "picture.png").write_bytes(b"\x89PNG\0")

    assert all("1 file, 1 line, 3 distinct words" in command("demo", folder).out for _ in range(2))
    assert sorted(run["run_id"] for run in command("runs", "--json").json) == ["demo-1", "demo-2"]


@pytest.mark.parametrize(("folder", "cause"), [(".", "holds no text file"), ("no", "not a folder")])
def test_a_folder_with_nothing_to_index_is_refused_before_a_store_is_made(tmp_path, folder, cause):
    result = command("demo", folder)
    assert (result.status, cause in result.err, list(tmp_path.iterdir())) == (2, True, [])
