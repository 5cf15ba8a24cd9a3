"""Warns of concurrent calls that a resume cannot tell apart, though they are not the same call."""

from __future__ import annotations

import logging
import threading
import types
import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from noetic_otel.runtime.definition import Call
    from noetic_otel.runtime.frame import Frame

log = logging.getLogger("noetic_otel")

_REMEMBERED = 1024
"""Calls for each parent, so that one which starts tasks for ever does not grow."""
_BY_VALUE = (str, bytes, int, float, types.MethodType, types.BuiltinMethodType)


class _Mark:
    """Tells an object from others without keeping it alive or calling its ``__eq__``."""

    __slots__ = ("_number", "_reference")

    def __init__(self, value: object) -> None:
        self._reference: object = None
        if type(value) in _BY_VALUE:
            self._number = hash(value)
            return
        self._number = id(value)
        # An address is soon reused, but the new object then gets another weak reference.
        if type(value).__weakrefoffset__:
            self._reference = weakref.ref(value)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, _Mark)
            and self._number == other._number
            and self._reference is other._reference
        )


class Seen(NamedTuple):
    step: _Mark
    task: _Mark
    ignored: dict[str, _Mark]


def warn_of_twins(parent: Frame, call: Call, digest: str, task: Any) -> None:
    """Nothing compares the closures of steps that one factory made, nor ignored arguments."""
    step, signature = call.step, call.step.signature
    if signature is None or call.key is not None or parent.attempt.warned_of_twins:
        return
    if signature.target is not None and call.given is None:
        return
    ignored = signature.ignored(*call.given) if call.given else {}
    this = Seen(_Mark(step), _Mark(task), {name: _Mark(value) for name, value in ignored.items()})
    seen = parent.twins = parent.twins or {}
    key = step.id, signature.target, digest
    other = seen.pop(key, this)
    seen[key] = this
    if len(seen) > _REMEMBERED:
        del seen[next(iter(seen))]
    # One task's calls keep their order. A pool's thread serves many tasks.
    in_order = other.task == this.task and not isinstance(task, threading.Thread)
    if other.step != this.step:
        message = (
            "Two steps with the id %r got the same arguments side by side under %s, so a resume"
            " could give each the other's value. Give each an id= of its own, or pass what differs"
            " as an argument."
        )
    elif other.ignored != this.ignored and not in_order:
        message = (
            "Two calls of the step %r, side by side under %s, differ only in an ignored argument,"
            " so a resume could give each the other's value. If that argument decides the result,"
            " pass what differs as another argument, or give the step a replay_key."
        )
    else:
        return
    parent.attempt.warned_of_twins = True
    log.warning(message, step.id, parent.node.path)
