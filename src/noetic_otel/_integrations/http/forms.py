"""A multipart request, read so that two sendings of one form come out equal."""

from __future__ import annotations

import hashlib
import re
from pathlib import PurePosixPath
from typing import Any

_BOUNDARY = re.compile(r'^multipart/form-data;.*?boundary="?([^";]+)', re.IGNORECASE)
_NAME = re.compile(rb'; name="([^"]*)"')
_FILE_NAME = re.compile(rb'; filename="([^"]*)"')


def form_in(content_type: str, content: bytes) -> dict[str, Any] | None:
    """Its fields, with a list for a name that repeats. The boundary is random, and is left out."""
    if not (boundary := _BOUNDARY.match(content_type)):
        return None
    fields: dict[str, list[Any]] = {}
    for part in (b"\r\n" + content).split(b"\r\n--" + boundary[1].encode())[1:-1]:
        headers, _, data = part.partition(b"\r\n\r\n")
        name = _NAME.search(headers)
        fields.setdefault(_text(name[1]) if name else "", []).append(_value(headers, data))
    return {name: values[0] if len(values) == 1 else values for name, values in fields.items()}


def _value(headers: bytes, data: bytes) -> Any:
    if not (file := _FILE_NAME.search(headers)):
        return _text(data)
    # A temporary file has a new name each time, and a server reads only the format from it.
    suffix = PurePosixPath(_text(file[1])).suffix
    return {"suffix": suffix, "sha256": hashlib.sha256(data).hexdigest()}


def _text(data: bytes) -> str:
    return data.decode(errors="backslashreplace")
