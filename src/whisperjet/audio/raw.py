"""Audio that arrives in chunks of any size, as 16 kHz mono: raw samples, or a WAV stream."""

import io
import re
import struct
from collections.abc import Iterable, Iterator
from itertools import chain
from numbers import Integral
from typing import NamedTuple, cast

import av
import numpy as np

from whisperjet.audio.pcm import check_samples, to_float
from whisperjet.audio.resample import Stretch
from whisperjet.dims import SAMPLE_RATE
from whisperjet.errors import AudioError, OptionError

Chunk = bytes | bytearray | memoryview | np.ndarray

_BLOCKS_PER_SECOND = 25
_WIDTHS = {"u8": 1, "mulaw": 1, "alaw": 1, "s16le": 2, "s24le": 3, "s32le": 4, "f32le": 4, "f64le": 8}
_LONGEST_HEADER = 1 << 20
_ENDLESS = 0x7F00_0000
"""A program that writes WAV to a pipe can't know the size, and gives 0 or a number above this."""
_CONTAINER = re.compile(rb"OggS|fLaC|ID3[\2-\4]|RIF[FX]|riff|FORM|caff|\.snd|\.sox|\.SoX|\x1aE\xdf\xa3|....ftyp", re.S)


class RawFormat(NamedTuple):
    encoding: str = "s16le"
    """FFmpeg's name for it."""
    rate: int = SAMPLE_RATE
    channels: int = 1


