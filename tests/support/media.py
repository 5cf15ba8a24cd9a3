"""A server for images, sound, video, vectors and scores, whose every reply is a new one."""

import base64
import json

from tests.support import providers

USAGE = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}


class MediaServer(providers.ProviderServer):
    def __init__(self):
        super().__init__(())
        self._http.RequestHandlerClass = _Handler
        self._http.handle_error = lambda *_: None
        self.deleted = set()
        self.between = lambda: None
        """Called in the middle of a reply that is no JSON. If it gives true, the reply is cut."""


class _Handler(providers._Handler):
    def do_POST(self):
        server = self.server.owner
        content = self.rfile.read(int(self.headers["content-length"]))
        server.requests.append(content)
        path, n = self.path.partition("?")[0], len(server.requests)
        streams = any(s in content for s in (b'"stream":true', b'"stream"\r\n\r\ntrue', b'"sse"'))
        if streams:
            events = next(each for end, each in _events(n).items() if path.endswith(end))
            self._send_pieces("text/event-stream", [b"data: %b\n\n" % _json(e) for e in events])
        elif path.endswith("/speech"):
            self._send_pieces("audio/mpeg", [b"\xff\xfb\r\n\x00", b"\xfe%d" % n])
        elif b"\r\n\r\nsrt" in content:
            self._send_pieces("text/plain", [b"1\n", b"secret reply %d" % n])
        else:
            self._send_json(200, next(r for end, r in _replies(n).items() if end in path), {})

    def do_GET(self):
        if self.path.rpartition("/")[2] in self.server.owner.deleted:
            return self._send_json(404, {}, {})
        done = {"id": self.path.rpartition("/")[2], "status": "completed"}
        return self._send_json(200, done, {})

    def _send_pieces(self, kind, pieces):
        self.send_response(200)
        self.send_header("content-type", kind)
        self.send_header("transfer-encoding", "chunked")
        self.send_header("connection", "close")
        self.end_headers()
        for number, piece in enumerate([*pieces, b""]):
            if number == 1 and self.server.owner.between():
                return
            self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece))


def _json(value):
    return json.dumps(value).encode()


def _replies(n):
    said = f"secret reply {n}"
    image = base64.b64encode(said.encode()).decode()
    scores = {"flagged": False, "categories": {}, "category_scores": {"hate": n / 100}}
    step = {"type": "model_output", "content": [{"type": "text", "text": said}]}
    told = {"total_input_tokens": 10, "total_output_tokens": 5}
    return {
        "/images/": {"created": 1, "data": [{"b64_json": image}], "usage": USAGE | _DETAILS},
        "/audio/trans": {"text": said, "usage": USAGE | {"type": "tokens"} | _HEARD},
        "/files": {"id": f"file_{n}"},
        "/batches": {"id": f"batch_{n}", "status": "validating"},
        "/videos": {"id": f"video_{n}", "object": "video", "status": "queued"},
        "/moderations": {"id": "modr", "model": "m", "results": [scores | _APPLIED]},
        "/decisions": {"model": "m", "answers": [{"probability": n / 100}], "usage": USAGE},
        "/rerank": {"id": "r", "results": [{"index": 0, "relevance_score": n / 100}]},
        "/interactions": {"id": "i", "status": "completed", "steps": [step], "usage": told},
        ":batchEmbedContents": {"embeddings": [{"values": [n]}]},
        ":predictLongRunning": {"name": f"operations/{n}"},
        "embedding-005:predict": {
            "predictions": [{"embeddings": {"values": [n], "statistics": {"token_count": 10}}}]
        },
        ":predict": {"predictions": [{"bytesBase64Encoded": image, "mimeType": "image/png"}]},
    }


_DETAILS = {"input_tokens_details": {"text_tokens": 10, "image_tokens": 0}}
_HEARD = {"input_token_details": {"text_tokens": 0, "audio_tokens": 10}}
_APPLIED = {"category_applied_input_types": {}}


def _events(n):
    said = f"secret reply {n}"
    return {
        "/generations": [
            {"type": "image_generation.partial_image", "b64_json": "AA=="},
            {"type": "image_generation.completed", "b64_json": said, "usage": USAGE},
        ],
        "/transcriptions": [
            {"type": "transcript.text.delta", "delta": said},
            {"type": "transcript.text.done", "text": said, "usage": USAGE},
        ],
        "/speech": [
            {"type": "speech.audio.delta", "audio": said},
            {"type": "speech.audio.done", "usage": USAGE},
        ],
        "/interactions": [
            {"event_type": "step.delta", "index": 0, "delta": {"type": "text", "text": said}},
            {"event_type": "interaction.completed", "interaction": _replies(n)["/interactions"]},
        ],
    }
