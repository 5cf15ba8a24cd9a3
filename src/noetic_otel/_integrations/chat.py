"""A model call that another library makes, as a ``chat`` step of ours."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import sys
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Generator,
    Iterator,
    Mapping,
    Sequence,
)
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from noetic_otel._agent.metering import Meter, model_attributes
from noetic_otel._agent.model_calls import CHAT
from noetic_otel._conventions import attrs, genai
from noetic_otel._conventions.span import CLIENT
from noetic_otel._core import CURRENT, MODEL_DRIVEN, Call, Frame, Hooks, Underway, callers
from noetic_otel._models.events import ModelEvent, Stop, TextDelta, Thinking, TokenUsage
from noetic_otel._models.failures import ModelError
from noetic_otel._models.hosted import host_and_port
from noetic_otel._models.prices import Price, checked_prices, listed_cost
from noetic_otel._models.protocol import Model, ModelRequest
from noetic_otel._models.schema import to_json
from noetic_otel._steps.definition import Definition
from noetic_otel._steps.signature import Arguments, arguments_of
from noetic_otel._telemetry.content import printable
from noetic_otel.errors import UsageError

T = TypeVar("T")
Prices = Mapping[str, Price] | None
Messages = Sequence[dict[str, Any]]
"""In the shape that the GenAI conventions give them."""

NOT_THE_QUESTION = ("timeout", "extra_headers")
"""Options of a library's call that do not decide its reply."""
_END: Any = object()


class ReplyFailed(Exception):
    """What a span says of a reply that is a failure. The caller gets its own library's error."""

    status_code: int | None = None
    code: str | None = None
    """The provider's own."""
    request_id: str | None = None
    stored: Any = None
    """The response, for a resume that must take the same fallback."""

    def __init__(self, message: str, kind: str = "unknown") -> None:
        super().__init__(message)
        self._kind = kind

    @classmethod
    def reported(cls, error: Any) -> ReplyFailed:
        """Its message is left out, since one about a wrong key may quote the key."""
        fields = error if isinstance(error, dict) else {}
        code = next(filter(None, (_label(fields.get(n)) for n in ("code", "status", "type"))), None)
        failed = cls("The provider reported an error.", _KINDS.get(code, "unknown"))
        failed.code = code
        return failed

    @property
    def kind(self) -> str:
        """In the words that the built-in providers use."""
        status = self.status_code or 200
        return self._kind if status < 300 else ModelError.from_status(status).code


_KINDS: dict[Any, str] = {
    **dict.fromkeys(("server_error", "api_error"), "api_5xx"),
    **dict.fromkeys(("rate_limit_exceeded", "rate_limit_error"), "rate_limit"),
    "overloaded_error": "overloaded",
}


class TheirModel(Model):
    """What spans and prices need to know of a model that only its own library can call."""

    def __init__(
        self, name: object, provider: str, url: object, prices: Prices, is_listed: bool = True
    ) -> None:
        self._is_listed = is_listed
        self.name = printable(str(name or "unknown"))[:200]
        self.provider = provider
        self.prices = checked_prices(prices)
        self._url = str(url or "")
        with contextlib.suppress(UsageError):
            self.server = host_and_port(self._url)

    def stream(self, request: ModelRequest) -> AsyncIterator[ModelEvent]:
        raise NotImplementedError

    def cost(self, usage: TokenUsage, response_model: str | None = None) -> float | None:
        if self.name in self.prices or response_model in self.prices:
            return super().cost(usage, response_model)
        if not (self._is_listed and self.server and importlib.util.find_spec("genai_prices")):
            return None
        return listed_cost(usage, response_model or self.name, provider=None, url=self._url)


def calling_frame() -> Frame | None:
    """The frame under which a model call is a step: none outside a run, or inside such a step."""
    frame = CURRENT.get()
    return None if frame and frame.call and frame.call.step.kind == genai.CHAT else frame


class Reply(Generic[T]):
    """What has come of a reply so far. A subclass reads one library's or protocol's pieces."""

    usage = TokenUsage()
    reason: object = None
    """Why the model stopped. Nothing has validated this, nor the next two."""
    id: object = None
    model: object = None
    closing = False
    """The model has said all. Only figures are yet to come."""
    done = False

    def read(self, piece: T) -> Sequence[TextDelta | Thinking]:
        """Take in the next piece of a stream, and give what it adds to the text."""
        raise NotImplementedError

    def failure(self) -> Exception | None:
        """Once there is no more: why this is no reply to keep."""
        return None

    def stored(self) -> Any:
        raise NotImplementedError

    def parts(self) -> list[dict[str, Any]]:
        raise NotImplementedError


