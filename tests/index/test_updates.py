"""An embedded index follows its source, reads only what is new, and is nobody's while idle."""

import gzip
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import pytest

from noetic_otel import Runtime, _index, step
from noetic_otel._index import database, from_files, from_spans, from_store
from noetic_otel._index.ahead import ahead
from noetic_otel._store import open_store
from noetic_otel.errors import UsageError
from tests.support.command import command
from tests.support.traces import attempt, chat, span, stored_spans, write_trace

RUNS = "SELECT run_id, status, spans FROM runs ORDER BY 1"


@step
def nothing(number=0):
    pass


def counted(monkeypatch, module, name, measure):
    """What each later call of that function was given."""
    calls, original = [], getattr(module, name)

    def counting(*args, **kwargs):
        calls.append(measure(*args))
        return original(*args, **kwargs)

    monkeypatch.setattr(module, name, counting)
    return calls


def current(index, sql=RUNS):
    index.update()
    return index.query(sql).rows


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
def location(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "store.db")
    return request.getfixturevalue("postgres_url")


def test_a_stores_index_follows_it_and_forgets_what_is_cleared(location, monkeypatch):
    built = counted(monkeypatch, from_store, "add_run", lambda rows, key, run, place: run.run_id)
    with closing(open_store(location)) as store, Runtime(store) as runtime:
        index = _index.of_store(store)

        @step
        def main():
            nothing()
            assert current(index)[-1] == ("secret-customer", "running", 4)
            nothing(1)
            assert current(index)[-1] == ("secret-customer", "running", 5)

        runtime.run_sync(nothing, run_id="old")
        runtime.submit(nothing, run_id="queued")
        runtime.run_sync(main, run_id="secret-customer")
        runtime.cancel("queued")
        expected = [("old", "completed", 3), ("secret-customer", "completed", 5)]
        assert [row for row in current(index) if row[:2] != ("queued", "cancelled")] == expected
        assert built.count("old") == 1

        def mentions():
            return [it for it in index.folder.iterdir() if b"secret-customer" in it.read_bytes()]

        assert mentions()
        runtime.clear("secret-customer")
        assert not mentions()
        assert [row[0] for row in index.query(RUNS).rows] == ["old", "queued"]
        runtime.prune(older_than=0)
        assert current(index) == []


def test_a_folder_is_read_only_where_it_has_changed(tmp_path, monkeypatch):
    def trace(number):
        return [span(1, trace=f"{number:032x}"), chat(2, 1, number, 0, trace=f"{number:032x}")]

    def line(number):
        return write_trace(tmp_path / "line", trace(number)).read_bytes()

    def append(data):
        with open(file, "ab") as stream:
            stream.write(data)

    def tokens():
        heard.clear()
        read.clear()
        return [it for (it,) in current(index, "SELECT input_tokens FROM runs ORDER BY 1")]

    (folder := tmp_path / "archive").mkdir()
    heard, file = [], folder / "traces.jsonl"
    index = _index.of_files([str(folder)], heard.append)
    read = counted(monkeypatch, from_spans, "chunks", len)
    append(b"".join(map(line, range(1, 201))) + line(201)[:50])
    assert (len(tokens()), len(heard)) == (200, 1)
    assert (len(tokens()), len(heard), read) == (200, 1, [])

    append(line(201)[50:] + line(202))
    assert (tokens()[-3:], heard) == ([200, 201, 202], [])
    assert sum(read) < 200

    file.rename(rotated := folder / "traces-1.jsonl")
    (folder / "more.gz").write_bytes(gzip.compress(line(300)))
    assert len(tokens()) == 203 and sum(read) < 200

    rotated.write_bytes(line(7) * 300)
    assert tokens() == [7, 300]
    rotated.unlink()
    assert tokens() == [300]


