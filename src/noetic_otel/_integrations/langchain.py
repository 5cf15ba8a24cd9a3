"""Makes each call of a LangChain chat model a step, in LangGraph or anywhere else.

A model on the OpenAI or Anthropic SDK is recorded at its transport. Of any other, the library's
own message is stored.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib.util
import inspect
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    BaseMessage,
    convert_to_openai_messages,
    message_chunk_to_message,
)
from langchain_core.messages.ai import add_usage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult

from noetic_otel._core import Frame, reply_readers
from noetic_otel._integrations import wire
from noetic_otel._integrations.chat import (
    NOT_THE_QUESTION,
    Chat,
    Prices,
    Recording,
    Reply,
    TheirModel,
    calling_frame,
    library_arguments,
    may_have_been_made,
    texts_in,
    token_usage,
    was_made,
)
from noetic_otel._integrations.clients import hook_frameworks, is_sdk_client
from noetic_otel._integrations.http.hooks import recording
from noetic_otel._integrations.http.transport import Options
from noetic_otel._integrations.instrumentation import ours
from noetic_otel._models.events import TextDelta
from noetic_otel._models.prices import Price, checked_prices
from noetic_otel.errors import UsageError

__all__ = ["durable"]

M = TypeVar("M", bound=BaseChatModel)
Scope = Callable[[], AbstractContextManager[Any]]

_SENDERS = (
    "_generate", "_agenerate", "_stream", "_astream",
    "_stream_chat_model_events", "_astream_chat_model_events",
)  # fmt: skip
_END: Any = object()

# A node may be the first to call ``durable``, when its graph has already begun.
if importlib.util.find_spec("langgraph") is not None:
    importlib.import_module("langgraph.pregel")
    hook_frameworks()


def durable(model: M, *, prices: Prices = None) -> M:
    """A copy of the chat model with each call as a step. Bind tools to the copy.

    Each call gets a ``chat`` span with its tokens and cost, and is replayed on a resume. Streams
    are live. Outside a run, nothing changes.
    """
    if not isinstance(model, BaseChatModel):
        raise UsageError(
            "NOT_A_MODEL",
            f"durable() was given a {type(model).__name__}, which is no chat model.",
            "Give the model itself, as in durable(ChatOpenAI(...)).bind_tools(tools).",
        )
    if hasattr(type(model), "__noetic_durable__"):
        return model
    if importlib.util.find_spec("langgraph") is not None:
        importlib.import_module("langgraph.pregel")
    hook_frameworks()
    wrapped, listed = copy.copy(model), tuple(checked_prices(prices).items())
    # It stays an instance of its class, so that whatever takes the model takes this too.
    object.__setattr__(wrapped, "__class__", _subclass(type(model), listed))
    return wrapped


@functools.lru_cache(maxsize=256)
def _subclass(base: Any, listed: tuple[tuple[str, Price], ...]) -> type:
    prices = dict(listed)

    def invoke(self: Any, input: Any, config: Any = None, **options: Any) -> Any:
        send = functools.partial(base.invoke, self, input, config, **options)
        if (parent := calling_frame()) is None:
            return send()
        with ours():
            if (chat := _chat(parent, self, input, options, prices)) is None:
                return send()
            message, live = chat.ask_sync(parent, _Reply(), send)
            if not live:
                _Replayer.of(self, message).invoke(input, config)
        return message_chunk_to_message(message)

    async def ainvoke(self: Any, input: Any, config: Any = None, **options: Any) -> Any:
        send = functools.partial(base.ainvoke, self, input, config, **options)
        if (parent := calling_frame()) is None:
            return await send()
        with ours():
            if (chat := _chat(parent, self, input, options, prices)) is None:
                return await send()
            message, live = await chat.ask(parent, _Reply(), send)
            if not live:
                await _Replayer.of(self, message).ainvoke(input, config)
        return message_chunk_to_message(message)

    def stream(self: Any, input: Any, config: Any = None, **options: Any) -> Iterator[Any]:
        chunks = base.stream(self, input, config, **options)
        if (parent := calling_frame()) is None:
            yield from chunks
        elif (chat := _chat(parent, self, input, options, prices, streams=True)) is None:
            yield from _each_in(ours, chunks)
        elif isinstance(made := chat.begin_sync(parent, _Reply()), Recording):
            yield from made.relay(_each_in(ours, chunks))
        else:
            list(_each_in(ours, _Replayer.of(self, made).stream(input, config)))
            yield _as_chunk(made)

    async def astream(
        self: Any, input: Any, config: Any = None, **options: Any
    ) -> AsyncIterator[Any]:
        chunks = base.astream(self, input, config, **options)
        if (parent := calling_frame()) is not None:
            chunks = _each_in_async(ours, chunks)
            chat = _chat(parent, self, input, options, prices, streams=True)
            made = await chat.begin(parent, _Reply()) if chat else None
            if isinstance(made, Recording):
                chunks = made.relay_async(chunks)
            elif made is not None:
                async for _ in _each_in_async(
                    ours, _Replayer.of(self, made).astream(input, config)
                ):
                    pass
                yield _as_chunk(made)
                return
        async with contextlib.aclosing(chunks):
            async for chunk in chunks:
                yield chunk

    def _generate_with_cache(
        self: Any, messages: Any, stop: Any = None, run_manager: Any = None, **options: Any
    ) -> Any:
        """``generate`` and the older chains come here without passing ``invoke``."""
        send = functools.partial(
            base._generate_with_cache, self, messages, stop, run_manager, **options
        )
        asked, parent = options | {"generate": [stop]}, calling_frame()
        if parent and (chat := _chat(parent, self, messages, asked, prices)):
            with ours():
                return _as_result(*chat.ask_sync(parent, _Result(), send))
        return send()

    async def _agenerate_with_cache(
        self: Any, messages: Any, stop: Any = None, run_manager: Any = None, **options: Any
    ) -> Any:
        send = functools.partial(
            base._agenerate_with_cache, self, messages, stop, run_manager, **options
        )
        asked, parent = options | {"generate": [stop]}, calling_frame()
        if parent and (chat := _chat(parent, self, messages, asked, prices)):
            with ours():
                return _as_result(*await chat.ask(parent, _Result(), send))
        return await send()

    methods = invoke, ainvoke, stream, astream, _generate_with_cache, _agenerate_with_cache
    members = {method.__name__: method for method in methods}
    for name in _SENDERS:
        # LangChain tells what a model can do by which of these it overrides.
        if (sender := getattr(base, name, None)) is not getattr(BaseChatModel, name, None):
            members[name] = _recorded(sender, prices)
    marks = {"__module__": base.__module__, "__noetic_durable__": True}
    return type(base.__name__, (base,), members | marks)


def _recorded(sender: Any, prices: Prices) -> Any:
    """These lie under the library's cache and its callbacks, which so see a replay as any reply."""

    @functools.wraps(sender)
    def send(self: Any, *args: Any, **options: Any) -> Any:
        if calling_frame() is None:
            return sender(self, *args, **options)
        scope = functools.partial(recording, Options(prices, _provider(self)))
        with scope():
            made = sender(self, *args, **options)
        if inspect.isawaitable(made):
            return _awaited_in(scope, made)
        if isinstance(made, AsyncIterator):
            return _each_in_async(scope, made)
        return _each_in(scope, made) if isinstance(made, Iterator) else made

    return send


