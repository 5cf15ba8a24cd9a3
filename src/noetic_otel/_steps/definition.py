"""What a step is, and how one is found."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import weakref
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from noetic_otel._conventions import genai, names
from noetic_otel._conventions.span import Attributes
from noetic_otel._ledger import identity
from noetic_otel._ledger.values import Identified
from noetic_otel._steps.checks import require_amount, require_name
from noetic_otel._steps.code import hashes_in_source
from noetic_otel._steps.live import LiveEvent
from noetic_otel._steps.policy import Retry
from noetic_otel._steps.signature import Signature, place_of_builder
from noetic_otel.errors import UsageError

Step = Callable[..., Any]
F = TypeVar("F", bound=Step)

_registry: dict[str, Step] = {}
_latest: dict[str, Definition] = {}
"""By id and function, what was last defined."""
_MOST_PEERS = 1000
_registering = ContextVar("noetic_otel.registering", default=True)


@dataclass(eq=False)
class Definition(Identified):
    id: str
    kind: str = "code"
    signature: Signature | None = None
    version: str = ""
    durable: bool = True
    idempotent: bool = True
    retry: Retry | None = None
    timeout: float | None = None
    approval_expiry: float | None = None
    no_effect_on: tuple[type[BaseException], ...] = ()
    emit: bool | Callable[[LiveEvent], bool] = True
    children: tuple[Step, ...] = ()
    settings: Any = None
    """Whatever else decides a combinator's result, in JSON's types. Its children count anyway."""
    asks: bool = False
    """A call may file a request, so it is worth making even once the run has paused."""
    placed: Callable[[bool | None], Step] | None = None
    """Given a choice of ``subprocess``, makes the step's function, if its kind has that choice."""
    namesakes: dict[str, Signature] = field(default_factory=dict)
    """By ``module:function``, the functions that got this id from their name, itself included."""
    built_at: Attributes = field(default_factory=dict)
    """The ``code.*`` attributes of a step that is not a function of the user's."""
    uses: tuple[Definition, ...] = ()
    """An agent's tools, or a tool's agent, as far as they are known before it runs."""
    builder: Callable[[], Any] | None = None
    """For an agent that was built in a run: a weak reference to the frame that built it."""

    def __post_init__(self) -> None:
        require_name("step id", self.id, "EMPTY_STEP_ID")
        for name in ("timeout", "approval_expiry"):
            if (seconds := getattr(self, name)) is not None:
                require_amount(name, seconds)
        if not self.idempotent and (self.retry is not None or not self.durable):
            option = "retry" if self.retry is not None else "durable=False"
            raise UsageError(
                "INVALID_STEP_OPTIONS",
                f"Step {self.id!r} is not idempotent, yet has {option}.",
                f"That would repeat its side effect. Remove {option}.",
            )
        self.escaped_id = identity.escape(self.id)
        self.span_prefix = names.STEP if self.kind == "code" else self.kind
        self.has_run = False
        self._peers: list[weakref.ref[Definition]] = []
        if self.signature is not None:
            if not self.signature.name and (previous := _latest.get(self.code_name)):
                self._peers = [weakref.ref(it) for it in previous.with_peers() if self._joins(it)]
            _latest[self.code_name] = self

    def _joins(self, earlier: Definition) -> bool:
        """Agents may share a name. But one that is built after the other has run, and outside any
        run, is taken for its new edition, as in a notebook."""
        return self.builder is not None or not earlier.has_run

    def with_peers(self) -> list[Definition]:
        """Itself, and the earlier agents of its name that are still in use."""
        peers = (it for peer in self._peers[-_MOST_PEERS:] if (it := peer()))
        return [*(it for it in peers if it.builder is None or _is_open(it.builder())), self]

    @property
    def code_name(self) -> str:
        assert self.signature is not None
        return f"{self.id} {self.signature.name}"

    @functools.cached_property
    def marks(self) -> dict[str, str]:
        """What must stay the same for the steps above it to replay: its version, or its code.

        A second line has the text that gave the version, for a resume that has yet to build it.
        """
        if self.signature is None or not self.signature.code:
            return {}
        if not self.version:
            return {self.code_name: self.signature.code}
        text = " ".join(sorted(hashes_in_source(self.signature.name, whole=True)))
        return {self.code_name: f"version {self.version}\n{text}"}

    def namesakes_sources(self) -> Collection[str]:
        """What these produced is another function's value, not that of an edited body."""
        if len(self.namesakes) < 2 or self.signature is None:
            return ()
        own = self.signature
        others = [other for other in list(self.namesakes.values()) if other.target != own.target]
        return {other.source for other in others} - {own.source}

    def identity(self) -> Any:
        return [self.id, self.kind, self.version, self.fingerprint.hex()]

    @functools.cached_property
    def fingerprint(self) -> bytes:
        """Of the settings under which an entry may replay; empty for a plain step."""
        return settings_fingerprint(self.settings, self.children)


