"""What `prune` removes from a store goes from the file of its index too, and the rest stays."""

from contextlib import closing

import duckdb
import pytest

from noetic_otel import Runtime, _index, schedule, step
from noetic_otel._index import from_store
from noetic_otel._store import open_store
from noetic_otel._store.pruning import prune
from tests.index.engines import tables
from tests.index.test_updates import counted, location, nothing  # noqa: F401
from tests.support.lab import die


def holds(index, text):
    return any(text.encode() in path.read_bytes() for path in index.folder.iterdir())


@pytest.mark.parametrize("before", ["indexed", "deleted by an update", "no room"])
def test_a_pruned_run_leaves_nothing_in_the_file(location, monkeypatch, before):  # noqa: F811
    def full(*args, **kwargs):
        raise OSError

    with closing(open_store(location)) as store, Runtime(store) as runtime:
        runtime.run_sync(nothing, run_id="secret-id", labels={"customer": "secret-label"})
        runtime.submit(nothing, run_id="queued", labels={"customer": "stays"})
        (index := _index.of_store(store)).update()
        runtime.prune(older_than=0, dry_run=True)
        assert holds(index, "secret-id") and holds(index, "secret-label")

        connect = duckdb.connect
        built = counted(monkeypatch, from_store, "add_run", lambda rows, key, run, at: run.run_id)
        if before == "no room":
            monkeypatch.setattr(duckdb, "connect", full)
        elif before != "indexed":
            monkeypatch.setattr(store.database, "let_others_write", index.update)
        assert runtime.prune(older_than=0).runs == ["secret-id"]
        assert built == [] and not holds(index, "secret")
        assert holds(index, "queued") == (before != "no room")
        monkeypatch.setattr(duckdb, "connect", connect)
        assert index.query("SELECT run_id FROM runs").rows == [("queued",)]
        assert built == ["queued"] * (before == "no room")


def test_pruned_ticks_go_and_their_run_stays_for_a_reader_that_does_not_update(lab):
    ticks = []

    @step
    def tick(_):
        ticks.append(None)
        die(len(ticks) == 5)

    lab.kill(schedule("poll", tick, interval=0), None)
    with closing(open_store(lab.store)) as store, Runtime(store):
        (index := _index.of_store(store)).update()
        before = len(index.query("SELECT * FROM steps").rows)
        assert prune(store, older_than=0).ticks
        assert 0 < len(index.query("SELECT * FROM steps").rows) < before
        (afresh := _index.of_store(store, content=True)).update()
        assert tables(index)["steps"] == tables(afresh)["steps"]
        afresh.close()
