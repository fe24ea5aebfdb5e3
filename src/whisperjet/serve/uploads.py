"""Receiving a form. Its file is spooled to a nameless temporary file, which can't outlive the process."""

import asyncio
import re
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request

from whisperjet.errors import OptionError, TooLargeError
from whisperjet.serve.limits import FIELD_BYTES, Limits

_SLOWEST = 8000
"""Bytes a second. An upload times out once it has fallen `client_timeout` behind this pace."""
_MOST_FIELDS, _MOST_TEXT = 1100, 4 * FIELD_BYTES


class NamedUpload:
    """An upload's file, under a name that keeps only its suffix, by which FFmpeg knows headerless formats."""

    def __init__(self, upload: UploadFile) -> None:
        suffix = re.search(r"\.[A-Za-z0-9]{1,5}\Z", upload.filename or "")
        self.name, self._file = "upload" + (suffix[0] if suffix else ""), upload.file

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


class _Parser(MultiPartParser):
    """Fields stay in memory, and Starlette limits them only one by one."""

    _text = 0

    def on_part_end(self) -> None:
        super().on_part_end()
        name, value = self.items[-1]
        self._text += len(name) + (len(value) if isinstance(value, str) else 0)
        if self._text > _MOST_TEXT:
            raise MultiPartException(f"its fields hold more than {_MOST_TEXT} characters")


@asynccontextmanager
async def received_form(request: Request, limits: Limits) -> AsyncIterator[FormData]:
    _check_size(int(request.headers.get("content-length", 0)), limits)
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise OptionError("send multipart/form-data, with the recording in a field named file")
    body = _body(request, limits)
    parser = _Parser(request.headers, body, max_files=1, max_fields=_MOST_FIELDS, max_part_size=FIELD_BYTES)
    try:
        form = await parser.parse()
    except MultiPartException as error:
        raise OptionError(f"the form can't be read: {error.message}") from None
    except ClientDisconnect:
        raise ConnectionResetError from None
    try:
        yield form
    finally:
        await form.close()


async def _body(request: Request, limits: Limits) -> AsyncGenerator[bytes, None]:
    chunks, size, now = request.stream(), 0, asyncio.get_running_loop().time
    deadline = now() + limits.client_timeout
    while True:
        async with asyncio.timeout_at(deadline):
            chunk = await anext(chunks, None)
        if chunk is None:
            return
        _check_size(size := size + len(chunk), limits)
        yield chunk
        deadline = min(deadline + len(chunk) / _SLOWEST, now() + limits.client_timeout)


def _check_size(size: int, limits: Limits) -> None:
    if size > limits.upload_bytes:
        raise TooLargeError(f"the upload is larger than the limit of {limits.max_upload:g} MB")
