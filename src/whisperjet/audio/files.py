"""Finding the recordings in a folder."""

import os
from collections.abc import Callable
from pathlib import Path

from whisperjet.errors import AudioError

_AUDIO = """aac ac3 aif aifc aiff amr ape au awb caf dss dts eac3 flac gsm m4a m4b mka mp2 mp3 mpc mpga oga ogg opus ra
    rf64 sph spx tta voc w64 wav wave weba wma wv 3ga"""
_VIDEO = "3g2 3gp asf avi flv m2ts m4v mkv mov mp4 mpeg mpg mts mxf ogv rm rmvb ts vob webm wmv"
MEDIA_SUFFIXES = frozenset(f".{suffix}" for suffix in f"{_AUDIO} {_VIDEO}".split())


def find_recordings(folder: str | os.PathLike[str], unreadable: Callable[[OSError], None] | None = None) -> list[Path]:
    """The recordings in and below a folder, sorted. A folder that can't be listed is an error, or `unreadable`'s."""
    found = []
    for parent, folders, names in os.walk(folder, onerror=unreadable or _refuse):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(parent, name) for name in names if is_recording(name)]
    return sorted(found)


def is_recording(name: str) -> bool:
    """Whether a relative name is that of an audio or video file. Hidden files and folders hold none."""
    return os.path.splitext(name)[1].lower() in MEDIA_SUFFIXES and "/." not in f"/{name}"


def _refuse(error: OSError) -> None:
    raise AudioError(f"{error.filename}: {error.strerror}") from error
