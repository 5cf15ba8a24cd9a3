"""Makes a file's upload a step. Sent again, it would get another id and change later requests."""

from __future__ import annotations

import re
from typing import Any

from noetic_otel._core import Call, Frame
from noetic_otel._integrations.http.forms import form_in
from noetic_otel._integrations.http.replies import document
from noetic_otel._steps.definition import Definition
from noetic_otel._steps.signature import arguments_of

_UPLOAD = Definition("upload_file")
_PATH = re.compile(r"/(v1|openai)/files$")


class UploadFailed(Exception):
    """For the span. The caller gets the response, and its own library's error."""

    def __init__(self, response: Any) -> None:
        super().__init__(f"HTTP {response.status_code}")
        self.response = response


def is_upload(request: Any) -> bool:
    is_form = request.headers.get("content-type", "").startswith("multipart/")
    return is_form and _PATH.search(request.url.path) is not None


class Upload:
    """The program may have deleted the file since, so a replay asks whether it is still there."""

    def __init__(self, library: Any, inner: Any, request: Any) -> None:
        self._library, self._inner, self._request = library, inner, request
        self._live: Any = None

    def send(self, parent: Frame) -> Any:
        def body(_: Frame) -> str:
            response = self._inner.handle_request(self._request)
            response.read()
            return self._kept(response)

        content = self._request.read()
        try:
            while (text := parent.dispatch_sync(self._call(content), body)) and not self._live:
                (found := self._inner.handle_request(self._look_up(text))).close()
                if found.status_code != 404:
                    break
        except UploadFailed as failed:
            return failed.response
        return self._response(text)

    async def send_async(self, parent: Frame) -> Any:
        async def body(_: Frame) -> str:
            response = await self._inner.handle_async_request(self._request)
            await response.aread()
            return self._kept(response)

        content = await self._request.aread()
        try:
            while (text := await parent.dispatch(self._call(content), body)) and not self._live:
                found = await self._inner.handle_async_request(self._look_up(text))
                await found.aclose()
                if found.status_code != 404:
                    break
        except UploadFailed as failed:
            return failed.response
        return self._response(text)

    def _call(self, content: bytes) -> Call:
        form = form_in(self._request.headers["content-type"], content) or {}
        return Call(_UPLOAD, arguments_of({"form": dict(sorted(form.items()))}))

    def _kept(self, response: Any) -> str:
        if not (response.is_success and "id" in (document(response.content) or {})):
            raise UploadFailed(response)
        self._live = response
        return str(response.text)

    def _look_up(self, text: str) -> Any:
        request, id = self._request, (document(text.encode()) or {})["id"]
        of_body = ("content-length", "content-type", "transfer-encoding")
        headers = {name: value for name, value in request.headers.items() if name not in of_body}
        url = request.url.copy_with(path=f"{request.url.path}/{id}")
        return self._library.Request("GET", url, headers=headers, extensions=request.extensions)

    def _response(self, text: str) -> Any:
        if self._live:
            return self._live
        return self._library.Response(200, headers={"content-type": "application/json"}, text=text)
