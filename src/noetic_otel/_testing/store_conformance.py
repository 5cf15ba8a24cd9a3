"""The tests that every store must pass, for people who write a back end. It needs pytest.

Subclass ``StoreConformance`` under a name that pytest collects, and give it a ``connect`` fixture:
a function that opens the same, initially empty, store each time it is called. A store that cannot
be opened twice gives the same object again, and the tests that need two are skipped.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import pytest
from msgspec.structs import replace

from noetic_otel._conventions import attrs
from noetic_otel._conventions.span import Event, Link, Span
from noetic_otel._store import Store, Writer
from noetic_otel._store.records import (
    Commit,
    Decision,
    Entry,
    LogLine,
    Message,
    Request,
    Run,
    RunStatus,
    Start,
    Tally,
)
from noetic_otel._store.states import StepState
from noetic_otel.errors import RunFailure, StoreError

__all__ = ["StoreConformance"]

_ODD = "naïve ☃ ' \" %s ? \\ ; --"
_PLENTY = 10**9


class StoreConformance:
    """The tests that a back end must pass. Subclass it, and give it a ``connect`` fixture."""

    @pytest.fixture
    def store(self, connect: Callable[[], Store]) -> Iterator[Store]:
        store = connect()
        yield store
        store.close()

    @pytest.fixture
    def other(self, store: Store, connect: Callable[[], Store]) -> Iterator[Store]:
        """The same store, as another process would have it."""
        other = connect()
        if other is store:
            pytest.skip("This store cannot be opened twice.")
        yield other
        other.close()

    def test_the_digest_key_belongs_to_the_store(self, store: Store, other: Store) -> None:
        assert len(store.digest_key) >= 16
        assert other.digest_key == store.digest_key

    def test_the_first_run_with_an_id_stands(self, store: Store) -> None:
        first = Run(_ODD, "main", "one", arguments=b"\x00\xff", first_span=("a", "b"))
        assert store.create_run(first) == first
        assert store.create_run(Run(_ODD, "main", "two")) == first
        assert store.get_run(_ODD) == first

    def test_runs_are_listed_oldest_first_and_by_status(self, store: Store) -> None:
        _leave(store, "c", "failed")
        _leave(store, "a", "paused")
        _leave(store, "b", "completed")
        assert [run.run_id for run in store.list_runs()] == ["c", "a", "b"]
        assert [run.run_id for run in store.list_runs(["completed", "failed"])] == ["c", "b"]

    def test_an_unknown_run_is_empty(self, store: Store) -> None:
        assert store.get_run("x") is None
        assert (list(store.spans("x")), store.open_spans("x"), store.messages("x")) == ([], [], [])
        assert store.snapshot("x").tally == Tally()
        with _raises("RUN_NOT_FOUND"):
            store.acquire("x")

    def test_a_commit_is_read_back_and_stays_in_its_run(self, store: Store) -> None:
        writer, neighbour = _begin(store, "a"), _begin(store, "b")
        starts = [_start("/z"), _start(f"/{_ODD}\x00"), _start("/a")]
        entries = [_entry(0, "/z"), _entry(1, "/a")]
        writer.commit(Commit(starts=starts, entries=entries, tally=Tally(2, 1), sync=True))
        neighbour.commit(Commit(starts=[_start("/z")], dropped=[0], forgotten=["/a"]))
        snapshot = store.snapshot("a")
        assert (snapshot.starts, snapshot.entries, snapshot.tally) == (starts, entries, Tally(2, 1))
        assert (snapshot.corrupt_starts, snapshot.corrupt_entries) == ([], [])

    def test_a_later_writer_replaces_start_rows_in_place(self, store: Store) -> None:
        writer = _begin(store, "a")
        writer.commit(Commit(starts=[_start("/1"), _start("/2"), _start("/3")]))
        writer.release()
        changed = replace(_start("/1"), state=StepState.RECORDED, receipt=_entry(-1, "/1"))
        writer = store.acquire("a")
        writer.commit(Commit(starts=[_start("/4"), _start("/1"), changed], forgotten=["/2"]))
        writer.commit(Commit(starts=[_start("/2")]))
        assert store.snapshot("a").starts == [changed, _start("/3"), _start("/4"), _start("/2")]

    def test_removals_apply_after_insertions(self, store: Store) -> None:
        _begin(store, "a").commit(
            Commit(
                starts=[_start("/1")],
                forgotten=["/1", "/never"],
                entries=[_entry(0, "/1")],
                dropped=[0, 7],
                opened=[(1, _span(1))],
                closed=[1, 9],
            )
        )
        snapshot = store.snapshot("a")
        assert (snapshot.starts, snapshot.entries, len(store.open_spans("a"))) == ([], [], 1)

    def test_a_failed_commit_leaves_nothing_and_can_be_offered_again(self, store: Store) -> None:
        store.append_log([LogLine("log", 0, b"first")])
        writer = _begin(store, "a")
        commit = Commit(starts=[_start("/1")], entries=[_entry(0, "/1")], spans=[_span(1)])
        with _raises("LOG_CONFLICT"):
            writer.commit(replace(commit, lines=[LogLine("log", 0, b"second")], values={"v": b""}))
        assert (store.snapshot("a").starts, list(store.spans("a"))) == ([], [])
        assert store.get_value("v") is None
        writer.commit(commit)
        assert (len(store.snapshot("a").starts), len(list(store.spans("a")))) == (1, 1)

    def test_spans_keep_their_order_values_and_attempts_resource(self, store: Store) -> None:
        expected = []
        for attempt in (1, 2):
            writer = _begin(store, "a")
            spans = [_span(seq) for seq in range(300, 0, -1)]
            spans[0].attributes |= {"f": 0.5, "b": False, "l": ["x"], "big": 2**63 - 1, "t": _ODD}
            spans[0].events.append(Event("event", 5, {"k": 1}))
            spans[0].links.append(Link("cd" * 16, "ef" * 8, {"k": 1}))
            writer.commit(Commit(spans=spans))
            writer.release()
            expected += [replace(span, resource={"attempt": attempt}) for span in spans]
        assert list(store.spans("a")) == expected

    def test_text_with_no_encoding_does_not_lose_a_span(self, store: Store) -> None:
        _begin(store, "a").commit(Commit(spans=[replace(_span(1), name="half \ud800")]))
        assert next(store.spans("a")).name.startswith("half ")

    def test_what_a_writer_leaves_open_is_found_by_the_next(self, store: Store) -> None:
        writer = _begin(store, "a")
        writer.commit(Commit(spans=[_span(50)], closed=[0]))
        writer.release()
        writer = _begin(store, "a")
        assert store.abandoned() == []
        opened = [(seq, replace(_span(seq, attempt=2), end_ns=0)) for seq in (3, 1, 2)]
        writer.commit(Commit(opened=opened))
        last = replace(_span(4, attempt=2), end_ns=time.time_ns() + 10**9)
        writer.commit(Commit(closed=[2], spans=[last, _span(2, attempt=2)]))
        writer.release()
        assert store.abandoned() == ["a"]
        writer = store.acquire("a")
        left = writer.open_attempt()
        assert left is not None
        assert [span.attributes[attrs.SPAN_SEQ] for span in left.spans] == [0, 1, 3]
        assert (left.span_count, left.last_sign_ns) == (5, last.end_ns)
        writer.commit(Commit(closed=[0, 1, 3]))
        assert writer.open_attempt() is None

    def test_a_run_has_one_writer(self, store: Store) -> None:
        writer = _begin(store, "a")
        for refused in (store.acquire, store.delete_run):
            with _raises("RUN_IN_USE"):
                refused("a")
        writer.release()
        successor = store.acquire("a")
        writer.release()
        with pytest.raises(RunFailure, match="lease_lost"):
            writer.commit(Commit(spans=[_span(1)]))
        successor.commit(Commit())
        assert list(store.spans("a")) == []

    def test_a_refusal_names_the_holder(self, store: Store, other: Store) -> None:
        _begin(store, "a")
        assert other.abandoned() == []
        with pytest.raises(StoreError, match=f"RUN_IN_USE.*{os.getpid()}"):
            other.acquire("a")

    def test_closing_a_store_frees_its_runs(self, store: Store, other: Store) -> None:
        _begin(other, "a")
        other.close()
        assert store.abandoned() == ["a"]
        assert store.acquire("a").open_attempt() is not None

    def test_the_first_decision_stands(self, store: Store) -> None:
        writer = _begin(store, "a")
        requests = [_request("r2", "a", created_at=2), _request("r1", "a", created_at=1)]
        writer.commit(Commit(requests=requests))
        assert store.pending() == store.pending("a") == requests[::-1]
        assert store.pending("b") == []
        decisions = [Decision("approved", f"caller {n}", 3.0) for n in range(6)]
        stored = _at_once([lambda d=d: store.decide("r1", d) for d in decisions])
        assert stored.count(True) == 1
        late = Decision("withdrawn", "runtime", 4.0)
        writer.commit(Commit(requests=[replace(requests[1], applied_to="/p", decision=late)]))
        answered = replace(requests[1], applied_to="/p", decision=decisions[stored.index(True)])
        assert store.get_request("r1") == answered
        assert store.snapshot("a").requests == [requests[0], answered]
        assert store.pending() == requests[:1]
        assert not store.decide("unknown", late)

    def test_messages_are_numbered_from_one_in_each_run(self, store: Store) -> None:
        sent = _at_once([lambda n=n: store.send("a", "jobs", bytes([n])) for n in range(8)])
        assert replace(store.send("b", _ODD, b""), sent_at=0.0) == Message(1, _ODD, b"")
        assert [message.number for message in store.messages("a")] == list(range(1, 9))
        assert set(store.messages("a", after=3)) == {m for m in sent if m.number > 3}

    def test_the_first_reason_to_cancel_stands(self, store: Store) -> None:
        writer = _begin(store, "a")
        store.request_cancel("a", "")
        store.request_cancel("a", "second")
        writer.commit(Commit(run=writer.run))
        assert store.cancel_reason("a") == ""
        store.request_cancel("a", None)
        assert store.cancel_reason("a") is None

    def test_logs_only_grow(self, store: Store) -> None:
        lines = [LogLine(_ODD, seq, bytes([seq])) for seq in range(4)]
        store.append_log(lines[:2])
        _begin(store, "a").commit(Commit(lines=lines[2:3]))
        with _raises("LOG_CONFLICT"):
            store.append_log([lines[3], lines[0]])
        assert store.read_log(_ODD, since=1) == lines[1:3]

    def test_values_are_replaced_and_removed(self, store: Store) -> None:
        store.put_value("a", b"1")
        store.put_value("b", b"2")
        _begin(store, "run").commit(Commit(values={"a": b"", "b": None}))
        assert (store.get_value("a"), store.get_value("b")) == (b"", None)

    def test_deleting_a_run_leaves_its_neighbours(self, store: Store) -> None:
        for run_id in ("a", "a:b"):
            writer = _begin(store, run_id)
            commit = Commit(starts=[_start("/1")], entries=[_entry(0, "/1")], spans=[_span(1)])
            commit.requests.append(_request(f"for {run_id}", run_id))
            commit.lines.append(LogLine(f"run:{run_id}:/agent", 0, b""))
            writer.commit(commit)
            writer.release()
            store.send(run_id, "jobs", b"")
        store.delete_run("a")
        assert store.get_run("a") is None
        store.create_run(Run("a", "main", "digest"))
        for run_id, count in (("a", 0), ("a:b", 1)):
            snapshot = store.snapshot(run_id)
            kept = [snapshot.starts, snapshot.entries, snapshot.requests, store.messages(run_id)]
            logged = store.read_log(f"run:{run_id}:/agent")
            assert store.run_logs(run_id) == [line.log for line in logged]
            spans = [list(store.spans(run_id)), store.open_spans(run_id)]
            assert {len(rows) for rows in (*kept, logged, *spans)} == {count}  # type: ignore[arg-type]

    def test_claims_take_runnable_runs_oldest_first(self, store: Store) -> None:
        statuses: list[RunStatus] = ["completed", "interrupted", "failed", "running", "paused"]
        statuses += ["parked", "cancelled", "queued"]
        for status in statuses:
            _leave(store, status, status)
        store.create_run(Run("foreign", "another root", "digest"))
        _begin(store, "live")
        assert _claim_all(store, skip=["running"]) == ["interrupted", "queued"]
        assert _claim_all(store) == ["running"]
        assert store.claim([]) is None

    def test_a_claim_is_kept_for_its_store(self, store: Store, other: Store) -> None:
        _leave(store, "a", "queued")
        assert _claim_all(store) == ["a"]
        with _raises("RUN_IN_USE"):
            other.acquire("a")
        store.unclaim("a")
        assert _claim_all(other) == ["a"]
        writer = other.acquire("a")
        other.unclaim("a")
        writer.commit(Commit())

    def test_no_run_is_claimed_twice(self, store: Store, other: Store) -> None:
        for number in range(30):
            store.create_run(Run(f"{number:02}", "main", "digest"))
        groups = _at_once([lambda s=s: _claim_all(s) for s in (store, other, store, other)])
        claimed = [run_id for group in (*groups, _claim_all(store)) for run_id in group]
        assert sorted(claimed) == [f"{number:02}" for number in range(30)]

    @pytest.mark.parametrize("news", ["answer", "expiry", "message", "cancellation"])
    def test_news_wakes_a_paused_run_once(self, store: Store, news: str) -> None:
        writer = _begin(store, "a")
        request = _request("r", "a", expires_at=time.time() + 3600)
        writer.commit(Commit(run=replace(writer.run, status="paused"), requests=[request]))
        writer.release()
        assert _claim_all(store) == []
        if news == "answer":
            store.decide("r", Decision("approved", "caller", 1.0))
        elif news == "message":
            store.send("a", "jobs", b"")
        elif news == "cancellation":
            store.request_cancel("a", "not needed")
        writer = store.acquire("a")  # A writer that makes no attempt has not seen the news.
        if news == "expiry":
            writer.commit(Commit(requests=[replace(request, expires_at=time.time())]))
        writer.release()
        assert _claim_all(store) == ["a"]
        _leave(store, "a", "paused")
        assert _claim_all(store) == []

    def test_news_during_an_attempt_is_not_lost(self, store: Store) -> None:
        writer = _begin(store, "a")
        store.send("a", "jobs", b"")
        writer.commit(Commit(run=replace(writer.run, status="paused", attempt=1)))
        writer.release()
        assert _claim_all(store) == ["a"]

    def test_counts(self, store: Store) -> None:
        assert not any(getattr(store.counts(), name) for name in ("unsent", "oldest_wait"))
        statuses: list[RunStatus] = ["queued", "running", "interrupted", "paused", "completed"]
        for status in statuses:
            _leave(store, status, status, spans=2)
        request = _request("r", "live", created_at=time.time() - 500)
        _begin(store, "live").commit(Commit(spans=[_span(1)], requests=[request]))
        counts = store.counts()
        assert (counts.queued, counts.running, counts.waiting, counts.unsent) == (3, 1, 1, 11)
        assert 500 <= counts.oldest_wait < 1000

    def test_the_outbox_gives_each_span_until_it_is_settled(self, store: Store) -> None:
        _leave(store, "a", "completed", spans=5)
        store.create_run(Run("unsampled", "main", "digest", sampled=False))
        _leave(store, "unsampled", "completed", spans=5)
        _begin(store, "live").commit(Commit(spans=[_span(1)]))
        outbox, spans = store.outbox, list(store.spans("a"))
        assert outbox.backlog() == ["a"]
        assert not any(p.spans or p.more for p in outbox.take(["unsampled", "x"], 9, _PLENTY))
        (part,) = outbox.take(["a"], 3, _PLENTY)
        assert (part.spans, part.taken, part.more) == (spans[:3], True, True)
        outbox.settle({"a": part.positions[2]}, refused=1)
        outbox.settle({"a": part.positions[0]})
        (part,) = outbox.take(["a"], 9, 1)
        assert part.spans == spans[2:3]
        outbox.settle({"a": part.end})
        assert outbox.skip("a", keep=1) == 1
        (part,) = outbox.take(["a"], 9, _PLENTY)
        assert (part.spans, part.more) == (spans[4:], False)
        outbox.settle({"a": part.end})
        assert (outbox.backlog(), store.counts().unsent, store.counts().refused) == ([], 1, 1)

    def test_spans_are_reserved_while_their_taker_lives(self, store: Store, other: Store) -> None:
        _leave(store, "a", "completed", spans=2)
        assert other.outbox.take(["a"], 9, _PLENTY)[0].taken
        for asker in (store, other):
            (part,) = asker.outbox.take(["a"], 9, _PLENTY)
            assert (part.taken, part.more, part.spans) == (False, True, [])
        other.close()
        assert len(store.outbox.take(["a"], 9, _PLENTY)[0].spans) == 2

    def test_threads_write_their_runs_at_once(self, store: Store) -> None:
        def work(run_id: str) -> int:
            writer = _begin(store, run_id)
            for seq in range(20):
                writer.commit(Commit(entries=[_entry(seq, "/p")], spans=[_span(seq)]))
            return len(store.snapshot(run_id).entries) + len(list(store.spans(run_id)))

        assert _at_once([lambda n=n: work(f"run {n}") for n in range(6)]) == [40] * 6

    def test_a_closed_store_says_so(self, store: Store) -> None:
        writer = _begin(store, "a")
        store.close()
        with _raises("STORE_CLOSED"):
            store.list_runs()
        writer.release()


@contextmanager
def _raises(code: str) -> Iterator[None]:
    with pytest.raises(StoreError) as caught:
        yield
    assert caught.value.code == code


def _at_once(calls: list[Callable[..., Any]]) -> list[Any]:
    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(lambda call: call(), calls))


def _begin(store: Store, run_id: str) -> Writer:
    """Open the run's next attempt, with its own span as number 0."""
    store.create_run(Run(run_id, "main", "digest"))
    writer = store.acquire(run_id)
    run = replace(writer.run, status="running", attempt=writer.run.attempt + 1)
    span = replace(_span(0, run.attempt), end_ns=0)
    writer.commit(Commit(run=run, resource={"attempt": run.attempt}, opened=[(0, span)]))
    return writer


