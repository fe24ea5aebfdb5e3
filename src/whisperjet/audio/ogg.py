"""Ogg's pages. FFmpeg skips a corrupt one in silence, which at either end of a recording leaves no gap to notice."""

import re
import zlib

_START = b"OggS\0"
_HEADER = 27
_MIRROR = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def ends_inside_page(tail: bytes) -> bool:
    """The end-of-stream flag is no guide, because many recorders never set it."""
    return _START in tail and _page_at(tail, tail.rindex(_START)) is None


def has_corrupt_page(data: bytes) -> bool:
    pages = filter(None, (_page_at(data, found.start()) for found in re.finditer(_START, data)))
    return any(_checksum(page[:22] + bytes(4) + page[26:]) != page[22:26] for page in pages)


def _page_at(data: bytes, start: int) -> bytes | None:
    """A page is a header, whose last byte counts the segments, then each segment's length, then the segments."""
    if (table := start + _HEADER) > len(data):
        return None
    body = table + data[table - 1]
    end = body + sum(data[table:body])
    return data[start:end] if end <= len(data) else None


def _checksum(page: bytes) -> bytes:
    """zlib's CRC with its bits in the other order, and inverted neither before nor after."""
    mirrored = zlib.crc32(page.translate(_MIRROR), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return mirrored.to_bytes(4, "big").translate(_MIRROR)
