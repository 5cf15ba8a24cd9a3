"""Measures noetic-otel beside its peers. Run it with `make bench-runtime`, or add `ROWS=chain`.

Each round runs every contender of a row once, in a fresh process and in a rotating order, so that
a drift in the machine's speed falls on all alike. It exits with 1 if any result is wrong.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import json
import os
import platform
import shutil
import sqlite3
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.compare import disk, report, rows
from benchmarks.compare.bench import CACHE, PEERS_PYTHON, ROOT, Bench, peer_versions


def compare(bench: Bench, row: rows.Row, options: argparse.Namespace) -> dict[str, Any]:
    settings = row.settings | {"url": row.postgres or None}
    large = [who for who in row.contenders if who.is_ours or options.large_peers]
    large_rounds = min(row.large_rounds, options.large_rounds)
    samples: dict[str, dict[str, list[Any]]] = {
        who.label: {"usual": [], "large": []} for who in row.contenders
    }
    # The large trials lie in the middle, between those that they are compared with.
    rounds = options.rounds * row.repeats
    first_large = (rounds - large_rounds) // 2
    for number in range(rounds):
        turn = number % len(row.contenders)
        for who in row.contenders[turn:] + row.contenders[:turn]:
            samples[who.label]["usual"].append(bench.measure(who, row.size, settings))
            if who in large and first_large <= number < first_large + large_rounds:
                samples[who.label]["large"].append(bench.measure(who, row.size * 10, settings))
    return report.summarise(row, samples)


def hold_up(bench: Bench) -> dict[str, Any]:
    who = rows.Contender(rows.OURS, "hold_up", "hold_up", settings={"runs": rows.HOLD_UP_RUNS})
    stores = rows.HOLD_UP_STORES.items()
    return {name: bench.measure(who, rows.HOLD_UP_STEPS, settings) for name, settings in stores}


def describe_machine(flush_delay: int) -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return {
        "processor": models[0] if models else platform.processor(),
        "cores": os.cpu_count(),
        "system": platform.system(),
        "flush_microseconds": disk.flush_microseconds(),
        "flush_delay": flush_delay,
        "load_at_start": round(os.getloadavg()[0], 2),
        "versions": {
            "noetic-otel": importlib.metadata.version("noetic-otel"),
            **peer_versions(),
            "Python": platform.python_version(),
            "SQLite": sqlite3.sqlite_version,
        },
    }


def parse_options() -> argparse.Namespace:
    known = [*rows.ROWS, rows.HOLD_UP]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of: {', '.join(known)}; by default all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--large-rounds", type=int, default=3, help="at most, at ten times the size"
    )
    parser.add_argument("--large-peers", action="store_true", help="the peers at that size too")
    parser.add_argument(
        "--flush-delay", type=int, default=0, metavar="µs", help="stand in for a slower disk"
    )
    parser.add_argument(
        "--publish", action="store_true", help="update docs/reference/performance.md"
    )
    options = parser.parse_args()
    if unknown := [name for name in options.rows if name not in known]:
        parser.error(f"there is no row {unknown[0]!r}; choose from {', '.join(known)}")
    if options.rounds < 1 or min(options.large_rounds, options.flush_delay) < 0:
        parser.error("--rounds must be at least 1, and --large-rounds and --flush-delay at least 0")
    if options.publish and options.flush_delay:
        parser.error("--publish is for the disk as it is; leave out --flush-delay")
    if options.publish and options.rows:
        parser.error("--publish needs every row, so that the page's figures come from one run")
    if not os.path.exists(PEERS_PYTHON):
        parser.error("the peers are not installed; run `make bench`")
    options.rows = options.rows or known
    return options


def main() -> None:
    options, began = parse_options(), time.monotonic()
    results: dict[str, Any] = {"machine": describe_machine(options.flush_delay), "rows": {}}
    with Bench() as bench:
        if options.flush_delay:
            bench.enter_context(disk.slowed(options.flush_delay))
        for name in options.rows:
            print(f"{time.monotonic() - began:4.0f} s  {name}", file=sys.stderr)
            if name == rows.HOLD_UP:
                results["hold_up"] = hold_up(bench)
            else:
                results["rows"][name] = compare(bench, rows.ROWS[name], options)
        if "postgres" in vars(bench):
            ((version,),) = bench.postgres.execute("SHOW server_version")
            results["machine"]["versions"]["PostgreSQL"] = version.split()[0]
    results["seconds"] = round(time.monotonic() - began)
    write(results)
    if options.publish:
        publish(results)


def write(results: dict[str, Any]) -> None:
    figures, tables = CACHE / "results.json", "\n\n".join(report.sections(results).values())
    figures.write_text(json.dumps(results, indent=1) + "\n")
    figures.with_suffix(".md").write_text(tables + "\n")
    print(tables)
    if results["rows"]:
        draw = [PEERS_PYTHON, "-m", "benchmarks.compare.chart", figures, CACHE / "results.png"]
        subprocess.run(draw, cwd=ROOT, check=True)
    print(f"\nWrote {CACHE / 'results'}.*")


def publish(results: dict[str, Any]) -> None:
    """Put the chart in the docs, and each table between the page's comments of its name."""
    page = ROOT / "docs/reference/performance.md"
    text = page.read_text()
    for name, table in report.sections(results).items():
        before, opening, rest = text.partition(f"<!-- {name} -->")
        text = f"{before}{opening}\n{table}\n\n{rest[rest.index('<!-- end -->') :]}"
    page.write_text(text)
    shutil.copyfile(CACHE / "results.png", ROOT / "docs" / "images" / "performance.png")


if __name__ == "__main__":
    main()
