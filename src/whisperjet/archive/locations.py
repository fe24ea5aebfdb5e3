"""Files and folders, on this machine or behind an fsspec or Arrow URL. Every failure is an OSError."""

import errno
import os
import re
import secrets
import shutil
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from whisperjet.audio.files import find_recordings, is_recording
from whisperjet.transcribe.writers import replacing

URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+://")
_TIMES = ("mtime", "LastModified", "updated", "last_modified", "Last-Modified", "ETag", "date_time", "created")
"""What file systems call the time of a file's last change, best first."""


class Stamp(NamedTuple):
    """Differs when a file has changed."""

    size: int
    time: str


@dataclass(frozen=True, slots=True)
class Local:
    path: str
    """Absolute, so that it means the same to a worker."""
    shown: str
    """As the user wrote it."""

    def __str__(self) -> str:
        return self.shown

    def __truediv__(self, name: str) -> "Local":
        return Local(_absolute(os.path.join(self.path, name)), os.path.normpath(os.path.join(self.shown, name)))

    @property
    def address(self) -> str:
        return self.path.replace(os.sep, "/")

    def stamp(self) -> Stamp | None:
        """None for a folder. A pipe never has the same stamp twice."""
        status = None if self == STDIN else os.stat(self.path)
        if status and stat.S_ISREG(status.st_mode):
            return Stamp(status.st_size, str(status.st_mtime_ns))
        return None if status and stat.S_ISDIR(status.st_mode) else Stamp(1, secrets.token_hex())

    def recordings(self, unreadable: Callable[[OSError], None]) -> Iterator[tuple[str, Stamp | None]]:
        """The name of each below this folder, with its stamp if listing gives it."""
        return ((path.relative_to(self.path).as_posix(), None) for path in find_recordings(self.path, unreadable))

    def file_names(self) -> Iterator[str]:
        return (name for _, _, names in os.walk(self.path) for name in names)

    def audio(self) -> AbstractContextManager[Any]:
        return nullcontext(sys.stdin.buffer if self == STDIN else self.path)

    def read_bytes(self) -> bytes:
        return Path(self.path).read_bytes()

    def read_text(self, encoding: str) -> str:
        return Path(self.path).read_text(encoding)

    def write_bytes(self, data: bytes) -> None:
        os.makedirs(os.path.dirname(self.path), exist_ok=True)
        with open(self.path, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())

    def move_to(self, target: "Location") -> None:
        os.makedirs(os.path.dirname(target.path), exist_ok=True)
        with suppress(FileNotFoundError):
            shutil.copymode(target.path, self.path)
        try:
            os.replace(self.path, target.path)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            with replacing(Path(target.path)) as file:  # Its folder is a mount, or a link to another disk.
                file.write(self.read_bytes())

    def remove(self) -> None:
        os.unlink(self.path)


