"""Cuts Python's sockets off from the network, for good. ``system_calls`` does it for the rest."""

from __future__ import annotations

import errno
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from noetic_otel._core.interface import CURRENT
from noetic_otel._rehearsal.system_calls import Refusal, is_local_service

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
_DOWN = "A rehearsal has no network"


def cut_off(on_blocked: Callable[[Refusal], None]) -> None:
    """``on_blocked`` hears of each call that was refused, in the thread that made it."""

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event in _NETWORK and (address := args[_NETWORK[event]]) is not None:
            place = str(address[0] if isinstance(address, tuple) else address)
            if is_local_service(place):
                raise OSError(errno.ENETUNREACH, _DOWN)
            words = f"tried to reach {place}"
        elif event in _PROGRAMS and CURRENT.get() is not None:
            # What a program does cannot be seen from here. Imports may start one, as many do.
            program = os.path.basename(os.fsdecode(args[0])) if args else "a copy of itself"
            if program in _DESCRIBE_THE_MACHINE:
                return
            words = f"tried to start {program}"
        else:
            return
        on_blocked(Refusal(time.monotonic(), threading.get_native_id(), words))
        raise OSError(errno.ENETUNREACH, _DOWN)

    sys.addaudithook(audit)


def blocked(words: str) -> str:
    return f"The code between steps {words}, which was blocked."
