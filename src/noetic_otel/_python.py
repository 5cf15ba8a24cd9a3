"""Starts this Python again. ``multiprocessing`` would import the caller's main module too."""

import os
import sys


def command_for(module: str, *arguments: int) -> list[str]:
    """Calls the module's ``main``, and imports everything from where this process does."""
    code = f"import sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]; from {module} import main"
    return [sys.executable, "-c", f"{code}; main{arguments}", *map(os.path.abspath, sys.path)]
