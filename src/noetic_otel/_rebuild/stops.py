"""Where an attempt stands: what failed, what was killed, what waits and what still runs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from typing import Literal

from msgspec import Struct

from noetic_otel._conventions import attrs, names
from noetic_otel._rebuild import spread
from noetic_otel._rebuild.failures import Failure, has_failed
from noetic_otel._rebuild.node import Node, amount, text
from noetic_otel._rebuild.refs import SpanRef, ancestors, name_of, ref_to
from noetic_otel._rebuild.run import Run
from noetic_otel._rebuild.summary import moment
from noetic_otel._rebuild.troubles import ends_run

State = Literal["failed", "interrupted", "cancelled", "waiting", "running"]


class Wait(Struct, frozen=True):
    kind: str
    """``approval``, ``uncertain``, ``timer``, ``message`` or ``child``."""
    subject: str
    """The request's id, the channel, or the child's run id."""
    until: datetime | None = None
    question: str = ""
    """Only a store has it."""


class Raised(Struct, frozen=True):
    place: SpanRef
    failure: Failure


class Stop(Struct, frozen=True):
    state: State
    place: SpanRef
    """Where the failure began, or the innermost step or call that was open."""
    since: datetime
    """When it failed, began to wait or, if it was cut short or still runs, started."""
    seconds: float
    """How long it had been running."""
    inside: str = ""
    """The request or other work under it that failed with it or was in flight."""
    failure: Failure | None = None
    tries: int = 1
    next_try: datetime | None = None
    """When the try numbered ``tries`` is due, or began, if the step was open after a failed one."""
    limit: str = ""
    """The limit that a loop hit."""
    spread: tuple[SpanRef, ...] = ()
    """The steps that a failure went on to fail, upwards."""
    cancelled: int = 0
    """The steps beside those that were cancelled."""
    side_effect: SpanRef | None = None
    """The side effect that it is, or is a part of."""
    wait: Wait | None = None
    became: Raised | None = None
    """The error that a step above raised as it handled this one, and that went on in its place."""


def stops(run: Run, attempt: int, now_ns: int) -> list[Stop]:
    """What decided the attempt's status comes first. Give 0 for another framework's trace."""
    nodes = [node for node in run.nodes if node.attempt == attempt]
    tops = [node for node in nodes if node.parent < 0 and has_failed(node.span)]
    tops = [top for top in tops if ends_run(top) or run.status == "unknown"]
    found = [_failed(run, spread.chain(run, top)) for top in tops]
    found.sort(key=lambda stop: stop.since)
    outcome = next((each.outcome for each in run.attempts if each.number == attempt), "")
    if outcome in ("completed", "failed"):
        return found
    waiting = {node: stop for node in nodes if (stop := _waiting(run, node))}
    found += sorted(waiting.values(), key=lambda stop: stop.since)
    held = {above for node in waiting for above in (node, *ancestors(run, node))}
    for state in ("interrupted", "running", "cancelled"):
        if outcome == state or not attempt:
            cut = [node for node in _innermost(nodes, state) if node not in held and node.seq != 0]
            found += [_open(run, node, state, now_ns) for node in cut]
    return found


def at_fault(run: Run) -> set[Node]:
    """The spans where a failure began, or that a kill struck. A shutdown is no step's fault."""
    began = {spread.origin(nodes) for nodes in spread.new_chains(run)}
    if died := {it.number for it in run.attempts if it.interrupted_by in ("kill", "exit")}:
        began.update(it for it in _innermost(run.nodes, "interrupted") if it.attempt in died)
    return began


def _innermost(nodes: list[Node], outcome: str) -> Iterator[Node]:
    """A race's losers were cancelled long before the run, so all above must have ended alike."""
    alike: set[int] = set()
    for node in nodes:
        passes = node.seq is None and node.end > node.index + 1
        if (node.outcome == outcome or passes) and (node.parent < 0 or node.parent in alike):
            alike.add(node.index)
    open_ = [node for node in nodes if node.index in alike and node.outcome == outcome]
    for node, following in zip(open_, [*open_[1:], None], strict=False):
        if following is None or following.index >= node.end:
            yield node


