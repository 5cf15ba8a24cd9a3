"""The options of every command that runs steps, which become ``Runtime``'s arguments."""

from __future__ import annotations

import math
from typing import Annotated, Any

from noetic_otel._cli.options import option_group, panel

Settings = dict[str, Any]

_option = panel("Runtime")


@option_group
def takes_settings(
    max_entries: Annotated[
        float | None,
        _option(
            "--max-entries", "Cap a run's entries. The run keeps the cap; `inf` lifts it.", "N"
        ),
    ] = None,
    max_entry_bytes: Annotated[
        float | None,
        _option("--max-entry-bytes", "Cap each entry's size in bytes; `inf` lifts the cap.", "N"),
    ] = None,
    key_namespace: Annotated[
        str | None,
        _option(
            "--key-namespace",
            "Set new runs' idempotency keys apart. Default: $NOETIC_KEY_NAMESPACE.",
            "NAME",
        ),
    ] = None,
    strict: Annotated[bool, _option("--strict", "Stop rather than repeat finished work.")] = False,
    capture_content: Annotated[
        bool,
        _option("--capture-content", "Export prompts and replies, and by default exception text."),
    ] = False,
    capture_exceptions: Annotated[
        bool | None,
        _option(
            "--capture-exceptions/--no-capture-exceptions",
            "Export exception text or not, apart from prompts.",
        ),
    ] = None,
    capture_values: Annotated[
        bool, _option("--capture-values", "Export all stored values, for `restore`.")
    ] = False,
    durability: Annotated[
        str, _option("--durability", "`process` survives a kill, `full` a loss of power.", "MODE")
    ] = "process",
    endpoint: Annotated[
        str | None, _option("--endpoint", "Send spans here, not where `OTEL_*` says.", "URL")
    ] = None,
    trace_per: Annotated[
        str, _option("--trace-per", "One trace for each `run`, or for each `attempt`.", "UNIT")
    ] = "run",
    max_crashes: Annotated[
        float,
        _option("--max-crashes", "Park a run that dies this often at one step, or `inf`.", "N"),
    ] = 5,
    shutdown_grace: Annotated[
        float,
        _option("--shutdown-grace", "How long an interruption waits for open steps.", "SECONDS"),
    ] = 5,
) -> Settings:
    from noetic_otel._ledger.retention import Retention

    caps = {"max_entries": max_entries, "max_entry_bytes": max_entry_bytes}
    return {
        "retention": Retention(**{name: _whole(n) for name, n in caps.items() if n is not None}),
        "key_namespace": key_namespace,
        "strict": strict,
        "capture_content": capture_content or None,
        "capture_exceptions": capture_exceptions,
        "capture_values": capture_values or None,
        "durability": durability,
        "endpoint": endpoint,
        "trace_per": trace_per,
        "max_crashes": _whole(max_crashes),
        "shutdown_grace": shutdown_grace,
    }


def _whole(number: float) -> float:
    return int(number) if math.isfinite(number) and number == int(number) else number
