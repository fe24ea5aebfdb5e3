"""Voice detection: the probability of speech in every 32 ms frame, whatever the recording's level.

The weights are Silero VAD's (https://github.com/snakers4/silero-vad, MIT licence); scripts/make_vad.py makes the graph.
"""

from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

GRAPH_PATH = Path(__file__).parent / "data" / "silero_vad.onnx"
FRAME = 512
CONTEXT = 64
"""Samples before a frame that the network also sees."""
SPECTRA = 4
SPECTRUM_BINS = 129
STATE_SHAPE = (1, 1, 128)

_N_FFT = 256
_HANN = (np.hanning(_N_FFT + 1)[:-1] * _N_FFT).astype(np.float32)
"""Scaled to undo the FFT's "forward" norm, the use of which keeps NumPy in single precision."""
_FRAMES_PER_RUN = 256
_REACH = 160
_OFFSETS = np.arange(-_REACH, _REACH + 1)
# How much each neighbour's level counts. The past fades out, because a sudden rise in gain sounds like a word starting.
_WIDE = (10 ** np.interp(_OFFSETS, [-_REACH, -32], [-3, 0])).astype(np.float32)
_NEARBY = (10 ** np.interp(_OFFSETS[_OFFSETS <= 8], [-96, -24], [-4, 0])).astype(np.float32)
_KEPT_RANGE = 6
_TARGET_LEVEL = 0.15
_SILENT_LEVEL = 1e-6
_BACKGROUND_FRAMES = 64
_HEADROOM = 10


class Silero:
    """The network alone, with its state through one stream."""

    def __init__(self) -> None:
        self._state = [np.zeros(STATE_SHAPE, np.float32)] * 2

    def __call__(self, frames: np.ndarray) -> np.ndarray:
        """[n, CONTEXT + FRAME] to n probabilities."""
        padded = np.concatenate([frames, frames[:, -2 : -2 - CONTEXT : -1]], axis=1)
        windows = sliding_window_view(padded, _N_FFT, axis=1)[:, :: _N_FFT // 2].swapaxes(0, 1)
        spectra = np.abs(np.fft.rfft(np.multiply(windows, _HANN, order="C"), norm="forward")).astype(
            np.float32, copy=False
        )
        inputs = {f"spectrum_{index}": spectrum for index, spectrum in enumerate(spectra)}
        probabilities, *self._state = _session().run(None, inputs | {"h": self._state[0], "c": self._state[1]})
        return probabilities[:, 0]


class VoiceDetector:
    """Scores one stream, however it is split. Scores lag by 5 s, the reach of the gain control."""

    def __init__(self) -> None:
        self._network = Silero()
        self._pending = np.zeros(CONTEXT, np.float32)
        self._levels = np.zeros(_REACH, np.float32)
        """Of the `_REACH` frames before the pending ones, then of every whole pending frame."""

    def push(self, samples: np.ndarray, last: bool = False) -> np.ndarray:
        """The probabilities of the frames that can now be scored. With `last`, those are all, a partial one too."""
        padding = -(len(self._pending) - CONTEXT + len(samples)) % FRAME if last else 0
        self._pending = np.concatenate([self._pending, samples, np.zeros(padding, np.float32)])
        unmeasured = self._pending[CONTEXT + (len(self._levels) - _REACH) * FRAME :]
        self._levels = np.concatenate([self._levels, frame_levels(unmeasured), np.zeros(_REACH * last, np.float32)])
        scores = [np.zeros(0, np.float32)]
        while (ready := len(self._levels) - 2 * _REACH) > 0:
            scores.append(self._score(min(ready, _FRAMES_PER_RUN)))
        return np.concatenate(scores)

    def _score(self, count: int) -> np.ndarray:
        frames = _levelled(self._pending, self._levels[: count + 2 * _REACH])
        self._pending, self._levels = self._pending[count * FRAME :], self._levels[count:]
        return self._network(frames)


class LiveDetector:
    """Scores each frame as it arrives, with a gain that knows only the past."""

    def __init__(self) -> None:
        self._network = Silero()
        self._context = np.zeros(CONTEXT, np.float32)
        self._levels = np.zeros(_REACH, np.float32)

    def push(self, samples: np.ndarray) -> np.ndarray:
        """The probabilities of one or more whole frames."""
        audio, levels = np.concatenate([self._context, samples]), np.concatenate([self._levels, frame_levels(samples)])
        self._context, self._levels = audio[-CONTEXT:], levels[-_REACH:]
        # With no speech in sight to set the gain, background would be lifted so far that no word could rise from it.
        recent = levels[levels > 0][-_BACKGROUND_FRAMES:]
        levels = np.maximum(levels, _HEADROOM * recent.min()) if len(recent) else levels
        return self._network(_levelled(audio, np.concatenate([levels, np.zeros(_REACH, np.float32)])))


def _levelled(samples: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """The network's input for each frame that has `_REACH` levels on both sides. `samples` start with its context."""
    gains = _gains(levels)
    frames = sliding_window_view(samples, CONTEXT + FRAME)[::FRAME][: len(gains)]
    return (frames - frames.mean(axis=1, keepdims=True)) * gains[:, None]


def _gains(levels: np.ndarray) -> np.ndarray:
    """The gain of each frame that has `_REACH` levels on both sides.

    It brings the loudest frame within reach to a fixed level, which keeps the rise from background to speech that the
    network listens for. Where everything nearby is far quieter than that frame, it lifts further, for a quiet speaker.
    """
    around = sliding_window_view(levels, 2 * _REACH + 1)
    nearby = (around[:, : len(_NEARBY)] * _NEARBY).max(axis=1)
    reference = np.minimum((around * _WIDE).max(axis=1), _KEPT_RANGE * nearby)
    return _TARGET_LEVEL / np.maximum(reference, _SILENT_LEVEL)


def frame_levels(samples: np.ndarray) -> np.ndarray:
    """The standard deviation of each whole frame."""
    frames = samples[: len(samples) // FRAME * FRAME].reshape(-1, FRAME)
    centred = frames - frames.mean(axis=1, keepdims=True)
    return np.sqrt(np.einsum("fs,fs->f", centred, centred) / FRAME)


@cache
def _session() -> "InferenceSession":
    """Runs on the calling thread alone, and may be called from many at once."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(GRAPH_PATH.read_bytes(), options, providers=["CPUExecutionProvider"])
