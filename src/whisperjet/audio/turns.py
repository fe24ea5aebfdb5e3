"""Cutting live audio into windows as soon as its speaker pauses. Positions are in frames unless they are samples."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import numpy as np

from whisperjet.audio.pauses import LIKELY, LONG_SILENCE, Span, choose_cut, find_speech
from whisperjet.audio.vad import FRAME, LiveDetector, frame_levels
from whisperjet.audio.windows import Window, in_samples
from whisperjet.dims import SAMPLE_RATE, WINDOW_SAMPLES
from whisperjet.errors import OptionError

LONGEST_PAUSE = 10
_STEP = 2 * FRAME
"""The samples that each decision takes in. Fixed, so that windows don't depend on the sizes of the chunks."""
_LIMIT = WINDOW_SAMPLES // FRAME - _STEP // FRAME
_TAIL = 12
"""Frames of a pause that stay with the speech before it."""


@dataclass(frozen=True)
class Pacing:
    pause: float = 0.5
    """Seconds without speech that end a turn."""
    lead_in: float = 0.3
    """Seconds before its first speech at which a turn starts."""
    threshold: float = 0.5
    """The score that is counted as an even chance of speech."""

    def __post_init__(self) -> None:
        for name, most in (("pause", LONGEST_PAUSE), ("lead_in", LONGEST_PAUSE), ("threshold", 1)):
            if not (isinstance(value := getattr(self, name), Real) and 0 <= float(value) <= most):
                raise OptionError(f"{name} must be from 0 to {most}, not {value!r}")


class Started(NamedTuple):
    """A turn has begun, at this sample."""

    start: int


class Ended(NamedTuple):
    """A turn is over, at this sample. Its last window, unless no speech was left for one."""

    end: int
    window: Window | None


Event = Started | Window | Ended
"""A bare window is the front of a turn that has outgrown one."""


class TurnCutter:
    """Holds at most a window of audio. Windows are in order and never overlap. Without `vad`, all of it is speech."""

    def __init__(self, pacing: Pacing, vad: bool = True) -> None:
        self.pacing = pacing
        self._detector = LiveDetector() if vad else None
        self._start = 0
        """The sample, on the stream's clock, at which the held audio starts."""
        self._samples = np.zeros(WINDOW_SAMPLES, np.float32)
        self._held = 0
        self._scores = np.zeros(0, np.float32)
        self._in_turn = False
        self._silence = 0
        """Frames since the turn's last speech."""

    @property
    def end(self) -> int:
        return self._start + self._held

    @property
    def speaking(self) -> bool:
        return self._in_turn and self._silence < _TAIL // 2

    def push(self, samples: np.ndarray) -> Iterator[Event]:
        while len(samples):
            wanted = len(self._scores) * FRAME + _STEP - self._held
            step, samples = samples[:wanted], samples[wanted:]
            self._samples[self._held : self._held + len(step)] = step
            self._held += len(step)
            if len(step) == wanted:
                yield from self._advance()

    def flush(self) -> Iterator[Event]:
        """Ends any turn now. The stream may go on afterwards."""
        if self._held > len(self._scores) * FRAME:
            yield from self._advance()
        if self._in_turn:
            yield self._end_turn(len(self._scores))
        self.clear()

    def clear(self) -> None:
        """Forgets the audio that is not yet in a window. The clock runs on."""
        self._drop(WINDOW_SAMPLES)
        self._in_turn = False

    def so_far(self) -> Window | None:
        """What has been said since the last window."""
        return self._window(len(self._scores)) if self._in_turn else None

    def _advance(self) -> Iterator[Event]:
        fresh = self._score(self._samples[len(self._scores) * FRAME : self._held])
        self._scores = np.concatenate([self._scores, fresh])
        if not self._in_turn:
            yield from self._wait_for_speech(fresh)
        if not self._in_turn:
            return
        for score in fresh:
            self._silence = 0 if score >= LIKELY else self._silence + 1
        if self._silence >= max(_frames(self.pacing.pause), 1):
            yield self._end_turn(max(len(self._scores) - max(self._silence - _TAIL, 0), 0))
        elif len(self._scores) >= _LIMIT:
            levels = frame_levels(self._samples[: _LIMIT * FRAME])
            if window := self._take(choose_cut(self._scores, levels, _LIMIT)):
                yield window

    def _score(self, samples: np.ndarray) -> np.ndarray:
        if self._detector is None:
            return np.ones(-(-len(samples) // FRAME), np.float32)
        scores = self._detector.push(np.concatenate([samples, np.zeros(-len(samples) % FRAME, np.float32)]))
        return np.interp(scores, [0, self.pacing.threshold, 1], [0, 0.5, 1]).astype(np.float32)

    def _wait_for_speech(self, fresh: np.ndarray) -> Iterator[Started]:
        lead_in = _frames(self.pacing.lead_in)
        if fresh.max() >= LIKELY and (speech := self._speech(len(self._scores))):
            self._drop(max(speech[0][0] - lead_in, 0))
            self._in_turn, self._silence = True, 0
            yield Started(self._start)
        elif len(self._scores) > lead_in + 2 * LONG_SILENCE:
            self._drop(LONG_SILENCE)

    def _end_turn(self, frames: int) -> Ended:
        self._in_turn, window = False, self._take(frames)
        return Ended(self._start, window)

    def _speech(self, frames: int) -> list[Span]:
        return find_speech(self._scores[:frames]) if self._detector else [(0, frames)]

    def _window(self, frames: int) -> Window | None:
        samples, speech = self._samples[: min(frames * FRAME, self._held)], self._speech(frames)
        return Window(self._start, samples.copy(), in_samples(speech, len(samples))) if speech else None

    def _take(self, frames: int) -> Window | None:
        window = self._window(frames)
        self._drop(frames)
        return window

    def _drop(self, frames: int) -> None:
        count = min(frames * FRAME, self._held)
        self._samples[: self._held - count] = self._samples[count : self._held]
        self._start, self._held, self._scores = self._start + count, self._held - count, self._scores[frames:]


def _frames(seconds: float) -> int:
    return math.ceil(seconds * SAMPLE_RATE / FRAME)
