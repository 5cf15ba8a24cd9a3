"""Sends a resume's call to the deployment that answered it, so that its request is the same.

The row of a model call remembers which call was routed, and where. That is only a hint: whether
the reply replays is still decided by the request itself.
"""

from __future__ import annotations

import itertools
import json
import threading
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

from noetic_otel._core import Frame, History, current_place

_MARK = b"route"
# The others may hold a credential, or differ on a resume.
_TELLING = """
    model messages prompt input query documents contents instructions system tools tool_choice
    response_format temperature top_p max_tokens max_completion_tokens reasoning_effort thinking
    seed n stream voice size quality api_version
    """.split()  # noqa: SIM905
_IDS = ("id", "call_id", "tool_call_id", "authorization", "headers")

_earlier: WeakKeyDictionary[Frame, dict[bytes, list[History]]] = WeakKeyDictionary()
_lock = threading.Lock()


def name_of(frame: Frame, settings: Mapping[str, Any]) -> bytes:
    """Of a call, or of a deployment. LiteLLM's own id for one changes with its key."""
    told = [_plain(settings.get(name)) for name in _TELLING]
    return frame.history.digest(json.dumps(told).encode()).encode()


def _plain(value: Any) -> Any:
    if not isinstance(value, type) and hasattr(value, "model_dump"):
        value = value.model_dump(warnings=False)
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items() if key not in _IDS}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return value if isinstance(value, str | int | float | None) else type(value).__name__


def caller() -> bytes:
    """It tells equal calls of concurrent tasks and threads apart."""
    return str(current_place()).encode()


def memo_of(call: bytes, caller: bytes, deployment: bytes) -> bytes:
    return b" ".join((_MARK, call, caller, deployment))


def recall(frame: Frame, call: bytes, caller: bytes) -> bytes | None:
    """Where an earlier attempt sent this call, if its reply is there to replay. Each goes once."""
    if frame.run.attempt == 1:
        return None
    with _lock:
        if (known := _earlier.get(frame)) is None:
            known = _earlier[frame] = {}
            for row in frame.history.children():
                if (memo := row.memo or b"").startswith(_MARK):
                    known.setdefault(memo.split()[1], []).append(row)
        rows = known.get(call, [])
        own = (row for row in rows if (row.memo or b"").split()[2] == caller)
        if found := next((row for row in itertools.chain(own, rows) if row.will_replay), None):
            rows.remove(found)
    return (found.memo or b"").split()[3] if found else None
