"""The core: how a call is admitted, run and recorded. What is built on it imports only this."""

from noetic_otel._core.current import (
    RunContext,
    RunState,
    current_run,
    private_state,
    usage_attributes,
)
from noetic_otel._core.deadlines import Limit, block_until, wait_until
from noetic_otel._core.decorator import AsyncStep, combinator, publish
from noetic_otel._core.failures import FAILED_CALL
from noetic_otel._core.history import History
from noetic_otel._core.interface import (
    CURRENT,
    NO_HOOKS,
    Call,
    Frame,
    Hooks,
    NextTry,
    Scope,
    current_frame,
    resolve,
)
from noetic_otel._core.lost_answers import MODEL_DRIVEN, is_lost_answer
from noetic_otel._core.placement import forwarded, require_placement
from noetic_otel._core.process.dispatch import within
from noetic_otel._core.threads import current_place
from noetic_otel._core.underway import Underway
from noetic_otel._core.unparsed import callers, reply_readers
from noetic_otel._core.waits import OpenWait, look_aside, take_turn, traced_wait

__all__ = [
    "CURRENT",
    "FAILED_CALL",
    "MODEL_DRIVEN",
    "NO_HOOKS",
    "AsyncStep",
    "Call",
    "Frame",
    "History",
    "Hooks",
    "Limit",
    "NextTry",
    "OpenWait",
    "RunContext",
    "RunState",
    "Scope",
    "Underway",
    "block_until",
    "callers",
    "combinator",
    "current_frame",
    "current_place",
    "current_run",
    "forwarded",
    "is_lost_answer",
    "look_aside",
    "private_state",
    "publish",
    "reply_readers",
    "require_placement",
    "resolve",
    "take_turn",
    "traced_wait",
    "usage_attributes",
    "wait_until",
    "within",
]
