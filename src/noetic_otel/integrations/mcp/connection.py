"""Keeps a server connected, and connects again after it has gone."""

from __future__ import annotations

import math
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from typing import Any

import anyio
from anyio.abc import TaskGroup
from anyio.streams.memory import MemoryObjectReceiveStream
from mcp import Client
from mcp.client import MCPMessage, SendNext
from opentelemetry import propagate, trace

from noetic_otel.integrations.mcp.servers import Command, Endpoint

_carrier: ContextVar[dict[str, str] | None] = ContextVar("noetic_otel.mcp.carrier", default=None)


class Unreachable(Exception):
    """No connection could be made, so nothing was asked of the server."""


@contextmanager
def under_current_span() -> Iterator[None]:
    """Make the server's span a child of the current one, with no span of the SDK's between.

    The SDK has no switch for its span, but a sampler drops one whose parent is not sampled. The
    middleware then puts back the true context.
    """
    carrier: dict[str, str] = {}
    propagate.inject(carrier)
    ids = trace.get_current_span().get_span_context()
    unsampled = trace.NonRecordingSpan(trace.SpanContext(ids.trace_id, ids.span_id, False))
    token = _carrier.set(carrier)
    try:
        with trace.use_span(unsampled):
            yield
    finally:
        _carrier.reset(token)


async def _pass_context(message: MCPMessage[Any], call_next: SendNext) -> dict[str, Any]:
    carrier = _carrier.get()
    return await call_next(message.with_meta(carrier) if carrier else message)


class _Link:
    """One connection. It has a task of its own, since the task that opens it must close it."""

    def __init__(self, server: Command | Endpoint, timeout: float) -> None:
        self.client: Client | None = None
        self.problem = f"it did not answer within {timeout:g} s"
        self.settled = anyio.Event()
        self._server = server
        self._incoming: object = None
        self._released = anyio.Event()
        # A side effect outlasts a cancellation, and so must the connection that it is using.
        self._scope = anyio.CancelScope(shield=True, deadline=anyio.current_time() + timeout)

    @property
    def broken(self) -> bool:
        """Knowing this before a call spares a person the question of whether that call ran."""
        if not self.settled.is_set():
            return False
        pipe = self._incoming
        ended = isinstance(pipe, MemoryObjectReceiveStream) and not (
            pipe.statistics().open_send_streams
        )
        return self.client is None or self._released.is_set() or ended

    def release(self) -> None:
        self._released.set()
        if self.client is None:
            self._scope.cancel()

    async def hold(self) -> None:
        try:
            with self._scope:
                async with Client(self._transport(), middleware=[_pass_context]) as client:
                    self._scope.deadline, self.client = math.inf, client
                    self.settled.set()
                    await self._released.wait()
        except Exception as error:
            self.problem = describe(error)
        finally:
            self.client = None
            self.settled.set()

    @asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        async with self._server.open() as streams:
            self._incoming = streams[0]
            yield streams


class Connection:
    def __init__(self, server: Command | Endpoint, timeout: float, tasks: TaskGroup) -> None:
        self.server = server
        self._timeout = timeout
        self._tasks = tasks
        self._link: _Link | None = None
        self.closed = False

    async def client(self) -> Client:
        if self._link is None or self._link.broken:
            self._release()
            self._link = _Link(self.server, self._timeout)
            self._tasks.start_soon(self._link.hold)
        link = self._link
        await link.settled.wait()
        if link.client is None:
            raise Unreachable(link.problem)
        return link.client

    def forget(self, client: Client) -> None:
        """Have the next call connect afresh, unless another has seen to that."""
        if self._link is not None and self._link.client is client:
            self._release()

    def close(self) -> None:
        self.closed = True
        self._release()

    def _release(self) -> None:
        if self._link is not None:
            self._link.release()


def describe(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error.__cause__ or "").rstrip(".") or str(error).rstrip(".") or type(error).__name__
