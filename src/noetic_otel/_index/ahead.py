"""Runs a generator in another process, which makes the next item while this one uses the last.

The pipe holds little, so that process is never more than one large item ahead.
"""

from __future__ import annotations

import gc
import pickle
import subprocess
import sys
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from noetic_otel._python import command_for
from noetic_otel.errors import UsageError

T = TypeVar("T")


def ahead(generate: Callable[[], Iterable[T]]) -> Generator[T, None, None]:
    """``generate``, its items and its error must pickle. No item may be None or an exception."""
    pipe, line = subprocess.PIPE, command_for(__name__)
    with subprocess.Popen(line, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as child:
        assert child.stdin and child.stdout
        try:
            with child.stdin:
                child.stdin.write(pickle.dumps(generate))
            while (item := pickle.load(child.stdout)) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise UsageError(
                "INDEX_UNAVAILABLE",
                "The process that was reading the traces ended before it had read them all.",
                "Run the command again, and check that the machine has memory to spare.",
            ) from None
        finally:
            child.kill()


def main() -> None:
    """It ends at its next write if the parent has died."""

    def send(item: object) -> None:
        pickle.dump(item, sys.stdout.buffer)
        sys.stdout.buffer.flush()

    # Spans form no cycles, and the collector would walk each batch again and again.
    gc.set_threshold(200_000)
    try:
        for item in pickle.load(sys.stdin.buffer)():
            send(item)
        send(None)
    except Exception as error:
        send(error)
