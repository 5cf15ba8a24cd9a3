"""Makes each request of a Pydantic AI model a step."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import AsyncGenerator, Iterator, Sequence
from typing import Any

import pydantic_core
from pydantic_ai import RunContext
from pydantic_ai.messages import ModelMessage, ModelMessagesTypeAdapter, ModelResponse
from pydantic_ai.models import (
    CompletedStreamedResponse,
    Model,
    ModelRequestParameters,
    StreamedResponse,
)
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from noetic_otel._agent.content import result_part
from noetic_otel._core import Frame, reply_readers
from noetic_otel._integrations import wire
from noetic_otel._integrations.chat import (
    NOT_THE_QUESTION,
    Chat,
    Prices,
    Recording,
    Reply,
    ReplyFailed,
    TheirModel,
    calling_frame,
    library_arguments,
    may_have_been_made,
    texts_in,
    token_usage,
    was_made,
)
from noetic_otel._integrations.clients import is_sdk_client
from noetic_otel._integrations.http.hooks import recording
from noetic_otel._integrations.http.transport import Options
from noetic_otel._integrations.instrumentation import ours
from noetic_otel._models.events import TextDelta, Thinking
from noetic_otel._models.prices import checked_prices
from noetic_otel._steps.bookkeeping import PYDANTIC_AI_NOTES
from noetic_otel.errors import UsageError

__all__ = ["durable"]

_OVER_HTTP = {"OpenAIChatModel", "OpenAIResponsesModel", "AnthropicModel"}


def durable(model: Model | str, *, prices: Prices = None) -> Model:
    """The model, or the one of that name, with each request as a step.

    Each gets a ``chat`` span with its tokens and cost, and is replayed on a resume. Streams are
    live. Outside a run, nothing changes.
    """
    if not isinstance(model, Model | str):
        raise UsageError(
            "NOT_A_MODEL",
            f"The {type(model).__name__} that durable() was given is no model of Pydantic AI.",
            'Give the model or its name, as in Agent(durable("openai-chat:gpt-5")).',
        )
    return model if isinstance(model, _DurableModel) else _DurableModel(model, prices)


class _DurableModel(WrapperModel):
    """Records at the transport where it can, and otherwise the library's own response."""

    def __init__(self, wrapped: Model | str, prices: Prices) -> None:
        super().__init__(wrapped)
        self._prices = checked_prices(prices)

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        question = messages, model_settings, model_request_parameters
        if (parent := calling_frame()) is None:
            return await self.wrapped.request(*question)
        with self._recording():
            if (chat := self._chat(parent, *question)) is None:
                return await self.wrapped.request(*question)
            answer, live = await chat.ask(parent, _Reply(), lambda: self.wrapped.request(*question))
        return answer if live else _load(answer)

    @contextlib.asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse]:
        question = messages, model_settings, model_request_parameters
        opening = self.wrapped.request_stream(*question, run_context)
        if (parent := calling_frame()) is None:
            async with opening as stream:
                yield stream
            return
        async with contextlib.AsyncExitStack() as stack:
            leaving = stack.enter_context(contextlib.ExitStack())
            with self._recording():
                if (chat := self._chat(parent, *question, streams=True)) is None:
                    stream = await stack.enter_async_context(opening)
                elif isinstance(made := await chat.begin(parent, reply := _Reply()), Recording):
                    stack.push_async_callback(made.leave_async)
                    async with made.waiting_async():
                        stream = reply.stream = await stack.enter_async_context(opening)
                    stream._event_iterator = await made.handed_over_async(aiter(stream))
                else:
                    _, prepared = self.wrapped.prepare_request(*question[1:])
                    stream = CompletedStreamedResponse(
                        _load(made), model_request_parameters=prepared, replay_events=True
                    )
            # What the library attached to the context inside the scope, it must detach inside it.
            stack.callback(lambda: leaving.enter_context(ours()))
            yield stream

    async def compact_messages(self, *args: Any, **options: Any) -> Any:
        with self._recording() if calling_frame() else contextlib.nullcontext():
            return await super().compact_messages(*args, **options)

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        with ours(), recording(Options(self._prices, self.system)):
            yield

    def _chat(
        self,
        parent: Frame,
        messages: list[ModelMessage],
        settings: ModelSettings | None,
        parameters: ModelRequestParameters,
        streams: bool = False,
    ) -> Chat | None:
        """``None`` if the transport will make the step. 0.1.0 made every one here."""
        chosen: dict[str, Any] = {**(self.wrapped.settings or {}), **(settings or {})}
        over_http = _is_over_http(self.wrapped) and chosen.get("openai_transport") != "websocket"
        if over_http and not may_have_been_made(parent):
            return None
        request = {
            "messages": [_as_asked(message) for message in _dump(messages)],
            "settings": _json({k: v for k, v in chosen.items() if k not in NOT_THE_QUESTION}),
            "parameters": _offered(parameters),
        }
        model = TheirModel(self.model_name, self.system, self.base_url, self._prices)
        arguments = library_arguments(model, request)
        if over_http and not was_made(parent, arguments):
            return None
        tools = bool(parameters.function_tools)
        return Chat(model, arguments, lambda: list(_captured(messages)), tools, streams)


