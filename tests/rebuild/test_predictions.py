"""Exposure and advice, held against what real resumes of seeded random programs then do."""

import asyncio
import itertools
import math
import random
import re

import pytest

from noetic_otel import Retention, current_run, loop, parallel, step, until
from noetic_otel._conventions import attrs
from noetic_otel.rebuild import (
    At,
    advise,
    audit_run,
    diff_runs,
    exposure,
    rebuild_ledger,
    rebuild_run,
)
from tests.support.traces import attempt, die, spend, stored_spans


class Program:
    """Nested calls, gathers, fans and loops. No step leaves the event loop, so the order of the
    commits is the same in every run."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.ids = itertools.count()
        self.finished = []
        self.kill_at = math.inf
        self.main = self.sequence(3)

    def any(self, depth):
        shapes = [self.sequence, self.gather, self.fan, self.loop] * bool(depth) + [self.leaf] * 2
        return self.random.choice(shapes)(depth - 1)

    def step(self, body, **options):
        size, tokens = self.random.choice([1, 1, 1, 400]), self.random.randrange(10, 99)

        async def function(value: str) -> str:
            await body(value)
            if len(self.finished) >= self.kill_at:
                die()
            spend(tokens, tokens / 1000)
            self.finished.append(current_run().path)
            return "x" * size

        return step(id=f"s{next(self.ids)}", ignore=["self.kill_at"], **options)(function)

    def children(self, depth):
        return [self.any(depth) for _ in range(self.random.randint(2, 3))]

    def leaf(self, _):
        options = self.random.choice([{}, {}, {}, {"durable": False}])
        return self.step(lambda _: asyncio.sleep(0), **options)

    def sequence(self, depth):
        children = self.children(depth)

        async def body(value):
            for child in children:
                await child(value)

        return self.step(body)

    def gather(self, depth):
        children = self.children(depth)
        return self.step(lambda value: asyncio.gather(*(child(value) for child in children)))

    def fan(self, depth):
        return self.step(parallel(f"s{next(self.ids)}", self.children(depth), concurrency=2))

    def loop(self, depth):
        return self.step(loop(f"s{next(self.ids)}", self.any(depth), until=until.max_steps(3)))

    def run(self, store, *, kill_at=None, run_id="job", **caps):
        self.finished, self.kill_at = [], math.inf if kill_at is None else kill_at
        attempt(store, self.main, "", run_id=run_id, kill=kill_at is not None, **caps)
        return rebuild_run(stored_spans(store, run_id))


def ever_exposed(run):
    moments = (At(commits=done) for done, node in enumerate(run.commits, 1) if node.ledger_outcome)
    return any(exposure(run, moment).steps for moment in moments)


@pytest.mark.parametrize("seed", range(20))
def test_exposure_is_what_a_resume_runs_again(seed, tmp_path):
    program, store = Program(seed), tmp_path / "runs.db"
    unbroken = program.run(store, run_id="unbroken")
    steps = len(program.finished)
    caps = {"max_entries": program.random.choice([1, 2, 4]), "max_entry_bytes": 300}

    killed = program.run(store, kill_at=program.random.randrange(steps // 2, steps), **caps)
    predicted = exposure(killed)
    declared = killed.nodes[0].span.attributes
    assert len(predicted.steps) == declared[attrs.EXPOSURE_STEPS]
    assert (predicted.cost.input_tokens or 0) == declared[attrs.EXPOSURE_INPUT]

    resumed = program.run(store, **caps)
    audit = audit_run(resumed)
    assert {(it.path, it.cause) for it in audit.findings} == {
        (it.path, it.cause) for it in predicted.steps
    }
    assert {it.path for it in predicted.steps if it.cost.input_tokens} <= set(program.finished)
    assert audit.spent_twice.input_tokens == predicted.cost.input_tokens
    assert audit.spent_twice.cost_usd == predicted.cost.cost_usd

    assert exposure(resumed, At(attempt=1)) == predicted
    assert rebuild_ledger(resumed, At(attempt=1)) == rebuild_ledger(killed)
    compared = diff_runs(unbroken, resumed)
    assert compared.first_divergence is None
    assert all(it.a.cost.input_tokens == it.b.cost.input_tokens for it in compared.steps)


@pytest.mark.parametrize("seed", range(100, 112))
def test_advised_caps_expose_nothing_and_smaller_ones_do(seed, tmp_path):
    program, store = Program(seed), tmp_path / "runs.db"
    advice = advise([program.run(store, run_id="starved", max_entries=1, max_entry_bytes=300)])
    steps = len(program.finished)
    caps = {"max_entries": advice.max_entries, "max_entry_bytes": advice.max_entry_bytes}

    assert not ever_exposed(program.run(store, run_id="advised", **caps))
    for cap, figure in caps.items():
        if figure > 1:
            assert ever_exposed(program.run(store, run_id=cap, **caps | {cap: figure - 1}))

    program.run(store, kill_at=program.random.randrange(steps), **caps)
    assert audit_run(program.run(store, **caps)).verdict == "clean"


@pytest.mark.parametrize("seed", range(200, 204))
def test_the_audit_names_the_smallest_cap_that_would_have_saved_this_resume(seed, tmp_path):
    program, store = Program(seed), tmp_path / "runs.db"
    program.run(store, run_id="unbroken")
    kill_at = len(program.finished) * 2 // 3

    def remedies(cap):
        program.run(store, kill_at=kill_at, run_id=f"cap-{cap}", max_entries=cap)
        found = audit_run(program.run(store, run_id=f"cap-{cap}")).findings
        return {it.remedy.partition(".")[0] for it in found}

    (remedy,) = remedies(1)
    cap = int(re.match(r"Retention\(max_entries=(\d+)\) would have been enough", remedy)[1])
    assert not remedies(cap)
    assert cap == 2 or remedies(cap - 1) == {remedy}


def test_the_audit_names_apart_the_caps_that_a_later_kill_would_need(lab):
    @step
    def text(size):
        return "x" * size

    @step
    def main():
        text(500), text(1), text(2)
        if lab.doomed:
            die()
        text(900)

    lab.kill(main, retention=Retention(max_entries=1, max_entry_bytes=300))
    lab.run(main)
    figures = {
        it.cause: list(map(int, re.findall(r"\d+", it.remedy))) for it in lab.audit().findings
    }
    assert figures["evicted"] == [3, 4]
    assert [size // 100 for size in figures["oversize"]] == [5, 9]
