"""The index: how fast it takes spans in, how fast it answers, and in how much memory.

1. Embedded: a folder of OTLP JSON Lines grows in four parts, and ``sql`` indexes each in turn. Then
   questions are asked of that index.
2. One run that never stops growing, at two lengths.
3. PostgreSQL: ``receive`` takes OTLP protobuf over HTTP, then the same questions are asked.
4. Both engines beside Arize Phoenix, at a size that it can take.

CPU time is the product's, the database server's included, and not the sender's.
"""

from __future__ import annotations

import argparse
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path

import psutil
import urllib3

from benchmarks import phoenix
from benchmarks.index_load import BATCH, DAYS, batches, fleet, record
from noetic_otel import _index
from noetic_otel._dashboards import BOARDS
from noetic_otel._dashboards.selection import Values
from noetic_otel._telemetry.protobuf import encode_request
from noetic_otel.sources import write_spans
from tests.support.postgres import Postgres

COMMAND = [sys.executable, "-m", "noetic_otel"]
RUN_LIST = "SELECT * FROM runs ORDER BY last_activity_at DESC LIMIT 50"
ONE_RUN = "SELECT * FROM steps WHERE run_key = $1 ORDER BY position"
ALL_COSTS = "SELECT SUM(input_tokens + output_tokens), SUM(cost_usd) FROM runs"
BY_CUSTOMER = (
    "SELECT value, SUM(cost_usd) FROM runs JOIN labels USING (run_key) GROUP BY 1 ORDER BY 2 DESC"
)


