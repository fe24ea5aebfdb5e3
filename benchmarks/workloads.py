"""What is raced: a set of short clips, and chapters joined into long recordings."""

import math
import wave
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path

import numpy as np

from whisperjet.audio.decode import read_audio
from whisperjet.dims import SAMPLE_RATE, WINDOW_SAMPLES
from whisperjet.evaluate.utterance import Utterance


@dataclass(frozen=True)
class Recording:
    path: Path
    text: str
    seconds: float


def clips(utterances: Sequence[Utterance], seconds: float) -> list[Recording]:
    """Utterances that fit one window, until they last `seconds`.

    Speed on clips depends on their length. Steps of the golden ratio through the utterances, shortest first, give even
    a small draw the spread of lengths that the whole set has.
    """
    remaining, quantile = sorted(utterances, key=lambda utterance: len(utterance.text)), 0.5
    chosen: list[Recording] = []
    while remaining and sum(clip.seconds for clip in chosen) < seconds:
        utterance = remaining.pop(int(quantile * len(remaining)))
        quantile = (quantile + (5**0.5 - 1) / 2) % 1
        audio = utterance.audio
        if isinstance(audio, Path) and (length := len(read_audio(audio))) <= WINDOW_SAMPLES:
            chosen.append(Recording(audio, utterance.text, length / SAMPLE_RATE))
    return chosen


def shortest(utterances: Sequence[Utterance], count: int) -> list[Recording]:
    return clips(sorted(utterances, key=lambda utterance: len(utterance.text))[:count], math.inf)


def stored(path: Path) -> Recording:
    return Recording(path, path.with_suffix(".txt").read_text("utf-8"), len(read_audio(path)) / SAMPLE_RATE)


def chapters(utterances: Sequence[Utterance], folder: Path, count: int | None, seconds: float) -> list[Recording]:
    """The first `count` chapters as WAV files in `folder`, each ending with the utterance that passes `seconds`."""
    grouped = groupby(utterances, key=lambda utterance: utterance.id.rpartition("-")[0])
    return [
        join(chapter, folder / f"chapter-{index}.wav", seconds)
        for index, (_, chapter) in enumerate(islice(grouped, count))
    ]


def join(utterances: Iterable[Utterance], path: Path, seconds: float) -> Recording:
    texts = []
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        for utterance in utterances:
            samples = np.round(read_audio(utterance.audio) * 32768).clip(-32768, 32767)
            file.writeframes(samples.astype("<i2").tobytes())
            texts.append(utterance.text)
            if file.tell() >= seconds * SAMPLE_RATE:
                break
        return Recording(path, " ".join(texts), file.tell() / SAMPLE_RATE)
