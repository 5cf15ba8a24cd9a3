"""Refuses the connections of clients that are written in C or Rust, and notices each one.

Such clients, as psycopg's and gRPC's are, raise no audit event. On Linux a seccomp filter holds
each of their calls until it is answered. The answer comes from the parent process, since a thread
beside the caller would wait for ever if the caller held the GIL.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import os
import platform
import re
import select
import socket
import struct
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple


class _Numbers(NamedTuple):
    connect: int
    sendto: int
    seccomp: int


_MACHINES = {"x86_64": _Numbers(42, 44, 317), "aarch64": _Numbers(203, 206, 277)}
_NUMBERS = _MACHINES.get(platform.machine()) if sys.platform == "linux" else None
_ALLOW, _ASK, _FAIL, _KILL = 0x7FFF0000, 0x7FC00000, 0x00050000 | errno.ENETUNREACH, 0x80000000
_NEW_LISTENER, _SET_NAME = 8, 15
_RECEIVE, _ANSWER = 0xC0502100, 0xC0182101
_NOTICE = struct.Struct("QIIiIQ6Q")
_BACKGROUND = b"noetic-backgrnd"
_LOCAL_SERVICES = re.compile(r"(/var)?/run/(nscd|systemd|uuidd)/|/var/lib/(sss|libuuid)/|/dev/log")
"""System libraries try these to look up a user, make a UUID or log, and do as well without."""


def hold_connections() -> int | None:
    """Filter this process, and give the descriptor for a ``Refuser``, if the kernel has one."""
    if (listener := _filter(_ASK, _NEW_LISTENER)) >= 0:
        return listener
    _filter(_FAIL)
    return None


def die_at_connections() -> None:
    """Where nothing can listen, only the process's death tells of a call whose error is caught."""
    if _NUMBERS is not None:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        _filter(_KILL)


def mark_thread(background: bool) -> None:
    """By its name in the kernel, which the parent can read, and which C's threads inherit."""
    if _NUMBERS is not None:
        _libc().prctl(ctypes.c_ulong(_SET_NAME), _BACKGROUND if background else b"noetic-run")


def _is_marked(thread: int) -> bool:
    try:
        return Path(f"/proc/{thread}/comm").read_bytes().strip() == _BACKGROUND
    except OSError:
        return False


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _filter(action: int, flags: int = 0) -> int:
    if _NUMBERS is None:
        return -1
    load, if_equal, give = 0x20, 0x15, 0x06
    number, address_length = 0, 16 + 5 * 8
    program = [
        (load, 0, 0, number),
        (if_equal, 3, 0, _NUMBERS.connect),
        (if_equal, 0, 3, _NUMBERS.sendto),
        # With no address it is a plain `send`, by which an event loop wakes itself.
        (load, 0, 0, address_length),
        (if_equal, 1, 0, 0),
        (give, 0, 0, action),
        (give, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    libc, no_new_privileges, set_filter = _libc(), 38, 1
    libc.prctl(*map(ctypes.c_ulong, (no_new_privileges, 1, 0, 0, 0)))
    return int(libc.syscall(*map(ctypes.c_long, (_NUMBERS.seccomp, set_filter, flags)), header))


class Refusal(NamedTuple):
    at: float
    """By the monotonic clock, which both processes share."""
    thread: int
    words: str


def is_local_service(path: str) -> bool:
    return _LOCAL_SERVICES.match(path) is not None


class Refuser:
    """Tells each held call that the network is down, until it is closed."""

    def __init__(self, listener: int) -> None:
        self.refusals: list[Refusal] = []
        self._is_importing = True
        self._listener, self._closed = listener, False
        self._noting = threading.Lock()
        """A call that was judged as one of the imports must not land among a run's."""
        threading.Thread(target=self._serve, daemon=True).start()

    def begin(self) -> None:
        """Forget the calls so far, and from now on those of the background."""
        with self._noting:
            self._is_importing, self.refusals = False, []

    def close(self) -> None:
        self._closed = True

    def _serve(self) -> None:
        poll = select.poll()
        poll.register(self._listener, select.POLLIN)
        while not self._closed:
            for _, events in poll.poll(500):
                if not events & select.POLLIN:
                    self.close()
                    break
                # A signal may take the call back at any moment.
                with contextlib.suppress(OSError):
                    self._refuse()
        os.close(self._listener)

    def _refuse(self) -> None:
        import fcntl

        fcntl.ioctl(self._listener, _RECEIVE, notice := bytearray(_NOTICE.size))
        call, thread, _, number, _, _, *arguments = _NOTICE.unpack(notice)
        assert _NUMBERS is not None
        address = _in_words(_read(thread, arguments[1 if number == _NUMBERS.connect else 4]))
        with self._noting:
            if (self._is_importing or not _is_marked(thread)) and not is_local_service(address):
                self.refusals.append(Refusal(time.monotonic(), thread, f"tried to reach {address}"))
        fcntl.ioctl(self._listener, _ANSWER, struct.pack("QqiI", call, 0, -errno.ENETUNREACH, 0))


def _read(thread: int, pointer: int) -> bytes:
    try:
        with open(f"/proc/{thread}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), 110, pointer)
    except (OSError, OverflowError):
        return b""


def _in_words(address: bytes) -> str:
    family, port = int.from_bytes(address[:2], sys.byteorder), int.from_bytes(address[2:4])
    if family in (socket.AF_INET, socket.AF_INET6) and len(address) >= 24:
        host = socket.inet_ntop(family, address[4:8] if family == socket.AF_INET else address[8:24])
        return "a name server" if port == 53 else host
    path = address[2:].partition(b"\0")[0] if family == socket.AF_UNIX else b""
    return path.decode(errors="replace") or "the network"
