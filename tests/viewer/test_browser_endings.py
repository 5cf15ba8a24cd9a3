"""The timeline names each way in which an attempt can be interrupted."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from playwright.sync_api import expect

from noetic_otel import current_run, step
from tests.viewer.looking import open_report

pytestmark = pytest.mark.browser


@step
def main():
    if current_run().attempt == 2:
        sys.exit(1)
    os.kill(os.getpid(), signal.SIGTERM if current_run().attempt == 1 else signal.SIGKILL)
    time.sleep(60)


def test_a_shutdown_an_exit_and_a_kill_each_have_their_word(page, tmp_path):
    store = str(tmp_path / "store.db")
    run = [sys.executable, "-m", "noetic_otel", "run", f"{__name__}:main", "--run-id", "r"]
    for _ in range(3):
        subprocess.run([*run, "--store", store], cwd=Path(__file__).parents[2])
    open_report(page, tmp_path, "r", "--store", store)
    expect(page.locator(".segment .ending")).to_have_text(["stopped", "exited", "killed"])
