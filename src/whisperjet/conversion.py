"""Conversion's last steps: what a model needs stored with it, and the proof that the folder says the same thing."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from whisperjet import calibration
from whisperjet.audio.decode import AudioSource, Recording
from whisperjet.audio.files import find_recordings
from whisperjet.audio.sample import SAMPLE_TEXT, sample_audio
from whisperjet.audio.windows import cut_windows
from whisperjet.backends.choose import Target, choose, make_runner
from whisperjet.calibration import Reference
from whisperjet.checkpoint import Checkpoint, Settings, Vocabulary, convert_folder, open_folder, write_settings
from whisperjet.dims import SAMPLE_RATE
from whisperjet.errors import AudioError, DeviceError, ModelError
from whisperjet.folding import Folding
from whisperjet.model import Model
from whisperjet.options import Options
from whisperjet.progress import SILENT, Progress
from whisperjet.transcribe.fallback import plausibly_timed
from whisperjet.transcribe.words import letters

MAX_CLIPS = 16
CLIP_SAMPLES = 12 * SAMPLE_RATE
"""Longer audio leaves too little padding to measure."""
ALIKE = 0.7
"""The share of characters in common at which two transcripts say the same thing."""


def divergence_limit(precision: str) -> float:
    """The KL divergence per token from float32 that rounding can't explain."""
    return 1.0 if precision == "int4" else 0.1


def convert(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    precision: str = "int8",
    calibrate: AudioSource | Iterable[AudioSource] = (),
    language: str | None = None,
    timestamps: bool = True,
    revision: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    progress: Progress = SILENT,
) -> Path:
    """Writes a complete model folder. `calibrate` is typical speech, on which folding is measured."""
    target = choose("cpu", "numba", precision, cache_dir=cache_dir)
    finish = Finisher(target, progress, _calibration_clips(calibrate), language, timestamps, announce=True)
    return convert_folder(source, output, precision, finish, revision, cache_dir, progress)


def as_recordings(audio: AudioSource | Iterable[AudioSource]) -> list[AudioSource]:
    """One recording or many, with folders opened."""
    single = isinstance(audio, str | bytes | os.PathLike | np.ndarray) or hasattr(audio, "read")
    given: Any = [audio] if single else audio
    found: list[AudioSource] = []
    for item in given:
        is_folder = isinstance(item, str | os.PathLike) and os.path.isdir(item)
        if not (inside := find_recordings(Path(item)) if is_folder else [item]):
            raise AudioError(f"{item}: no audio or video files in this folder")
        found += inside
    return found


