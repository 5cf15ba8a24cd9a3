"""Tells the user's code from Python's, ours and the libraries'."""

from __future__ import annotations

import sys
import sysconfig
from types import FrameType

_programs: set[str] = set()
"""Packages that have steps, and so are the user's even if they are installed."""

_PYTHONS = ("<frozen", sysconfig.get_path("stdlib"))


def has_steps(module: str) -> None:
    if (package := module.partition(".")[0]) not in sys.stdlib_module_names:
        _programs.add(package)


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_users(frame: FrameType) -> bool:
    return is_users_module(package_of(frame), frame.f_code.co_filename)


def is_users_module(name: str, file: str) -> bool:
    package = name.partition(".")[0]
    installed = file.startswith(_PYTHONS) or "-packages" in file
    return package != "noetic_otel" and (package in _programs or not installed)
