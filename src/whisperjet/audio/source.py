"""The bytes of a recording, whether they come from a path, memory, a file object or a pipe."""

import io
import os
import shutil
import tempfile
from contextlib import ExitStack
from typing import IO

from whisperjet.audio.interrupts import InterruptGuard
from whisperjet.errors import AudioError

Encoded = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]

_HEAD_BYTES = 128
_END_BYTES = 1 << 16
"""More than the largest Ogg page."""
_MP4_BOXES = (b"ftyp", b"moov", b"mdat", b"free", b"skip", b"wide")


class ByteSource:
    """A file object for FFmpeg, which is never given a path that it might take for a URL.

    It keeps the file's first and last bytes and its size, which show whether the file is whole.
    """

    def __init__(self, source: Encoded, cleanup: ExitStack) -> None:
        self._file, self.interrupts = _open(source, cleanup), InterruptGuard()
        self.name = "recording" + os.path.splitext(name_of(source) or "")[1].encode("ascii", "ignore").decode()
        """FFmpeg knows headerless formats by their suffix."""
        self._seekable = hasattr(self._file, "seekable") and self._file.seekable() and self._file.tell() == 0
        self.head = self._unread = self.opening = self.tail = self._read_head()
        self.size = len(self.head)
        """For a pipe, this, `opening` and `tail` cover what has been read so far."""
        if not self._seekable and self._needs_seeking():
            self._spool(cleanup)
        if self._seekable:
            self._measure()

    def read(self, count: int) -> bytes:
        if self._unread:
            data, self._unread = self._unread[:count], self._unread[count:]
            return data
        data = self.interrupts.read(self._file.read, count)
        if not self._seekable:
            self.size += len(data)
            self.opening += data[: _END_BYTES - len(self.opening)]
            self.tail = (self.tail + data)[-_END_BYTES:]
        return data

    def seekable(self) -> bool:
        return self._seekable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        try:
            return self._file.seek(offset, whence)
        except (OSError, ValueError):
            return -1  # A damaged index can point anywhere; FFmpeg recovers from a failed seek.

    def tell(self) -> int:
        return self._file.tell()

    def _read_head(self) -> bytes:
        if isinstance(self._file, io.TextIOBase):
            raise AudioError('the file is open in text mode; open it with "rb"')
        head = b""
        while len(head) < _HEAD_BYTES and (more := self._file.read(_HEAD_BYTES - len(head))):
            head += more
        if not head:
            raise AudioError("the input is empty")
        return head

    def _needs_seeking(self) -> bool:
        """MP4, CAF and AVI may keep their index after the audio."""
        return self.head[4:8] in _MP4_BOXES or self.head.startswith(b"caff") or self.head[8:12] == b"AVI "

    def _spool(self, cleanup: ExitStack) -> None:
        copy = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        copy.write(self.head)
        shutil.copyfileobj(self._file, copy)
        self._file, self._seekable = copy, True

    def _measure(self) -> None:
        self._file.seek(0, os.SEEK_END)
        self.size = self._file.tell()
        self._file.seek(max(0, self.size - _END_BYTES))
        self.tail = self._file.read(_END_BYTES)
        self._file.seek(0)
        self.opening = self._file.read(_END_BYTES)
        self._file.seek(0)
        self._unread = b""


def name_of(source: object) -> str | None:
    """The path of a source, if it has one."""
    name = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
    return os.fsdecode(name) if isinstance(name, str | os.PathLike) else None


def _open(source: Encoded, cleanup: ExitStack) -> IO[bytes]:
    if isinstance(source, bytes | bytearray | memoryview):
        return io.BytesIO(source)
    if not isinstance(source, str | os.PathLike):
        return source
    if os.path.isdir(source):
        raise AudioError("this is a folder, not a recording")
    if not os.path.exists(source):
        raise AudioError("no such file" + ("; URLs are not fetched" if "://" in str(source) else ""))
    return cleanup.enter_context(open(source, "rb"))