def _leave(store: Store, run_id: str, status: RunStatus, spans: int = 0) -> None:
    writer = _begin(store, run_id)
    run = replace(writer.run, status=status, attempt=writer.run.attempt + 1)
    writer.commit(Commit(run=run, closed=[0], spans=[_span(seq) for seq in range(spans)]))
    writer.release()


def _claim_all(store: Store, skip: list[str] | None = None) -> list[str]:
    return [run.run_id for run in iter(lambda: store.claim(["main"], skip or ()), None)]


def _span(seq: int, attempt: int = 1) -> Span:
    numbers = {attrs.ATTEMPT: attempt, attrs.SPAN_SEQ: seq}
    return Span("ab" * 16, os.urandom(8).hex(), None, "step work", 1000, 2000, numbers)


def _start(path: str) -> Start:
    return Start(path, "/", "work", "code", "", "digest", "", 1, 1)


def _entry(seq: int, path: str) -> Entry:
    value = bytes(range(256))
    return Entry(seq, path, "work", "code", "", "in", "out", "", value, b"", 0.5, 9.0, 1, "t", "s")


def _request(id: str, run_id: str, created_at: float = 1.0, **fields: Any) -> Request:
    return Request(id, run_id, "approval", "/p", "pay", "asked", _ODD, "[]", created_at, **fields)
