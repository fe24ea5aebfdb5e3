"""A folder's CRC-32s. A flipped bit in a weight or a token would otherwise change the text with no error."""

import json
import mmap
import zlib
from functools import lru_cache
from pathlib import Path
from typing import Any

FIELD = "checksums"
_STEP = 1 << 23
"""Bytes mapped at a time, so that checking adds little to the resident size."""


def file_checksum(path: Path) -> int:
    """Text is checked with its line ends as LF, since Git and editors change them."""
    if path.suffix in (".json", ".txt"):
        return zlib.crc32(path.read_bytes().replace(b"\r\n", b"\n"))
    status = path.stat()
    return _binary_checksum(path, status.st_size, (status.st_ino, status.st_mtime_ns, status.st_ctime_ns))


def manifest_checksum(manifest: dict[str, Any]) -> int:
    """Of the values, however they are laid out."""
    fields = {name: value for name, value in manifest.items() if name != FIELD}
    return zlib.crc32(json.dumps(fields, sort_keys=True, separators=(",", ":"), default=int).encode())


@lru_cache(maxsize=1)
def _binary_checksum(path: Path, size: int, version: object) -> int:
    """Remembered, because the cache checks a folder just before it is opened."""
    checksum = 0
    with path.open("rb") as file:
        for start in range(0, size, _STEP):
            with mmap.mmap(file.fileno(), min(_STEP, size - start), access=mmap.ACCESS_READ, offset=start) as pages:
                checksum = zlib.crc32(pages, checksum)
    return checksum
