"""Cutting a stream of audio, at its pauses, into the windows that Whisper hears."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from whisperjet.audio.blocks import Block, select_ranges
from whisperjet.audio.pauses import LONG_SILENCE, MARGIN, Span, choose_cut, find_passages, find_speech
from whisperjet.audio.vad import FRAME, VoiceDetector, frame_levels
from whisperjet.dims import WINDOW_SAMPLES

__all__ = ["Window", "cut_windows", "select_ranges", "speech_spans"]

_LIMIT = WINDOW_SAMPLES // FRAME
_HORIZON = _LIMIT + 2 * LONG_SILENCE
"""The frames that each decision looks at. Fixed, so that windows don't depend on the sizes of the blocks."""


@dataclass(frozen=True, eq=False)
class Window:
    start: int
    """In samples, on the recording's clock."""
    samples: np.ndarray
    """Up to 30 s of 16 kHz mono float32: one unbroken slice of the timeline."""
    speech: tuple[Span, ...]
    """Where the speech is, in samples from the window's start, with no margin. Never empty."""


def cut_windows(blocks: Iterable[Block], vad: bool = True) -> Iterator[Window]:
    """Windows in order, never overlapping. Audio of up to 30 s is one untrimmed window, or none if it has no speech."""
    cutter = None
    for block in blocks:
        if cutter and block.start - cutter.end >= WINDOW_SAMPLES:
            yield from cutter.finish()
            cutter = None
        cutter = cutter or _Cutter(block.start, vad)
        yield from cutter.push(np.zeros(block.start - cutter.end, np.float32))
        for first in range(0, len(block.samples), WINDOW_SAMPLES):
            yield from cutter.push(block.samples[first : first + WINDOW_SAMPLES])
    if cutter:
        yield from cutter.finish()


def speech_spans(samples: np.ndarray) -> tuple[Span, ...]:
    """Where the speech is in 16 kHz float32 audio, in samples."""
    return in_samples(find_speech(VoiceDetector().push(samples, last=True)), len(samples))


class _Cutter:
    """Holds the audio that is not yet in a window, and its frames' scores. Without a detector, all of it is speech."""

    def __init__(self, start: int, vad: bool) -> None:
        self._start = self._first = start
        self._detector = VoiceDetector() if vad else None
        self._samples = np.zeros(0, np.float32)
        self._scores = np.zeros(0, np.float32)

    @property
    def end(self) -> int:
        return self._start + len(self._samples)

    def push(self, samples: np.ndarray) -> Iterator[Window]:
        if len(samples):
            self._extend(samples, last=False)
        while len(self._scores) > _HORIZON:
            yield from self._advance()

    def finish(self) -> Iterator[Window]:
        self._extend(self._samples[:0], last=True)
        if self.end - self._first <= WINDOW_SAMPLES:
            yield from self._take(len(self._scores))
        while len(self._scores):
            yield from self._advance()

    def _extend(self, samples: np.ndarray, last: bool) -> None:
        self._samples = np.concatenate([self._samples, samples])
        if self._detector:
            self._scores = np.concatenate([self._scores, self._detector.push(samples, last)])
        else:
            self._scores = np.ones((len(self._samples) + (FRAME - 1 if last else 0)) // FRAME, np.float32)

    def _advance(self) -> Iterator[Window]:
        """Skip a long silence, or take one window."""
        scores = self._scores[:_HORIZON]
        passages = find_passages(scores)
        if not passages or passages[0][0] >= LONG_SILENCE:
            # Stopping at the limit leaves the lead-in of any speech that lies beyond the horizon.
            self._drop(min(passages[0][0] - MARGIN, _LIMIT) if passages else _LIMIT)
        elif (end := passages[0][1]) + MARGIN <= _LIMIT and end + LONG_SILENCE <= len(scores):
            yield from self._take(end + MARGIN)
            self._drop(LONG_SILENCE - 2 * MARGIN if len(passages) == 1 else passages[1][0] - end - 2 * MARGIN)
        elif len(self._samples) <= WINDOW_SAMPLES:
            yield from self._take(len(scores))
        else:
            yield from self._take(choose_cut(scores, frame_levels(self._samples[:WINDOW_SAMPLES]), _LIMIT))

    def _take(self, frames: int) -> Iterator[Window]:
        start, samples, scores = self._start, self._samples[: frames * FRAME].copy(), self._scores[:frames]
        self._drop(frames)
        if speech := find_speech(scores) if self._detector else [(0, frames)]:
            yield Window(start, samples, in_samples(speech, len(samples)))

    def _drop(self, frames: int) -> None:
        self._start += frames * FRAME
        self._samples, self._scores = self._samples[frames * FRAME :], self._scores[frames:]


def in_samples(spans: list[Span], length: int) -> tuple[Span, ...]:
    return tuple((low * FRAME, min(high * FRAME, length)) for low, high in spans)