@dataclass(frozen=True, slots=True)
class Remote:
    """`name` is kept apart from the URL, which may end in a query or in the archive that holds it."""

    url: str
    name: str = ""

    def __str__(self) -> str:
        """Without a password or a query, which may hold a signature."""
        return re.sub(r"(://[^/:@]*):[^/]*@", r"\1@", self._joined(re.sub(r"\?.*", "", self.url)))

    def __truediv__(self, name: str) -> "Remote":
        return Remote(self.url, f"{self.name}/{name}" if self.name else name)

    @property
    def address(self) -> str:
        return self._joined(self.url)

    @property
    def path(self) -> str:
        return _join(_open_url(self.url)[1], self.name)

    def stamp(self) -> Stamp | None:
        with self._system() as system:
            info = system.info(self.path)
        return None if info["type"] == "directory" else _stamp(info)

    def recordings(self, unreadable: Callable[[OSError], None]) -> Iterator[tuple[str, Stamp | None]]:
        with self._system() as system:
            found = system.find(folder := self.path, detail=True)
        for path in sorted(found):
            if is_recording(name := path.removeprefix(folder).lstrip("/")):
                yield name, _stamp(found.pop(path))

    def file_names(self) -> Iterator[str]:
        with self._system() as system:
            return (path.rpartition("/")[2] for path in system.find(self.path))

    def audio(self) -> AbstractContextManager[Any]:
        return closing(_Stream(self))

    def read_bytes(self) -> bytes:
        with self._system() as system:
            return system.cat_file(self.path)

    def read_text(self, encoding: str) -> str:
        with self._system() as system:
            return system.read_text(self.path, encoding)

    def write_bytes(self, data: bytes) -> None:
        with self._system() as system:
            system.makedirs(self.path.rpartition("/")[0], exist_ok=True)
            system.pipe_file(self.path, data)

    def move_to(self, target: "Location") -> None:
        with self._system() as system:
            system.makedirs(target.path.rpartition("/")[0], exist_ok=True)
            system.mv(self.path, target.path)

    def remove(self) -> None:
        with self._system() as system:
            system.rm_file(self.path)

    def _joined(self, url: str) -> str:
        start, path, rest = re.findall(r"^(.*?://)(.*?)((?:::\D|\?).*)?$", url, re.DOTALL)[0]
        return start + _join(path, self.name) + rest

    @contextmanager
    def _system(self) -> Iterator[Any]:
        with self.errors():
            system = _open_url(self.url)[0]
            system.invalidate_cache()  # Others write here too.
            yield system

    @contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, KeyError) as error:  # A zip file raises the second.
            raise FileNotFoundError(errno.ENOENT, "no such file or folder", str(self)) from error
        except Exception as error:  # Each store's client has errors of its own.
            cause = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
            cause = cause.splitlines()[0].replace(self.url, str(Remote(self.url)))
            raise OSError(getattr(error, "errno", None), cause, str(self)) from error


class _Stream:
    """A remote file that is opened by its first use, so that all its failures reach whoever reads it."""

    def __init__(self, location: Remote) -> None:
        self.name, self._location = str(location), location
        self._file: Any = None
        self.read, self.seek, self.tell, self.seekable = (
            partial(self._call, method) for method in ("read", "seek", "tell", "seekable")
        )

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _call(self, method: str, *arguments: int) -> Any:
        with self._location.errors():
            if self._file is None:
                self._file = _open_url(self._location.url)[0].open(self._location.path, "rb")
            return getattr(self._file, method)(*arguments)


Location = Local | Remote
STDIN = Local("/stdin", "-")


def locate(name: str | os.PathLike[str]) -> Location:
    text = os.fspath(name)
    if text == "-":
        return STDIN
    text = text.removeprefix("file://")
    return Remote(text) if URL.match(text) else Local(_absolute(os.path.expanduser(text)), text)


def _absolute(path: str) -> str:
    """Going up from a linked folder leads to its target's parent."""
    above, up, rest = path.rpartition("../")
    return os.path.abspath(os.path.join(os.path.realpath(above + up), rest) if up else path)


@lru_cache(maxsize=16)
def _open_url(url: str) -> tuple[Any, str]:
    """fsspec's driver if it is installed, and otherwise the one built into Arrow."""
    from fsspec.core import url_to_fs

    try:
        return url_to_fs(url)
    except ImportError as missing:
        from fsspec.implementations.arrow import ArrowFSWrapper

        try:
            from pyarrow import ArrowInvalid
            from pyarrow.fs import FileSystem
        except ImportError:
            raise missing from None
        try:
            system, path = FileSystem.from_uri(url)
        except ArrowInvalid:
            raise missing from None
        return ArrowFSWrapper(system), path


def _join(path: str, name: str) -> str:
    for part in name.split("/"):
        if part == "..":
            path = path.rstrip("/").rpartition("/")[0]
        elif part not in ("", "."):
            path = f"{path.rstrip('/')}/{part}" if path else part
    return path


def _stamp(info: dict[str, Any]) -> Stamp:
    size = 1 if info["size"] is None else info["size"]  # A web server need not say.
    return Stamp(size, str(next((info[key] for key in _TIMES if info.get(key)), "")))
