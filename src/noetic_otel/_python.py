"""Starts this Python again. ``multiprocessing`` would import the caller's main module too."""

import os
import sys


def command_for(module: str, *arguments: int) -> list[str]:
    """Calls the module's ``main``, and imports everything from where this process does."""
    code = f"import sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]; from {module} import main"
    # An editable install may put a name there that is no path, and that only its finder knows.
    paths = [os.path.abspath(each) if os.path.exists(each or ".") else each for each in sys.path]
    return [sys.executable, "-c", f"{code}; main{arguments}", *paths]