def _is_over_http(model: Model) -> bool:
    while isinstance(model, WrapperModel):
        model = model.wrapped
    known = not _OVER_HTTP.isdisjoint(cls.__name__ for cls in type(model).__mro__)
    return known and is_sdk_client(getattr(model, "client", None))


class _Reply(Reply[Any]):
    """Its pieces are a stream's events, or else the one whole response."""

    stream: StreamedResponse | None = None
    _response: ModelResponse

    def read(self, piece: Any) -> Sequence[TextDelta | Thinking]:
        if self.stream is None:
            self._take(piece)
            return ()
        self._count(self.stream.usage)
        if piece.event_kind == "part_start":
            kind, text = piece.part.part_kind, getattr(piece.part, "content", None)
        elif piece.event_kind == "part_delta":
            kind, text = piece.delta.part_delta_kind, getattr(piece.delta, "content_delta", None)
        else:
            return ()
        delta = {"text": TextDelta, "thinking": Thinking}.get(kind)
        return [delta(text)] if delta and text else ()

    def _take(self, response: ModelResponse) -> None:
        self._response = response
        self.reason, self.id = response.finish_reason, response.provider_response_id
        self.model = response.model_name
        self._count(response.usage)

    def _count(self, used: Any) -> None:
        # The library gives 0 for whatever the provider did not report.
        if used.has_values():
            details = (
                used.cache_read_tokens,
                used.cache_write_tokens,
                used.output_reasoning_tokens,
            )
            figures = (figure or None for figure in details)
            self.usage = token_usage(used.input_tokens, used.output_tokens, *figures)

    def failure(self) -> Exception | None:
        if self.stream is not None:
            self._take(self.stream.get())
        if self._response.state in ("incomplete", "interrupted"):
            return ReplyFailed("The stream ended before the reply did.", "network")
        return ReplyFailed.reported(None) if self.reason == "error" else None

    def stored(self) -> Any:
        """In the library's own JSON, which its later releases can still read."""
        return _dump([self._response])[0]

    def parts(self) -> list[dict[str, Any]]:
        return _parts(self._response)


def _parts(response: ModelResponse) -> list[dict[str, Any]]:
    return [part for message in _captured([response]) for part in message["parts"]]


reply_readers.append(lambda stored: texts_in(_parts(_load(stored))))


def _dump(messages: list[ModelMessage]) -> Any:
    return ModelMessagesTypeAdapter.dump_python(messages, mode="json")


def _load(stored: Any) -> ModelResponse:
    (response,) = ModelMessagesTypeAdapter.validate_json(pydantic_core.to_json([stored]))
    assert isinstance(response, ModelResponse)
    return response


def _json(value: Any) -> Any:
    return pydantic_core.to_jsonable_python(value, bytes_mode="base64", serialize_unknown=True)


def _as_asked(message: dict[str, Any]) -> dict[str, Any]:
    """Only the library's own fields go. A `timestamp` inside a tool's result still counts."""
    parts = [
        {k: v for k, v in part.items() if k not in PYDANTIC_AI_NOTES} for part in message["parts"]
    ]
    for part in parts:
        if part.get("tool_name", "") is None:
            # A retry that answers no call is given a random id.
            part.pop("tool_call_id", None)
    return {k: v for k, v in message.items() if k not in PYDANTIC_AI_NOTES} | {"parts": parts}


def _offered(parameters: ModelRequestParameters) -> dict[str, Any]:
    named = {each.name: getattr(parameters, each.name) for each in dataclasses.fields(parameters)}
    return {
        # A set's order changes from process to process.
        name: _json(sorted(value) if isinstance(value, set | frozenset) else value)
        for name, value in named.items()
        if not name.startswith("_")
    }


def _captured(messages: list[ModelMessage]) -> Iterator[dict[str, Any]]:
    for part in (part for message in messages for part in message.parts):
        if part.part_kind == "tool-call":
            role, shown = "assistant", wire.call(part.tool_call_id, part.tool_name, part.args)
        elif part.part_kind == "tool-return":
            role, shown = "tool", result_part(part.tool_call_id, part.model_response_str())
        elif isinstance(content := getattr(part, "content", None), str):
            roles = {"system-prompt": "system", "text": "assistant", "thinking": "assistant"}
            kind = "reasoning" if part.part_kind == "thinking" else "text"
            role, shown = roles.get(part.part_kind, "user"), {"type": kind, "content": content}
        else:
            continue
        yield {"role": role, "parts": [shown]}
