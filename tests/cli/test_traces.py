"""Real runs, really killed, read back through the command."""

import asyncio
import random
import sqlite3
import threading
import time
from contextlib import closing

import anyio
import pytest
from msgspec.structs import replace
from opentelemetry import trace

from noetic_otel import Retry, RunPaused, channel, current_run, loop, parallel, spawn, step, until
from noetic_otel._conventions import attrs
from noetic_otel._conventions.span import MAX_ITEMS
from noetic_otel.sources import read_spans
from noetic_otel.store import open_store
from noetic_otel.store.records import Run
from tests.support.command import command
from tests.support.otlp import Receiver
from tests.support.traces import attempt, chat, die, span, spend, stored_spans, write_trace


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("NOETIC_STORE", str(tmp_path / "runs.db"))
    return tmp_path / "runs.db"


@pytest.fixture
def as_file(tmp_path):
    return lambda spans: ("--from", write_trace(tmp_path / "trace.jsonl", spans))


@step
def work(number: int) -> int:
    spend(100, 0.02)
    return number + 1


@step
def chain() -> int:
    total = 0
    for number in range(8):
        if number == 2 + 2 * current_run().attempt:
            die()
        total += work(number)
    return total


@pytest.fixture
def three_attempts(store):
    for kill in (True, True, False):
        attempt(store, chain, kill=kill, max_entries=3)
    return stored_spans(store)


def named(shown, prefix):
    return [span for span in shown["spans"] if span["name"].startswith(prefix + " ")]


def test_paths_passes_and_verdicts(store):
    @step
    async def main() -> int:
        await parallel.map("fan", work)([1, 2, 3])
        return await loop("refine", work, until=until.max_steps(2))(0)

    attempt(store, main)
    shown = command("show", "--json").json
    assert len(named(shown, "parallel.path")) == 3
    passes = named(shown, "loop.iteration")
    assert [[event["name"] for event in it["events"]] for it in passes] == [["loop.verdict"]] * 2
    numbers = sorted(span["attributes"][attrs.SPAN_SEQ] for span in shown["spans"])
    assert numbers == list(range(len(numbers)))
    assert (shown["status"], shown["complete"]) == ("completed", True)
    tree = command("show").out
    assert "verdict: go on" in tree
    assert "verdict: stop" in tree


def test_a_kill_three_steps_deep(store):
    inner = step(id="inner")(lambda: die())
    middle = step(id="middle")(lambda: inner())
    attempt(store, step(id="outer")(lambda: middle()), kill=True)

    shown = command("show", "--json").json
    assert (shown["status"], shown["complete"]) == ("interrupted", True)
    ended = [span["name"] for span in shown["spans"] if span["outcome"] == "interrupted"]
    assert ended == ["invoke_workflow outer", "step outer", "step middle", "step inner"]
    assert command("audit").status == 0
    with Receiver() as receiver:
        assert command("export", "--endpoint", receiver.url).status == 0
        sent = {span.span_id for span in receiver.spans}
    assert sent == {span["span_id"] for span in shown["spans"]}


def test_shuffled_and_doubled_spans_give_the_stored_ledger(three_attempts, as_file):
    spans = three_attempts * 2
    random.Random(1).shuffle(spans)
    source = as_file(spans)
    stored = command("ledger", "--stored", "--json").json
    assert stored["stats"]["evicted"] > 0
    assert stored["through_attempt"] == 3
    assert command("ledger", *source, "--json").json == stored
    assert command("audit", *source, "--json").json == command("audit", "--json").json
    assert (
        command("show", *source, "--json").json["usage"] == command("show", "--json").json["usage"]
    )


def test_any_one_span_missing_is_named(three_attempts, as_file):
    for lost in three_attempts:
        source = as_file([span for span in three_attempts if span is not lost])
        result = command("audit", *source, "--json")
        assert (result.status, result.json["verdict"]) == (3, "incomplete")
        number = lost.attributes[attrs.SPAN_SEQ]
        assert [(gap["attempt"], gap["first"], gap["last"]) for gap in result.json["gaps"]] == [
            (lost.attributes[attrs.ATTEMPT], number, number)
        ]
        assert command("ledger", *source, "--json").json["complete"] is False


