"""Reads the replies that are no turn of a conversation: images, sound, vectors and scores."""

from __future__ import annotations

from noetic_otel._integrations.chat import token_usage, whole_number
from noetic_otel._integrations.http.replies import Deltas, Format, Json, at
from noetic_otel._models.events import TextDelta


class Work(Format):
    """In the manner of OpenAI's protocol, which most others follow."""

    operation = "generate_content"
    has_list_price = False

    def __init__(self, request: Json) -> None:
        super().__init__(request)
        count = str(request.get("n"))
        self._unfinished = int(count) if count.isdecimal() else 1

    def _read(self, event: Json) -> Deltas:
        self.id, self.model = event.get("id") or self.id, event.get("model") or self.model
        self.reason = "stop"
        if str(event.get("type")).endswith((".completed", ".done")):
            self._unfinished -= 1
            self.closing = self._unfinished <= 0
        if event.get("status") == "failed":
            self._fail(None)
        self._count(event)
        yield from ()

    def _count(self, event: Json) -> None:
        usage = event.get("usage") or event.get("svg_usage")
        names = ("input_tokens", "prompt_tokens", "total_tokens")
        if (read := next(filter(None, (at(usage, name) for name in names)), None)) is not None:
            written = at(usage, "output_tokens") or at(usage, "completion_tokens") or 0
            cached = at(usage, "input_tokens_details", "cached_tokens")
            self.usage = token_usage(read, written, cached, None, None)


class Images(Work):
    output_type = "image"


class Video(Work):
    """The reply names a job. Its state and its result are asked for anew each time."""

    output_type = "video"


class Job(Work):
    """A batch, or a model's tuning. What it will spend is not known here."""

    operation = "create_job"


class Speech(Work):
    output_type = "speech"
    may_be_plain = True


class Transcript(Work):
    output_type = "text"
    may_be_plain = True

    def _read(self, event: Json) -> Deltas:
        yield from super()._read(event)
        if event.get("type") == "transcript.text.delta":
            yield TextDelta(event["delta"])
        elif not self._text and event.get("type") != "transcript.text.segment":
            yield TextDelta(event.get("text", ""))


class Moderation(Work):
    operation = "moderation"


class Ranking(Work):
    operation = "rerank"


class Embeddings(Work):
    operation = "embeddings"
    has_list_price = True

    def _count(self, event: Json) -> None:
        super()._count(event)
        each = [at(p, "embeddings", "statistics", "token_count") for p in _predictions(event)]
        read = sum(each) if each and all(each) else at(event, "usageMetadata", "promptTokenCount")
        if whole_number(read) is not None:
            self.usage = token_usage(read, 0, None, None, None)


def _predictions(event: Json) -> list[Json]:
    """Vertex AI's."""
    return event.get("predictions") or []
