"""A transport for httpx and httpx2 that makes each model call a step, and replays its bytes."""

from __future__ import annotations

import contextlib
import functools
import json
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

from noetic_otel._core import FAILED_CALL, Frame
from noetic_otel._integrations import instrumentation
from noetic_otel._integrations.chat import (
    Chat,
    Prices,
    Recording,
    ReplyFailed,
    TheirModel,
    calling_frame,
)
from noetic_otel._integrations.creations import in_thread
from noetic_otel._integrations.http import replies
from noetic_otel._integrations.http.exchange import HttpReply, body_of
from noetic_otel._integrations.http.framing import Chunks
from noetic_otel._integrations.http.questions import is_model_call, question_of
from noetic_otel._integrations.http.resources import Creation, is_creation
from noetic_otel._steps.signature import Arguments, arguments_of
from noetic_otel.errors import UsageError

_OF_THE_ENCODED_BODY = ("content-encoding", "content-length", "transfer-encoding")


@dataclass(frozen=True)
class Options:
    prices: Prices = None
    provider: str | None = None
    """By default, the one whose protocol the request is in."""
    earlier: tuple[Arguments, Callable[[Any], Any]] | None = None
    """The arguments that the call already has a row for, and how to read what that row stored."""
    memo: Callable[[str], bytes | None] = lambda model: None
    """What the row of a request to that model must remember."""


class Transport:
    def __init__(self, inner: Any, library: ModuleType, options: Options) -> None:
        self._inner, self._library, self._options = inner, library, options

    def under(self, own: Options) -> Transport:
        """For a client that is durable itself, whose prices stand unless the call has others."""
        prices = {**(own.prices or {}), **(self._options.prices or {})}
        return Transport(self._inner, self._library, replace(self._options, prices=prices))

    def handle_request(self, request: Any) -> Any:
        parent = _parent_for(request)
        if parent and is_creation(request):
            creation = Creation(self._library, self._inner, request, is_async=False)
            return in_thread(creation.send(parent))
        call = self._call(parent, request, request.read()) if parent else None
        if parent is None or call is None:
            return self._inner.handle_request(request)
        try:
            with _unretried(request):
                recording = call.chat.begin_sync(parent, call.reply)
        except ReplyFailed as earlier:
            return call.failed_again(earlier)
        if not isinstance(recording, Recording):
            return call.replayed(recording)
        with recording.waiting():
            response = self._inner.handle_request(call.asking_for_usage())
            if call.may_object(response) and call.objects(response.read()):
                response = self._inner.handle_request(request)
            if not call.is_stream(response):
                try:
                    recording.hear(response.read())
                finally:
                    response.close()
        if call.reply.framing is None:
            recording.finish()
            return call.passed_on(response, recording, content=response.content)
        pieces = recording.handed_over(_pieces(response, call.reply.framing))
        stream = _streams(self._library)[0](pieces, response, recording, call.reply)
        return call.passed_on(response, recording, stream=stream)

    async def handle_async_request(self, request: Any) -> Any:
        parent = _parent_for(request)
        if parent and is_creation(request):
            return await Creation(self._library, self._inner, request, is_async=True).send(parent)
        call = self._call(parent, request, await request.aread()) if parent else None
        if parent is None or call is None:
            return await self._inner.handle_async_request(request)
        try:
            with _unretried(request):
                recording = await call.chat.begin(parent, call.reply)
        except ReplyFailed as earlier:
            return call.failed_again(earlier)
        if not isinstance(recording, Recording):
            return call.replayed(recording)
        async with recording.waiting_async():
            response = await self._inner.handle_async_request(call.asking_for_usage())
            if call.may_object(response) and call.objects(await response.aread()):
                response = await self._inner.handle_async_request(request)
            if not call.is_stream(response):
                try:
                    recording.hear(await response.aread())
                finally:
                    await response.aclose()
        if call.reply.framing is None:
            await recording.finish_async()
            return call.passed_on(response, recording, content=response.content)
        pieces = await recording.handed_over_async(_pieces_async(response, call.reply.framing))
        stream = _streams(self._library)[1](pieces, response, recording, call.reply)
        return call.passed_on(response, recording, stream=stream)

    def _call(self, parent: Frame, request: Any, content: bytes) -> _Call | None:
        if (question := question_of(request.url.path, request.headers, content)) is None:
            return None
        options, url = self._options, request.url.copy_with(query=None, userinfo=b"")
        format, provider = question.format, options.provider or question.provider
        model = TheirModel(question.model, provider, url, options.prices, format.has_list_price)
        chat = Chat(
            model,
            options.earlier[0] if options.earlier else arguments_of(question.identity),
            question.messages,
            offers_tools=bool(question.body.get("tools") or question.body.get("functions")),
            streams=question.streams,
            operation=format.operation,
            output_type=format.output_type,
            memo=options.memo(model.name),
        )
        instrumentation.disown_enclosing_report()
        reply = HttpReply(question, _secrets_of(request))
        # OpenAI's protocol tells a stream's usage only to those who ask. A signed body is fixed.
        reply.hides_usage = (
            format is replies.Completions
            and question.streams
            and replies.at(question.body, "stream_options", "include_usage") is None
            and not request.headers.get("authorization", "").startswith("AWS4")
        )
        return _Call(self._library, options, request, question.body, chat, reply)


