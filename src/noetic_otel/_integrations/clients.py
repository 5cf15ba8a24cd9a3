"""``durable``, for whatever makes model calls."""

from __future__ import annotations

import copy
import importlib
import inspect
import sys
from typing import Any, TypeVar, cast

from noetic_otel._integrations.chat import Prices
from noetic_otel._integrations.google_uploads import record_uploads
from noetic_otel._integrations.http.hooks import library_of, recording_client
from noetic_otel._integrations.http.transport import Options
from noetic_otel._integrations.litellm import DurableRouter, durable_agents_model, durable_function
from noetic_otel._models.prices import checked_prices
from noetic_otel.errors import UsageError

__all__ = ["durable"]

T = TypeVar("T")
_FRAMEWORKS = (
    ("langgraph.pregel", "Pregel", "langgraph"),
    ("agents.run", "AgentRunner", "agents_sdk"),
)
_RESOURCES = """
    Completions Responses Embeddings Messages Images Speech Transcriptions Translations Videos
    Moderations Decisions
    """.split()  # noqa: SIM905
_GOOGLE_PARTS = ("aio", "models", "batches", "tunings", "caches", "files", "file_search_stores")


def durable(client: T, *, prices: Prices = None) -> T:
    """A copy of an SDK's client whose model calls are steps. The two share their connections.

    Each call gets a ``chat`` span with its tokens and cost, and is replayed on a resume. Streams
    are live. Outside a run, nothing changes.

    Args:
        client: A client of the OpenAI, Anthropic or Google Gen AI SDK, or of httpx; or LiteLLM's
            ``completion``, ``acompletion`` or ``Router``, or the Agents SDK's ``LitellmModel``.
        prices: By model name. The default is the list price.
    """
    options = Options(checked_prices(prices))
    hook_frameworks()
    if is_sdk_client(client):
        sdk: Any = client
        return cast(T, sdk.with_options(http_client=recording_client(sdk._client, options)))
    if library_of(client):
        return cast(T, recording_client(client, options))
    if is_instance(client, "google.genai", "Client"):
        return cast(T, _google(client, options))
    if is_instance(client, "litellm.router", "Router"):
        return cast(T, DurableRouter(client, options))
    if is_instance(client, "agents.extensions.models.litellm_model", "LitellmModel"):
        return cast(T, durable_agents_model(client, options))
    resource: Any = getattr(client, "__self__", None)
    owner = getattr(resource, "_client", None)
    if type(resource).__name__.removeprefix("Async") in _RESOURCES and is_sdk_client(owner):
        bound = type(resource)(durable(owner, prices=prices))
        return cast(T, getattr(bound, cast(Any, client).__name__))
    if inspect.isroutine(client) and str(client.__module__).startswith("litellm."):
        return cast(T, durable_function(client, options))
    name = getattr(client, "__name__", None) or f"a {type(client).__name__}"
    raise UsageError(
        "NOT_A_MODEL",
        f"durable() was given {name}, whose model calls it cannot record.",
        "Give a client of the OpenAI, Anthropic or Google SDK, or LiteLLM's completion,"
        " acompletion or Router."
        " For a model of Pydantic AI or LangChain, import durable from"
        " noetic_otel.integrations.pydantic_ai or noetic_otel.integrations.langchain.",
    )


def hook_frameworks() -> None:
    """These keep a history that a resume must rewind, and may call any client."""
    for module, name, ours in _FRAMEWORKS:
        if hasattr(sys.modules.get(module), name):
            importlib.import_module(f"noetic_otel._integrations.{ours}")


def is_instance(value: object, module: str, *names: str) -> bool:
    """Imports nothing: a library that is not loaded has no instances."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, n) for n in names))


def is_sdk_client(value: object) -> bool:
    sdks = ("openai._base_client", "anthropic._base_client")
    return any(is_instance(value, sdk, "BaseClient") for sdk in sdks)


def _google(client: Any, options: Options) -> Any:
    """It has no way to copy itself, and each of its parts holds the one ``_api_client``."""
    api = copy.copy(client._api_client)
    if api._use_google_auth_sync() or api._use_google_auth_async():
        raise UsageError(
            "NOT_A_MODEL",
            "With a client certificate, Google's SDK does not send its requests through httpx.",
            "Give it an httpx_client and an httpx_async_client in its http_options.",
        )
    api._httpx_client = recording_client(api._httpx_client, options)
    api._async_httpx_client = recording_client(api._async_httpx_client, options)
    # Clients that it takes to be given are used in place of aiohttp, and are never closed.
    given = {"httpx_client": api._httpx_client, "httpx_async_client": api._async_httpx_client}
    api._http_options = api._http_options.model_copy(update=given)
    wrapped = copy.copy(client)
    # The original closes the connections when it is collected.
    wrapped._original, wrapped._api_client = client, api
    for name in _GOOGLE_PARTS:
        setattr(wrapped, f"_{name}", type(getattr(client, name))(api))
    record_uploads(wrapped)
    record_uploads(wrapped.aio)
    return wrapped


# A node may be the first to call ``durable``, when its graph has already begun.
hook_frameworks()
