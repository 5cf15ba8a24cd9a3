"""A loopback server that speaks OpenAI's and Anthropic's streaming formats.

    with ProviderServer([Fail(429), Answer("hello")]) as server:
        model = server.model("anthropic")

It refuses a history that the real APIs would refuse, so every test checks that too.
"""

import json
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from noetic_otel.models import AnthropicModel, OpenAIModel

WIRES = ("openai", "anthropic")


@dataclass
class Answer:
    text: str = ""
    calls: Sequence[tuple] = ()
    """Each is (id, name, arguments). Arguments given as a string are sent as they are."""
    thinking: str = ""
    usage: dict | None = field(default_factory=lambda: {"input": 10, "output": 5})
    """Also cache_read, cache_write and reasoning. The input includes cached tokens."""
    stop: str | None = None
    """In the wire's own words."""
    cut: int | None = None
    """Drop the connection after this many chunks (negative: before the last ones)."""
    end_cleanly: bool = False
    """With ``cut``: end the HTTP body properly."""
    hang: bool = False
    """With ``cut``: go silent instead."""
    error: dict | None = None
    """With ``cut``: send this error in the stream instead."""


@dataclass
class Fail:
    status: int
    error: dict = field(default_factory=dict)
    headers: dict = field(default_factory=dict)


class ProviderServer:
    """Answers from a list, in order, or from a function of the request's body."""

    def __init__(self, script=()):
        self.script = script if callable(script) else list(script)
        self.requests = []
        self.headers = []
        self.answers = []
        self.closing = threading.Event()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self._http.shutdown()
        self._http.server_close()

    def model(self, wire, name="test-model", **options):
        if wire == "openai":
            return OpenAIModel(name, base_url=f"{self.url}/v1", **options)
        return AnthropicModel(name, base_url=self.url, **options)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_POST(self):
        server = self.server.owner
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        wire = "anthropic" if self.path.endswith("/messages") else "openai"
        server.requests.append(body)
        server.headers.append({name.lower(): value for name, value in self.headers.items()})
        if fault := history_fault(wire, body["messages"]):
            answer = Fail(400, {"type": "invalid_request_error", "message": fault})
        elif callable(server.script):
            answer = server.script(body)
        else:
            answer = server.script.pop(0) if server.script else Fail(400, {"message": "No script."})
        server.answers.append(answer)
        if isinstance(answer, Fail):
            error = {"type": "error", "error": {"message": "It went wrong.", **answer.error}}
            self._send_json(answer.status, error, answer.headers)
        elif wire == "openai" and not body.get("stream"):
            self._send_json(200, _openai_completion(answer, body), {})
        else:
            chunks = (_openai_chunks if wire == "openai" else _anthropic_chunks)(answer, body)
            self._stream(wire, answer, list(chunks))

    def _send_json(self, status, value, headers):
        data = json.dumps(value).encode()
        self.send_response(status)
        for name, text in {"content-type": "application/json", **headers}.items():
            self.send_header(name, text)
        self.send_header("content-length", str(len(data)))
        self.send_header("connection", "close")
        self.end_headers()
        self.wfile.write(data)

    def _stream(self, wire, answer, chunks):
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("transfer-encoding", "chunked")
        self.send_header("connection", "close")
        self.end_headers()
        chunks = chunks[: answer.cut]
        if answer.error:
            chunks.append({"type": "error", "error": {"message": "It broke.", **answer.error}})
        for chunk in chunks:
            name = f"event: {chunk['type']}\n" if wire == "anthropic" else ""
            text = chunk if isinstance(chunk, str) else json.dumps(chunk)
            data = f"{name}data: {text}\n\n".encode()
            self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))
        if answer.hang:
            self.server.owner.closing.wait(60)
        elif answer.cut is None or answer.end_cleanly or answer.error:
            self.wfile.write(b"0\r\n\r\n")


def history_fault(wire, messages):
    """Why the provider would refuse these messages, if it would."""
    if not messages:
        return "There are no messages."
    awaited, seen = [], set()
    for index, message in enumerate(messages):
        if wire == "openai":
            results = [message["tool_call_id"]] if message["role"] == "tool" else []
            calls = [call["id"] for call in message.get("tool_calls") or ()]
        else:
            blocks = message["content"]
            if isinstance(blocks, str):
                blocks = [{"type": "text", "text": blocks}]
            if not blocks or any(b["type"] == "text" and not b["text"].strip() for b in blocks):
                return f"Message {index} has empty content."
            results = [b["tool_use_id"] for b in blocks if b["type"] == "tool_result"]
            calls = [b["id"] for b in blocks if b["type"] == "tool_use"]
            if any(b["type"] != "tool_result" for b in blocks[: len(results)]):
                return f"Message {index} has content before its results."
            if len(seen | set(calls)) != len(seen) + len(calls):
                return f"Message {index} repeats a tool_use id."
            seen.update(calls)
        for call_id in results:
            if call_id not in awaited:
                return f"Message {index} answers {call_id}, which is not awaited."
            awaited.remove(call_id)
        if awaited and message["role"] != "tool":
            return f"{awaited[0]} has no result before message {index}."
        awaited += calls
    if messages[-1]["role"] == "assistant":
        return "The conversation ends with the assistant."
    return f"{awaited[0]} has no result." if awaited else None


