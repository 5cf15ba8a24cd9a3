"""What makes two calls the same call: paths and digests."""

from __future__ import annotations

from hashlib import blake2b
from urllib.parse import unquote
from zlib import crc32

import msgspec

_ESCAPES = str.maketrans({char: f"%{ord(char):02X}" for char in "%/#[]"})
# Both keep a path under the 2,048 bytes at which Tempo cuts a string.
_LONGEST_PARENT = 1400
_LONGEST_KEY = 200
_by_name = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def fingerprint(data: bytes) -> bytes:
    """An unkeyed hash. It would give a short secret away, so it is content."""
    return blake2b(data, digest_size=16).digest()


class Digester:
    """Keys fingerprints with the store's secret, so that a trace's digests cannot be guessed."""

    def __init__(self, key: bytes) -> None:
        self._keyed = blake2b(key=key, digest_size=16)

    def seal(self, fingerprint: bytes) -> str:
        hasher = self._keyed.copy()
        hasher.update(fingerprint)
        return hasher.hexdigest()

    def __call__(self, data: bytes) -> str:
        return self.seal(fingerprint(data))

    @property
    def key_id(self) -> str:
        """Tells a reader whether two runs' digests can be compared."""
        return self(b"key id")[:16]


def split_arguments(json: bytes) -> dict[str, bytes]:
    """Each argument's own JSON; or nothing, if this is only the start of a description."""
    return {name: bytes(value) for name, value in _views(json).items()}


def _views(json: bytes) -> dict[str, msgspec.Raw]:
    try:
        return _by_name(json)
    except (msgspec.DecodeError, RecursionError):
        return {}


def argument_checks(json: bytes) -> dict[str, int]:
    return {name: crc32(value) for name, value in _views(json).items()}


def escape(name: str) -> str:
    return name.translate(_ESCAPES)


def positional_path(parent: str, escaped_id: str, ordinal: int) -> str:
    if len(parent) > _LONGEST_PARENT // 4 and len(encoded := parent.encode()) > _LONGEST_PARENT:
        parent = f"/~{fingerprint(encoded).hex()}"
    return f"{parent}/{escaped_id}#{ordinal}"


def keyed_path(escaped_id: str, key: str) -> str:
    escaped = escape(key)
    encoded = escaped.encode(errors="surrogatepass")
    if len(encoded) > _LONGEST_KEY or not escaped.isprintable():
        escaped = f"%~{fingerprint(encoded).hex()}"
    return f"/{escaped_id}#key:{escaped}"


def variant_path(keyed: str, tag: str) -> str:
    """For a replay key that has come with other values. No escaped key holds ``%+``."""
    return f"{keyed}%+{tag}"


def is_variant(path: str) -> bool:
    return "%+" in path


def scope_path(owner: str, index: int) -> str:
    return f"{owner}[{index}]"


def scope_owner(path: str) -> str | None:
    """The step that a pass, tick or parallel path belongs to; ``None`` for a step's path."""
    return path[: path.rindex("[")] if path.endswith("]") else None


def ordinal_of(path: str) -> int | None:
    """``None`` for a path made from a replay key."""
    tail = path.rpartition("#")[2]
    return int(tail) if tail.isdecimal() else None


def split(path: str) -> tuple[str, str]:
    """The parent's path and the step's id, as far as the text of a path tells them."""
    parent, _, last = path.rpartition("/")
    return parent, unquote(last.partition("#")[0])
