"""Spans for the index's benchmarks: two real runs, repeated under other ids, times and labels."""

from __future__ import annotations

import contextlib
import hashlib
import random
import time
from collections.abc import Iterator
from itertools import count, islice

from msgspec.structs import replace

from noetic_otel import Runtime, current_run, step
from noetic_otel._conventions import attrs
from noetic_otel.conventions.span import Span
from noetic_otel.store import open_store

BATCH = 2000
DAYS = 7


@step
def fetch(number: int) -> int:
    return number


@step
def summarise(number: int) -> int:
    current_run().record_usage("small", input_tokens=900, output_tokens=80, cost_usd=0.002)
    return number


@step
def answer(parts: int, unlucky: bool) -> None:
    for number in range(parts):
        fetch(number)
        if number % 3 == 0:
            summarise(number)
    if unlucky and current_run().attempt == 1:
        raise ConnectionError


def record(parts: int, unlucky: bool = False) -> list[Span]:
    store = open_store(":memory:")
    with Runtime(store) as runtime:
        for _ in range(1 + unlucky):
            with contextlib.suppress(ConnectionError):
                runtime.run_sync(answer, parts, unlucky, run_id="template")
    return list(store.spans("template"))


def fleet(total: int) -> Iterator[Span]:
    """Runs of 19 spans over the last week, each at its own pace. One in ten is resumed."""
    plain, resumed = record(10), record(10, unlucky=True)
    runs = total // len(plain)
    first = time.time_ns() - DAYS * 86_400 * 10**9
    rng = random.Random(0)
    for number in count():
        template = resumed if rng.random() < 0.1 else plain
        if (total := total - len(template)) < 0:
            return
        began, pace = first + number * (DAYS * 86_400 * 10**9 // runs), rng.lognormvariate(6, 0.5)
        zero = min(span.start_ns for span in template)
        trace_id = hashlib.md5(b"%d" % number).hexdigest()
        resource = template[0].resource | {"service.version": f"1.{number * 4 // runs}"}
        own = {attrs.RUN_ID: f"answer-{trace_id[:12]}"}
        label = {"noetic.label.customer": f"customer-{rng.randrange(100)}"}
        ids = {span.span_id: f"{rng.getrandbits(64):016x}" for span in template}
        for span in template:
            labelled = span.attributes[attrs.SPAN_SEQ] < 2
            yield replace(
                span,
                trace_id=trace_id,
                span_id=ids[span.span_id],
                parent_id=ids.get(span.parent_id),
                start_ns=began + int((span.start_ns - zero) * pace),
                end_ns=began + int((span.end_ns - zero) * pace),
                attributes=span.attributes | own | (label if labelled else {}),
                resource=resource,
            )


def batches(spans: Iterator[Span], size: int = BATCH) -> Iterator[list[Span]]:
    while batch := list(islice(spans, size)):
        yield batch
