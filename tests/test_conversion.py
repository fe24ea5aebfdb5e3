"""Conversion's calibration and self-check, on real weights."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoint import sources

import whisperjet
from whisperjet import calibration, conversion
from whisperjet.audio.sample import SAMPLE_PATH, SAMPLE_TEXT, sample_audio
from whisperjet.checkpoint import Matrix, open_folder, quantize
from whisperjet.conversion import likeness
from whisperjet.errors import AudioError, ModelError, OptionError
from whisperjet.folding import Folding

CLIPS = Path(__file__).parent / "clips"
FIRST_TIMESTAMP = 50364


class Notes(list):
    note = list.append

    def update(self, *progress):
        pass


@pytest.fixture
def output(tmp_path):
    yield tmp_path / "converted" / "model"
    shutil.rmtree(tmp_path)


def convert(source, output, **options):
    output.parent.mkdir(exist_ok=True)
    whisperjet.convert(source, output, progress=(notes := Notes()), **options)
    return open_folder(output).settings, "\n".join(notes)


def refused(source, output, error, match, **options):
    with pytest.raises(error, match=match):
        convert(source, output, **options)
    assert not list(output.parent.iterdir())


def fine_tune(output, change, repo=sources.TINY):
    network = sources.tiny(repo)
    with torch.no_grad():
        change(network.model)
    network.save_pretrained(folder := output.parents[1] / "tuned")
    return folder


def test_a_stored_language_and_timestamps_are_honoured_and_the_check_is_reported(output):
    _, notes = convert("tiny", output, language="German", timestamps=False)
    assert "Checked: int8 gives the source's text" in notes
    with whisperjet.load(output, device="cpu") as model:
        assert model.transcribe(CLIPS / "morning.flac", temperature=0).language == "de"
        plain, timed = (model.transcribe(SAMPLE_PATH, language="en", timestamps=choice) for choice in (None, True))
    assert likeness(plain.text, SAMPLE_TEXT) > 0.95
    assert max(plain.segments[0].tokens) < FIRST_TIMESTAMP <= timed.segments[0].tokens[0]


def test_a_mismatch_with_float32_leaves_no_folder(output, monkeypatch):
    def scrambled(weights, kind):
        matrix = quantize(weights, kind)
        return Matrix(kind, matrix.values[::-1].copy(), matrix.scales) if kind == "int8" else matrix

    monkeypatch.setattr("whisperjet.checkpoint.model.quantize", scrambled)
    refused("tiny", output, ModelError, "doesn't match its source on the sample clip")


@pytest.mark.parametrize(
    ("value", "precision", "match"),
    [
        (float("nan"), "int8", "NaN"),
        pytest.param(1e6, "float16", "too large", marks=pytest.mark.slow),
        pytest.param(3e38, "float32", "overflowed", marks=pytest.mark.slow),
    ],
)
def test_nan_and_overflow_are_model_errors(output, value, precision, match):
    source = fine_tune(output, lambda model: model.decoder.layers[0].fc2.weight.fill_(value))
    refused(source, output, ModelError, match, precision=precision)


def test_bad_calibration_audio_and_languages_are_refused(output):
    refused("tiny", output, AudioError, "no speech", calibrate=[np.zeros(32000, np.float32)])
    refused("tiny", output, AudioError, "no audio or video files", calibrate=output.parent)
    refused("tiny", output, OptionError, "Klingon", language="Klingon")


def test_calibration_audio_is_drawn_from_every_recording(monkeypatch):
    monkeypatch.setattr(conversion, "MAX_CLIPS", 2)
    long, short = np.tile(sample_audio(), 10), sample_audio()[:32000]
    lengths = [len(clip) for clip in conversion._calibration_clips([long, short])]
    assert lengths[0] == conversion.CLIP_SAMPLES
    assert lengths[1] <= len(short)
    assert len(conversion._calibration_clips(io.BytesIO(SAMPLE_PATH.read_bytes()))) == 1


@pytest.mark.slow
def test_a_model_that_cannot_transcribe_the_sample_is_not_folded(output):
    settings, notes = convert(fine_tune(output, lambda model: model.encoder.conv1.weight.zero_()), output)
    assert settings.folding is None
    assert "can't transcribe the English sample clip" in notes


def zeroed(model):
    model.decoder.embed_tokens.weight[FIRST_TIMESTAMP:] = 0


def scrambled(model):
    rows = model.decoder.embed_tokens.weight[FIRST_TIMESTAMP:]
    rows[:] = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def random(model):
    rows = model.decoder.embed_tokens.weight[FIRST_TIMESTAMP:]
    rows[:] = rows.std() * torch.randn(rows.shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("forget", [zeroed, *(pytest.param(f, marks=pytest.mark.slow) for f in (scrambled, random))])
def test_a_fine_tune_that_never_saw_timestamps_still_gives_a_right_transcript(output, forget):
    settings, notes = convert(fine_tune(output, forget), output)
    assert not settings.timestamps
    assert "times come from windows" in notes
    clip, gap = sample_audio(), 35
    with whisperjet.load(output, device="cpu") as model:
        result = model.transcribe(np.concatenate([clip, np.zeros(gap * 16000, np.float32), clip]))
    assert likeness(result.text, 2 * SAMPLE_TEXT) == 1
    assert result.text.startswith("The")
    seconds = len(clip) / 16000
    times = [time for segment in result.segments for time in (segment.start, segment.end)]
    assert times == pytest.approx([0, seconds, seconds + gap, 2 * seconds + gap], abs=1)


@pytest.mark.slow
def test_a_fine_tune_is_folded_no_further_than_its_relative(output, monkeypatch):
    monkeypatch.setattr(calibration, "measured_foldings", lambda: {"tiny.en": Folding((), 96, 4)})
    settings, notes = convert(fine_tune(output, lambda _: None, f"{sources.TINY}.en"), output)
    assert settings.timestamps
    assert (settings.folding.runs, settings.folding.cluster) == (96, 4)
    assert f"into {settings.folding.runs} runs" in notes


@pytest.mark.slow
def test_calibration_keeps_folding_within_its_bound_on_the_given_audio(output):
    recordings = [CLIPS / "kitchen.mp3", CLIPS / "letter.m4a"]
    settings, notes = convert("base", output, precision="float32", calibrate=recordings)
    assert f"into {settings.folding.runs} runs" in notes
    assert settings.folding != calibration.measured_foldings()["base"]
    with whisperjet.load(output, device="cpu") as model:
        for recording in recordings:
            assert model.transcribe(recording).text == model.transcribe(recording, padding="full").text
