"""Kept plans and flushes not waited for make commits quick. Neither may cost correctness."""

from contextlib import closing

import pytest

from noetic_otel import Runtime, step
from noetic_otel.errors import RunFailure
from noetic_otel.store import open_store, postgres_prepared
from noetic_otel.store.records import Commit, Entry, Run, Start
from tests.support.command import command
from tests.support.postgres import Postgres
from tests.support.stored import ids, make_span

pytestmark = pytest.mark.postgres


@pytest.fixture(scope="module")
def postgres():
    """A server on which nobody else's commit flushes the log."""
    with Postgres() as server:
        server.execute("ALTER SYSTEM SET autovacuum = off")
        server.execute("SELECT pg_reload_conf()")
        yield server


@pytest.fixture(autouse=True)
def quiet_heartbeat(monkeypatch):
    """Each beat waits for the disk, and takes all earlier commits there with it."""
    monkeypatch.setenv("NOETIC_LEASE_SECONDS", "3600")


@pytest.fixture
def store(postgres_url):
    with closing(open_store(postgres_url)) as opened:
        opened.create_run(Run("a", "main", "digest", "running"))
        yield opened


def begin(number):
    start = Start(f"/{number}", "", "work", "code", "", "digest", "", 1, 1)
    return Commit(starts=[start], opened=[(number, make_span())])


def paths(store):
    return [start.path for start in store.snapshot("a").starts]


def test_starts_that_a_crash_took_back_go_again_with_the_next_commit(postgres, store):
    writer, commits = store.acquire("a"), [begin(number) for number in range(4)]
    writer.commit(commits[0])
    postgres.execute("CHECKPOINT")
    with postgres.crash_before_flushing():
        writer.commit(commits[1])
        writer.commit(commits[2])
    assert paths(store) == ["/0"]

    finished = make_span()
    writer.commit(Commit(closed=[1], spans=[finished]))
    writer.commit(commits[3])
    assert paths(store) == ["/0", "/1", "/2", "/3"]
    assert ids(store.open_spans("a")) == ids(commits[n].opened[0][1] for n in (0, 2, 3))
    assert ids(store.spans("a")) == ids([finished])


def test_a_writer_that_was_taken_over_after_a_crash_writes_nothing_again(
    postgres, postgres_url, store
):
    writer = store.acquire("a")
    with postgres.crash_before_flushing():
        writer.commit(begin(0))
    postgres.execute("UPDATE noetic_runs SET token = token + 1", postgres_url)
    with pytest.raises(RunFailure, match="lease_lost"):
        writer.commit(begin(1))
    assert paths(store) == []


def test_a_writer_stops_if_the_server_has_lost_a_result(postgres, postgres_url):
    lazy = f"{postgres_url}%20-csynchronous_commit%3Doff"
    with closing(open_store(lazy)) as store:
        store.create_run(Run("a", "main", "digest", "running"))
        writer = store.acquire("a")
        postgres.execute("CHECKPOINT")
        with postgres.crash_before_flushing():
            writer.commit(Commit(spans=[make_span()]))
            writer.commit(begin(1))
        with pytest.raises(RunFailure, match=r"lease_lost.*lost some of it"):
            writer.commit(begin(2))
        assert paths(store) == []


@pytest.mark.parametrize("why", ["full", "marker", "span", "entry"])
def test_all_but_a_bare_start_waits_for_the_disk(postgres, postgres_url, why):
    durability = "full" if why == "full" else "process"
    commit = begin(0)
    commit.sync = why == "marker"
    if why == "span":
        commit.spans.append(make_span())
    if why == "entry":
        commit.entries.append(Entry(0, "/0", *[""] * 6, b"1", b"", 0.0, 0.0, 1, "", ""))
    with closing(open_store(postgres_url, durability=durability)) as store:
        store.create_run(Run("a", "main", "digest", "running"))
        writer = store.acquire("a")
        with postgres.crash_before_flushing():
            writer.commit(commit)
        assert paths(store) == ["/0"]


def test_a_run_whose_start_was_taken_back_ends_with_a_whole_trace(postgres, postgres_url):
    crash, open_after_crash = postgres.crash_before_flushing(), []

    @step
    def work():
        crash.__exit__(None, None, None)
        open_after_crash.extend(span.name for span in runtime._store.open_spans("job"))
        return 7

    @step
    def main():
        postgres.execute("CHECKPOINT")
        crash.__enter__()
        return work()

    with Runtime(postgres_url) as runtime:
        assert runtime.run_sync(main, run_id="job") == 7
    assert open_after_crash == ["invoke_workflow main", "step main"]
    audit = command("audit", "job", "--store", postgres_url, "--json").json
    assert (audit["verdict"], [each["executed"] for each in audit["attempts"]]) == ("clean", [2])


def test_a_plan_made_for_a_small_table_is_not_kept(postgres, postgres_url, monkeypatch):
    monkeypatch.setenv("NOETIC_POOL_SIZE", "1")
    monkeypatch.setattr(postgres_prepared, "REPLAN_EVERY", 40)
    with closing(open_store(postgres_url)) as store:
        select = store.database.select
        select("INSERT INTO noetic_entries VALUES (0, '', 0, '')")
        select("VACUUM ANALYZE noetic_entries")

        def plan_after(uses):
            for key in range(uses):
                select("SELECT crc FROM noetic_entries WHERE id = ?", (key,))
            ((name,),) = select("SELECT name FROM pg_prepared_statements")
            return select(f"EXPLAIN EXECUTE {name}(1)")[0][0]

        assert plan_after(10).startswith("Seq Scan")
        select("INSERT INTO noetic_entries SELECT n, '', 0, '' FROM generate_series(1, 20000) AS n")
        assert plan_after(10).startswith("Seq Scan")
        assert plan_after(30).startswith("Index Scan")


def test_a_session_keeps_only_so_many_statements(postgres_url, monkeypatch):
    monkeypatch.setenv("NOETIC_POOL_SIZE", "1")
    monkeypatch.setattr(postgres_prepared, "MAX_PREPARED", 3)
    with closing(open_store(postgres_url)) as store:
        select = store.database.select
        assert [select(f"SELECT ? + {n}", (1,)) for n in range(6)] == [[(n,)] for n in range(1, 7)]
        assert select("SELECT COUNT(*) FROM pg_prepared_statements") == [(3,)]


def test_a_commit_outlives_the_loss_of_its_prepared_statement(postgres_url, monkeypatch):
    monkeypatch.setenv("NOETIC_POOL_SIZE", "1")
    with closing(open_store(postgres_url)) as store:
        store.create_run(Run("a", "main", "digest", "running"))
        writer = store.acquire("a")
        writer.commit(begin(0))
        store.database.select("DEALLOCATE ALL")
        writer.commit(begin(1))
        assert paths(store) == ["/0", "/1"]