def _calibration_clips(audio: AudioSource | Iterable[AudioSource]) -> list[np.ndarray]:
    """Spread over the recordings, since neighbours in a folder tend to share a speaker."""
    recordings, clips = as_recordings(audio), list[np.ndarray]()
    stride = max(len(recordings) // MAX_CLIPS, 1)
    order = sorted(range(len(recordings)), key=lambda index: index % stride)
    for done, index in enumerate(order):
        if (share := math.ceil((MAX_CLIPS - len(clips)) / (len(order) - done))) == 0:
            break
        with Recording(recordings[index]) as blocks:
            for window in islice(cut_windows(blocks), share):
                clips.append(window.samples[max(window.speech[0][0] - SAMPLE_RATE // 4, 0) :][:CLIP_SAMPLES])
    if recordings and not clips:
        raise AudioError("the calibration audio holds no speech")
    return clips


@dataclass(frozen=True, eq=False)
class Finisher:
    """Runs on the written folder, before it is moved into place."""

    target: Target
    progress: Progress = SILENT
    clips: Sequence[np.ndarray] = ()
    language: str | None = None
    timestamps: bool = True
    announce: bool = False
    """Whether to say how the check went even if all is well."""

    def __call__(self, source: Checkpoint, folder: Path) -> None:
        task, language = f"Checking {source.name}", source.settings.language
        if self.language is not None:
            language = source.vocabulary.language_code(self.language)
        timestamps = source.settings.timestamps and self.timestamps
        measured = calibration.measured_foldings().get(source.settings.official or "")
        settings = replace(source.settings, language=language, timestamps=timestamps, folding=measured)
        self.progress.update(task, 0, 2)
        known = settings.official in calibration.measured_foldings() and not self.clips
        if known and self.announce and measured is None:
            self.progress.note(f"Folding changes {source.name} too much, so its padding is not folded")
        if not (known and self._says_the_sample(folder, settings)):
            self._measure(source, folder, settings, task)
        self.progress.update(task, 2, 2)

    def _says_the_sample(self, folder: Path, settings: Settings) -> bool:
        """The measured models give the sample's exact text in float32, so a folder that does too needs no rerun."""
        write_settings(folder, settings)
        with self._load(open_folder(folder)) as converted:
            right = calibration.listen(converted, sample_audio(), "en", padding="fold").result.text == SAMPLE_TEXT
        if right and self.announce:
            self.progress.note(f"Checked: {converted.precision} gives the source's text for the sample clip")
        return right

    def _measure(self, source: Checkpoint, folder: Path, settings: Settings, task: str) -> None:
        with self._load(replace(source, settings=settings)) as exact:
            settings, sample = self._calibrate(exact)
            expected = calibration.forced_logits(exact, sample, settings.folding)
        del exact  # its weights are the largest thing in memory
        write_settings(folder, settings)
        self.progress.update(task, 1, 2)
        with self._load(open_folder(folder)) as converted:
            self._compare(converted, sample, expected)

    @contextmanager
    def _load(self, checkpoint: Checkpoint) -> Iterator[Model]:
        runner = make_runner(checkpoint, replace(self.target, precision=None), progress=self.progress)
        with Model(checkpoint, runner) as model:
            try:
                yield model
            except DeviceError as error:
                raise ModelError(f"{checkpoint.name} fails on speech in {checkpoint.precision}: {error}") from error

    def _calibrate(self, exact: Model) -> tuple[Settings, Reference]:
        """The settings to store, and what the source makes of the sample clip with them."""
        settings = exact.checkpoint.settings
        if settings.official in calibration.measured_foldings() and not self.clips:
            return settings, calibration.listen(exact, sample_audio(), "en", padding="fold")
        references = [calibration.listen(exact, clip) for clip in self.clips or [sample_audio()]]
        if settings.timestamps and not settings.official:
            plain = [calibration.listen(exact, each.samples, timestamps=False) for each in references]
            if _forgot_timestamps(references, plain, exact.checkpoint.vocabulary):
                self.progress.note(
                    f"{exact.checkpoint.name} goes wrong with timestamps, so its times come from windows"
                )
                settings, references = replace(settings, timestamps=False), plain
        sample = (
            calibration.listen(exact, sample_audio(), timestamps=settings.timestamps) if self.clips else references[0]
        )
        return replace(settings, folding=self._fold(exact, references)), sample

    def _understood(self, reference: Reference) -> bool:
        if not self.clips:
            return is_the_sample(reference.result.text)
        return _passes(reference)

    def _fold(self, exact: Model, references: list[Reference]) -> Folding | None:
        name, usable = exact.checkpoint.name, [reference for reference in references if self._understood(reference)]
        if 2 * len(usable) <= len(references):
            self.progress.note(
                f"{name} can't transcribe its calibration audio, so its padding is not folded"
                if self.clips
                else f"For faster short clips, convert {name} with --calibrate and a few of your recordings: "
                "it can't transcribe the English sample clip, on which folding is otherwise measured"
            )
            return None
        relative, least = exact.checkpoint.settings.relative or "", 0
        measured = calibration.measured_foldings().get(relative, calibration.CAUTIOUS)
        if not self.clips:  # one clean clip flatters folding, so it can't allow more than real speech did
            if measured is None:
                self.progress.note(
                    f"{name} is shaped like {relative}, so its padding is not folded without --calibrate"
                )
                return None
            least = measured.runs
        cluster = (measured or calibration.CAUTIOUS).cluster
        found, kl = calibration.calibrate(exact, usable, cluster, least, progress=self.progress)
        if found is None:
            self.progress.note(f"Folding changes {name} too much (KL {kl:.4f} a token), so its padding is not folded")
        else:
            self.progress.note(f"{name} folds its padding into {found.runs} runs (KL {kl:.4f} a token)")
        return found

    def _compare(self, converted: Model, sample: Reference, expected: np.ndarray) -> None:
        name, precision, folded = converted.checkpoint.name, converted.precision, converted.checkpoint.settings.folding
        kl = float(
            calibration.divergence(expected, calibration.forced_logits(converted, sample, folded)).mean().clip(0)
        )
        text = calibration.listen(converted, sample.samples, sample.result.language, padding="fold").result.text
        if not kl <= divergence_limit(precision):
            fault = f"KL {kl:.2f} a token; {text!r} for {sample.result.text!r}"
            advice = "" if precision == "float32" else "; use a higher precision"
            raise ModelError(f"{name} in {precision} doesn't match its source on the sample clip ({fault}){advice}")
        if text != sample.result.text and is_the_sample(sample.result.text):
            self.progress.note(
                f"{precision} hears the sample as {text!r}, and float32 as {sample.result.text!r} (KL {kl:.4f} a token)"
            )
        elif self.announce:
            how = "gives the source's text for" if text == sample.result.text else "is close to the source on"
            self.progress.note(f"Checked: {precision} {how} the sample clip (KL {kl:.4f} a token)")


def likeness(one: str, other: str) -> float:
    return SequenceMatcher(None, letters(one), letters(other), autojunk=False).ratio()


def is_the_sample(text: str) -> bool:
    """A model for another language says anything at the English sample, and rounding changes what."""
    return likeness(text, SAMPLE_TEXT) >= ALIKE


def _passes(reference: Reference) -> bool:
    """Whether there is text, and all of it passes the default quality checks."""
    segments, limits = reference.result.segments, Options()
    return bool(segments) and all(
        segment.avg_logprob >= (limits.logprob_threshold or 0)
        and segment.compression_ratio <= (limits.compression_ratio_threshold or 0)
        for segment in segments
    )


def _forgot_timestamps(timed: list[Reference], plain: list[Reference], vocabulary: Vocabulary) -> bool:
    """Such a model says other things with timestamps, or the right things at impossible times."""
    spoiled = [
        _passes(without)
        and not (
            _passes(one)
            and likeness(one.result.text, without.result.text) >= ALIKE
            and plausibly_timed(one.tokens[one.start + 1 :], vocabulary)
        )
        for one, without in zip(timed, plain, strict=True)
    ]
    return sum(spoiled) > len(spoiled) / 4