def test_a_large_source_that_another_process_reads_gives_the_same(tmp_path, monkeypatch):
    def indexed(name):
        (folder := tmp_path / name).mkdir()
        for part in range(6):
            write_trace(folder / f"{part}.jsonl", spans[part::6])
        with open(folder / "5.jsonl", "ab") as file:
            file.write(b'{"resourceSpans": [')
        heard = []
        rows = current(
            _index.of_files([str(folder)], heard.append), "SELECT * FROM runs ORDER BY 1"
        )
        return rows, [it.code for it in heard]

    traces = [f"{number:032x}" for number in range(1, 10)]
    spans = [it for id in traces for it in (span(1, trace=id), chat(2, 1, 5, 0, trace=id))]
    expected = indexed("here")
    monkeypatch.setattr(from_files, "_AHEAD_BYTES", 0)
    monkeypatch.setattr(database, "BATCH_SPANS", 3)
    read_here = counted(monkeypatch, from_spans, "chunks", len)
    assert (indexed("there"), read_here) == (expected, [])
    assert (len(expected[0]), len(expected[1])) == (9, 1)

    (tmp_path / "there" / "2.jsonl").write_bytes(b'{"resourceSpans": []}\n{"resourceSpans": 7}\n')
    with pytest.raises(UsageError, match=r"2\.jsonl.*line 2"):
        _index.of_files([str(tmp_path / "there")]).update()


def test_a_large_file_may_be_named_by_its_descriptor(tmp_path, monkeypatch):
    monkeypatch.setattr(from_files, "_AHEAD_BYTES", 0)
    with open(write_trace(tmp_path / "traces.jsonl", [span(1)]), "rb") as file:
        assert len(current(_index.of_files([f"/dev/fd/{file.fileno()}"]))) == 1


def test_the_death_of_the_reading_process_is_not_taken_for_the_end():
    with pytest.raises(UsageError, match="ended before it had read them all"):
        list(ahead(partial(signal.raise_signal, signal.SIGKILL)))


def test_a_long_live_run_is_not_built_again_for_every_batch(
    new_engine, clock, monkeypatch, tmp_path
):
    @step
    def long():
        for number in range(400):
            nothing(number)

    attempt(store := tmp_path / "store.db", long)
    spans = stored_spans(store)
    # A hundred spans are then as slow to build as 20,000 really are.
    monkeypatch.setattr(database, "_SPANS_A_SECOND", 10)
    built = counted(monkeypatch, from_spans, "add_run", lambda rows, key, run, at: len(run.nodes))
    engine, clock.speed = new_engine(), 0
    for start in range(0, len(spans), 40):
        engine.deliver(spans[start : start + 40], exact=False)
        clock.ahead += 3
    assert sum(built) < 2 * len(spans)
    assert engine.rows("SELECT COUNT(*) > 0 FROM backlog") == [(True,)]
    clock.ahead += 60
    assert engine.deliver(exact=False).rows(RUNS) == [("job", "completed", len(spans))]
    assert engine.rows("SELECT * FROM backlog") == []


def test_a_kill_or_damage_costs_nothing_but_time(tmp_path, monkeypatch):
    spans = [span(1, trace=f"{number:032x}") for number in range(1, 7)]
    index = _index.of_files([str(write_trace(tmp_path / "traces.jsonl", spans))])
    monkeypatch.setattr(database, "BATCH_SPANS", 2)
    script = f"""if True:
        import os
        from noetic_otel import _index
        from noetic_otel._index import database, from_spans
        database.BATCH_SPANS, keep, calls = 2, from_spans.keep, iter([0, 9])
        from_spans.keep = lambda *a, **k: (keep(*a, **k), os.kill(os.getpid(), next(calls)))
        _index.of_files([{str(tmp_path / "traces.jsonl")!r}]).update()"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    assert len(current(index)) == 6
    for junk in (b"", b"junk" * 9999):
        (index.folder / "index.duckdb").write_bytes(junk)
        assert len(current(index)) == 6


def test_threads_and_processes_share_an_index(tmp_path):
    attempt(store := tmp_path / "store.db", nothing)
    other = [sys.executable, "-m", "noetic_otel", "sql", RUNS, "--store", store]
    with closing(open_store(store)) as opened, ThreadPoolExecutor(2) as threads:
        index = _index.of_store(opened)
        assert current(index) == [("job", "completed", 3)]
        with subprocess.Popen(other, stdout=subprocess.PIPE) as process:
            assert set(map(tuple, threads.map(current, [index] * 6))) == {
                (("job", "completed", 3),)
            }
            assert b"completed" in process.communicate()[0]
        assert index.folder.stat().st_mode & 0o077 == 0


def test_a_place_that_cannot_be_written_is_no_obstacle(tmp_path, monkeypatch):
    (blocked := tmp_path / "store.db-index").touch()
    monkeypatch.setenv("NOETIC_CACHE", str(blocked))
    attempt(store := tmp_path / "store.db", nothing)
    assert "completed" in command("sql", RUNS, "--store", store).out
