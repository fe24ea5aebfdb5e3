"""A job's output folder: files that appear whole, and a record of where each came from."""

import errno
import hashlib
import json
import secrets
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

from whisperjet.archive.locations import Local, Location, Stamp
from whisperjet.archive.sources import Source
from whisperjet.errors import WhisperjetError

HIDDEN = ".whisperjet"
REPORT = "whisperjet-failures.csv"


class StoreError(WhisperjetError):
    """The output folder takes no more files, so there is no point in going on."""


class Output(NamedTuple):
    """One transcript in one format. All but `size` are digests."""

    origin: str
    """Of the recording's stamp and the job's recipe."""
    content: str
    size: int
    replaces: str = ""
    """A record is written before its outputs, so a kill can leave this earlier content in place."""
    edit: str = ""
    """Content that looked cut off, and proved to be someone's correction."""


class Record(NamedTuple):
    stem: str
    name: str
    path: str | None
    """Of a recording on this machine, by which a moved archive is recognised."""
    stamp: Stamp
    damage: str | None
    outputs: dict[str, Output]


def digest(data: bytes | str) -> str:
    return hashlib.sha256(data if isinstance(data, bytes) else data.encode(errors="surrogatepass")).hexdigest()[:24]


def spelling(name: str) -> str:
    """Many file systems ignore case, and how accents are composed."""
    return unicodedata.normalize("NFC", name).casefold()


def owner_key(source: Source) -> str:
    return digest(f"{source.location.address}\0{source.name}")


def stem_key(stem: str) -> str:
    return digest(spelling(stem))


@dataclass(frozen=True)
class Store:
    """Each recording has a small file of its own, so writers share nothing and need no lock.

    That file is named `<owner key>-<stem key>`, so one listing tells whose each output name is.
    """

    folder: Location

    def claims(self) -> Iterator[tuple[str, str]]:
        """(owner key, stem key) pairs."""
        return (name.partition("-")[::2] for name in (self.folder / HIDDEN / "done").file_names())

    def written(self, names: Iterable[str]) -> set[str]:
        """Those of `names` that a job put here."""
        owners, found = {stem: owner for owner, stem in self.claims()}, {REPORT, HIDDEN}
        for name in names:
            stem, _, format = name.rpartition(".")
            key = stem_key(stem)
            if key in owners and (record := self.read_record(owners[key], key)) and format in record.outputs:
                found.add(name)
        return found

    def read_record(self, owner: str, stem: str) -> Record | None:
        try:
            record = Record(**json.loads(self.read(_record_name(owner, stem)) or ""))
            outputs = {format: Output(*output) for format, output in record.outputs.items()}
            return record._replace(stamp=Stamp(*record.stamp), outputs=outputs)
        except (ValueError, TypeError, AttributeError):
            return None

    def write_record(self, owner: str, record: Record) -> None:
        self.write(_record_name(owner, stem_key(record.stem)), json.dumps(record._asdict()).encode())

    def read(self, name: str) -> bytes | None:
        try:
            return (self.folder / name).read_bytes()
        except FileNotFoundError:
            return None

    def write(self, name: str, data: bytes) -> None:
        """An OSError concerns this name alone."""
        with self.staged(data) as staged:
            try:
                (self.folder / staged).move_to(self.folder / name)
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS) or name.startswith(HIDDEN):
                    raise self._unwritable(error) from error
                raise OSError(error.errno, f"can't write {self.folder / name}: {error.strerror}") from error

    def remove(self, name: str) -> None:
        with suppress(OSError):
            (self.folder / name).remove()

    @contextmanager
    def staged(self, data: bytes) -> Iterator[str]:
        """The name of a temporary file. What a kill leaves of it is out of the user's way."""
        name = f"{HIDDEN}/{secrets.token_hex(8)}.part"
        try:
            try:
                (self.folder / name).write_bytes(data)
            except OSError as error:
                raise self._unwritable(error) from error
            yield name
        finally:
            self.remove(name)

    def _unwritable(self, error: OSError) -> StoreError:
        is_file = isinstance(self.folder, Local) and error.errno in (errno.ENOTDIR, errno.EEXIST)
        return StoreError(f"can't write to the folder {self.folder}: {'it is a file' if is_file else error.strerror}")


def _record_name(owner: str, stem: str) -> str:
    return f"{HIDDEN}/done/{owner[:2]}/{owner}-{stem}"
