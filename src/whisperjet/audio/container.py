"""Reading one audio track through FFmpeg: its frames, their times, and any damage."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from typing import cast

import av
from av.container import InputContainer
from av.stream import Discard, Disposition

from whisperjet.audio.blocks import Block
from whisperjet.audio.damage import DamageLog
from whisperjet.audio.ogg import has_corrupt_page
from whisperjet.audio.resample import Stretch
from whisperjet.audio.source import ByteSource, Encoded
from whisperjet.audio.truncation import is_cut_short
from whisperjet.dims import SAMPLE_RATE
from whisperjet.errors import AudioError

_JITTER = 0.1
"""Seconds by which a frame may be late without there being a gap before it."""
_RESTART = 1.0
"""Seconds by which a frame must be early to mean that the clock has started again."""
_SHORTFALL = 0.25
"""Seconds by which a whole track may fall short of its header, through codec delay and padding."""
_LONGEST_LEAD_IN = 60
"""MP4 and Matroska count from zero, unless they start so late that they must carry a live stream's clock."""
_UNTIMED = ("aac", "loas", "mp3")
"""Formats that store no timestamps. Those that FFmpeg makes up go wrong when the sample rate changes."""


class Track:
    def __init__(self, source: Encoded, track: int | None, cleanup: ExitStack) -> None:
        self._bytes = ByteSource(source, cleanup)
        with self._bytes.interrupts.holding():
            self._container = cleanup.enter_context(_open(self._bytes))
        self._format = self._container.format.name.split(",")[0]
        self._stream = _choose(self._container, track)
        self._decoder = _decoder(self._stream, self._bytes.head)
        self._origin = self._clock_origin()
        """The timestamp, in seconds, that a player shows as zero."""
        self._tick = float(self._stream.time_base or 0)
        self._stretch: Stretch | None = None
        self._log = DamageLog()
        self.expected_duration = self._header_duration()
        self.damage: str | None = None
        for stream in self._container.streams:
            if stream.index != self._stream.index:
                stream.discard = Discard.all

    def __iter__(self) -> Generator[Block, None, None]:
        with closing(self._blocks()) as blocks:
            while True:
                with self._bytes.interrupts.holding():
                    block = next(blocks, None)
                if block is None:
                    return
                yield block

    def _blocks(self) -> Generator[Block, None, None]:
        for frame in self._frames():
            stretch = self._stretch
            gap = self._gap_before(frame)
            if not stretch or gap or not stretch.add(frame):
                if stretch:
                    yield from stretch.drain(last=True)
                self._stretch = stretch = Stretch(frame, (stretch.end if stretch else 0) + round(gap * SAMPLE_RATE))
                stretch.add(frame)
            if stretch.is_full:
                yield from stretch.drain()
        if not self._stretch:
            raise AudioError("the audio track holds no samples that can be decoded")
        self.damage = self._log.describe(self._seconds, self._is_whole()) or self._damage_at_ends()
        yield from self._stretch.drain(last=True)

    @property
    def _seconds(self) -> float:
        return self._stretch.seconds if self._stretch else 0.0

    def _gap_before(self, frame: av.AudioFrame) -> float:
        if self._format in _UNTIMED or frame.pts is None:
            return 0
        late = frame.pts * self._tick - self._origin - self._seconds
        if late < -_RESTART:
            self._origin += late
        if late <= _JITTER:
            return 0
        if self._stretch and self._format == "flac":
            self._log.lost(self._seconds)
        elif self._stretch and len(self._container.streams) == 1:
            self._log.gap(self._seconds, late)
        return late

    def _frames(self) -> Iterator[av.AudioFrame]:
        for packet in self._packets():
            try:
                yield from self._decoder.decode(packet)
            except av.FFmpegError:
                if self._stretch and packet:  # A capture may well start in the middle of a frame.
                    self._log.rejected(packet, self._seconds)

    def _packets(self) -> Iterator[av.Packet | None]:
        """The track's packets, then None, which flushes the decoder."""
        try:
            for packet in self._container.demux(self._stream):
                if packet.size:
                    self._log.count(packet)
                    yield packet
        except av.FFmpegError:
            self._log.lost(self._seconds)
        except IndexError:
            pass  # After the last packet, PyAV trips over any stream that appeared midway.
        yield None

    def _clock_origin(self) -> float:
        first = (self._container.start_time or 0) / av.time_base
        return 0 if self._format in ("matroska", "mov") and 0 < first < _LONGEST_LEAD_IN else first

    def _header_duration(self) -> float | None:
        if self._stream.duration:
            start = self._stream.start_time
            return self._stream.duration * self._tick + (0 if start is None else start * self._tick - self._origin)
        return self._container.duration / av.time_base if self._container.duration else None

    def _damage_at_ends(self) -> str | None:
        if self._format == "ogg" and any(map(has_corrupt_page, {self._bytes.opening, self._bytes.tail})):
            return "the file is corrupt near its start or end; what can't be decoded is left out"
        return None

    def _is_whole(self) -> bool | None:
        if is_cut_short(self._bytes.head, self._bytes.tail, self._bytes.size):
            return False
        if self._format not in ("mov", "flac", "mp3") or not self._stream.duration or not self.expected_duration:
            return None
        if self._seconds >= self.expected_duration - _SHORTFALL:
            return True
        # An MP3's duration may be a guess from its size and bit rate. Only a stated one can outrun the file.
        promised_bytes = self.expected_duration * (self._stream.bit_rate or 0) / 8
        return None if self._format == "mp3" and promised_bytes <= self._bytes.size * 1.01 else False