async def _awaited_in(scope: Scope, pending: Any) -> Any:
    with scope():
        return await pending


def _each_in(scope: Scope, pieces: Any) -> Iterator[Any]:
    """The caller's own code runs between a generator's pieces, and must be outside the scope."""
    try:
        while True:
            with scope():
                if (piece := next(pieces, _END)) is _END:
                    return
            yield piece
    finally:
        with scope():
            getattr(pieces, "close", bool)()


async def _each_in_async(scope: Scope, pieces: Any) -> AsyncIterator[Any]:
    try:
        while True:
            with scope():
                if (piece := await anext(pieces, _END)) is _END:
                    return
            yield piece
    finally:
        if hasattr(pieces, "aclose"):
            with scope():
                await pieces.aclose()


class _Replayer(BaseChatModel):
    """Takes a stored message through the callbacks, on which events and a graph's stream rest."""

    message: Any

    @classmethod
    def of(cls, model: BaseChatModel, message: AIMessage) -> _Replayer:
        own = {name: getattr(model, name) for name in ("callbacks", "tags", "metadata")}
        return cls(message=copy.deepcopy(message), name=model.get_name(), cache=False, **own)

    @property
    def _llm_type(self) -> str:
        return "replay"

    def _generate(self, *_: Any, **__: Any) -> ChatResult:
        whole = message_chunk_to_message(self.message)
        return ChatResult(generations=[ChatGeneration(message=whole)])

    def _stream(self, *_: Any, **__: Any) -> Iterator[ChatGenerationChunk]:
        yield ChatGenerationChunk(message=_as_chunk(self.message))


