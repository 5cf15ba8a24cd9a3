"""A connection to PostgreSQL that can be cut at a chosen commit."""

import socket
import threading
from contextlib import suppress

from msgspec.structs import replace

from tests.support.stored import make_span

MARK = "doomed"
"""In the name of a span whose commit the relay is to lose."""


class Relay:
    """Stands between a client and the server, and can lose one commit or the reply to it."""

    def __init__(self, port):
        self.lose = None
        self.down_after_loss = False
        self.messages = 0
        self._upstream = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        for each in (self._listener, *self._sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                server = socket.create_connection(("127.0.0.1", self._upstream))
                self._sockets += (client, server)
                doomed = threading.Event()
                for pair in ((client, server), (server, client)):
                    threading.Thread(target=self._pump, args=(*pair, doomed), daemon=True).start()

    def _pump(self, source, target, doomed):
        with suppress(OSError):
            while (data := source.recv(65536)) and not doomed.is_set():
                # A query as text, or the use of a prepared one.
                self.messages += data[:1] in b"QB" and source.getpeername()[1] != self._upstream
                if self.lose and (MARK.encode() in data or MARK.encode().hex().encode() in data):
                    lost, self.lose = self.lose, None
                    doomed.set()
                    if lost == "commit":
                        break
                target.sendall(data)
            if doomed.is_set() and self.down_after_loss:
                self.close()
            source.shutdown(socket.SHUT_RDWR)
            target.shutdown(socket.SHUT_RDWR)


def marked(count):
    return [replace(make_span(), name=MARK) for _ in range(count)]
