"""Real processes for tests of signals and workers, and waits on what they do."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from noetic_otel._cli.ledger import stored_ledger
from noetic_otel.rebuild import audit_run, rebuild_ledger, rebuild_run

ROOT = Path(__file__).parents[2]


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return found


def freeze(child):
    """On a busy machine, a process's other threads go on for a while after the signal is sent."""
    child.send_signal(signal.SIGSTOP)
    assert os.WIFSTOPPED(os.waitpid(child.pid, os.WUNTRACED)[1])


class Processes:
    """Starts Python processes in a folder, and kills those that are left."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            process.kill()
            process.wait()

    def python(self, *arguments, env=None):
        log = self.folder / f"process-{len(self._started)}.log"
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("OTEL_", "NOETIC_"))}
        # A shell starts background jobs with Ctrl-C ignored, and children would inherit that.
        with open(log, "wb") as output, _default_interrupt():
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=self.folder,
                env=inherited | {"PYTHONPATH": str(ROOT)} | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        process.said = log.read_text
        self._started.append(process)
        return process

    def command(self, *arguments, env=None):
        return self.python("-m", "noetic_otel", *arguments, env=env)


@contextlib.contextmanager
def _default_interrupt():
    ignored = signal.getsignal(signal.SIGINT) == signal.SIG_IGN
    if ignored:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        if ignored:
            signal.signal(signal.SIGINT, signal.SIG_IGN)


def whole_run(store, run_id, spans=None):
    """The run as its spans tell it, checked to be complete and to agree with the ledger."""
    run = rebuild_run(list(store.spans(run_id)) if spans is None else spans, run_id)
    assert run.complete, (run_id, run.gaps)
    assert rebuild_ledger(run) == stored_ledger(store, run_id), run_id
    return run


def outcomes(store, run_id):
    return [attempt.outcome for attempt in audit_run(whole_run(store, run_id)).attempts]