def command(*arguments: object) -> str:
    """Run it in a fresh process, and say what that took."""
    began = time.monotonic()
    process = subprocess.Popen([*COMMAND, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, used = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(status) == 0
    command.cpu, command.wall = used.ru_utime + used.ru_stime, time.monotonic() - began
    return f"{command.wall:.2f} s wall, {command.cpu:.2f} s CPU, {used.ru_maxrss // 1024} MB"


def rate(spans: int, wall: float, cpu: float) -> str:
    return f"{spans / wall:,.0f} spans a second, {spans / cpu:,.0f} a second of CPU"


def ask(index: _index.Index, sent: int, cpu=time.process_time) -> None:
    def timed(sql: str, *parameters: object, rounds: int = 5) -> tuple[float, float]:
        walls, used = [], cpu()
        for _ in range(rounds):
            began = time.monotonic()
            index.query(sql, parameters)
            walls.append(time.monotonic() - began)
        return statistics.median(walls) * 1000, (cpu() - used) / rounds * 1000

    ((spans, key),) = index.query("SELECT SUM(spans), MAX(run_key) FROM runs").rows
    assert spans == sent
    print(f"  questions on {spans:,} spans, in ms of wall time and of CPU time")
    questions = {
        "run list": [RUN_LIST],
        "one run": [ONE_RUN, key],
        "all costs": [ALL_COSTS],
        "by customer": [BY_CUSTOMER],
    }
    for name, question in questions.items():
        print("    {}: {:.0f}, {:.0f}".format(name, *timed(*question)))
    now = int(time.time() * 1000)
    chosen = {"run": key, "before": "1.2", "after": "1.3", "cost_by": "customer"}
    values = Values(now - DAYS * 86_400_000, now, 3_600_000, chosen)
    panels = [
        (*timed(panel.sql, rounds=3), f"{name}/{panel.title}")
        for name, build in BOARDS.items()
        for section in build(values).sections.values()
        for panel in section
    ]
    panels.sort(key=lambda panel: panel[1])
    slowest = (("one of the slowest", it) for it in panels[-3:])
    for label, found in (("median panel", panels[len(panels) // 2]), *slowest):
        print("    {}: {:.0f}, {:.0f} ({})".format(label, *found))


def embedded(folder: Path, spans: int, parts: int) -> None:
    (archive := folder / f"archive-{spans}").mkdir()
    waiting, written, wall, cpu = enumerate(batches(fleet(spans))), 0, 0.0, 0.0
    for part in range(1, parts + 1):
        before = written
        for number, batch in islice(waiting, math.ceil(spans / parts / BATCH)):
            with open(archive / f"traces-{part}-{number // 40:04}.jsonl", "ab") as file:
                write_spans(batch, file)
            written += len(batch)
        # Or the kernel would write the archive out while the clock runs.
        os.sync()
        took = command("sql", "SELECT 1", "--from", archive)
        wall, cpu = wall + command.wall, cpu + command.cpu
        speed = rate(written - before, command.wall, command.cpu)
        print(f"embedded, from {before:,} to {written:,} spans: {speed}; {took}")
    index = _index.of_files([str(archive)])
    size = (index.folder / "index.duckdb").stat().st_size
    print(f"  in all: {rate(written, wall, cpu)}; {size / written:.0f} bytes a span")
    for name in ("runs", "stats", "check", "advise"):
        print(f"  {name}, once indexed: {command(name, '--from', archive)}")
    ask(index, written)


def live_run(folder: Path, steps: int) -> None:
    spans = record(steps * 3 // 4)
    (archive := folder / f"live-{steps}").mkdir()
    index, used = _index.of_files([str(archive)]), 0.0
    for batch in batches(iter(spans), 500):
        with open(archive / "traces.jsonl", "ab") as file:
            write_spans(batch, file)
        began = time.process_time()
        index.update(exact=batch[-1] is spans[-1])
        used += time.process_time() - began
    assert index.query("SELECT spans, complete FROM runs").rows == [(len(spans), True)]
    print(f"one live run of {len(spans):,} spans: {used / len(spans) * 1e6:.0f} µs of CPU a span")


def cpu_of(process: psutil.Process) -> float:
    """With its children, living or dead."""
    return sum(sum(it.cpu_times()[:4]) for it in (process, *process.children(recursive=True)))


def send(url: str, requests: list[bytes]) -> None:
    headers = {"content-type": "application/x-protobuf"}
    for body in requests:
        assert urllib3.request("POST", url, body=body, headers=headers, timeout=300).status == 200


def encoded(most: int) -> tuple[list[bytes], int]:
    sized = [(encode_request(batch), len(batch)) for batch in batches(fleet(most))]
    return [body for body, _ in sized], sum(size for _, size in sized)


def on_postgres(requests: list[bytes], spans: int) -> None:
    with Postgres() as server, closing(_index.on_postgres(server.url)) as index:
        ((backend,),) = server.execute("SELECT MIN(pid) FROM pg_stat_activity")
        postmaster = psutil.Process(backend).parent()
        line = [*COMMAND, "receive", "--index", server.url, "--port", "0"]
        with (
            subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as receiver,
            ExitStack() as end,
        ):
            end.callback(receiver.terminate)
            url = re.search(r"http://\S+", receiver.stdout.readline())[0]
            process = psutil.Process(receiver.pid)
            began, used = time.monotonic(), cpu_of(process) + cpu_of(postmaster)
            send(url, requests)
            while index.lag()[1]:
                time.sleep(0.2)
            wall, cpu = time.monotonic() - began, cpu_of(process) + cpu_of(postmaster) - used
            memory = process.memory_info().rss // 2**20
        print(
            f"PostgreSQL, {spans:,} spans: {rate(spans, wall, cpu)}; the receiver has {memory} MB"
        )
        ((size,),) = server.execute("SELECT pg_database_size(current_database())")
        print(f"  {size / spans:.0f} bytes a span")
        server.execute("VACUUM ANALYZE")
        ask(index, spans, lambda: time.process_time() + cpu_of(postmaster))


def beside_phoenix(python: str, folder: Path, most: int) -> None:
    requests, spans = encoded(most)
    trace_id = next(fleet(most)).trace_id
    embedded(folder, most, 1)
    phoenix.measure(python, None, requests, spans, trace_id)
    on_postgres(requests, spans)
    with Postgres() as server:
        phoenix.measure(python, server.url, requests, spans, trace_id)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("phoenix_python", help="The Python of an environment that has Phoenix.")
    sizes = {"embedded": 10_000_000, "live": 100_000, "postgres": 1_000_000, "phoenix": 20_000}
    for name, spans in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=spans, metavar="SPANS")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        os.environ["NOETIC_CACHE"], folder = name, Path(name)
        # The small sizes come first, since a command's peak memory starts at this process's.
        if options.phoenix:
            beside_phoenix(options.phoenix_python, folder, options.phoenix)
        if options.embedded:
            embedded(folder, options.embedded, 4)
        if options.live:
            live_run(folder, options.live // 4)
            live_run(folder, options.live)
        if options.postgres:
            on_postgres(*encoded(options.postgres))


if __name__ == "__main__":
    main()
