import asyncio
import os
import subprocess
import sys
import uuid

import pytest

from noetic_otel import Retention, UsageError, current_run, parallel, spawn, step
from noetic_otel.testing import CrashUnsafe, assert_crash_safe, capture
from tests.support.otlp import Receiver


@step
def quote(item: str) -> int:
    return len(item)


@pytest.mark.slow
def test_a_sound_workflow_survives_a_kill_on_both_sides_of_every_commit():
    charges = []

    @step(idempotent=False, needs_approval=True)
    def charge(amount: int) -> tuple[str, int]:
        charges.append((amount, current_run().idempotency_key))
        return "paid", amount

    @step
    async def order(item):
        return charge(await spawn("apart", quote)(item))

    report = assert_crash_safe(order, "book", effects=charges)
    assert (report.kills, report.unanswered) == (2 * report.commits, ())
    assert report.commits > 10
    assert charges == [], "it all happened in other processes"


def test_an_unguarded_side_effect_is_caught():
    sent = []

    @step
    def email(to):
        sent.append(to)

    with pytest.raises(CrashUnsafe) as failure:
        assert_crash_safe(email, "ann", effects=sent)
    assert str(failure.value) == (
        "email is not crash-safe. It was killed just before commit 3 of 4, which ends /email#0,"
        " and resumed.\n  - The effect 'ann' happened twice, not once."
    )
    assert (failure.value.commit, failure.value.when) == (3, "before")


@pytest.mark.slow
def test_an_effect_that_is_deduplicated_by_its_key_passes():
    sent = []

    @step
    def email():
        if (key := current_run().idempotency_key) not in sent:
            sent.append(key)

    assert assert_crash_safe(email, effects=sent).kills == 8


@pytest.mark.slow
def test_state_that_is_kept_outside_the_run_is_caught():
    seen = []

    @step
    def remember(x):
        seen.append(x)

    @step
    def main():
        remember(1)
        return seen

    with pytest.raises(CrashUnsafe, match=r"after commit 4 .*\n  - The result was \[\], not \[1\]"):
        assert_crash_safe(main)


def test_a_lost_effect_in_the_outside_world_is_caught(tmp_path):
    flag, outbox = tmp_path / "flag", tmp_path / "outbox"

    @step
    def main():
        if not flag.exists():
            flag.touch()
            quote("x")
            outbox.write_text("welcome")

    def reset():
        flag.unlink(missing_ok=True)
        outbox.write_text("")

    with pytest.raises(CrashUnsafe, match="'welcome' happened 0 times, not once"):
        assert_crash_safe(main, effects=lambda: outbox.read_text().split(), reset=reset)


@pytest.mark.slow
def test_arguments_that_change_on_resume_are_caught():
    @step(idempotent=False)
    def charge(token): ...

    @step
    def pay():
        charge(uuid.uuid4().hex)

    @step
    def ask():
        return quote(uuid.uuid4().hex)

    with pytest.raises(CrashUnsafe, match="A side effect was called differently"):
        assert_crash_safe(pay)
    with pytest.raises(CrashUnsafe, match=r"rerun \(input_changed\)"):
        assert_crash_safe(ask)


@pytest.mark.slow
def test_runtime_options_apply_and_findings_can_be_allowed():
    @step
    def main():
        return quote("a") + quote("bb")

    small = Retention(max_entries=1)
    with pytest.raises(CrashUnsafe, match="evicted"):
        assert_crash_safe(main, retention=small)
    assert assert_crash_safe(main, retention=small, allow_findings=True).kills == 16


@pytest.mark.slow
def test_a_doubt_that_only_the_test_can_settle_is_reported_or_answered():
    paid = []

    @step(idempotent=False)
    def charge(amount: int) -> int:
        paid.append(amount)
        return quote("x")

    def answer(runtime, request):
        runtime.resolve(request.id, **({"result": 1} if paid else {"rerun": True}))

    assert len(assert_crash_safe(charge, 5, effects=paid).unanswered) == 4
    assert assert_crash_safe(charge, 5, effects=paid, answer=answer).unanswered == ()


@pytest.mark.slow
def test_it_works_from_inside_an_event_loop():
    async def check():
        return assert_crash_safe(parallel.map("each", quote), ["a"])

    assert asyncio.run(check()).kills >= 12


@pytest.mark.slow
def test_what_goes_wrong_without_a_crash_is_said_so():
    @step
    def main(how):
        if how == "hang":
            os.read(os.pipe()[0], 1)
        return os.getpid() if how == "vary" else 1 / 0

    with pytest.raises(CrashUnsafe, match="even without a crash: ZeroDivisionError"):
        assert_crash_safe(main, "raise")
    with pytest.raises(CrashUnsafe, match=r"had not ended after 0\.1 s"):
        assert_crash_safe(main, "hang", timeout=0.1)
    with pytest.raises(CrashUnsafe, match=r"differ without a crash(?s:.*)compare="):
        assert_crash_safe(main, "vary")
    assert assert_crash_safe(main, "vary", compare=type).kills == 8
    with pytest.raises(UsageError, match="INVALID_EFFECTS"):
        assert_crash_safe(main, "vary", effects={})


def test_a_capture_shows_spans_and_exports_none(monkeypatch):
    with Receiver("http") as receiver:
        for name, value in receiver.env.items():
            monkeypatch.setenv(name, value)
        with capture() as runtime:
            runtime.run_sync(quote, "abc")
            names = [span.name for span in runtime.spans()]
            assert runtime.audit().verdict == "clean"
        assert receiver.bodies == []
    assert names == ["invoke_workflow quote", "attempt.start quote", "step quote"]


USERS_TEST = """
import sys
assert "noetic_otel._testing.plugin" in sys.modules and "noetic_otel._runtime" not in sys.modules
from noetic_otel import step

@step
def double(x):
    return 2 * x

def test_spans(noetic):
    assert noetic.run_sync(double, 2) == 4 and noetic.spans(name="step double")

def test_crashes(assert_crash_safe):
    assert_crash_safe(double, 2)
"""


@pytest.mark.slow
def test_the_plugin_is_installed_and_loads_nothing_until_it_is_used(tmp_path):
    (tmp_path / "test_mine.py").write_text(USERS_TEST)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "noetic_otel"]
    env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert "2 passed" in done.stdout, done.stdout + done.stderr
