"""The HTTP requests that create something at a provider, and how to ask if it is still there."""

from __future__ import annotations

import hashlib
import json
import re
from typing import Any

from noetic_otel._core import Frame
from noetic_otel._integrations.creations import CREATE, GONE_AT_GOOGLE, UPLOAD, create_once
from noetic_otel._integrations.http.forms import form_in
from noetic_otel._integrations.http.replies import document

_PATH = re.compile(
    r"""(?: /(?:v1|openai)/(?P<openai>
            files | skills | conversations(?:/[^/]+/items)? | containers(?:/[^/]+/files)?
            | vector_stores(?:/[^/]+/(?:files|file_batches))? )
        | /(?P<google> cachedContents | fileSearchStores(?:/[^/]+:importFile)? ) )$""",
    re.VERBOSE,
)
_OF_THE_BODY = ("content-length", "content-type", "transfer-encoding")


class CreationFailed(Exception):
    """For the span. The caller gets the response, and its own library's error."""

    def __init__(self, response: Any) -> None:
        super().__init__(f"HTTP {response.status_code}")
        self.response = response


def is_creation(request: Any) -> bool:
    return _PATH.search(request.url.path) is not None


class Creation:
    def __init__(self, library: Any, inner: Any, request: Any, *, is_async: bool) -> None:
        self._library, self._inner, self._request = library, inner, request
        self._is_async = is_async
        found = _PATH.search(request.url.path)
        assert found is not None
        self._endpoint = found["openai"] or found["google"]
        self._gone = GONE_AT_GOOGLE if found["google"] else (404,)
        self._live: Any = None

    async def send(self, parent: Frame) -> Any:
        content = await self._read(self._request)
        if form := form_in(self._request.headers.get("content-type", ""), content):
            named: dict[str, Any] = {"form": dict(sorted(form.items()))}
        else:
            # It may hold whole documents, or a container's secrets.
            body = json.dumps(document(content), sort_keys=True).encode()
            named = {"sha256": hashlib.sha256(body).hexdigest()}
        step = UPLOAD if self._endpoint == "files" else CREATE
        named |= {"endpoint": self._endpoint} if step is CREATE else {}
        try:
            text = await create_once(
                parent, step, named, self._create, self._is_there, is_async=self._is_async
            )
        except CreationFailed as failed:
            return failed.response
        headers = {"content-type": "application/json"}
        return self._live or self._library.Response(200, headers=headers, text=text)

    async def _create(self) -> str:
        response = await self._exchange(self._request)
        made = document(response.content) or {}
        if not (response.is_success and made.keys() & {"id", "name", "data"}):
            raise CreationFailed(response)
        self._live = response
        return str(response.text)

    async def _is_there(self, text: str) -> bool:
        """Of a conversation's items, any: to add them all again would double those that remain."""
        request, made = self._request, document(text.encode()) or {}
        if self._endpoint.endswith(":importFile"):
            # The reply names only an operation.
            return True
        headers = {name: v for name, v in request.headers.items() if name not in _OF_THE_BODY}
        things = made.get("data", [made])
        for each in things:
            id = str(each.get("id") or each.get("name")).rpartition("/")[2]
            url = request.url.copy_with(path=f"{request.url.path}/{id}")
            asked = self._library.Request(
                "GET", url, headers=headers, extensions=request.extensions
            )
            found = await self._exchange(asked)
            has_expired = (document(found.content) or {}).get("status") == "expired"
            if not (found.status_code in self._gone or has_expired):
                return True
        return not things

    async def _exchange(self, request: Any) -> Any:
        if self._is_async:
            response = await self._inner.handle_async_request(request)
        else:
            response = self._inner.handle_request(request)
        await self._read(response)
        return response

    async def _read(self, message: Any) -> Any:
        return await message.aread() if self._is_async else message.read()