def _is_open(frame: Any) -> bool:
    return frame is not None and not frame.ended


def _note_fork() -> None:
    """The child may run them, as a test of a crash does."""
    for latest in list(_latest.values()):
        for each in latest.with_peers():
            each.has_run = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_parent=_note_fork)


def latest_marks(name: str, above: Definition) -> set[str]:
    """Of what goes by that name now. A function that ``above`` uses hides any namesake."""
    used = list(above.uses)
    for each in used:
        used += each.uses
    found = [each for each in used if each.code_name == name]
    if (latest := _latest.get(name)) and not (found and latest.signature and latest.signature.name):
        found += latest.with_peers()
    return {mark for each in found for mark in each.marks.values()}


def settings_fingerprint(settings: Any, children: tuple[Step, ...]) -> bytes:
    if settings is None and not children:
        return b""
    parts = [settings, [definition_of(child).identity() for child in children]]
    return identity.fingerprint(repr(parts).encode(errors="replace"))


def register(step: F, definition: Definition) -> F:
    step.__noetic_step__ = definition  # type: ignore[attr-defined]
    if definition.signature is None or definition.kind not in ("code", genai.EXECUTE_TOOL):
        definition.built_at = definition.built_at or place_of_builder()
    if _registering.get():
        _registry[definition.id] = step
    return step


@contextlib.contextmanager
def unregistered() -> Iterator[None]:
    """Steps built inside cannot be found by id, so a document's ids displace no user's steps."""
    token = _registering.set(False)
    try:
        yield
    finally:
        _registering.reset(token)


def definition_of(step: object, code: str = "MISSING_CHILD_STEP") -> Definition:
    definition = getattr(step, "__noetic_step__", None)
    if not isinstance(definition, Definition):
        name = getattr(step, "__qualname__", None) or type(step).__name__
        raise UsageError(code, f"{name} is not a step.", "Decorate the function with @step.")
    return definition


def is_async(step: Step) -> bool:
    return inspect.iscoroutinefunction(step) or inspect.iscoroutinefunction(type(step).__call__)


def find_step(step_id: str) -> Step | None:
    """The step that was last built with this id."""
    return _registry.get(step_id)


def built_ids() -> list[str]:
    return list(_registry)


def child_steps(step: Step) -> list[Step]:
    """The children that a step declares. Nothing runs."""
    return list(definition_of(step, "UNKNOWN_STEP").children)


def any_step(step: Step, test: Callable[[Step], bool]) -> bool:
    """Whether the step, or any that is declared under it, passes the test. Nothing runs."""
    return test(step) or any(any_step(child, test) for child in child_steps(step))


def is_step(value: object) -> bool:
    try:
        return isinstance(vars(value).get("__noetic_step__"), Definition)
    except Exception:
        # A module's globals may hold proxies that raise at any touch.
        return False
