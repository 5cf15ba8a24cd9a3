"""``durable`` for LiteLLM's functions and its router."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from noetic_otel._core import Frame
from noetic_otel._integrations import routes
from noetic_otel._integrations.chat import calling_frame
from noetic_otel._integrations.http.hooks import recording
from noetic_otel._integrations.http.transport import Options
from noetic_otel._integrations.instrumentation import ours
from noetic_otel.errors import UsageError

# With LiteLLM's list of compatible ones, the providers whose protocols the transport reads.
_PROVIDERS = frozenset(
    """
    openai custom_openai text-completion-openai azure azure_ai anthropic gemini vertex_ai
    vertex_ai_beta openrouter mistral databricks
    """.split()  # noqa: SIM905
)

# For other work than a chat, these have a protocol of their own. By a word in the call's name.
_OWN_PROTOCOLS = {
    "image": ("dashscope", "qwencloud", "qwen_ai_platform", "tencent"),
    "speech": ("dashscope", "qwencloud", "qwen_ai_platform"),
    "transcription": ("xai",),
    "video": ("dashscope", "qwencloud", "qwen_ai_platform", "volcengine"),
    "rerank": ("deepinfra", "nvidia_nim"),
}
_RERANKERS = ("cohere", "cohere_chat", "jina_ai", "voyage", "infinity", "scaleway")

_CALLS = """
    completion text_completion embedding responses compact_responses anthropic_messages
    generate_content generate_content_stream create_interaction image_generation image_edit speech
    transcription video_generation video_edit video_extension video_remix moderation rerank ocr
    decisions batch_completion batch_completion_fastest_response
    batch_completion_one_model_multiple_requests
    """.split()  # noqa: SIM905
_CREATIONS = """
    create_file create_batch create_fine_tuning_job create_container upload_container_file
    create_skill vector_store_create vector_store_file_create
    """.split()  # noqa: SIM905
_NATIVE = ("ocr", "messages", "create")
_PROMPT_FIRST = {"image_generation": "prompt", "moderation": "input", "responses": "input"}
_FALLBACKS = ("fallbacks", "context_window_fallbacks", "content_policy_fallbacks")


class DurableRouter:
    """LiteLLM's router can be neither subclassed nor copied, and the two share all settings."""

    def __init__(self, router: Any, options: Options) -> None:
        vars(self)["_router"] = router
        for name in (prefix + each for each in (*_CALLS, *_CREATIONS) for prefix in ("", "a")):
            if function := getattr(router, name, None):
                vars(self)[name] = durable_function(function, options, router, name)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_router"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._router, name, value)


def durable_agents_model(model: Any, options: Options) -> Any:
    """The Agents SDK's ``LitellmModel``, whose every call goes through one method."""
    copied = copy.copy(model)

    async def fetch(*args: Any, **given: Any) -> Any:
        send = functools.partial(type(copied)._fetch_response, copied, *args, **given)  # noqa: SLF001
        if calling_frame() is None:
            return await send()
        used = dataclasses.replace(options, provider=_provider({"model": copied.model}))
        with ours(), recording(used):
            reply = await send()
        if isinstance(reply, tuple):
            _recording_later(reply[1], used, _within_async)
        return reply

    copied._fetch_response = fetch  # noqa: SLF001
    return copied


def durable_function(
    function: Any, options: Options, router: Any = None, name: str | None = None
) -> Callable[..., Any]:
    name = name or str(function.__name__)
    router = router or getattr(function, "__self__", None)
    parameters = _parameters(function, name, router)
    # The module of vector stores calls its function plain ``create``.
    is_creation = name.removeprefix("a") in _CREATIONS or "vector_stores" in str(
        getattr(function, "__module__", None)
    )

    def prepared(
        frame: Frame, args: tuple[Any, ...], given: dict[str, Any]
    ) -> tuple[Options, Callable[[], Any]]:
        if is_creation:
            return options, functools.partial(function, *args, **given)
        if name.endswith(_NATIVE):
            raise _refusal(f"LiteLLM makes {name}() with a client of its own, in native code,")
        named = dict(zip(parameters, args, strict=False)) | given
        targets = list(_routed(router, named)) if router else [named, *_direct_fallbacks(named)]
        providers = {_provider(target, name) for target in targets}
        used = dataclasses.replace(
            options, provider=providers.pop() if len(providers) == 1 else None
        )
        if len(targets) < 2 or frame.is_proxy or "batch" in name:
            return used, functools.partial(function, *args, **given)
        choice = _Choice(frame, named, targets)
        changes = {"logger_fn": choice.note} | choice.as_before(is_routed=router is not None)
        placed = dict(zip(parameters, args, strict=False))
        args = (*(changes.pop(key, value) for key, value in placed.items()), *args[len(placed) :])
        send = functools.partial(function, *args, **given | changes)
        return dataclasses.replace(used, memo=choice.memo), send

    def call(*args: Any, **given: Any) -> Any:
        if (frame := calling_frame()) is None:
            return function(*args, **given)
        used, send = prepared(frame, args, given)
        with ours(), recording(used):
            return _recording_later(send(), used, _within)

    async def call_async(*args: Any, **given: Any) -> Any:
        if (frame := calling_frame()) is None:
            return await function(*args, **given)
        used, send = prepared(frame, args, given)
        with ours(), recording(used):
            return _recording_later(await send(), used, _within_async)

    return functools.wraps(function)(call_async if inspect.iscoroutinefunction(function) else call)


