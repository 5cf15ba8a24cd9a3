"""Code that catches the error of a blocked call has gone a way that a resume would not."""

import socket
import sys

import pytest

from tests.rehearsal.deploys import Deploy

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="seccomp")]

PROGRAM = """
import _thread, contextlib, ctypes, functools, pwd, socket, threading, time, uuid

def connect(port, library=ctypes.CDLL):
    address = b"\\2\\0" + port.to_bytes(2) + bytes([127, 0, 0, 1, *[0] * 8])
    with socket.socket() as plain:
        library(None).connect(plain.fileno(), address, 16)

def by_python(port):
    with contextlib.suppress(OSError):
        socket.create_connection(("127.0.0.1", port))

def in_a_bare_thread(work, port):
    done = threading.Event()
    _thread.start_new_thread(lambda: (work(port), done.set()), ())
    done.wait()

def pool():
    while True:
        connect(PORT), by_python(PORT), time.sleep(0.001)

«pass→threading.Thread(target=pool, daemon=True).start()»
WAYS = {
    "caught": connect,
    "holding_the_gil": lambda port: connect(port, ctypes.PyDLL),
    "c_thread": functools.partial(in_a_bare_thread, connect),
    "python_thread": functools.partial(in_a_bare_thread, by_python),
    "remembered_c": functools.cache(connect),
    "remembered_python": functools.cache(by_python),
    "innocent": lambda port: time.sleep(0.05),
    "asks_the_system": lambda port: (pwd.getpwuid(os.getuid()), uuid.uuid1()),
}

@step
def work(last):
    die(last)

@step
def main(way):
    work(False)
    «pass→WAYS[way](PORT)»
    work(True)
"""
NO_LISTENER = """
from noetic_otel._rehearsal import parent
from noetic_otel._cli import main
older = "import noetic_otel._rehearsal.system_calls as s; s._NEW_LISTENER = 1 << 30; "
def command_for(*arguments, usual=parent.command_for):
    python, flag, code, *paths = usual(*arguments)
    return [python, flag, older + code, *paths]
parent.command_for = command_for
main()
"""
# Each holds up the noting of a call that was made during the imports until a run has begun.
SLOW_PARENT = """
import time
from noetic_otel._rehearsal import system_calls
from noetic_otel._cli import main
def read(*arguments, usual=system_calls._read):
    time.sleep(0.02)
    return usual(*arguments)
system_calls._read = read
main()
"""
SLOW_CHILD = """
import app, time
from noetic_otel._core.rehearsing import Rehearsing
from noetic_otel._rehearsal import network
main, held, before = app.main, [], Rehearsing.current
def refusal(*arguments, usual=network.Refusal):
    held.append(True)
    while Rehearsing.current is before:
        time.sleep(0.001)
    return usual(*arguments)
network.Refusal = refusal
while not held:
    time.sleep(0.001)
"""
BLOCKED = ["caught", "holding_the_gil", "c_thread", "python_thread"]
BLOCKED += [f"remembered_{way} {turn}" for way in ("c", "python") for turn in (1, 2)]


@pytest.fixture(scope="module")
def deploy(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as server:
        program = f"PORT = {server.getsockname()[1]}\n{PROGRAM}"
        deploy = Deploy(tmp_path_factory.mktemp("blocked"), program)
        names = [*BLOCKED, "innocent", "asks_the_system"]
        deploy.run({name: ("main", name.split()[:1], {}) for name in names}, doomed=True)
        deploy.check_out(2)
        yield deploy
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_blocked_call_is_never_taken_for_a_replay(deploy):
    reports = deploy.rehearse("--store", "store.db")
    for name in BLOCKED:
        report = reports.pop(name)
        assert (report["verdict"], report["cause"]) == ("unknown", "blocked"), name
        assert "tried to reach 127.0.0.1" in report["reason"]
    assert [report["verdict"] for report in reports.values()] == ["replays"] * 2


def rehearse_after(deploy, top_level):
    """The verdict on a run that is otherwise innocent."""
    (deploy.folder / "settings.py").write_text(f"import asyncio, app\n{top_level}")
    report = deploy.rehearse("innocent", "--step", "settings:main", "--store", "store.db")
    return report["innocent"]


@pytest.mark.parametrize(
    "call",
    [
        "app.by_python(app.PORT)",
        "app.connect(app.PORT)",
        "app.in_a_bare_thread(app.connect, app.PORT)",
        "asyncio.run(asyncio.to_thread(app.by_python, app.PORT))",
    ],
)
def test_a_modules_own_call_as_it_is_imported_leaves_the_verdict_unknown(deploy, call):
    report = rehearse_after(deploy, f"main = app.main\n{call}")
    assert (report["verdict"], report["cause"]) == ("unknown", "blocked")
    assert "The module settings tried to reach 127.0.0.1 as it was imported" in report["reason"]


def test_a_librarys_probes_as_it_is_imported_change_nothing(deploy):
    (installed := deploy.folder / "site-packages").mkdir()
    (installed / "curious.py").write_text(
        "import app, threading\n"
        "app.by_python(app.PORT), app.connect(app.PORT)\n"
        "go = threading.Event()\n"
        "later = threading.Thread(target=lambda: (go.wait(), app.by_python(app.PORT)))\n"
        "later.start()"
    )
    top_level = (
        f"import sys; sys.path.append({str(installed)!r}); import curious\n"
        "curious.go.set(), curious.later.join()\n"
        "main = app.main"
    )
    assert rehearse_after(deploy, top_level)["verdict"] == "replays"


def test_a_pools_python_call_from_before_the_run_is_not_laid_to_it(deploy):
    assert rehearse_after(deploy, SLOW_CHILD)["verdict"] == "replays"


def test_a_pools_native_call_from_before_the_run_is_not_laid_to_it(deploy):
    arguments = "rehearse", "innocent", "--step", "app", "--store", "store.db"
    done = deploy.python("-c", SLOW_PARENT, *arguments)
    assert "1 replays" in done.stdout, done.stdout + done.stderr


def test_a_blocked_call_is_noticed_where_the_kernel_gives_no_listener(deploy):
    arguments = "rehearse", "caught", "innocent", "--step", "app", "--store", "store.db"
    done = deploy.python("-c", NO_LISTENER, *arguments)
    assert "unknown: 1 run (blocked)" in done.stdout, done.stderr
    assert "tried to reach the network" in done.stdout
    assert "1 replays" in done.stdout