@dataclass
class Chat:
    """One call."""

    model: TheirModel
    arguments: Arguments
    messages: Callable[[], Messages]
    offers_tools: bool
    streams: bool = False
    operation: str = genai.CHAT
    output_type: str | None = None
    memo: bytes | None = None
    """For its row, once it has a reply."""

    def begin_sync(self, parent: Frame, reply: Reply[T]) -> Recording[T] | Any:
        """The recording to make, or else what was stored of the reply."""
        recording = Recording(self, reply)
        return recording.begun(recording.step.begin_sync(parent, self._call(parent, recording)))

    async def begin(self, parent: Frame, reply: Reply[T]) -> Recording[T] | Any:
        recording = Recording(self, reply)
        return recording.begun(await recording.step.begin(parent, self._call(parent, recording)))

    def ask_sync(self, parent: Frame, reply: Reply[T], send: Callable[[], T]) -> tuple[Any, bool]:
        """For a reply that comes whole. Gives it as it came or was stored, and says which."""
        if not isinstance(recording := self.begin_sync(parent, reply), Recording):
            return recording, False
        with recording.waiting():
            answer = recording.hear(send())
        recording.finish()
        return answer, True

    async def ask(
        self, parent: Frame, reply: Reply[T], send: Callable[[], Awaitable[T]]
    ) -> tuple[Any, bool]:
        if not isinstance(recording := await self.begin(parent, reply), Recording):
            return recording, False
        async with recording.waiting_async():
            answer = recording.hear(await send())
        await recording.finish_async()
        return answer, True

    def _call(self, parent: Frame, hooks: Hooks) -> Call:
        if self.offers_tools:
            parent.ambient = {**parent.ambient, MODEL_DRIVEN: True}
        attributes = model_attributes(self.model) | ({genai.STREAM: True} if self.streams else {})
        attributes[attrs.OPERATION] = self.operation
        if self.output_type:
            attributes[genai.OUTPUT_TYPE] = self.output_type
        step = CHAT if self.operation == genai.CHAT else _step_for(self.operation)
        return Call(
            step,
            self.arguments,
            subject=self.model.name,
            span_kind=CLIENT,
            attributes=attributes,
            hooks=hooks,
            callers=callers() if step is CHAT else (),
        )


@functools.cache
def _step_for(operation: str) -> Definition:
    step = Definition(operation, genai.CHAT)
    step.span_prefix = operation
    return step


def was_made(parent: Frame, arguments: Arguments) -> bool:
    """Whether an earlier attempt has a row for this call that is yet to be claimed."""
    return bool(parent.history.unclaimed(CHAT.id, arguments.json))


def may_have_been_made(parent: Frame) -> bool:
    """A quick test before ``was_made``, whose arguments take time to describe."""
    return not parent.is_proxy and parent.history.has_unclaimed(CHAT.id)


def library_arguments(model: TheirModel, request: Mapping[str, Any]) -> Arguments:
    """For a call that is told by a library's own objects. Stored digests were made from this."""
    # A digest knows a class by its name, but a model is shown its fields.
    described = {
        name: [value, value.model_json_schema()]
        if isinstance(value, type) and hasattr(value, "model_json_schema")
        else value
        for name, value in request.items()
    }
    return arguments_of({"model": [model.provider, model.name], **described})


