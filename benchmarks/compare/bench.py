"""Gives each trial its process, its empty store and its servers."""

from __future__ import annotations

import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmarks import archive
from benchmarks.compare import sink
from benchmarks.compare.rows import Contender
from benchmarks.compare.trial import WARM_UP, check
from tests.support.postgres import Postgres

ROOT = Path(__file__).parents[2]
CACHE = ROOT / ".cache" / "bench"
PEERS_PYTHON = str(CACHE / "venv" / "bin" / "python")
PEERS = ("dbos", "langgraph", "langgraph-checkpoint-sqlite", "pydantic-ai-slim")
# These would turn on somebody's tracing, or send it somewhere.
_SETTINGS = ("OTEL_", "NOETIC_", "DBOS_", "LANGSMITH_", "LANGCHAIN_", "LOGFIRE_")


class Bench(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._databases = itertools.count()
        for name in [name for name in os.environ if name.startswith(_SETTINGS)]:
            del os.environ[name]
        # pip compiled the peers as it installed them; an editable install has had no such turn.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        subprocess.run([sys.executable, "-m", "compileall", "-q", ROOT / "src"], check=True)

    @cached_property
    def postgres(self) -> Postgres:
        return self.enter_context(Postgres())

    def measure(self, who: Contender, size: int, settings: dict[str, Any]) -> dict[str, Any]:
        """A trial's wall and CPU seconds and its peak memory. Exits if its result is wrong."""
        if who.module == "archive":
            return _read_trace(who.job, size)
        # Not the system's temporary folder, which may be in memory and sync nothing.
        with tempfile.TemporaryDirectory(dir=CACHE) as folder, ExitStack() as stack:
            settings = {**settings, **who.settings, "size": size, "folder": folder}
            if settings.get("url"):
                settings["url"] = self._empty_database()
            endpoint = stack.enter_context(sink.serving()) if settings.get("endpoint") else None
            if endpoint is not None:
                settings["endpoint"] = endpoint.url
            if who.job.endswith("resume"):
                _run(who, settings | {"doomed": True}, -signal.SIGKILL)
            elif who.job == "first_step":
                # What is timed is a restart, so the store's tables are there already.
                _run(who, settings)
            figures = json.loads(_run(who, settings).splitlines()[-1])
            if endpoint is not None:
                check(endpoint.count("step work"), size + WARM_UP)
        return figures

    def _empty_database(self) -> str:
        name = f"trial_{next(self._databases)}"
        self.postgres.execute(f"CREATE DATABASE {name}")
        return f"{self.postgres.url.rpartition('/')[0]}/{name}"


def _run(who: Contender, settings: dict[str, Any], status: int = 0) -> str:
    python = sys.executable if who.is_ours else PEERS_PYTHON
    command = [python, "-m", "benchmarks.compare.contenders", who.module, who.job]
    done = subprocess.run(
        [*command, json.dumps(settings)], cwd=ROOT, capture_output=True, text=True, timeout=900
    )
    if done.returncode != status:
        sys.exit(f"{who.label} failed at {who.job} (status {done.returncode}):\n{done.stderr}")
    return done.stdout


def _read_trace(how: str, spans: int) -> dict[str, Any]:
    trace = archive.record(CACHE / "traces", spans)
    done = archive.audit(trace, spans) if how == "audit" else archive.plain_json(trace, spans, how)
    return {"wall": done.wall, "cpu": done.cpu, "peak_mib": done.peak_mib}


def peer_versions() -> dict[str, str]:
    code = f"import importlib.metadata as m; print(*map(m.version, {PEERS}))"
    found = subprocess.check_output([PEERS_PYTHON, "-c", code], text=True)
    return dict(zip(PEERS, found.split(), strict=True))