def _parameters(function: Any, name: str, router: Any) -> list[str]:
    """The names of its positional arguments, which many of the signatures do not give."""
    plain = name.removeprefix("a")
    if router is not None:
        first = _PROMPT_FIRST.get(plain)
        return [first, "model"] if first else ["model", "messages"]
    if "args" in inspect.signature(function).parameters:
        function = getattr(sys.modules["litellm"], plain, function)
    parameters = list(inspect.signature(function).parameters)
    return ["model", "input"] if "args" in parameters else parameters


class _Choice:
    """Among the deployments or fallbacks that may get one call."""

    _noted: dict[str, Any] | None = None

    def __init__(self, frame: Frame, given: dict[str, Any], targets: list[dict[str, Any]]) -> None:
        self._frame, self._given, self._targets = frame, given, targets
        self._call = routes.name_of(frame, given), routes.caller()

    def note(self, details: dict[str, Any]) -> None:
        """LiteLLM calls its ``logger_fn`` before each request for a chat, and some others."""
        self._noted = next((each for each in self._targets if _is_for(each, details)), None)
        if own := self._given.get("logger_fn"):
            own(details)

    def memo(self, model: str) -> bytes | None:
        named = (each for each in self._targets if f"/{each.get('model')}".endswith(f"/{model}"))
        target = self._noted or next(named, None)
        return routes.memo_of(*self._call, routes.name_of(self._frame, target)) if target else None

    def as_before(self, *, is_routed: bool) -> dict[str, Any]:
        """The arguments that take the call straight to where it was answered."""
        if (name := routes.recall(self._frame, *self._call)) is None:
            return {}
        target = next((t for t in self._targets if routes.name_of(self._frame, t) == name), None)
        if target is None or target is self._given:
            return {}
        if is_routed:
            return {"model": target["address"]}
        # LiteLLM must fall back by itself, since it knows which keys a fallback may inherit.
        failure = sys.modules["litellm"].APIError(503, "It failed in an earlier attempt.", "", "")
        fallbacks = [target | {"mock_response": None}]
        return {"mock_response": failure, "num_retries": 0, "fallbacks": fallbacks}


def _is_for(target: dict[str, Any], details: dict[str, Any]) -> bool:
    if "id" in target:
        sent = details.get("litellm_params") or {}
        holders = (sent, sent.get("metadata") or {}, sent.get("litellm_metadata") or {})
        return any((each.get("model_info") or {}).get("id") == target["id"] for each in holders)
    return _resolved(target) == _resolved(details)


def _resolved(given: dict[str, Any]) -> tuple[str, str] | None:
    """The model and its provider. LiteLLM will report a mistake in them itself."""
    with contextlib.suppress(Exception):
        find = sys.modules["litellm"].get_llm_provider
        model, provider, *_ = find(given.get("model"), given.get("custom_llm_provider"))
        return model, provider
    return None


def _direct_fallbacks(given: dict[str, Any]) -> list[dict[str, Any]]:
    others = [
        *(given.get("fallbacks") or sys.modules["litellm"].model_fallbacks or ()),
        *(given.get("context_window_fallback_dict") or {}).values(),
    ]
    return [each if isinstance(each, dict) else {"model": each} for each in others]


def _routed(router: Any, given: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Every deployment that may get the call. An error from inside would only make it fall back."""
    settings = router.settings()
    rules = [rule for key in _FALLBACKS for rule in given.get(key, getattr(settings, key)) or ()]
    groups, seen = [given.get("model")], set()
    while groups:
        if not isinstance(group := groups.pop(), str) or group in seen:
            continue
        seen.add(group)
        deployments = router.registry().deployments(group)
        for each in deployments or ():
            id = each["model_info"]["id"]
            # A call by its id would send a wildcard's own pattern as the model.
            address = group if "*" in router.registry().deployment(id).model_name else id
            yield dict(each["litellm_params"]) | {"id": id, "address": address}
        for rule in rules:
            if isinstance(rule, Mapping) and "model" not in rule:
                groups += rule.get(group) or rule.get("*") or ()
            else:
                groups.append(rule["model"] if isinstance(rule, Mapping) else rule)


def _provider(given: dict[str, Any], call: str = "completion") -> str | None:
    if given.get("model") is None or (resolved := _resolved(given)) is None:
        return None
    model, found = resolved
    known = {*_PROVIDERS, *sys.modules["litellm"].openai_compatible_providers}
    known.update(_RERANKERS if "rerank" in call else ())
    known.difference_update(*(own for word, own in _OWN_PROTOCOLS.items() if word in call))
    if found not in known or (found == "azure" and model.startswith("speech/")):
        raise _refusal(f"LiteLLM speaks to {found} in a protocol of its own,")
    return found


def _refusal(reason: str) -> UsageError:
    return UsageError(
        "NOT_A_MODEL",
        f"{reason} which durable() cannot record.",
        "Use the provider's OpenAI-compatible endpoint, or make the plain call in a step of your"
        " own and report it with record_usage.",
    )


def _recording_later(reply: Any, options: Options, within: Callable[..., Any]) -> Any:
    """For some providers, a stream sends its request only when it is first read."""
    if (send := getattr(reply, "make_call", None)) is not None:
        reply.make_call = functools.partial(within, options, send)
    return reply


def _within(options: Options, send: Any, /, *args: Any, **given: Any) -> Any:
    with recording(options):
        return send(*args, **given)


async def _within_async(options: Options, send: Any, /, *args: Any, **given: Any) -> Any:
    with recording(options):
        return await send(*args, **given)
