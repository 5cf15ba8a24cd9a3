"""Concurrent runs' commits may go in one statement, and each must fare as it would alone."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing

import psycopg
import pytest

from noetic_otel import Runtime, step
from noetic_otel.errors import RunFailure, StoreError
from noetic_otel.store import open_store, postgres_prepared, postgres_sharing
from noetic_otel.store import postgres as backend
from noetic_otel.store.records import Commit, Entry, Run, Start, Tally
from tests.support.command import command
from tests.support.processes import wait_until
from tests.support.relay import Relay, marked
from tests.support.stored import ids, make_span

pytestmark = pytest.mark.postgres


@pytest.fixture(params=["prepared", "as text"])
def either_form(request, monkeypatch):
    if request.param == "as text":
        monkeypatch.setattr(postgres_prepared, "MAX_PREPARED", 0)


class Crowd:
    """Three runs of one store, whose commits it can make go together."""

    def __init__(self, store, threads, monkeypatch):
        self.store, self._threads, self._monkeypatch = store, threads, monkeypatch
        for name in "abc":
            store.create_run(Run(name, "main", "digest", "running"))
        self.writers = [store.acquire(name) for name in "abc"]

    def send(self, commits, writers=None):
        """The first writer's thread is the one that sends the statement."""
        sharing, futures, asked = self.store.database._pool().sharing, [], []
        self._monkeypatch.setattr(postgres_sharing, "PATIENCE_SECONDS", 60)
        with self._monkeypatch.context() as patch:
            patch.setattr(sharing, "_is_crowded", lambda: asked.append(None) or True)
            for writer, commit in zip(writers or self.writers, commits, strict=True):
                futures.append(self._threads.submit(writer.commit, commit))
                wait_until(lambda: len(asked) == len(futures))
        self.tickets = list(sharing._waiting)
        self.tickets[0].news.put(None)
        return futures

    def commit(self, commits):
        for future in self.send(commits):
            future.result(30)

    def transactions(self):
        return len(self.store.database.select("SELECT DISTINCT xmin::text FROM noetic_runs"))

    def spans(self):
        return [ids(self.store.spans(name)) for name in "abc"]


@pytest.fixture
def gather(monkeypatch):
    with ExitStack() as stack:

        def gather(url):
            store = stack.enter_context(closing(open_store(url)))
            return Crowd(store, stack.enter_context(ThreadPoolExecutor(4)), monkeypatch)

        yield gather


@pytest.fixture
def crowd(gather, postgres_url):
    return gather(postgres_url)


@pytest.fixture
def relay(postgres):
    with closing(Relay(postgres.port)) as relay:
        yield relay


def one_span_each():
    commits = [Commit(spans=marked(1)) for _ in range(3)]
    return commits, [ids(commit.spans) for commit in commits]


def any_commit(rng, turn):
    def some(make):
        return [make(rng.randrange(4)) for _ in range(rng.randrange(3))]

    def entry(seq):
        output = rng.randbytes(rng.choice([0, 1, 5000]))
        return Entry(seq, f"/{seq}'?\\", "s", "code", "", "", "", "", output, b"", 0, 0, 1, "", "")

    return Commit(
        starts=some(lambda n: Start(f"/{n}", "", "s", "code", "", f"{turn}", "", 1, 1)),
        forgotten=some(lambda n: f"/{n}"),
        entries=some(entry),
        dropped=some(int),
        tally=rng.choice([None, Tally(turn)]),
        opened=some(lambda n: (n, make_span())),
        closed=some(int),
        spans=[make_span()] * rng.randrange(2),
    )


def test_shared_commits_store_what_sqlite_stores_one_by_one(either_form, crowd, path):
    def contents(store, name):
        return store.snapshot(name), list(store.spans(name)), store.open_spans(name)

    rng = random.Random(9)
    with closing(open_store(str(path))) as model:
        alone = Crowd(model, None, None).writers
        for turn in range(25):
            commits = [any_commit(rng, turn) for _ in alone]
            crowd.commit(commits)
            assert crowd.transactions() == 1
            for name, writer, commit in zip("abc", alone, commits, strict=True):
                writer.commit(commit)
                assert contents(crowd.store, name) == contents(model, name)


@pytest.mark.parametrize("loser", [0, 1], ids=["the sender", "another"])
@pytest.mark.parametrize("change", ["token = token + 1", "commits = commits + 1"])
def test_a_lost_lease_writes_nothing_and_harms_no_other(either_form, crowd, loser, change):
    open_span = make_span()
    crowd.commit([Commit(opened=[(0, open_span)]) for _ in range(3)])
    crowd.store.database.select(f"UPDATE noetic_runs SET {change} WHERE run_id = '{'abc'[loser]}'")
    commits, expected = one_span_each()
    commits[loser].closed = [0]
    futures = crowd.send(commits)
    with pytest.raises(RunFailure, match="lease_lost"):
        futures.pop(loser).result(30)
    assert [future.result(30) for future in futures] == [None, None]
    expected[loser] = []
    assert crowd.spans() == expected
    assert ids(crowd.store.open_spans("abc"[loser])) == [open_span.span_id]