def _as_chunk(message: AIMessage) -> AIMessageChunk:
    if isinstance(message, AIMessageChunk):
        return message
    fields = {name: value for name, value in message if name != "type"}
    return AIMessageChunk(**fields, chunk_position="last")


def _provider(model: Any) -> str:
    return str(model._get_ls_params().get("ls_provider") or model._llm_type)


def _chat(
    parent: Frame,
    model: Any,
    input: Any,
    options: dict[str, Any],
    prices: Prices,
    streams: bool = False,
) -> Chat | None:
    """``None`` if the transport will make the step. 0.1.0 made every one here."""
    clients = [getattr(model, name, None) for name in ("root_async_client", "_client")]
    over_http = any(map(is_sdk_client, clients))
    if over_http and not may_have_been_made(parent):
        return None
    messages: list[BaseMessage] = model._convert_input(input).to_messages()
    settings = {**model._identifying_params, **options}
    request = {key: settings[key] for key in sorted(settings) if key not in NOT_THE_QUESTION}
    # LangGraph gives a message that has no id a random one.
    request["messages"] = [message.model_dump(exclude={"id"}) for message in messages]
    url = next(filter(None, (getattr(client, "base_url", None) for client in clients)), None)
    name = model._get_ls_params(**options).get("ls_model_name")
    theirs = TheirModel(name, _provider(model), url, prices)
    arguments = library_arguments(theirs, request)
    if over_http and not was_made(parent, arguments):
        return None
    return Chat(theirs, arguments, lambda: _captured(messages), bool(request.get("tools")), streams)


def _captured(messages: list[BaseMessage]) -> list[dict[str, Any]]:
    return [wire.message_of(message) for message in convert_to_openai_messages(messages)]


class _Reply(Reply[Any]):
    """Its pieces are a stream's chunks, or else the one whole message."""

    def __init__(self) -> None:
        self._pieces: list[Any] = []
        self._counted: Any = None

    def read(self, piece: Any) -> Sequence[TextDelta]:
        self._pieces.append(piece)
        self.closing |= getattr(piece, "chunk_position", "last") == "last"
        if piece.usage_metadata:
            self._counted = add_usage(self._counted, piece.usage_metadata)
            # So the library marks a reply from its cache, and leaves it the first call's figures.
            self._count({} if piece.usage_metadata.get("total_cost") == 0 else self._counted)
        about = piece.response_metadata
        self.reason = about.get("finish_reason") or about.get("stop_reason") or self.reason
        self.id, self.model = about.get("id") or self.id, about.get("model_name") or self.model
        return [TextDelta(str(piece.text))] if piece.text else ()

    def _count(self, usage: Any) -> None:
        read, written = (usage.get(f"{side}_token_details") or {} for side in ("input", "output"))
        self.usage = token_usage(
            usage.get("input_tokens", 0),
            usage.get("output_tokens", 0),
            read.get("cache_read"),
            read.get("cache_creation"),
            written.get("reasoning"),
        )

    def stored(self) -> Any:
        first, *others = self._pieces
        return first + others if others else first

    def parts(self) -> list[dict[str, Any]]:
        return _parts(self.stored())


class _Result(_Reply):
    """All of a ``generate``'s candidates."""

    def read(self, piece: ChatResult) -> Sequence[TextDelta]:
        self._result = piece
        return super().read(piece.generations[0].message)

    def stored(self) -> Any:
        made = [(each.message, each.generation_info) for each in self._result.generations]
        return made, self._result.llm_output

    def parts(self) -> list[dict[str, Any]]:
        return _parts(super().stored())


def _as_result(answer: Any, live: bool) -> Any:
    if live:
        return answer
    made = [ChatGeneration(message=said, generation_info=info) for said, info in answer[0]]
    return ChatResult(generations=made, llm_output=answer[1])


def _parts(message: AIMessage) -> list[dict[str, Any]]:
    return list(_captured([message_chunk_to_message(message)])[0]["parts"])


def _texts_of(stored: AIMessage) -> list[str]:
    return [each["args"] or "" for each in stored.invalid_tool_calls] + texts_in(_parts(stored))


reply_readers.append(_texts_of)
