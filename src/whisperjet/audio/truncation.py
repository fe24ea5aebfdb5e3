"""Telling from a file's framing that its end is missing, in the formats whose demuxers just stop there."""

from typing import Literal

from whisperjet.audio.ogg import ends_inside_page

_SLACK = 256
"""Writers often misstate a size by a header's length."""
_PLACEHOLDER = 0x7F000000
"""Writers that can't seek back leave a size of zero, or of about 2 or 4 GiB."""
_EBML, _SEGMENT = bytes.fromhex("1a45dfa3"), bytes.fromhex("18538067")
_ASF, _ASF_PROPERTIES = bytes.fromhex("3026b2758e66cf11"), bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")


def is_cut_short(head: bytes, tail: bytes, size: int) -> bool:
    """Whether a file of `size` bytes, which starts with `head` and ends with `tail`, should have been longer."""
    if head.startswith(b"OggS"):
        return ends_inside_page(tail)
    return _declared_size(head) > size + _SLACK


def _declared_size(head: bytes) -> int:
    """Zero if the header doesn't say."""
    magic = head[:4]
    if magic in (b"RIFF", b"RIFX", b"FORM"):
        size = _number(head, 4, 4, "little" if magic == b"RIFF" else "big")
        return size if size < _PLACEHOLDER else 0
    if magic == b"RF64":
        size = _number(head, 20, 8, "little")
        return size if size < 1 << 62 else 0
    if magic == _EBML and _SEGMENT in head[:-12]:
        return _ebml_size(head[head.index(_SEGMENT) + 4 :])
    if head.startswith(_ASF) and _ASF_PROPERTIES in head[:-48]:
        return _number(head, head.index(_ASF_PROPERTIES) + 40, 8, "little")
    return 0


def _number(data: bytes, offset: int, width: int, order: Literal["little", "big"]) -> int:
    return int.from_bytes(data[offset : offset + width], order)


def _ebml_size(data: bytes) -> int:
    """The first set bit gives the number's width, and a number of all ones means unknown."""
    width = 9 - data[0].bit_length()
    unknown = (1 << 7 * width) - 1
    size = _number(data, 0, width, "big") & unknown
    return 0 if size == unknown else size