@pytest.mark.parametrize("stale_first", [True, False])
def test_a_lost_lease_does_not_ride_in_on_its_successor(crowd, stale_first):
    stale, other, _ = crowd.writers
    crowd.store.database.select("UPDATE noetic_runs SET holder = NULL WHERE run_id = 'a'")
    heir, span = crowd.store.acquire("a"), make_span()
    sent = {stale: Commit(opened=[(0, make_span())]), heir: Commit(spans=[span]), other: Commit()}
    order = [other, stale, heir] if stale_first else [other, heir, stale]
    futures = dict(zip(order, crowd.send([sent[writer] for writer in order], order), strict=True))
    with pytest.raises(RunFailure, match="lease_lost"):
        futures[stale].result(30)
    assert (futures[heir].result(30), futures[other].result(30)) == (None, None)
    assert (ids(crowd.store.spans("a")), crowd.store.open_spans("a")) == ([span.span_id], [])


@pytest.mark.parametrize("locked", [0, 1], ids=["the sender", "another"])
def test_a_locked_run_holds_up_no_other(crowd, postgres_url, monkeypatch, locked):
    monkeypatch.setattr(postgres_sharing, "CARRIED_SECONDS", 600)
    commits, expected = one_span_each()
    with psycopg.connect(postgres_url) as rival:
        rival.execute("SELECT 1 FROM noetic_runs WHERE run_id = %s FOR UPDATE", ("abc"[locked],))
        futures = crowd.send(commits)
        held_up = futures.pop(locked)
        assert [future.result(30) for future in futures] == [None, None]
        assert not held_up.done()
    held_up.result(30)
    assert crowd.spans() == expected


def test_an_error_reaches_only_the_commit_at_fault(either_form, crowd):
    second = crowd.writers[1].lease.key
    crowd.store.database.select(f"ALTER TABLE noetic_spans ADD CHECK (id >> 32 <> {second})")
    commits, expected = one_span_each()
    first, faulty, third = crowd.send(commits)
    with pytest.raises(StoreError, match="check constraint"):
        faulty.result(30)
    assert (first.result(30), third.result(30)) == (None, None)
    assert crowd.spans() == [expected[0], [], expected[2]]
    crowd.commit([Commit()] * 3)


@pytest.mark.parametrize("lost", ["commit", "reply"])
def test_each_takes_effect_once_when_the_connection_is_cut(
    either_form, gather, relay, postgres, postgres_url, lost
):
    crowd = gather(postgres_url.replace(f":{postgres.port}/", f":{relay.port}/"))
    (first, before), (second, after) = one_span_each(), one_span_each()
    relay.lose = lost
    crowd.commit(first)
    assert relay.lose is None
    crowd.commit(second)
    assert crowd.spans() == [one + two for one, two in zip(before, after, strict=True)]


def test_a_statement_whose_end_cannot_be_learnt_ends_every_lease(
    gather, relay, postgres, postgres_url, monkeypatch
):
    monkeypatch.setattr(backend, "RECONNECT_SECONDS", 0.3)
    crowd = gather(postgres_url.replace(f":{postgres.port}/", f":{relay.port}/"))
    relay.lose, relay.down_after_loss = "reply", True
    for future in crowd.send(one_span_each()[0]):
        with pytest.raises(RunFailure, match=r"lease_lost.*not known"):
            future.result(30)


@pytest.mark.parametrize("stall", ["before sending", "after the reply"])
def test_a_stalled_sender_is_not_waited_for_and_repeats_nothing(crowd, monkeypatch, stall):
    share, thaw = crowd.store.database._share, threading.Event()

    def stalling(*arguments):
        stored = share(*arguments) if stall == "after the reply" else None
        for ticket in crowd.tickets:
            # As the end of its patience would.
            ticket.news.put(None)
        thaw.wait(30)
        return share(*arguments) if stored is None else stored

    monkeypatch.setattr(crowd.store.database, "_share", stalling)
    monkeypatch.setattr(postgres_sharing, "CARRIED_SECONDS", 0.2)
    commits, expected = one_span_each()
    sender, *others = crowd.send(commits)
    assert [future.result(20) for future in others] == [None, None]
    crowd.writers[1].commit(Commit(spans=(later := [make_span()])))
    thaw.set()
    sender.result(30)
    assert crowd.spans() == [expected[0], expected[1] + ids(later), expected[2]]


