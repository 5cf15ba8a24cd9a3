"""Puts the recording transport in an HTTP client's way: in one client's, or for a while in any's.

``_transport_for_url`` is the one place that every transport passes, whether it was given, mounted
or a proxy's.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from opentelemetry import context

from noetic_otel._integrations.http.transport import Options, Transport

_RECORDING: ContextVar[Options | None] = ContextVar("noetic_otel.recording", default=None)
_IN_THREADS = context.create_key("noetic_otel.recording")
"""A library's own pool gets no context variable, but it does get OpenTelemetry's context."""
_hooked: set[ModuleType] = set()
_hooking = threading.Lock()


def _libraries() -> Iterator[ModuleType]:
    return filter(None, map(sys.modules.get, ("httpx2", "httpx")))


def library_of(client: object) -> ModuleType | None:
    """httpx or httpx2, if it is a client of either."""
    return next((m for m in _libraries() if isinstance(client, m.Client | m.AsyncClient)), None)


def recording_client(client: Any, options: Options) -> Any:
    """Another face of an HTTP client: the two share their settings, connections and closing."""
    original = getattr(client, "noetic_original", client)
    face: Any = object.__new__(_subclass(type(original), library_of(original)))  # type: ignore[arg-type]
    face.__dict__, face.noetic_original, face.noetic_options = vars(original), original, options
    return face


@functools.cache
def _subclass(base: Any, library: ModuleType) -> type:
    def _transport_for_url(self: Any, url: Any) -> Any:
        inner = base._transport_for_url(self, url)
        if isinstance(inner, Transport):
            return inner.under(self.noetic_options)
        return Transport(inner, library, self.noetic_options)

    def _client_for_running_loop(self: Any) -> Any:
        """Google's client sends through another, of which it has one for each event loop."""
        return recording_client(base._client_for_running_loop(self), self.noetic_options)

    members = {
        "__slots__": ("noetic_original", "noetic_options"),
        "__module__": base.__module__,
        # The SDKs' own clients close their connections when they are collected.
        "__del__": lambda self: None,
        "_transport_for_url": _transport_for_url,
        "_client_for_running_loop": _client_for_running_loop,
    }
    return type(base.__name__, (base,), members)


@contextlib.contextmanager
def recording(options: Options) -> Iterator[None]:
    """Record the model calls made inside, for libraries that make and replace their own clients."""
    for library in _libraries():
        if library not in _hooked:
            _hook(library)
    token = _RECORDING.set(options)
    carried = context.attach(context.set_value(_IN_THREADS, options))
    try:
        yield
    finally:
        context.detach(carried)
        _RECORDING.reset(token)


def _hook(library: ModuleType) -> None:
    def hooked(original: Any) -> Any:
        @functools.wraps(original)
        def _transport_for_url(self: Any, url: Any) -> Any:
            inner = original(self, url)
            options: Any = _RECORDING.get() or context.get_value(_IN_THREADS)
            return inner if options is None else Transport(inner, library, options)

        return _transport_for_url

    with _hooking:
        for cls in () if library in _hooked else (library.Client, library.AsyncClient):
            cls._transport_for_url = hooked(cls._transport_for_url)
        _hooked.add(library)
