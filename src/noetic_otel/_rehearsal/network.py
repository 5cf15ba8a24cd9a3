"""Cuts Python's sockets off from the network, for good. ``system_calls`` does it for the rest."""

from __future__ import annotations

import errno
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from noetic_otel._core.interface import CURRENT

_NETWORK = {
    "socket.connect": 1,
    "socket.sendto": 1,
    "socket.sendmsg": 1,
    "socket.getaddrinfo": 0,
    "socket.gethostbyname": 0,
    "socket.gethostbyaddr": 0,
    "socket.getnameinfo": 0,
}
"""Python's audit events, each with the place of its address among its arguments."""
_PROGRAMS = {"subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.fork"}
_DESCRIBE_THE_MACHINE = {"uname", "lsb_release", "file", "ldconfig"}
"""The providers' SDKs run these, by way of ``platform``, for their requests' headers."""


BACKGROUND: set[int] = set()
"""The threads that the application started as it was imported, such as a pool's. They connect
whenever they like, so their calls are refused but laid to no run."""


def note_background() -> None:
    others = (it for it in threading.enumerate() if it is not threading.current_thread())
    BACKGROUND.update(it.native_id for it in others if it.native_id is not None)


def cut_off(on_blocked: Callable[[str], None]) -> None:
    """``on_blocked`` hears, in words, of each call that a run's own code was refused."""

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event in _NETWORK and (address := args[_NETWORK[event]]) is not None:
            words = f"tried to reach {address[0] if isinstance(address, tuple) else address}"
        elif event in _PROGRAMS and CURRENT.get() is not None:
            # What a program does cannot be seen from here. Imports may start one, as many do.
            program = os.path.basename(os.fsdecode(args[0])) if args else "a copy of itself"
            if program in _DESCRIBE_THE_MACHINE:
                return
            words = f"tried to start {program}"
        else:
            return
        if CURRENT.get() is not None or threading.get_native_id() not in BACKGROUND:
            on_blocked(words)
        raise OSError(errno.ENETUNREACH, "A rehearsal has no network")

    sys.addaudithook(audit)


def blocked(words: str) -> str:
    return f"The code between steps {words}, which was blocked."