def _open(source: ByteSource) -> InputContainer:
    # With no protocol allowed, a playlist can't make FFmpeg open another file or an address.
    options = {"protocol_whitelist": "none"}
    if source.head[8:12] == b"WAVE":
        # FFmpeg searches PCM for a disguised DTS stream, for longer than a short clip takes to read.
        options["max_probe_packets"] = "4"
    try:
        return av.open(source, "r", container_options=options, metadata_errors="replace")
    except av.FFmpegError as error:
        raise AudioError(_why_unreadable(source.head)) from error


def _why_unreadable(head: bytes) -> str:
    if head.startswith(b"RIFX"):
        return "FFmpeg can't read this kind of big-endian WAV; save it as an ordinary WAV"
    if head[4:8] == b"ftyp":
        return "this MP4 file is truncated or corrupt: its index can't be read"
    if head.startswith((b"#EXTM3U", b"ffconcat", b"[playlist]")):
        return "this is a playlist, not a recording; give the files that it lists"
    return "this is not audio or video in a known format, or its header is damaged"


def _choose(container: InputContainer, track: int | None) -> av.AudioStream:
    tracks = container.streams.audio
    if not tracks:
        raise AudioError("there is no audio track")
    if track is None:
        return next((stream for stream in tracks if stream.disposition & Disposition.default), tracks[0])
    if not 0 <= track < len(tracks):
        choices = "only track 0" if len(tracks) == 1 else f"tracks 0 to {len(tracks) - 1}"
        raise AudioError(f"there is no audio track {track}; the file has {choices}")
    return tracks[track]


def _decoder(stream: av.AudioStream, head: bytes) -> av.AudioCodecContext:
    decoder = stream.codec_context
    if decoder is None:
        raise AudioError(_why_unreadable(head) if head.startswith(b"RIFX") else "FFmpeg lacks this track's codec")
    if head.startswith(b"RIFX") and decoder.name.endswith("le"):
        # FFmpeg reads a big-endian WAV's header rightly, then takes its samples to be little-endian.
        swapped = cast(av.AudioCodecContext, av.CodecContext.create(decoder.name.removesuffix("le") + "be", "r"))
        swapped.sample_rate, swapped.layout = decoder.sample_rate, decoder.layout
        return swapped
    return decoder
