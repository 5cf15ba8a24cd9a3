"""Saves the UI that conda-forge's Jaeger 1.31 embeds, for the Jaeger v2 build to serve."""

import re
import subprocess
import time
from pathlib import Path

from scripts.stack import CACHE, fetch, free_ports

# Every listener has to be named, or it would take a fixed port on all interfaces.
UNUSED_LISTENERS = (
    "admin.http.host-port",
    "collector.grpc-server.host-port",
    "collector.http-server.host-port",
    "http-server.host-port",
    "processor.jaeger-binary.server-host-port",
    "processor.jaeger-compact.server-host-port",
    "processor.zipkin-compact.server-host-port",
    "query.grpc-server.host-port",
)


def main() -> None:
    query, *spare = (f"127.0.0.1:{port}" for port in free_ports().values())
    command = [
        CACHE / "conda" / "jaeger-all-in-one" / "bin" / "jaeger-all-in-one",
        "--log-level=error",
        f"--query.http-server.host-port={query}",
        *(f"--{flag}={address}" for flag, address in zip(UNUSED_LISTENERS, spare, strict=False)),
    ]
    partial = CACHE / "jaeger-ui.partial"
    with subprocess.Popen(command, env={"JAEGER_DISABLED": "true"}) as server:
        try:
            _save(f"http://{query}", partial)
        finally:
            server.kill()
    partial.rename(CACHE / "jaeger-ui")


def _save(url: str, folder: Path) -> None:
    for tries_left in reversed(range(100)):
        try:
            index = fetch(url)
            break
        except OSError:
            if not tries_left:
                raise
            time.sleep(0.2)
    folder.mkdir(exist_ok=True)
    (folder / "index.html").write_bytes(index)
    for name in _assets(url, index.decode()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(fetch(f"{url}/{name}"))


def _assets(url: str, index: str) -> set[str]:
    """The scripts and styles that the page names, and the images that those name."""
    code = set(re.findall(r"static/(?:js|css)/[\w.-]+\.(?:js|css)", index))
    text = " ".join(fetch(f"{url}/{name}").decode() for name in code)
    return code | {f"static/{name}" for name in re.findall(r"media/[\w.-]+\.\w+", text)}


if __name__ == "__main__":
    main()
