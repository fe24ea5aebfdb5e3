"""From the names that a user gives to recordings: files, folders and manifests."""

import os
import posixpath
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import cast

from whisperjet.archive.locations import STDIN, URL, Local, Location, Stamp, locate
from whisperjet.archive.tally import Failure
from whisperjet.errors import AudioError
from whisperjet.evaluate.manifests import LIST_SUFFIXES, read_file_list
from whisperjet.evaluate.utterance import DatasetError

Fail = Callable[[Failure], None]


@dataclass(frozen=True, slots=True)
class Source:
    location: Location
    stamp: Stamp
    name: str
    """Its place in the tree that the outputs mirror: a relative path that never climbs."""
    branch: str = ""
    """The name of the folder that it was found in, if several were given."""


def find_sources(locations: Sequence[Location], fail: Fail) -> list[Source]:
    """Each recording once. What leads nowhere is reported and left out."""
    found: dict[str, Source] = {}
    stamped = [pair for location in locations for pair in _stamped(location, None, fail)]
    branched = len({location.address for location, stamp in stamped if stamp is None}) > 1
    for location, stamp in stamped:
        try:
            if stamp is None:
                sources = _in_folder(location, _inside(_base_name(location)) if branched else "", fail)
            elif PurePosixPath(_base_name(location)).suffix.lower() in LIST_SUFFIXES:
                sources = _in_manifest(location, fail)
            else:
                sources = iter([Source(location, stamp, _inside(_base_name(location)))])
            for source in sources:
                found.setdefault(source.location.address, source)
        except (AudioError, DatasetError, OSError) as error:
            fail(Failure.of(location, error))
    return list(found.values())


def checked_stamp(location: Location, stamp: Stamp | None = None) -> Stamp | None:
    """Fails now, before a model is downloaded for nothing."""
    if location == STDIN and (sys.stdin is None or sys.stdin.isatty()):
        raise AudioError("standard input is not a recording: pipe one in, or name a file")
    try:
        stamp = stamp or location.stamp()
    except (FileNotFoundError, ValueError):  # No name holds a NUL.
        raise AudioError(f"{location}: no such file or folder") from None
    if stamp and not stamp.size:
        raise AudioError(f"{location}: the file is empty")
    return stamp


def _stamped(location: Location, stamp: Stamp | None, fail: Fail) -> Iterator[tuple[Location, Stamp | None]]:
    try:
        yield location, checked_stamp(location, stamp)
    except (AudioError, OSError) as error:
        fail(Failure.of(location, error))


def _in_folder(folder: Location, branch: str, fail: Fail) -> Iterator[Source]:
    name = None
    for name, listed in folder.recordings(lambda error: fail(Failure.of(locate(error.filename), error))):
        for location, stamp in _stamped(folder / name, listed, fail):
            if stamp:
                yield Source(location, stamp, _inside(name), branch)
    if name is None:
        raise AudioError("no audio or video files in this folder")


def _in_manifest(manifest: Location, fail: Fail) -> Iterator[Source]:
    folder, suffix = manifest / "..", PurePosixPath(_base_name(manifest)).suffix
    for entry in dict.fromkeys(read_file_list(cast(Path, manifest), suffix)):  # It needs only `read_text`.
        for location, stamp in _stamped(locate(entry) if URL.match(entry) else _beside(folder, entry), None, fail):
            if stamp is None:
                fail(Failure(str(location), "a manifest lists recordings, and this is a folder"))
            elif location.address.startswith(inside := folder.address.rstrip("/") + "/"):
                yield Source(location, stamp, _inside(location.address.removeprefix(inside)))
            else:
                yield Source(location, stamp, _inside(_path_of(location) if URL.match(entry) else entry))


def _beside(folder: Location, entry: str) -> Location:
    return locate(entry) if os.path.isabs(entry) else folder / entry


def _path_of(location: Location) -> str:
    if isinstance(location, Local):
        return location.address
    return str(location).partition("://")[2].partition("::")[0]


def _base_name(location: Location) -> str:
    return posixpath.basename(_path_of(location).rstrip("/"))


def _inside(path: str) -> str:
    """Without a root, a drive or any way up, and with no part hidden, so that it can't reach the job's records."""
    parts = posixpath.normpath(os.path.splitdrive(path.replace(os.sep, "/"))[1]).split("/")
    return "/".join("_" + part if part[0] == "." else part for part in parts if part not in ("", ".", ".."))