def test_a_trace_without_its_root(three_attempts, as_file):
    source = as_file([span for span in three_attempts if span.parent_id])
    assert [row["run_id"] for row in command("runs", *source, "--json").json] == ["job"]
    shown = command("show", *source, "--json").json
    assert (len(shown["spans"]), shown["complete"]) == (len(three_attempts) - 1, False)
    tree = command("show", *source).out
    assert "gap: Attempt 1 lacks its own span" in tree
    assert "step chain" in tree


def test_missing_attempts(three_attempts, as_file):
    def only(*numbers):
        return as_file([s for s in three_attempts if s.attributes[attrs.ATTEMPT] in numbers])

    early = command("ledger", *only(1, 2), "--json").json
    assert (early["through_attempt"], early["complete"]) == (2, True)
    result = command("audit", *only(1, 3))
    assert result.status == 3
    assert "No span of attempt 2" in result.out


def test_lost_events_show_in_the_totals(three_attempts, as_file):
    source = as_file([replace(span, events=[]) for span in three_attempts])
    assert [gap["kind"] for gap in command("audit", *source, "--json").json["gaps"]] == ["damaged"]


def test_a_run_id_used_in_two_stores_is_not_merged_in_silence(tmp_path, as_file):
    for name in "ab":
        attempt(tmp_path / name, work, 1)
    first, second = stored_spans(tmp_path / "a"), stored_spans(tmp_path / "b")
    source = as_file(first + second)
    assert "used more than once" in command("audit", *source).out
    assert command("audit", first[0].trace_id, *source).status == 0


def test_a_trace_for_each_attempt_is_one_run(store, as_file):
    for kill in (True, False):
        attempt(store, chain, kill=kill, trace_per="attempt")
    spans = stored_spans(store)
    assert len({span.trace_id for span in spans}) == 2
    (row,) = command("runs", *as_file(spans), "--json").json
    assert (row["attempts"], row["spans"], row["complete"]) == (2, len(spans), True)


def test_nested_spawns_sum_once_and_a_replay_saves(store):
    @step
    async def inner(_: None) -> None:
        await spawn("second", work)(2)

    @step
    async def main() -> None:
        await spawn("first", work)(1)
        die()
        await spawn("outer", inner)(None)

    for kill in (True, False):
        attempt(store, main, kill=kill)
    shown = command("show", "--json").json
    assert (shown["usage"]["input_tokens"], shown["saved"]["input_tokens"]) == (200, 100)
    assert shown["spent_twice"]["input_tokens"] is None


def test_an_evicted_model_step_is_priced(store):
    attempt(store, chain, kill=True, max_entries=3)
    attempt(store, chain, max_entries=3)
    result = command("audit", "--json")
    (finding,) = result.json["findings"]
    assert result.status == 1
    assert (finding["kind"], finding["cause"], finding["attempt"]) == ("rerun", "evicted", 2)
    assert finding["cost"]["cost_usd"] == result.json["spent_twice"]["cost_usd"] == 0.02
    assert [(it["outcome"], it["executed"], it["replayed"]) for it in result.json["attempts"]] == [
        ("interrupted", 5, 0),
        ("completed", 6, 3),
    ]
    words = command("audit").out
    assert all(part in words for part in ("/chain#0/work#0", "$0.02", "max_entries=8"))
    assert "Retention(max_entries=4) would have been enough." in words


def test_300_retries_can_all_be_read(store, tmp_path):
    failures = [ValueError()] * 300

    @step(retry=Retry(max_attempts=301, initial_delay=0))
    def flaky() -> None:
        if failures:
            raise failures.pop()

    attempt(store, flaky)
    assert command("export", "-o", tmp_path / "out").status == 0
    assert max(len(span.events) for span in read_spans(tmp_path / "out")) <= MAX_ITEMS
    (shown,) = named(command("show", "--from", tmp_path / "out", "--json").json, "step")
    assert sorted(event["attributes"]["try"] for event in shown["events"]) == list(range(1, 301))
    assert "300 retried" in command("show").out


def test_a_live_run_reads_as_running(store, as_file):
    reached, release = threading.Event(), threading.Event()

    @step
    def main() -> None:
        work(1)
        reached.set()
        release.wait(60)

    thread = threading.Thread(target=attempt, args=(store, main))
    thread.start()
    try:
        assert reached.wait(60)
        assert command("runs", "--json").json[0]["status"] == "running"
        shown = command("show", "--json").json
        assert [span["outcome"] for span in named(shown, "step")] == ["running", "completed"]
        assert "Attempt 1 is still running" in command("show").out
        assert command("audit").status == 3
        assert (
            command("runs", *as_file(stored_spans(store)), "--json").json[0]["status"] == "running"
        )
    finally:
        release.set()
        thread.join()
    assert command("audit").status == 0


