"""One request and its response, between the bytes on the wire and what is stored of them."""

from __future__ import annotations

import base64
import contextlib
import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from noetic_otel._core import reply_readers
from noetic_otel._integrations.chat import Reply, ReplyFailed, texts_in
from noetic_otel._integrations.http import replies
from noetic_otel._integrations.http.framing import Chunks, Frames, Lines, payload_of
from noetic_otel._integrations.http.questions import Question, drop_credentials
from noetic_otel._integrations.http.replies import Json, document
from noetic_otel._models.events import TextDelta, Thinking

_ID_HEADERS = ("x-request-id", "request-id")
# Others may hold a cookie, or a rate limit that is long past.
_KEPT_HEADERS = ("content-type", *_ID_HEADERS)


class HttpReply(Reply[bytes]):
    """Its pieces are what its ``framing`` cuts a stream into, or else the one whole body."""

    def __init__(self, question: Question, secrets: Sequence[str] = ()) -> None:
        self._question, self._secrets = question, secrets
        self._format = question.format(question.body)
        self._pieces: list[bytes] = []
        self._data = b""
        self._unreadable = False
        self.framing: Chunks | None = None
        self.hides_usage = False
        """We asked for the usage, so the caller does not expect an event with no choices."""

    def open(self, status: int, headers: Mapping[str, str]) -> None:
        self._status = status
        self._headers = {name: headers[name] for name in _KEPT_HEADERS if name in headers}
        kind = headers.get("content-type", "").lower()
        # A page is what a gateway or a captive portal answers with.
        self._is_plain = self._format.may_be_plain and not any(
            other in kind for other in ("json", "html", "event-stream")
        )
        if "json" in kind or not 200 <= status < 300:
            self.framing = None
        elif self._is_plain:
            self.framing = Chunks() if self._format.output_type == "speech" else None
        elif self._question.streams:
            self.framing = Frames() if "amazon.eventstream" in kind else Lines()

    def is_hidden(self, piece: bytes) -> bool:
        if not (self.hides_usage and b'_tokens"' in piece and piece.startswith(b"data:")):
            return False
        event = document(piece[5:]) or {}
        return bool(event.get("usage")) and not event.get("choices")

    def read(self, piece: bytes) -> Sequence[TextDelta | Thinking]:
        if not self.is_hidden(piece):
            self._pieces.append(piece)
        format = self._format
        try:
            event = self._event_in(piece)
            self._unreadable = event is None and not (self.framing or self._is_plain)
            return format.take(event) if event else ()
        finally:
            self.usage, self.reason, self.id = format.usage, format.reason, format.id
            self.model, self.closing, self.done = format.model, format.closing, format.done

    def _event_in(self, piece: bytes) -> Json | None:
        if isinstance(self.framing, Lines):
            return self._event_ended_by(piece)
        if isinstance(self.framing, Frames):
            # Any frame but a chunk is an exception.
            chunk = (document(payload_of(piece)) or {}).get("bytes")
            return document(base64.b64decode(chunk)) if chunk else {"type": "error"}
        if self._is_plain:
            return None if self.framing else {"text": piece.decode(errors="replace")}
        return document(piece)

    def _event_ended_by(self, line: bytes) -> Json | None:
        if line.startswith(b"data:"):
            # An event's data may go on over several lines.
            self._data += line[5:]
        if self._data.strip().startswith(b"[DONE]"):
            self._format.closing = self._format.done = True
        event = document(self._data) if self._data.rstrip().endswith(b"}") else None
        if event is not None or line.count(b"\n") > 1 or not line.strip():
            self._data = b""
        return event

    def failure(self) -> Exception | None:
        failed = self._format.error
        if not 200 <= self._status < 300:
            failed = failed or ReplyFailed(f"HTTP {self._status}")
        elif self._unreadable:
            failed = ReplyFailed("The reply is not a JSON object.")
        elif self.framing and not self._is_whole():
            failed = failed or ReplyFailed("The stream ended before the reply did.", "network")
        elif self._format.is_empty:
            failed = failed or ReplyFailed("The reply has no choices.")
        if failed is not None:
            failed.status_code = self._status
            failed.request_id = next(filter(None, map(self._headers.get, _ID_HEADERS)), None)
            failed.stored = self._failed_response(failed)
        return failed

    def _failed_response(self, failed: ReplyFailed) -> Json:
        """An error's text may quote a credential, or a part of one that was refused."""
        body = b"".join(self._pieces)
        may_quote = self._status in (401, 403) or self._question.held_credentials
        if not (may_quote or any(secret.encode() in body for secret in self._secrets)):
            return self._response()
        error = {"message": "It failed in an earlier attempt.", "code": failed.code}
        status = self._status if self._status >= 400 else 500
        headers = self._headers | {"content-type": "application/json"}
        return stored_response(status, headers, json.dumps({"error": error}))

    def _is_whole(self) -> bool:
        if self._is_plain:
            return bool(self._pieces)
        return self.done if self._format.has_last_event else self.closing

    def stored(self) -> Json:
        return self._response() | {"format": type(self._format).__name__}

    def _response(self) -> Json:
        pieces = self._pieces
        if self._question.held_credentials:
            pieces = [_without_credentials(piece) for piece in pieces]
        body = b"".join(pieces)
        if isinstance(self.framing, Lines):
            # The step ends at the last event's data, before the blank line that may follow it.
            ending = b"" if body.endswith(b"\n\n") else b"\n\n"
            return stored_response(self._status, self._headers, body + ending)
        with contextlib.suppress(UnicodeDecodeError):
            return stored_response(self._status, self._headers, body.decode())
        return stored_response(self._status, self._headers, body)

    def parts(self) -> list[Json]:
        return self._format.parts()


def stored_response(status: int, headers: Mapping[str, str], body: str | bytes) -> Json:
    """Each event of a stream repeats most of the last, so bytes are compressed."""
    kept = body if isinstance(body, str) else zlib.compress(body)
    return {"status": status, "headers": dict(headers), "body": kept}


def body_of(stored: Json) -> bytes:
    body: Any = stored["body"]
    return body.encode() if isinstance(body, str) else zlib.decompress(body)


def _texts_of(stored: Json) -> list[str]:
    format, streams = getattr(replies, stored["format"]), not isinstance(stored["body"], str)
    reply = HttpReply(Question(format, "", None, streams, {}, {}, held_credentials=False))
    reply.open(stored["status"], stored["headers"])
    body = body_of(stored)
    for piece in [*reply.framing.feed(body), *reply.framing.rest()] if reply.framing else [body]:
        reply.read(piece)
    return texts_in(reply.parts())


reply_readers.append(_texts_of)


def _without_credentials(piece: bytes) -> bytes:
    """A response of the Responses API repeats the request's tools."""
    prefix = b"data: " if piece.startswith(b"data:") else b""
    event = document(piece[5:] if prefix else piece)
    if event is None or not drop_credentials(event.get("response") or event):
        return piece
    return prefix + json.dumps(event).encode() + piece[len(piece.rstrip()) :]
