"""Who holds a run, with real processes that are killed, frozen and forked."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import closing, contextmanager

import psutil
import pytest

from noetic_otel import RunFailure, StoreError
from noetic_otel.store import open_store
from noetic_otel.store.records import Commit, Run
from tests.support.processes import freeze, wait_until
from tests.support.stored import make_span

HOLD = """
import os, sys
from noetic_otel.store import open_store
from noetic_otel.store.records import *
from tests.support.stored import make_span
store = open_store(sys.argv[1])
store.create_run(Run("a", "main", "digest", "running"))
writer = store.acquire("a")
writer.commit(Commit(spans=[make_span()]))
def commit():
    try:
        writer.commit(Commit(spans=[make_span()]))
        print("committed", flush=True)
    except Exception as error:
        print(error.kind, flush=True)
"""


@contextmanager
def running(program, *arguments):
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    command = [sys.executable, "-u", "-c", program, *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, cwd=root, **pipes) as child:
        try:
            yield child
        finally:
            child.kill()


def test_a_killed_holder_is_dead_though_nobody_has_reaped_it(store, location):
    with running(HOLD + "print(); input()", location) as child:
        child.stdout.readline()
        assert store.abandoned() == []
        with pytest.raises(StoreError, match=f"RUN_IN_USE.*process {child.pid} "):
            store.acquire("a")
        child.kill()
        wait_until(lambda: store.abandoned() == ["a"])
        wait_until(lambda: psutil.Process(child.pid).status() == psutil.STATUS_ZOMBIE)
        store.acquire("a").commit(Commit(spans=[make_span()]))
        assert len(list(store.spans("a"))) == 2


def test_a_forked_child_neither_writes_nor_keeps_its_parents_run(store, location):
    program = """
if os.fork() == 0:
    commit()
    input()
    store.create_run(Run("b", "main", "digest"))
    writer = store.acquire("b")
    commit()
    os._exit(0)
os.wait()
"""
    with running(HOLD + program, location) as child:
        assert child.stdout.readline() == "lease_lost\n"
        assert store.abandoned() == []
        child.kill()
        wait_until(lambda: store.abandoned() == ["a"])
        print(file=child.stdin, flush=True)
        assert child.stdout.readline() == "committed\n"
    assert [len(list(store.spans(run_id))) for run_id in "ab"] == [1, 1]


def test_a_forked_child_that_closes_the_store_leaves_its_parent_the_run(store, location):
    program = """
if os.fork() == 0:
    writer.release(), store.close(), sys.exit()
os.wait(), commit(), input()
"""
    with running(HOLD + program, location) as child:
        assert child.stdout.readline() == "committed\n"
        assert store.abandoned() == []


def test_processes_that_start_at_once_make_one_store(location):
    program = """
import sys
from noetic_otel.store import open_store
print(); input(); print(open_store(sys.argv[1]).digest_key.hex())
"""
    with (
        running(program, location) as one,
        running(program, location) as two,
        running(program, location) as three,
        running(program, location) as four,
    ):
        children = (one, two, three, four)
        for child in children:
            child.stdout.readline()
        for child in children:
            print(file=child.stdin, flush=True)
        keys = {child.stdout.readline().strip() for child in children}
    with closing(open_store(location)) as store:
        assert keys == {store.digest_key.hex()}


def test_a_frozen_holder_of_a_file_keeps_its_run(path):
    with running(HOLD + "print(); input()", path) as child:
        child.stdout.readline()
        freeze(child)
        assert open_store(path).abandoned() == []


def test_a_link_to_the_file_sees_the_same_holder(path):
    store = open_store(path)
    store.create_run(Run("a", "main", "digest"))
    store.acquire("a")
    path.with_name("link.db").symlink_to(path)
    with pytest.raises(StoreError, match="RUN_IN_USE"):
        open_store(path.with_name("link.db")).acquire("a")


def test_a_writer_whose_lock_file_was_deleted_is_fenced_off(path):
    store = open_store(path)
    store.create_run(Run("a", "main", "digest"))
    writer = store.acquire("a")
    shutil.rmtree(f"{path}-live")
    other = open_store(path)
    successor = other.acquire("a")
    with pytest.raises(RunFailure, match="lease_lost"):
        writer.commit(Commit(spans=[make_span()]))
    writer.release()
    successor.commit(Commit())
    with pytest.raises(StoreError, match="RUN_IN_USE"):
        store.acquire("a")


@pytest.mark.postgres
def test_a_holder_frozen_past_its_lease_wakes_to_write_nothing(postgres_url, monkeypatch):
    monkeypatch.setenv("NOETIC_LEASE_SECONDS", "1")
    with (
        closing(open_store(postgres_url)) as store,
        running(HOLD + "print(); input(); commit(); writer.release()", postgres_url) as child,
    ):
        child.stdout.readline()
        freeze(child)
        wait_until(lambda: store.claim(["main"]))
        child.send_signal(signal.SIGCONT)
        assert child.communicate("\n")[0] == "lease_lost\n"
        assert (len(list(store.spans("a"))), store.abandoned()) == (1, [])


@pytest.mark.postgres
def test_a_holder_frozen_in_a_transaction_loses_its_locks(postgres_url, monkeypatch):
    monkeypatch.setenv("NOETIC_LEASE_SECONDS", "1")
    program = """
with store.database.write() as query:
    query("UPDATE noetic_runs SET nudges = 5"), print(), input()
"""
    with closing(open_store(postgres_url)) as store, running(HOLD + program, postgres_url) as child:
        child.stdout.readline()
        freeze(child)
        wait_until(lambda: store.claim(["main"]))
        assert store.database.select("SELECT nudges FROM noetic_runs") == [(0,)]