class RawDecoder:
    """Decodes in blocks of a fixed length, so that the result doesn't depend on how the bytes were split."""

    def __init__(self, format: RawFormat) -> None:
        self._codec = cast(av.AudioCodecContext, av.CodecContext.create(f"pcm_{format.encoding}", "r"))
        self._codec.sample_rate, self._codec.layout = format.rate, f"{format.channels} channels"
        self._width = _WIDTHS[format.encoding] * format.channels
        self._block = self._width * (format.rate // _BLOCKS_PER_SECOND)
        self._pending = b""
        self._stretch: Stretch | None = None

    def push(self, data: bytes) -> Iterator[np.ndarray]:
        data = self._pending + data
        whole = len(data) - len(data) % self._block
        self._pending = data[whole:]
        for start in range(0, whole, self._block):
            yield from self._decode(data[start : start + self._block])

    def flush(self) -> Iterator[np.ndarray]:
        """Everything that is held back, short of a broken sample. The stream may go on afterwards."""
        data, self._pending = self._pending, b""
        if whole := len(data) - len(data) % self._width:
            yield from self._decode(data[:whole])
        if stretch := self._stretch:
            self._stretch = None
            yield from (block.samples for block in stretch.drain(last=True))

    def _decode(self, data: bytes) -> Iterator[np.ndarray]:
        for frame in self._codec.decode(av.Packet(data)):
            self._stretch = self._stretch or Stretch(frame, 0)
            self._stretch.add(frame)
            yield from (block.samples for block in self._stretch.drain())


def given_format(rate: int | None, channels: int | None) -> RawFormat:
    _check(format := RawFormat("s16le", SAMPLE_RATE if rate is None else rate, 1 if channels is None else channels))
    return format


def read_chunks(chunks: Iterable[Chunk], rate: int | None, channels: int | None) -> Iterator[np.ndarray]:
    """Checks its arguments now, and reads lazily. `rate` and `channels` may be left to a header or the defaults."""
    if isinstance(chunks, str | Chunk) or not isinstance(chunks, Iterable):
        raise OptionError("live takes an iterator of chunks of audio; for a whole recording, use transcribe or stream")
    if hasattr(chunks, "read"):  # iterating over a file would wait for line ends
        read = getattr(chunks, "read1", chunks.read)
        chunks = iter(lambda: read(1 << 16), b"")
    return _decode(iter(chunks), given_format(rate, channels), rate, channels)


def _decode(chunks: Iterator[Chunk], format: RawFormat, rate: int | None, channels: int | None) -> Iterator[np.ndarray]:
    if (first := next(chunks, None)) is None:
        return
    chunks = chain([first], chunks)
    if isinstance(first, bytes | bytearray | memoryview):
        format, parts = _read_header(map(_checked_bytes, chunks), format)
    else:
        format, parts = format._replace(encoding="f32le"), (_array_bytes(chunk, format.channels) for chunk in chunks)
    for name, given, found in (("sample rate", rate, format.rate), ("channel count", channels, format.channels)):
        if given not in (None, found):
            raise AudioError(f"the {name} was given as {given}, but the WAV header says {found}")
    decoder = RawDecoder(format)
    try:
        for part in parts:
            yield from decoder.push(part)
    except Exception:
        yield from decoder.flush()
        raise
    yield from decoder.flush()


def _check(format: RawFormat) -> None:
    for name, value, least, most in (("sample rate", format.rate, 4000, 384_000), ("channels", format.channels, 1, 64)):
        if not (isinstance(value, Integral) and least <= value <= most):
            raise OptionError(f"the {name} must be a whole number from {least} to {most}, not {value!r}")


def _checked_bytes(chunk: Chunk) -> bytes:
    if not isinstance(chunk, bytes | bytearray | memoryview):
        raise AudioError(f"the chunks started as bytes, but this one is {type(chunk).__name__}")
    return bytes(chunk)


def _array_bytes(chunk: Chunk, channels: int) -> bytes:
    if not hasattr(chunk, "__array__"):
        raise AudioError(f"the chunks must be all arrays or all bytes, but this one is {type(chunk).__name__}")
    samples = np.asarray(chunk)
    if samples.dtype.kind != "f" and samples.dtype.name != "int16":
        raise AudioError(f"an audio array must be float or int16, not {samples.dtype}")
    if samples.ndim == 0 or samples.shape[1:] not in ((), (channels,)):
        raise AudioError(f"with channels={channels}, a chunk's shape must be (n, {channels}), not {samples.shape}")
    if samples.size:
        check_samples(samples)
    return to_float(samples).astype("<f4", copy=False).tobytes()


def _read_header(parts: Iterator[bytes], raw: RawFormat) -> tuple[RawFormat, Iterator[bytes]]:
    """The format and the samples' bytes, whether or not there is a header."""
    head = bytearray()

    def fill(length: int) -> bool:
        while len(head) < length and (part := next(parts, None)) is not None:
            head.extend(part)
        return len(head) >= length

    fill(12)
    if head[:4] not in (b"RIFF", b"RF64") or head[8:12] != b"WAVE":
        if _CONTAINER.match(head):
            raise AudioError("live audio must be raw PCM or WAV, and this is another format; decode it first")
        return raw, chain([bytes(head)], parts)
    at = 12
    while at < _LONGEST_HEADER and fill(at + 8):
        name, size = struct.unpack_from("<4sI", head, at)
        if name == b"data":
            samples = chain([bytes(head[at + 8 :])], parts)
            return _wav_format(bytes(head[: at + 8])), _first(size, samples) if 0 < size < _ENDLESS else samples
        at += 8 + size + size % 2
    raise AudioError("the WAV header is damaged or cut short")


def _wav_format(header: bytes) -> RawFormat:
    try:
        with av.open(io.BytesIO(header), "r", "wav") as container:
            codec = container.streams.audio[0].codec_context
            format = RawFormat(codec.name.removeprefix("pcm_"), codec.sample_rate, codec.layout.nb_channels)
        _check(format)
    except (av.FFmpegError, IndexError, AttributeError, OptionError) as error:
        raise AudioError("the WAV header is damaged") from error
    if format.encoding not in _WIDTHS:
        raise AudioError(f"live audio must be PCM, but this WAV holds {format.encoding}")
    return format


def _first(count: int, parts: Iterator[bytes]) -> Iterator[bytes]:
    """A saved file may have tags after its samples."""
    while count > 0 and (part := next(parts, None)) is not None:
        yield part[:count]
        count -= len(part)
