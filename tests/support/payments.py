"""A payment server on loopback. It counts every request, and on purpose drops no duplicate."""

import contextlib
import http.client
import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class PaymentServer:
    def __init__(self):
        self.charges = []
        self.before_reply = lambda charge: None

    def __enter__(self):
        server, lock = self, threading.Lock()

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"] or 0))
                if not body:
                    return
                with lock:
                    charge = json.loads(body) | {"receipt": f"ch_{len(server.charges) + 1}"}
                    server.charges.append(charge)
                server.before_reply(charge)
                with contextlib.suppress(OSError):
                    self.send_response(200)
                    self.send_header("content-length", str(len(charge["receipt"])))
                    self.end_headers()
                    self.wfile.write(charge["receipt"].encode())

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 128

        self._server = Server(("127.0.0.1", 0), Handler)
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    @property
    def counts(self):
        return Counter(charge["order"] for charge in self.charges)

    def answer(self, runtime, request):
        """Resolve an uncertain charge as an operator would: by looking its key up."""
        found = [charge for charge in self.charges if charge["key"] == request.idempotency_key]
        if found:
            runtime.resolve(request.id, result=found[0]["receipt"], by="the payment log")
        else:
            runtime.resolve(request.id, rerun=True, by="the payment log")


def pay(port, order, key, **details):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    with contextlib.closing(connection):
        connection.request("POST", "/", json.dumps({"order": order, "key": key, **details}))
        return connection.getresponse().read().decode()
