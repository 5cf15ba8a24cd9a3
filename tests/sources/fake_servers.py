"""Stand-ins that answer as Jaeger's and Tempo's documented APIs do, on loopback."""

import json
import re
import threading
from contextlib import contextmanager, suppress
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from tests.sources import samples


@contextmanager
def serving(answer):
    """``answer(path, query, headers)`` gives a status, a body and perhaps headers."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            status, body, *headers = answer(url.path, dict(parse_qsl(url.query)), self.headers)
            body = body if isinstance(body, bytes) else samples.dump(body)
            with suppress(ConnectionError):
                self.send_response(status)
                for name, value in {"Content-Length": len(body), **dict(*headers)}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def _matching(spans, condition, start, end, limit):
    found = {
        s.trace_id: None
        for s in spans
        if start <= s.start_ns / 1e9 <= end
        and all(str(s.attributes.get(key)) == str(value) for key, value in condition.items())
    }
    return list(found)[: int(limit)]


def jaeger(spans, *, needs_service=False):
    def reply(trace_ids):
        if found := [s for s in spans if s.trace_id in trace_ids]:
            return 200, {"result": samples.otlp(found)}
        return 404, {"error": {"httpCode": 404, "message": "No traces found"}}

    def answer(path, query, headers):
        if path == "/api/v3/services":
            return 200, {"services": ["shop"]}
        if path.startswith("/api/v3/traces/"):
            assert query["rawTraces"] == "true"
            return reply([path.rpartition("/")[2]])
        if path != "/api/v3/traces":
            return 200, b"<!doctype html>"
        if needs_service and "query.serviceName" not in query:
            return 500, {"error": {"httpCode": 500, "message": "service name must be set"}}
        start, end = (
            datetime.fromisoformat(query[f"query.startTime{edge}"]).timestamp()
            for edge in ("Min", "Max")
        )
        condition = json.loads(query.get("query.attributes", "{}"))
        return reply(_matching(spans, condition, start, end, query["query.searchDepth"]))

    return answer


def tempo(spans, *, v2=True, trace_extras=None, search_extras=None):
    def answer(path, query, headers):
        trace = samples.protobuf_json(s for s in spans if s.trace_id == path.rpartition("/")[2])
        if path == "/api/echo":
            return 200, b"echo"
        if v2 and path.startswith("/api/v2/traces/"):
            return 200, {"trace": trace, "metrics": {}, **(trace_extras or {})}
        if trace and path.startswith("/api/traces/"):
            return 200, {"batches": trace["resourceSpans"]}
        if path != "/api/search":
            return 404, b"404 page not found"
        start, end = int(query["start"]), int(query["end"])
        if end - start > 168 * 3600:
            return 400, b"range specified by start and end exceeds 168h0m0s"
        key, value = re.fullmatch(
            r'\{(?: span\.(\S+) = (\d+|"(?:[^"\\]|\\.)*") )?\} with \(most_recent=true\)',
            query["q"],
        ).groups()
        found = _matching(
            spans, {key: json.loads(value)} if key else {}, start, end, query["limit"]
        )
        hits = [{"traceID": trace_id.lstrip("0")} for trace_id in found]
        return 200, {"traces": hits, "metrics": {}, **(search_extras or {})}

    return answer
