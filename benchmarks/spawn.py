"""What a child process and captured values cost: python benchmarks/spawn.py [STEPS]"""

import io
import statistics
import sys
import tempfile
import time
from pathlib import Path

from noetic_otel import in_subprocess, step
from noetic_otel.sources import write_spans
from noetic_otel.testing import capture


@step
def small(n: int) -> int:
    return n


@step
def many(steps: int) -> float:
    began = time.perf_counter()
    for n in range(steps):
        small(n)
    return (time.perf_counter() - began) / steps


def main(steps: int) -> None:
    cases = {
        "in process": (many, {}),
        "in a child process": (in_subprocess(many), {}),
        "with capture_values": (many, {"capture_values": True}),
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, (root, options) in cases.items():
            with capture(Path(folder, f"{name}.db"), **options) as runtime:
                times = [runtime.run_sync(root, steps, run_id=f"r{n}") for n in range(3)]
                write_spans(runtime.spans("r0"), trace := io.BytesIO())
            micros, size = statistics.median(times) * 1e6, trace.tell() / steps
            print(f"A step {name}: {micros:,.0f} µs, {size:,.0f} bytes of OTLP JSON")
    with capture() as runtime:
        times = []
        for n in range(5):
            began = time.perf_counter()
            runtime.run_sync(in_subprocess(small), n)
            times.append(time.perf_counter() - began)
    print(f"Starting and ending a child process: {statistics.median(times) * 1e3:,.0f} ms")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 2000)
