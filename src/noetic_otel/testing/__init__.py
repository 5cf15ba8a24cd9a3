"""For your tests: capture a run's spans, and crash a workflow at every commit in turn."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from noetic_otel.testing.captures import Capture, capture
    from noetic_otel.testing.crashes import CrashReport, CrashUnsafe, assert_crash_safe

__all__ = ["Capture", "CrashReport", "CrashUnsafe", "assert_crash_safe", "capture"]

if not TYPE_CHECKING:
    # pytest imports this package at every start, in projects that may never use it.
    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = "captures" if name.lower() == "capture" else "crashes"
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)