def test_a_servers_timeout_ends_no_lease(gather, postgres, postgres_url, monkeypatch):
    crowd = gather(f"{postgres_url}%20-clock_timeout%3D200ms")
    share, failed_alone = crowd.store.database._share, threading.Semaphore(0)
    await_outcome = postgres_sharing.Ticket.await_outcome

    def impatient(ticket, seconds):
        if seconds == backend.RECONNECT_SECONDS:
            failed_alone.release()
            await_outcome(ticket, seconds)

    def slow(*arguments):
        for ticket in crowd.tickets:
            ticket.news.put(None)
        failed_alone.acquire(timeout=5), failed_alone.acquire(timeout=5)
        return share(*arguments)

    monkeypatch.setattr(postgres_sharing.Ticket, "await_outcome", impatient)
    monkeypatch.setattr(crowd.store.database, "_share", slow)
    commits, expected = one_span_each()
    with psycopg.connect(postgres_url) as rival:
        rival.execute("LOCK noetic_spans IN SHARE MODE")
        for future in crowd.send(commits):
            with pytest.raises(StoreError, match="lock timeout"):
                future.result(30)
    for writer, commit in zip(crowd.writers, commits, strict=True):
        writer.commit(commit)
    assert crowd.spans() == expected


@pytest.mark.parametrize("has_marker", [True, False])
def test_one_marker_makes_a_lazy_server_flush(gather, postgres, postgres_url, has_marker):
    crowd = gather(f"{postgres_url}%20-csynchronous_commit%3Doff")
    commits, expected = one_span_each()
    commits[2].sync = has_marker
    postgres.execute("CHECKPOINT")
    with postgres.crash_before_flushing():
        crowd.commit(commits)
    assert crowd.spans() == (expected if has_marker else [[], [], []])


def test_the_server_keeps_one_plan_however_large_the_tables(gather, postgres_url, monkeypatch):
    monkeypatch.setenv("NOETIC_POOL_SIZE", "1")
    crowd = gather(postgres_url)
    select = crowd.store.database.select
    select("INSERT INTO noetic_progress SELECT n, 0, '' FROM generate_series(1, 50000) AS n")
    select(
        "INSERT INTO noetic_runs (run_id, name, status, updated_at, sampled, crc, data)"
        " SELECT n, '', 'completed', 0, 0, 0, '' FROM generate_series(1, 20000) AS n"
    )
    select("ANALYZE")
    for number in range(12):
        crowd.commit([Commit(opened=[(number + 1, make_span())], closed=[number])] * 3)
    ((name, reused, count),) = select(
        "SELECT name, generic_plans, cardinality(parameter_types) FROM pg_prepared_statements"
        " WHERE statement LIKE '%unnest%'"
    )
    plan = select(f"EXPLAIN EXECUTE {name}({', '.join(['NULL'] * count)})")
    assert (reused, [line for (line,) in plan if "Seq Scan" in line]) == (7, [])


def test_commits_that_are_stuck_are_not_queued_behind(postgres, postgres_url, monkeypatch):
    monkeypatch.setattr(postgres_sharing, "_PREPARING_SECONDS", 60)
    with closing(open_store(postgres_url)) as store, ThreadPoolExecutor(4) as threads:
        stuck = Crowd(store, None, None).writers
        store.create_run(Run("d", "main", "digest", "running"))
        free = store.acquire("d")
        threads.submit(free.commit, Commit()).result()
        with psycopg.connect(postgres_url) as rival:
            rival.execute("SELECT 1 FROM noetic_runs WHERE run_id <> 'd' FOR UPDATE")
            held_up = [threads.submit(writer.commit, Commit()) for writer in stuck]
            waits = "SELECT COUNT(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'"
            wait_until(lambda: postgres.execute(waits) == [(3,)])
            assert threads.submit(free.commit, Commit()).result(30) is None
        assert not wait(held_up, 30).not_done


def test_busy_runs_share_statements_and_audit_clean(postgres, postgres_url, monkeypatch):
    monkeypatch.setenv("NOETIC_POOL_SIZE", "2")

    @step
    def add(total: int, more: int) -> int:
        return total + more

    @step
    def main(more: int) -> int:
        total = 0
        for _ in range(40):
            total = add(total, more)
        return total

    with Runtime(postgres_url) as runtime, ThreadPoolExecutor(12) as threads:
        totals = threads.map(lambda n: runtime.run_sync(main, n, run_id=f"r{n}"), range(1, 13))
        assert list(totals) == [40 * n for n in range(1, 13)]
    sql = "SELECT 1 FROM noetic_entries GROUP BY xmin::text HAVING COUNT(DISTINCT id >> 32) > 1"
    assert postgres.execute(sql, postgres_url)
    for n in (1, 12):
        audit = command("audit", f"r{n}", "--store", postgres_url, "--json")
        assert audit.json["verdict"] == "clean"