@contextlib.contextmanager
def _unretried(request: Any) -> Iterator[None]:
    """Anthropic's SDK takes any error but its own for a lost connection, and tries again."""
    try:
        yield
    except UsageError as error:
        if "Anthropic" in request.headers.get("user-agent", "") and "anthropic" in sys.modules:
            bases = type(error), sys.modules["anthropic"].AnthropicError
            error.__class__ = type(type(error).__name__, bases, {})
        raise


def _secrets_of(request: Any) -> list[str]:
    named = [*request.headers.items(), *request.url.params.items()]
    found = (value for name, value in named if name.endswith(("authorization", "key", "token")))
    return [secret for value in found for secret in value.split()[-1:]]


def _parent_for(request: Any) -> Frame | None:
    if request.method != "POST" or (frame := calling_frame()) is None:
        return None
    is_step = is_model_call(request.url.path) or (is_creation(request) and not frame.is_proxy)
    return frame if is_step else None


@dataclass
class _Call:
    """What a thread and a task do alike."""

    library: ModuleType
    options: Options
    request: Any
    body: replies.Json
    chat: Chat
    reply: HttpReply

    def replayed(self, stored: Any) -> Any:
        if self.options.earlier:
            stored = self.options.earlier[1](stored)
        return self._response(stored)

    def failed_again(self, earlier: ReplyFailed) -> Any:
        if earlier.stored is None:
            raise earlier
        response = self._response(earlier.stored)
        # The SDK will try as often as it did, but has nothing to wait for.
        response.headers["retry-after-ms"] = "1"
        setattr(response, FAILED_CALL, getattr(earlier, FAILED_CALL))
        return response

    def _response(self, stored: Any) -> Any:
        stream = self.library.ByteStream(body_of(stored))
        return self.library.Response(stored["status"], headers=stored["headers"], stream=stream)

    def asking_for_usage(self) -> Any:
        request = self.request
        if not self.reply.hides_usage:
            return request
        wanted = (self.body.get("stream_options") or {}) | {"include_usage": True}
        content = json.dumps(self.body | {"stream_options": wanted}).encode()
        asking = self.library.Request(
            "POST", request.url, headers=_decoded(request.headers), content=content
        )
        # The same object, since an SDK may change a timeout in it once the stream has begun.
        asking.extensions = request.extensions
        return asking

    def may_object(self, response: Any) -> bool:
        return self.reply.hides_usage and response.status_code in (400, 422)

    def objects(self, answer: bytes) -> bool:
        """Whether the server has refused what we added to the request."""
        objects = b"stream_options" in answer or b"include_usage" in answer
        self.reply.hides_usage = not objects
        return objects

    def is_stream(self, response: Any) -> bool:
        self.reply.open(response.status_code, response.headers)
        return self.reply.framing is not None

    def passed_on(
        self,
        response: Any,
        recording: Recording[bytes],
        *,
        content: bytes = b"",
        stream: Any = None,
    ) -> Any:
        passed = self.library.Response(
            response.status_code,
            headers=_decoded(response.headers),
            stream=stream or self.library.ByteStream(content),
            extensions=response.extensions,
        )
        setattr(passed, FAILED_CALL, recording.step.frame.path)
        return passed


def _decoded(headers: Any) -> list[tuple[bytes, bytes]]:
    return [pair for pair in headers.raw if pair[0].decode().lower() not in _OF_THE_ENCODED_BODY]


def _pieces(response: Any, framing: Chunks) -> Iterator[bytes]:
    for data in response.iter_bytes():
        yield from framing.feed(data)
    yield from framing.rest()


async def _pieces_async(response: Any, framing: Chunks) -> AsyncIterator[bytes]:
    async for data in response.aiter_bytes():
        for piece in framing.feed(data):
            yield piece
    for piece in framing.rest():
        yield piece


@dataclass
class _Live:
    pieces: Any
    response: Any
    recording: Recording[bytes]
    reply: HttpReply


class _SyncLive(_Live):
    def __iter__(self) -> Iterator[bytes]:
        return (piece for piece in self.pieces if not self.reply.is_hidden(piece))

    def close(self) -> None:
        self.recording.leave()
        self.response.close()


class _AsyncLive(_Live):
    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for piece in self.pieces:
            if not self.reply.is_hidden(piece):
                yield piece

    async def aclose(self) -> None:
        try:
            await self.recording.leave_async()
        finally:
            await self.response.aclose()


@functools.cache
def _streams(library: ModuleType) -> tuple[Any, Any]:
    """Each library takes only streams of its own classes."""
    return (
        type("Live", (_SyncLive, library.SyncByteStream), {}),
        type("AsyncLive", (_AsyncLive, library.AsyncByteStream), {}),
    )