def _halves(value):
    text = value if isinstance(value, str) else json.dumps(value)
    return [half for half in (text[: len(text) // 2], text[len(text) // 2 :]) if half]


def _openai_usage(usage):
    return {
        "prompt_tokens": usage.get("input"),
        "completion_tokens": usage.get("output"),
        "total_tokens": usage.get("input", 0) + usage.get("output", 0),
        "prompt_tokens_details": {
            "cached_tokens": usage.get("cache_read"),
            "cache_write_tokens": usage.get("cache_write"),
        },
        "completion_tokens_details": {"reasoning_tokens": usage.get("reasoning")},
    }


def _openai_reason(answer):
    return answer.stop or ("tool_calls" if answer.calls else "stop")


def _openai_completion(answer, body):
    message = {"role": "assistant", "content": answer.text or None}
    if answer.calls:
        message["tool_calls"] = [
            {
                "id": id,
                "type": "function",
                "function": {"name": n, "arguments": "".join(_halves(a))},
            }
            for id, n, a in answer.calls
        ]
    return {
        "id": "response-1",
        "object": "chat.completion",
        "created": 1,
        "model": body["model"],
        "choices": [{"index": 0, "message": message, "finish_reason": _openai_reason(answer)}],
        "usage": answer.usage and _openai_usage(answer.usage),
    }


def _openai_chunks(answer, body):
    head = {"id": "response-1", "object": "chat.completion.chunk", "created": 1}
    head["model"] = body["model"]

    def chunk(delta, reason=None):
        return {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}

    yield chunk({"role": "assistant", "content": ""})
    for half in _halves(answer.thinking):
        yield chunk({"reasoning_content": half})
    for half in _halves(answer.text):
        yield chunk({"content": half})
    for index, (call_id, name, arguments) in enumerate(answer.calls):
        opening = {"index": index, "id": call_id, "type": "function"}
        yield chunk({"tool_calls": [{**opening, "function": {"name": name, "arguments": ""}}]})
        for half in _halves(arguments):
            yield chunk({"tool_calls": [{"index": index, "function": {"arguments": half}}]})
    yield chunk({}, _openai_reason(answer))
    if answer.usage and body.get("stream_options", {}).get("include_usage"):
        yield {**head, "choices": [], "usage": _openai_usage(answer.usage)}
    yield "[DONE]"


def _anthropic_chunks(answer, body):
    usage = answer.usage or {}
    opening = {
        "cache_read_input_tokens": usage.get("cache_read"),
        "cache_creation_input_tokens": usage.get("cache_write"),
    }
    if "input" in usage:
        cached = usage.get("cache_read", 0) + usage.get("cache_write", 0)
        opening |= {"input_tokens": usage["input"] - cached, "output_tokens": 1}
    message = {"id": "response-1", "type": "message", "role": "assistant", "content": []}
    yield {
        "type": "message_start",
        "message": {**message, "model": body["model"], "usage": opening},
    }
    blocks = []
    if answer.thinking:
        deltas = [{"type": "thinking_delta", "thinking": half} for half in _halves(answer.thinking)]
        deltas.append({"type": "signature_delta", "signature": "sealed"})
        blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, deltas))
    if answer.text:
        deltas = [{"type": "text_delta", "text": half} for half in _halves(answer.text)]
        blocks.append(({"type": "text", "text": ""}, deltas))
    for call_id, name, arguments in answer.calls:
        deltas = [{"type": "input_json_delta", "partial_json": half} for half in _halves(arguments)]
        blocks.append(({"type": "tool_use", "id": call_id, "name": name, "input": {}}, deltas))
    for index, (block, deltas) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    closing = {"output_tokens": usage.get("output")}
    if "reasoning" in usage:
        closing["output_tokens_details"] = {"thinking_tokens": usage["reasoning"]}
    reason = answer.stop or ("tool_use" if answer.calls else "end_turn")
    yield {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": closing}
    yield {"type": "message_stop"}
