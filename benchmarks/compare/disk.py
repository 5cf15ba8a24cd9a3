"""How long the disk takes to flush, and a way to make it slower for every contender alike."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from unittest import mock

_DELAYING = """
#include <sys/syscall.h>
#include <unistd.h>

static int delayed(long call, int file) {
    usleep(DELAY);
    return syscall(call, file);
}
int fsync(int file) { return delayed(SYS_fsync, file); }
int fdatasync(int file) { return delayed(SYS_fdatasync, file); }
"""


def flush_microseconds() -> int:
    """Of one page, overwritten as a log's are, in the folder where PostgreSQL keeps its data."""
    times = []
    with tempfile.TemporaryFile() as file:
        for _ in range(200):
            os.pwrite(file.fileno(), bytes(8192), 0)
            began = time.perf_counter()
            getattr(os, "fdatasync", os.fsync)(file.fileno())
            times.append(time.perf_counter() - began)
    return round(median(times) * 1e6)


@contextmanager
def slowed(microseconds: int) -> Iterator[None]:
    """Each flush takes at least so much longer, in the processes that start within the block."""
    if sys.platform != "linux" or shutil.which("cc") is None:
        sys.exit("--flush-delay needs Linux and a C compiler named cc.")
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "delaying.so")
        command = ["cc", "-shared", "-fPIC", f"-DDELAY={microseconds}", "-xc", "-", "-o", library]
        subprocess.run(command, input=_DELAYING, text=True, check=True)
        # Under root, the server runs as another user.
        for path in (library.parent, library):
            path.chmod(0o755)
        with mock.patch.dict(os.environ, LD_PRELOAD=str(library)):
            yield
