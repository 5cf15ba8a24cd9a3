"""Cuts a stream into pieces, so that each event can be read before it is passed on."""

from __future__ import annotations

import re

_LINE = re.compile(rb"[^\r\n]*[\r\n]+")
_PRELUDE, _CHECKSUM = 12, 4


class Chunks:
    """As they come, for a stream that has no events, such as sound."""

    def __init__(self) -> None:
        self._begun = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        return [data]

    def rest(self) -> list[bytes]:
        return [bytes(self._begun)] if self._begun else []


class Lines(Chunks):
    """Of server-sent events."""

    def feed(self, data: bytes) -> list[bytes]:
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if not end:
            self._begun += data
            return []
        whole, self._begun = bytes(self._begun) + data[:end], bytearray(data[end:])
        return _LINE.findall(whole)


class Frames(Chunks):
    """Of AWS's event stream. Each begins with its own length, and then that of its headers."""

    def feed(self, data: bytes) -> list[bytes]:
        self._begun += data
        frames = []
        while len(self._begun) >= (length := max(int.from_bytes(self._begun[:4]), _PRELUDE)):
            frames.append(bytes(self._begun[:length]))
            del self._begun[:length]
        return frames


def payload_of(frame: bytes) -> bytes:
    return frame[_PRELUDE + int.from_bytes(frame[4:8]) : -_CHECKSUM]