class Recording(Hooks, Generic[T]):
    """A call that is being made. Its step stays open while the caller reads."""

    _meter: Meter | None = None

    def __init__(self, chat: Chat, reply: Reply[T]) -> None:
        self._chat, self.reply = chat, reply
        self._usage = reply.usage
        self.step = Underway(self._on_end)

    def on_start(self, frame: Frame) -> None:
        """The prompt goes in the first commit, so that a call which a kill cuts has it."""
        if frame.span.content.capture:
            with contextlib.suppress(Exception):
                _capture_news(frame, self._chat.messages())

    def begun(self, step: Any) -> Any:
        if step is not self.step:
            return step
        frame = self.step.frame
        self._meter = Meter(self._chat.model, frame.span.record.attributes)
        # A reply that comes whole has no first chunk to time.
        self._meter.has_output = not self._chat.streams
        return self

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Around each wait for the provider."""
        try:
            with self.step.attended():
                yield
        except BaseException as error:
            self.step.fail(error)
            raise

    @contextlib.asynccontextmanager
    async def waiting_async(self) -> AsyncIterator[None]:
        try:
            with self.step.attended():
                yield
        except GeneratorExit:
            self.step.drop()
            raise
        except BaseException as error:
            await self.step.frame.offload(self.step.fail, error)
            raise

    def finish(self) -> None:
        if self.step.frame.ended:
            return
        if (failure := self.reply.failure()) is not None:
            self.step.fail(failure)
        else:
            self.step.complete(self.reply.stored())

    async def finish_async(self) -> None:
        await self.step.frame.offload(self.finish)

    def leave(self) -> None:
        """The caller has closed the stream."""
        if isinstance(sys.exception(), GeneratorExit):
            # The collector may be what closes it.
            self.step.drop()
        elif not self.step.frame.ended:
            self.step.abandon()

    async def leave_async(self) -> None:
        self.step.drop()
        if not (self.step.frame.ended or isinstance(sys.exception(), GeneratorExit)):
            await self.step.frame.offload(self.step.abandon)

    def handed_over(self, source: Iterator[T]) -> Iterator[T]:
        """``relay``, for a caller who gets control before asking for the first piece."""
        pieces = self.relay(source)
        return pieces if self.step.may_leave() else iter(list(pieces))

    async def handed_over_async(self, source: AsyncIterator[T]) -> AsyncIterator[T]:
        pieces = self.relay_async(source)
        return pieces if self.step.may_leave() else _each([piece async for piece in pieces])

    def relay(self, source: Iterator[T]) -> Generator[T, None, None]:
        """Give each piece as it comes. The reply is stored before the caller hears of its end.

        So a caller that acts on the last piece, or reads no further, has lost nothing.
        """
        held: list[T] = []
        try:
            while True:
                with self.waiting():
                    if (piece := next(source, _END)) is _END:
                        break
                held.append(self.hear(piece))
                if self.reply.done:
                    self.finish()
                if self._may_give():
                    yield from _emptied(held)
        except GeneratorExit:
            self.step.drop()
            raise
        except Exception:
            yield from held
            raise
        self.finish()
        yield from held

    async def relay_async(self, source: AsyncIterator[T]) -> AsyncGenerator[T, None]:
        held: list[T] = []
        try:
            while True:
                async with self.waiting_async():
                    if (piece := await anext(source, _END)) is _END:
                        break
                held.append(self.hear(piece))
                if self.reply.done:
                    await self.finish_async()
                for piece in _emptied(held) if self._may_give() else ():
                    yield piece
        except GeneratorExit:
            self.step.drop()
            raise
        except Exception:
            for piece in held:
                yield piece
            raise
        await self.finish_async()
        for piece in held:
            yield piece

    def _may_give(self) -> bool:
        return self.step.frame.ended or (not self.reply.closing and self.step.may_leave())

    def hear(self, piece: T) -> T:
        frame, meter = self.step.frame, self._meter
        if frame.ended or meter is None:
            return piece
        deltas: Sequence[TextDelta | Thinking] = ()
        # The reply is paid for. One that we cannot read must still reach its library.
        with contextlib.suppress(Exception):
            deltas = self.reply.read(piece)
        for delta in deltas if self._chat.streams else ():
            meter.observe(delta)
            frame.emit(delta.type, {"text": delta.text})
        if self.reply.usage is not self._usage or not meter.has_output:
            self._usage = self.reply.usage
            meter.observe(self._usage)
        return piece

    def _on_end(self, error: BaseException | None) -> None:
        frame, reply, meter = self.step.frame, self.reply, self._meter
        if meter is None:
            return
        if error is None and self._chat.memo:
            frame.history.set_memo(self._chat.memo)
        if reply.usage.known:
            meter.observe(reply.usage)
        reason, id, model = (_label(each) for each in (reply.reason, reply.id, reply.model))
        if error is None or (reason and reply.done):
            meter.observe(Stop(reason or "unknown", id, model))
        if error is None and frame.span.content.capture:
            with contextlib.suppress(Exception):
                said = {"role": "assistant", "parts": reply.parts()}
                said["finish_reason"] = reason or "unknown"
                frame.span.set_content(genai.OUTPUT_MESSAGES, to_json([said]))
        error_type = None if error is None else type(error).__qualname__
        if isinstance(error, ReplyFailed):
            error_type = frame.span.record.attributes[attrs.ERROR_TYPE] = error.kind
        frame.add_usage(meter.finish(error_type))


async def _each(pieces: list[T]) -> AsyncIterator[T]:
    for piece in pieces:
        yield piece


def _emptied(pieces: list[T]) -> list[T]:
    taken, pieces[:] = pieces[:], ()
    return taken


def _capture_news(frame: Frame, messages: Messages) -> None:
    """Whatever precedes the model's last reply stands on earlier spans."""
    known = max((n for n, each in enumerate(messages, 1) if each["role"] == "assistant"), default=0)
    frame.span.set_content(genai.INPUT_MESSAGES, to_json(messages[known:]))
    if known:
        frame.span.record.attributes[genai.MESSAGES_OMITTED] = known


def texts_in(parts: Messages) -> list[str]:
    """What a program may parse of a reply."""
    found = [part.get("content", part.get("arguments")) for part in parts]
    return [each if isinstance(each, str) else to_json(each) for each in found] or [""]


def _label(text: object) -> str | None:
    return printable(text)[:200] if isinstance(text, str) and text else None


def whole_number(figure: object) -> int | None:
    """A token count from a reply that nothing validated."""
    return figure if type(figure) is int and figure >= 0 else None


def token_usage(*counts: object) -> TokenUsage:
    """Input, output, cache read, cache write and reasoning."""
    input, output, read, written, reasoning = map(whole_number, counts)
    return TokenUsage(input, output, read, written, reasoning)
