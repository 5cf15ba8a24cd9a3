"""What the application's own threads start is no run's doing, unless somebody waited for it."""

import socket
import sys

import pytest

from tests.rehearsal.deploys import Deploy

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="seccomp")]

PROGRAM = """
import concurrent.futures, contextlib, ctypes, queue, socket, threading, time

def natively():
    address = b"\\2\\0" + PORT.to_bytes(2) + bytes([127, 0, 0, 1, *[0] * 8])
    with socket.socket() as plain:
        ctypes.CDLL(None).connect(plain.fileno(), address, 16)

def uncaught():
    socket.create_connection(("127.0.0.1", PORT))

def ping():
    with contextlib.suppress(OSError):
        uncaught()

def daemon(*works):
    thread = threading.Thread(target=lambda: [work() for work in works], daemon=True)
    thread.start()
    return thread

def stay():
    threading.Event().wait()

def poll(is_done):
    while not is_done():
        time.sleep(0.001)

WAYS = {}

@step
def work(last):
    die(last)

@step
def main(way):
    work(False)
    «pass→WAYS[way]()»
    work(True)
"""
# Each thread makes calls during the imports, and again while a run is being rehearsed.
BUSY = """
turns = dict.fromkeys(["timer", "loop", "pool", "each", "c_thread"], 0)
pool, loop = concurrent.futures.ThreadPoolExecutor(1), asyncio.new_event_loop()

def turn(name):
    ping(), natively()
    turns[name] += 1

def rearm():
    turn("timer")
    timer = threading.Timer(0.01, rearm)
    timer.start()

async def resolve():
    loop.set_default_executor(concurrent.futures.ThreadPoolExecutor(1))
    with contextlib.suppress(OSError):
        await asyncio.open_connection("localhost", PORT)
    turns["loop"] += 1

@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def in_c(_):
    natively()

def c_thread():
    if in_run:
        libc, thread = ctypes.CDLL(None), ctypes.c_ulong()
        libc.pthread_create(ctypes.byref(thread), None, in_c, None)
        libc.pthread_join(thread, None)
    turns["c_thread"] += 1

def keep(work):
    daemon(lambda: [(work(), time.sleep(0.01)) for _ in iter(int, 1)])

def let_all_turn():
    before = dict(turns)
    poll(lambda: all(turns[name] > before[name] + 1 for name in turns))

in_run = []
daemon(rearm)
keep(lambda: loop.run_until_complete(resolve()))
keep(lambda: pool.submit(turn, "pool").result())
keep(lambda: daemon(lambda: turn("each")).join())
keep(c_thread)
dying = daemon(uncaught)
poll(lambda: not dying.is_alive())
# None of these waits is for anything that came of a call.
daemon((started := threading.Event()).set, ping, stay), started.wait()
let_all_turn()
daemon(int).join()
concurrent.futures.ThreadPoolExecutor().submit(int).result()
WAYS.update(
    innocent=lambda: (in_run.append(True), let_all_turn()),
    thread=lambda: daemon(lambda: daemon(natively).join()).join(),
    pool=lambda: pool.submit(natively).result(),
)
"""


@pytest.fixture(scope="module")
def rehearse(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as server:
        program = f"PORT = {server.getsockname()[1]}\n{PROGRAM}"
        deploy = Deploy(tmp_path_factory.mktemp("background"), program)
        names = "innocent", "thread", "pool"
        deploy.run({name: ("main", [name], {}) for name in names}, doomed=True)

        def rehearse(top_level, *run_ids):
            deploy.program = program + top_level
            deploy.check_out(2)
            return deploy.rehearse(*run_ids, "--store", "store.db")

        yield rehearse


def test_what_the_background_starts_is_background_and_what_a_run_starts_is_not(rehearse):
    reports = rehearse(BUSY)
    assert reports.pop("innocent")["verdict"] == "replays"
    for name in ("thread", "pool"):
        assert reports[name]["reason"].startswith("The code between steps tried to reach 127.0.0.1")


@pytest.mark.parametrize(
    "top_level",
    [
        "daemon(uncaught).join()",
        "daemon(lambda: daemon(natively).join(), (done := threading.Event()).set, stay)\n"
        "poll(done.is_set), done.wait()",
        "box = queue.Queue(); daemon(ping, lambda: box.put(1), stay), box.get()",
        "dying = daemon(uncaught); poll(lambda: not dying.is_alive())\n"
        "threading.Event().wait(0.01)",
        "short = daemon(ping); poll(lambda: not short.is_alive())",
    ],
    ids=["join", "event", "queue", "timeout", "polling"],
)
def test_a_daemon_that_the_top_level_waited_for_leaves_the_verdict_unknown(rehearse, top_level):
    report = rehearse(top_level, "innocent")["innocent"]
    assert (report["verdict"], report["cause"]) == ("unknown", "blocked")
    assert "The module app tried to reach 127.0.0.1 as it was imported" in report["reason"]
