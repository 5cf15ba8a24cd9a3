import os
import socket

import pytest

# These libraries would otherwise fetch price lists, or send traces to their makers.
os.environ |= {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LANGSMITH_TRACING": "false",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """A library that ignores the address it is given would otherwise call the real service."""
    resolve = socket.getaddrinfo

    def local(host, *args, **options):
        assert host in ("127.0.0.1", b"127.0.0.1", "localhost"), f"A test looked up {host}."
        return resolve(host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", local)
