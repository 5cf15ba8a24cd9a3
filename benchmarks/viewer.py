"""Times the viewer, through the real command and in real Chromium.

1. A run of 50,000 spans, from a store: from asking for its address until a clicked span's details
   are on show. Each try has a fresh server, so nothing is cached.
2. Scrolling through it with everything expanded, a screen in every ten frames.
3. Its ledger, and its report.
4. The receiver, with requests of 512 spans as the SDK encodes them, sent one after another.

Run it from the repository's root, after `make test-browser`: python -m benchmarks.viewer
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from noetic_otel import Runtime, step
from noetic_otel.sources import read_spans
from tests.viewer.harness import chromium, viewer

BATCH = 512
SCROLL = """async (list) => {
    const frames = [];
    for (let last = await new Promise(requestAnimationFrame); frames.length < 300; ) {
        list.scrollTop += list.clientHeight / 10;
        const now = await new Promise(requestAnimationFrame);
        frames.push(now - last);
        last = now;
    }
    return frames;
}"""


@step
def work(number: int) -> int:
    return number


@step
def group(first: int) -> int:
    return sum(work(number) for number in range(first, first + 49))


@step
def job(spans: int) -> int:
    return sum(group(first) for first in range(0, spans, 50))


def cpu_seconds(process: subprocess.Popen) -> float:
    return sum(psutil.Process(process.pid).cpu_times()[:2])


def page_cpu_seconds(meter) -> float:
    """Of its main thread: script, style and layout. Unlike the clock, it ignores other load."""
    metrics = meter.send("Performance.getMetrics")["metrics"]
    return next(it["value"] for it in metrics if it["name"] == "ThreadTime")


def until_usable(page, address: str) -> float:
    began = time.perf_counter()
    page.goto(address)
    page.get_by_role("treeitem").nth(3).click()
    page.locator(".details .fields").first.wait_for()
    return time.perf_counter() - began


def time_page(folder: Path, spans: int, tries: int) -> None:
    store = folder / "store.db"
    with Runtime(store=store) as runtime:
        runtime.run_sync(job, spans, run_id="large")
    with chromium() as browser:
        opening, serving, drawing = [], [], []
        for left in reversed(range(tries)):
            with viewer(folder, "--store", store) as running:
                running.request("")
                page = browser.new_page(viewport={"width": 1440, "height": 900})
                page.set_default_timeout(120_000)
                meter = page.context.new_cdp_session(page)
                meter.send("Performance.enable")
                before = cpu_seconds(running.process)
                opening.append(until_usable(page, running.address("timeline", run="large")))
                serving.append(cpu_seconds(running.process) - before)
                drawing.append(page_cpu_seconds(meter))
                if not left:
                    print(
                        f"{spans:,} spans usable in {statistics.median(opening):.2f} s"
                        f" (CPU time: {statistics.median(serving):.2f} s in the server,"
                        f" {statistics.median(drawing):.2f} s in the page)"
                    )
                    time_use(page, meter)
                page.goto("about:blank")

        began, report = time.perf_counter(), folder / "run.html"
        command = [sys.executable, "-m", "noetic_otel", "report", "--store", store, "-o", report]
        subprocess.run(command, check=True, capture_output=True)
        print(
            f"its report, of {report.stat().st_size / 2**20:.0f} MiB, written in"
            f" {time.perf_counter() - began:.1f} s"
            f" and usable in {until_usable(page, report.as_uri()):.2f} s"
        )


def time_use(page, meter) -> None:
    page.get_by_role("button", name="Expand all").click()
    before = page_cpu_seconds(meter)
    frames = sorted(page.get_by_role("tree").evaluate(SCROLL))
    each = (page_cpu_seconds(meter) - before) / len(frames) * 1000
    print(
        f"scrolling: {statistics.median(frames):.1f} ms a frame,"
        f" {frames[len(frames) * 95 // 100]:.1f} ms at the 95th percentile (60 Hz is 16.7 ms;"
        f" the page's CPU time: {each:.1f} ms a frame)"
    )
    began = time.perf_counter()
    page.keyboard.press("2")
    page.get_by_role("slider").wait_for()
    print(f"its ledger shown in {time.perf_counter() - began:.2f} s")


def requests(count: int, per_trace: int) -> list[bytes]:
    provider, kept = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(kept))
    tracer = provider.get_tracer("benchmark")
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "scripted",
        "gen_ai.request.model": "scripted",
        "gen_ai.request.temperature": 0.2,
        "gen_ai.usage.input_tokens": 1200,
        "gen_ai.usage.output_tokens": 150,
        "gen_ai.response.finish_reasons": ["stop"],
        "server.address": "localhost",
    }
    for _ in range(count // per_trace):
        with tracer.start_as_current_span("invoke_agent", attributes=attributes):
            for _ in range(per_trace - 1):
                tracer.start_span("chat scripted", attributes=attributes).end()
    spans = kept.get_finished_spans()
    batches = (spans[at : at + BATCH] for at in range(0, len(spans), BATCH))
    return [encode_spans(batch).SerializeToString() for batch in batches]


def time_receiver(folder: Path, count: int, per_trace: int) -> None:
    bodies, received = requests(count, per_trace), folder / f"received-{per_trace}"
    headers = {"Content-Type": "application/x-protobuf"}
    with viewer(folder, "--otlp", "--received", received) as running:
        running.request("")
        began, before = time.perf_counter(), cpu_seconds(running.process)
        for body in bodies:
            assert running.request("v1/traces", body, headers).status == 200
        seconds, cpu = time.perf_counter() - began, cpu_seconds(running.process) - before
    stored = sum(1 for _ in read_spans(received))
    assert stored == count // per_trace * per_trace
    print(
        f"receiver, {per_trace} spans a trace: {stored / seconds:,.0f} spans a second"
        f" ({stored / cpu:,.0f} a second of its CPU time)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--spans", type=int, default=50_000)
    parser.add_argument("--tries", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        time_page(Path(folder), options.spans, options.tries)
        for per_trace in (20, 1):
            time_receiver(Path(folder), options.spans, per_trace)


if __name__ == "__main__":
    main()
