"""Google's uploads as steps. Each takes several requests, and the first holds none of the file."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import io
import os
import sys
from pathlib import Path
from typing import Any

import anyio

from noetic_otel._core import Frame
from noetic_otel._integrations.chat import calling_frame
from noetic_otel._integrations.creations import (
    GONE_AT_GOOGLE,
    UPLOAD,
    create_once,
    in_thread,
    result_of,
)

_CHUNK_BYTES = 2**20


def record_uploads(client: Any) -> None:
    """On a sync or an async client whose parts are its own."""
    files, stores, types = (
        client.files,
        client.file_search_stores,
        sys.modules["google.genai.types"],
    )
    files.upload = _recorded(files.upload, types.File, files.get)
    stores.upload_to_file_search_store = _recorded(
        stores.upload_to_file_search_store, types.UploadToFileSearchStoreOperation, None
    )


def _recorded(upload: Any, result: Any, get: Any) -> Any:
    is_async = inspect.iscoroutinefunction(upload)

    async def is_there(text: str) -> bool:
        try:
            await result_of(get and get(name=result.model_validate_json(text).name))
        except sys.modules["google.genai.errors"].APIError as error:
            return error.code not in GONE_AT_GOOGLE
        return True

    async def once(parent: Frame, given: dict[str, Any]) -> Any:
        async def create() -> str:
            made = await result_of(upload(**given))
            return str(made.model_dump_json(exclude_none=True, exclude={"sdk_http_response"}))

        named = await anyio.to_thread.run_sync(_described, given) if is_async else _described(given)
        text = await create_once(parent, UPLOAD, named, create, is_there, is_async=is_async)
        return result.model_validate_json(text)

    def call(**given: Any) -> Any:
        parent = _parent_for(given)
        return in_thread(once(parent, given)) if parent else upload(**given)

    async def call_async(**given: Any) -> Any:
        parent = _parent_for(given)
        return await (once(parent, given) if parent else upload(**given))

    return functools.wraps(upload)(call_async if is_async else call)


def _parent_for(given: dict[str, Any]) -> Frame | None:
    """The SDK has its own words for what is no file."""
    file, frame = given.get("file"), calling_frame()
    if isinstance(file, str | os.PathLike):
        is_file = Path(file).is_file()
    else:
        is_file = isinstance(file, io.IOBase) and not isinstance(file, io.TextIOBase)
    return frame if is_file and frame and not frame.is_proxy else None


def _described(given: dict[str, Any]) -> dict[str, Any]:
    file, digest = given["file"], hashlib.sha256()
    is_path = isinstance(file, str | os.PathLike)
    with Path(file).open("rb") if is_path else contextlib.nullcontext(file) as stream:
        start = stream.tell()
        while chunk := stream.read(_CHUNK_BYTES):
            digest.update(chunk)
        stream.seek(start)
    config = dict(given.get("config") or {})
    return {
        "file": {"suffix": Path(file).suffix if is_path else "", "sha256": digest.hexdigest()},
        "store": given.get("file_search_store_name"),
        "config": {name: config[name] for name in sorted(config) if name != "http_options"},
    }
