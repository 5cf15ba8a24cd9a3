"""A fork waits for the threads whose OpenSSL locks the child would inherit."""

import ctypes
import os
import socket
import sys
import threading
from contextlib import closing, suppress

import psycopg
import pytest

from noetic_otel._store import open_store, postgres_forks
from noetic_otel._store.postgres_driver import Server
from tests.support.lab import is_killed

pytestmark = pytest.mark.postgres


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    monkeypatch.setattr(postgres_forks, "PATIENCE_SECONDS", 60)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux lists threads in /proc.")
def test_a_fork_waits_for_a_joined_thread_that_is_still_cleaning_up(postgres_url):
    libc, key = ctypes.CDLL(None), ctypes.c_uint()
    assert libc.pthread_key_create(ctypes.byref(key), libc.usleep) == 0

    def work():
        store.abandoned()
        # As with OpenSSL's own clean-up, this runs once Python has finished with the thread.
        libc.pthread_setspecific(key, ctypes.c_void_p(300_000))

    with closing(open_store(postgres_url)) as store:
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        assert not is_killed(store.abandoned)
        assert not os.path.exists(f"/proc/self/task/{thread.native_id}")
    libc.pthread_key_delete(key)


@pytest.mark.parametrize("answers", [True, False])
def test_a_fork_waits_for_a_connection_but_not_for_a_silent_server(answers, monkeypatch):
    hung_up = threading.Event()

    def connect():
        with suppress(psycopg.OperationalError):
            Server(f"postgresql://127.0.0.1:{listener.getsockname()[1]}/db").connect()

    def hang_up():
        hung_up.set()
        listener.close()
        accepted.close()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=connect)
        thread.start()
        accepted, _ = listener.accept()
        if answers:
            threading.Timer(0.3, hang_up).start()
        else:
            monkeypatch.setattr(postgres_forks, "PATIENCE_SECONDS", 0.05)
        assert not is_killed(lambda: None)
        assert hung_up.is_set() == answers
        hang_up()
        thread.join()