def _failed(run: Run, nodes: list[Node]) -> Stop:
    began = spread.origin(nodes)
    above = nodes[: nodes.index(began)]
    retries = [sum(e.name == names.RETRY for e in node.span.events) for node in (*above, began)]
    failure = spread.failure_in(nodes)
    inside = _cut_off(run, began, failure) if nodes[-1] is began else nodes[-1]
    cancelled = Counter(
        child.outcome for node in above for child in run.children(node) if child.path
    )
    later = spread.last_raised(nodes)
    return Stop(
        "failed",
        ref_to(run, began),
        moment(began.span.end_ns),
        began.seconds,
        name_of(inside) if inside else "",
        failure,
        tries=1 + max(retries),
        limit=text(began.span.attributes, attrs.LOOP_LIMIT),
        spread=tuple(ref_to(run, n) for n in reversed(above) if n.kind or n.seq is None),
        cancelled=cancelled["cancelled"],
        side_effect=_side_effect(run, began),
        became=later and Raised(ref_to(run, later[0]), later[1]),
    )


def _cut_off(run: Run, step: Node, failure: Failure) -> Node | None:
    """What a timeout cut off under the step, which tells where its time went."""
    if "timeout" not in f"{failure.kind} {failure.type}".lower():
        return None
    # Other libraries do not mark a span that was cancelled, but it ends only just before the step.
    late = step.span.end_ns - (step.span.end_ns - step.span.start_ns) // 10
    below = reversed(run.nodes[step.index + 1 : step.end])
    cut = (n for n in below if n.outcome == "cancelled" or n.seq is None)
    last_start = max((child.span.start_ns for child in run.children(step)), default=0)
    return next((n for n in cut if n.span.end_ns >= (last_start if n.seq else late)), None)


def _open(run: Run, node: Node, state: State, now_ns: int) -> Stop:
    above = (n for n in (node, *ancestors(run, node)) if n.kind or not node.attempt)
    step = next(above, node) if node.seq is None else node
    retries = [event for event in step.span.events if event.name == names.RETRY]
    due = [it.time_ns / 1e9 + (amount(it.attributes, "delay") or 0.0) for it in retries[-1:]]
    return Stop(
        state,
        ref_to(run, step),
        moment(node.span.start_ns),
        max(0, (node.span.end_ns or now_ns) - node.span.start_ns) / 1e9,
        "" if step is node else name_of(node),
        tries=1 + len(retries),
        next_try=at(due[0]) if due else None,
        side_effect=_side_effect(run, node),
    )


def _side_effect(run: Run, node: Node) -> SpanRef | None:
    for each in (node, *ancestors(run, node)):
        guarded = each.kind and each.ran and not each.idempotent
        if guarded and attrs.NO_EFFECT not in each.span.attributes:
            return ref_to(run, each)
    return None


def _waiting(run: Run, node: Node) -> Stop | None:
    found = node.span.attributes
    if node.outcome not in ("paused", "waiting", "running", "interrupted") or not node.seq:
        return None
    if attrs.WAIT_FOR in found and attrs.WAIT_ENDED_BY not in found:
        until = at(amount(found, attrs.WAIT_UNTIL))
        wait = Wait(text(found, attrs.WAIT_FOR), text(found, attrs.WAIT_ON), until)
        since = at(amount(found, attrs.WAIT_SINCE)) or moment(node.span.start_ns)
        step = next((above for above in ancestors(run, node) if above.kind), node)
        return Stop("waiting", ref_to(run, step), since, node.seconds, wait=wait)
    times = {event.name: event.time_ns for event in node.span.events}
    if names.PAUSED not in times or times.get(names.RESOLVED, 0) >= times[names.PAUSED]:
        return None
    until = at(amount(found, attrs.REQUEST_EXPIRES))
    wait = Wait(text(found, attrs.REQUEST_KIND), text(found, attrs.REQUEST_ID), until)
    since = moment(times[names.PAUSED] - int((amount(found, attrs.REQUEST_WAITED) or 0) * 1e9))
    return Stop("waiting", ref_to(run, node), since, node.seconds, wait=wait)


def at(seconds: float | None) -> datetime | None:
    return None if seconds is None or math.isinf(seconds) else moment(int(seconds * 1e9))
