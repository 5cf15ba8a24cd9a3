"""Which HTTP requests are model calls, and what in them decides the reply."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from noetic_otel._integrations import wire
from noetic_otel._integrations.http import media, replies
from noetic_otel._integrations.http.forms import form_in
from noetic_otel._integrations.http.replies import Format, Json, at

_ENDPOINTS: list[tuple[re.Pattern[str], type[Format], str]] = [
    (re.compile(rf"{pattern}$"), format, provider)
    for pattern, format, provider in (
        (r"/(?P<name>(chat/)?completions)", replies.Completions, "openai"),
        (r"/(?P<name>responses(/compact)?)", replies.Responses, "openai"),
        (r"/(?P<name>embeddings)", media.Embeddings, "openai"),
        (r"/(?P<name>images/(generations|edits|variations))", media.Images, "openai"),
        (r"/(?P<name>audio/speech)", media.Speech, "openai"),
        (r"/(?P<name>audio/(transcriptions|translations))", media.Transcript, "openai"),
        (r"/(?P<name>videos(/edits|/extensions|/[^/]+/remix)?)", media.Video, "openai"),
        (r"/(?P<name>moderations)", media.Moderation, "openai"),
        (r"/v1/(?P<name>decisions|ocr)", media.Work, "openai"),
        (r"/(?P<name>reranks?)", media.Ranking, "cohere"),
        (r"/v1/(?P<name>messages)", replies.Messages, "anthropic"),
        (r"/anthropic/models/[^/]+:(?P<name>(streamR|r)awPredict)", replies.Messages, "anthropic"),
        (r"/model/.+/(?P<name>invoke(-with-response-stream)?)", replies.Messages, "aws.bedrock"),
        (r":(?P<name>(streamG|g)enerateContent)", replies.Contents, "gcp.gemini"),
        (r"/v1\w*/(.+/)?(?P<name>interactions)", replies.Interactions, "gcp.gemini"),
        (r":(?P<name>embedContent|batchEmbedContents)", media.Embeddings, "gcp.gemini"),
        (r"embedding[^/]*:(?P<name>predict)", media.Embeddings, "gcp.vertex_ai"),
        (r"/imagen[^/]*:(?P<name>predict)", media.Images, "gcp.gemini"),
        (r":(?P<name>predictLongRunning)", media.Video, "gcp.gemini"),
        (r":(?P<name>streamRawPredict)", replies.Completions, "gcp.vertex_ai"),
        (r":(?P<name>predict|rawPredict|synthesize)", media.Work, "gcp.vertex_ai"),
        (r":(?P<name>rank)", media.Ranking, "gcp.vertex_ai"),
        (r"/(v1|openai)/(?P<name>batches|fine_tuning/jobs)", media.Job, "openai"),
        (r"/v1/(?P<name>messages/batches)", media.Job, "anthropic"),
        (r":(?P<name>batchGenerateContent|asyncBatchEmbedContent)", media.Job, "gcp.gemini"),
        (r"/(?P<name>batchPredictionJobs|tuningJobs)", media.Job, "gcp.vertex_ai"),
    )
]
_NAMED_IN_PATH = re.compile(
    r"(?<=/model/).+(?=/invoke)|/(?:models|deployments|tunedModels|endpoints)/([^/:]+)"
)

# Libraries fill these with ids of their own runs. The Agents SDK makes a new cache key each time.
_LABELS = ("prompt_cache_key", "safety_identifier", "user", "metadata", "labels")
_CREDENTIALS = ("api_key", "authorization", "authorization_token", "headers")
_DECIDING_HEADERS = ("anthropic-beta", "openai-beta")
_CALL_IDS = ("id", "call_id", "tool_call_id", "tool_use_id")


@dataclass
class Question:
    format: type[Format]
    provider: str
    """Whose protocol it is."""
    model: Any
    streams: bool
    body: Json
    identity: Json
    """All that decides the reply, with no credential, and nothing that differs on a resume."""
    held_credentials: bool

    def messages(self) -> list[Json]:
        items = _prompts(self.body) if issubclass(self.format, media.Work) else _history(self.body)
        return [wire.message_of(item) for item in items]


def question_of(path: str, headers: Mapping[str, str], content: bytes) -> Question | None:
    for pattern, format, provider in _ENDPOINTS:
        if (found := pattern.search(path)) and (body := _body_of(headers, content)):
            if provider == "aws.bedrock" and "anthropic_version" not in body:
                return None
            in_path = (named := _NAMED_IN_PATH.search(path)) and (named[1] or named[0])
            model = body.get("model") or body.get("agent") or in_path
            streams = (
                body.get("stream") in (True, "true")
                or body.get("stream_format") == "sse"
                or "stream" in found["name"]
            )
            # A copy of its own, to change.
            asked = _body_of(headers, content) or {}
            held_credentials = drop_credentials(asked)
            _number_calls(asked)
            identity = {
                "endpoint": [found["name"], in_path],
                "headers": [headers.get(name) for name in _DECIDING_HEADERS],
                "body": {key: asked[key] for key in sorted(asked) if key not in _LABELS},
            }
            return Question(format, provider, model, streams, body, identity, held_credentials)
    return None


def _body_of(headers: Mapping[str, str], content: bytes) -> Json | None:
    return form_in(headers.get("content-type", ""), content) or replies.document(content)


def is_model_call(path: str) -> bool:
    return any(pattern.search(path) for pattern, _, _ in _ENDPOINTS)


def drop_credentials(body: Json) -> bool:
    """Those for a gateway, or for the MCP servers that the provider is to call. Say if any were."""
    bodies = [body, *_listed([each.get("params") for each in _listed(body.get("requests"))])]
    tools = [_listed(each.get(name)) for each in bodies for name in ("tools", "mcp_servers")]
    holders = itertools.chain(bodies, *tools)
    return any([holder.pop(name, None) for holder in holders for name in _CREDENTIALS])  # noqa: C419


def _listed(items: Any) -> list[Json]:
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def _history(body: Json) -> list[Any]:
    items = body.get("messages") or body.get("input") or body.get("contents") or []
    return items if isinstance(items, list) else [items]


def _prompts(body: Json) -> Iterator[str]:
    """Only text: an image or a sound is too large for a span."""
    for holder in (body, *_listed(body.get("instances"))):
        for given in map(holder.get, ("prompt", "input", "query", "content")):
            texts = given if isinstance(given, list) else [given]
            yield from (text for text in texts if isinstance(text, str))


def _number_calls(body: Json) -> None:
    """Where a provider gives a tool call no id, libraries draw one, which only pairs its result.

    An id that stands alone may name something that the provider keeps, and so stays.
    """
    places = list(_call_ids(body))
    counts = Counter(holder[key] for holder, key in places)
    numbers = {id: number for number, id in enumerate(counts)}
    for holder, key in places:
        if counts[holder[key]] > 1:
            holder[key] = numbers[holder[key]]


def _call_ids(body: Json) -> Iterator[tuple[Json, str]]:
    for item in _listed(_history(body)):
        parts = _listed(item.get("parts"))
        named = [at(part, name) for part in parts for name in ("functionCall", "functionResponse")]
        inner = [*_listed(item.get("tool_calls")), *_listed(item.get("content")), *_listed(named)]
        for holder in (item, *inner):
            for key in _CALL_IDS:
                if isinstance(holder.get(key), str) and (key != "id" or holder is not item):
                    yield holder, key