def test_waits_and_warnings_are_drawn(store):
    jobs = channel("jobs", mode="queue")

    @step(needs_approval=True)
    def pay() -> None: ...

    @step
    async def main() -> None:
        waiting = asyncio.ensure_future(jobs.recv(timeout=0))
        await anyio.wait_all_tasks_blocked()
        await jobs.send(1)
        await waiting
        pay()

    with pytest.raises(RunPaused) as paused:
        attempt(store, main)
    assert f"waits for approval (request {paused.value.request_ids[0]})" in command("show").out
    assert "1 unbounded_wait" in command("show").out
    assert command("audit", "--json").json["attempts"][0]["executed"] == 1


def test_thousands_of_steps_fold(store):
    idle = step(id="idle")(lambda number: number)

    @step
    async def main() -> None:
        await loop("passes", [idle, work], until=until.max_steps(500))(0)

    attempt(store, main, max_entries=100)
    lines = command("show").out.splitlines()
    assert len(lines) < 30
    assert any("verdict: stop" in line for line in lines)
    assert any("evicted" in line for line in lines)


def test_other_libraries_spans_join_the_run_above_them(store, as_file):
    @step
    def ask() -> None: ...

    @step
    def main() -> None:
        ask()
        work(1)
        die()

    request = span(1, None, "POST /jobs")
    caller = trace.SpanContext(int(request.trace_id, 16), 1, True, trace.TraceFlags(1))
    with trace.use_span(trace.NonRecordingSpan(caller)):
        attempt(store, main, kill=True)
    attempt(store, main)
    spans = stored_spans(store)
    ids = {span.name: int(span.span_id, 16) for span in spans}
    # The second is the call that `work` also records itself.
    calls = [chat(2, ids["step ask"], 7, 1), chat(3, ids["step work"], 100, 10)]
    shown = command("show", *as_file([request, *calls, *spans]), "--json").json
    assert (shown["run_id"], len(shown["spans"])) == ("job", len(spans) + 2)
    assert (shown["usage"]["input_tokens"], shown["saved"]["input_tokens"]) == (107, 107)


def test_export_round_trips_and_spares_the_store(three_attempts, store, tmp_path):
    assert command("export", "-o", tmp_path / "out", "--json").json["spans"] == len(three_attempts)
    assert list(read_spans(tmp_path / "out")) == three_attempts
    assert command("export", "--all").out == (tmp_path / "out").read_text()
    assert "OUTPUT_IS_STORE" in command("export", "-o", store).err
    assert stored_spans(store) == three_attempts
    with Receiver(refuse=lambda span: span.name == "step chain") as receiver:
        result = command("export", "--endpoint", receiver.url)
    assert result.status == 2
    assert "refused 3 of" in result.err


def test_many_attempts_stay_readable(store):
    for _ in range(30):
        attempt(store, work, 1)
    assert "attempts 4 to 27  24 completed" in command("show").out
    assert "attempt 15 " in command("show", "--attempt", 15).out
    assert "20 more" in command("audit").out


def test_a_run_that_has_not_started(store):
    with closing(open_store(store)) as opened:
        opened.create_run(Run("job", "main", "", created_at=time.time(), updated_at=time.time()))
    (row,) = command("runs", "--json").json
    assert (row["name"], row["status"], row["attempts"], row["spans"]) == ("main", "queued", 0, 0)
    assert "no attempt yet" in command("show").out
    assert "has not started" in command("audit").out
    assert command("diff", "job", "job").status == command("ledger").status == 0
    assert (command("check").status, command("check", "--completed").status) == (0, 1)


def test_unreadable_spans_in_a_store_are_gaps(three_attempts, store):
    with closing(sqlite3.connect(store)) as database, database:
        last = sum(span.attributes[attrs.ATTEMPT] == 3 for span in three_attempts)
        database.execute(
            "UPDATE noetic_spans SET crc = crc + 1"
            " WHERE id IN (SELECT id FROM noetic_spans ORDER BY id DESC LIMIT ?)",
            [last],
        )
    assert command("runs", "--json").json[0]["complete"] is False
    assert "after attempt 2 of 3" in command("audit").out
