"""From the names on a command line to recordings, and checks on those names."""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from whisperjet.cli.terminal import Terminal

STDIN = Path("-")


def find_inputs(names: Sequence[Path], terminal: Terminal) -> list[Path]:
    """Each recording once, with folders and manifests opened. Names that lead nowhere are reported and left out."""
    from whisperjet.archive.locations import locate
    from whisperjet.archive.sources import find_sources

    return [Path(str(source.location)) for source in find_sources(list(map(locate, names)), terminal.fail)]


def require_file(path: Path) -> None:
    """Fails now, before a model is downloaded for nothing."""
    from whisperjet.archive.locations import locate
    from whisperjet.archive.sources import checked_stamp

    checked_stamp(locate(path))


def require_writable(folder: Path) -> None:
    """Fails before the work, not after it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        reason = "it is a file" if folder.is_file() else error.strerror
        raise OSError(f"can't write to the folder {folder}: {reason}") from error


def audio_of(path: Path) -> Path | BinaryIO:
    return sys.stdin.buffer if path == STDIN else path
