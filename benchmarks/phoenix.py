"""Arize Phoenix on the index's workload: how fast it takes spans in, and answers like questions."""

from __future__ import annotations

import os
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import urllib3

# Its gRPC server would listen on every interface, and nothing here uses it.
_SERVE = """
from phoenix.server.grpc_server import GrpcServer
from phoenix.server.main import main
async def stay_closed(self): pass
GrpcServer.__aenter__ = stay_closed
main()
"""
_OFFLINE = {
    "PHOENIX_HOST": "127.0.0.1",
    "PHOENIX_TELEMETRY_ENABLED": "false",
    "PHOENIX_ALLOW_EXTERNAL_RESOURCES": "false",
    "PHOENIX_DISABLE_AGENT_ASSISTANT": "true",
    "PHOENIX_ALLOWED_SANDBOX_PROVIDERS": "NONE",
}
_SPANS = "{edges {node {name spanKind statusCode startTime latencyMs tokenCountTotal}}}"
_QUESTIONS = {
    "run list": 'spans(first: 50, filterCondition: "parent_id is None",'
    " sort: {col: startTime, dir: desc}) " + _SPANS,
    "one run": 'trace(traceId: "TRACE") {spans(first: 100) ' + _SPANS + "}",
    "all costs": "costSummary {total {tokens cost}}",
}


@contextmanager
def _served(python: str, database: str | None) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        settings = _OFFLINE | {"PHOENIX_PORT": str(port), "PHOENIX_WORKING_DIR": folder}
        settings |= {"PHOENIX_SQL_DATABASE_URL": database} if database else {}
        line, quiet = [python, "-W", "ignore", "-c", _SERVE, "serve"], subprocess.DEVNULL
        with subprocess.Popen(line, env=os.environ | settings, stdout=quiet) as server:
            try:
                url = f"http://127.0.0.1:{port}"
                while not _is_up(url):
                    assert server.poll() is None, "Phoenix did not start"
                    time.sleep(0.5)
                yield url
            finally:
                server.kill()


def _is_up(url: str) -> bool:
    with suppress(urllib3.exceptions.HTTPError):
        return urllib3.request("GET", f"{url}/healthz", retries=False).status == 200
    return False


def _ask(url: str, field: str) -> dict:
    query = "{projects {edges {node {" + field + "}}}}"
    reply = urllib3.request("POST", f"{url}/graphql", json={"query": query}, timeout=300).json()
    assert "errors" not in reply, reply
    (project,) = reply["data"]["projects"]["edges"]
    return project["node"]


def measure(
    python: str, database: str | None, requests: list[bytes], spans: int, trace_id: str
) -> None:
    """It acknowledges spans before it stores them, so the clock runs until it counts them all."""
    headers = {"content-type": "application/x-protobuf"}
    with _served(python, database) as url:
        began = time.monotonic()
        for body in requests:
            # It turns requests away while its queue is full.
            while (
                status := urllib3.request(
                    "POST", f"{url}/v1/traces", body=body, headers=headers, timeout=300
                ).status
            ) == 503:
                time.sleep(0.5)
            assert status == 200
        while _ask(url, "recordCount")["recordCount"] < spans:
            time.sleep(1)
        engine, rate = "PostgreSQL" if database else "SQLite", spans / (time.monotonic() - began)
        print(f"Phoenix on {engine}, {spans:,} spans: {rate:,.0f} spans a second")
        for name, field in _QUESTIONS.items():
            walls = []
            for _ in range(5):
                began = time.monotonic()
                assert all(_ask(url, field.replace("TRACE", trace_id)).values())
                walls.append(time.monotonic() - began)
            print(f"    {name}: {statistics.median(walls) * 1000:.0f} ms")
