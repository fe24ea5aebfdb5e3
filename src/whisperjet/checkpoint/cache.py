"""Converting a source once: into the cache, or into a folder that the user names."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from whisperjet.checkpoint.directories import cache_directory, download_directory, entries, staged_directory
from whisperjet.checkpoint.folder import FOLDER_FILES, FORMAT_VERSION, is_converted, is_intact, write_folder
from whisperjet.checkpoint.layout import check_precision
from whisperjet.checkpoint.location import Location, Remote, Source, display_name, fingerprint, locate
from whisperjet.checkpoint.model import Checkpoint
from whisperjet.checkpoint.source import open_location
from whisperjet.errors import ModelError
from whisperjet.progress import SILENT, Progress

Finish = Callable[[Checkpoint, Path], None]
"""Given the source and the written folder before it is moved into place. If it raises, nothing is kept."""


def cached_folder(
    source: Source,
    precision: str,
    finish: Finish,
    revision: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    progress: Progress = SILENT,
) -> Path:
    """The converted folder for any model, converting it on first use. A converted folder is returned as it is."""
    location = locate(source, revision, progress)
    if isinstance(location, Path) and is_converted(location):
        return location
    check_precision(precision)
    slot = cache_directory(cache_dir) / "models" / _slot_name(location, precision)
    folder = slot / _digest(fingerprint(location))
    if is_intact(folder):
        return folder
    with _locked(slot, display_name(location), progress):
        if not is_intact(folder):
            if folder.exists():
                progress.note(f"The cached copy of {display_name(location)} is damaged, so it is converted again")
            with staged_directory(folder, replaceable=lambda _: True) as staged:
                _convert(location, staged, precision, finish, cache_dir, progress)
            for superseded in slot.iterdir():
                if superseded.is_dir() and superseded != folder:
                    shutil.rmtree(superseded, ignore_errors=True)
    return folder


def convert_folder(
    source: Source,
    output: str | os.PathLike[str],
    precision: str,
    finish: Finish,
    revision: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    progress: Progress = SILENT,
    compact: bool = False,
) -> Path:
    """Converts into `output`, which must be new, empty, or an earlier conversion and nothing else."""
    check_precision(precision)
    location, output = locate(source, revision, progress), Path(output).expanduser()
    if isinstance(location, Path) and location.resolve().is_relative_to(output.resolve()):
        raise ModelError(f"{output} holds the source: choose another folder for the converted model")
    with staged_directory(output, replaceable=_is_only_a_conversion) as staged:
        _convert(location, staged, precision, finish, cache_dir, progress, compact)
    return output


def _convert(
    location: Location,
    staged: Path,
    precision: str,
    finish: Finish,
    cache_dir: str | os.PathLike[str] | None,
    progress: Progress,
    compact: bool = False,
) -> None:
    checkpoint = open_location(location, download_directory(cache_dir), progress)
    write_folder(checkpoint, staged, precision, progress, compact)
    finish(checkpoint, staged)


def _slot_name(location: Location, precision: str) -> str:
    """One slot for each source and precision, so that a retrained source replaces its earlier conversion."""
    identity = fingerprint(location) if isinstance(location, Remote) else str(location.resolve())
    label = re.sub(r"[^A-Za-z0-9._]+", "-", display_name(location))[:60].strip(".-") or "model"
    return f"{label}-{precision}-v{FORMAT_VERSION}-{_digest(identity)}"


def _digest(state: object) -> str:
    return hashlib.sha256(json.dumps(state).encode()).hexdigest()[:16]


def _is_only_a_conversion(folder: Path) -> bool:
    return is_converted(folder) and entries(folder) <= set(FOLDER_FILES)


@contextmanager
def _locked(slot: Path, name: str, progress: Progress) -> Iterator[None]:
    from filelock import FileLock, Timeout

    lock = FileLock(slot / "lock")
    try:
        slot.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=1)
        except Timeout:
            progress.note(f"Waiting for another process to finish converting {name}")
            lock.acquire()
    except OSError as error:
        raise ModelError(
            f"can't write to the cache at {slot.parent} ({error.strerror}): set WHISPERJET_CACHE"
        ) from None
    try:
        yield
    finally:
        lock.release()
