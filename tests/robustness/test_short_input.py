"""Ten milliseconds, and a single sample, through every feature."""

import json

import numpy as np
import pytest
from audio.media import encode, sweep
from typer.testing import CliRunner

from whisperjet.cli import app

FEATURES = [
    {},
    {"beam_size": 3},
    {"word_timestamps": True},
    {"word_timestamps": True, "padding": "none"},
    {"long_form": "sequential"},
    {"padding": "full"},
    {"timestamps": False},
    {"task": "translate", "language": "de"},
    {"multilingual": True},
    {"prompt": "Hello.", "hotwords": "garden"},
    {"temperature": 0.8, "best_of": 2},
    {"ranges": [(0, 0.001)]},
]


@pytest.fixture(params=[1, 160])
def blip(request):
    return sweep(1)[100 : 100 + request.param]


def test_voice_detection_finds_no_speech(loaded, blip):
    for options in FEATURES:
        result = loaded().transcribe(blip, **options)
        assert (result.text, result.duration) == ("", len(blip) / 16_000)
    assert [result.text for result in loaded().transcribe_many([blip, encode(blip)])] == ["", ""]
    assert not any(update.text for update in loaded().live([blip]))


@pytest.mark.parametrize("options", FEATURES, ids=str)
def test_whatever_the_model_hears_lies_inside_the_recording(loaded, blip, options):
    unchecked = {"vad": False, "no_speech_threshold": None, "temperature": 0, "max_tokens": 6}
    result = loaded().transcribe(blip, **unchecked | options)
    assert result.duration == len(blip) / 16_000
    for segment in result.segments:
        assert all(0 <= part.start <= part.end <= result.duration for part in (segment, *(segment.words or ())))


def test_live_without_voice_detection(loaded, blip):
    stream = loaded().live([blip], vad=False, max_tokens=6, temperature=0)
    assert all(segment.end <= 0.01 for update in stream for segment in update.segments)
    assert stream.duration == len(blip) / 16_000


@pytest.mark.parametrize("frames", [2, 3000])
def test_the_stages(loaded, blip, frames):
    model = loaded()
    memory = model.cross(states := model.encode(model.log_mel(blip)[:, :frames]))
    assert states.shape == (frames // 2, 384)
    assert np.isfinite(model.logits(memory, [model.checkpoint.vocabulary.sot])).all()
    assert model.decode(memory, max_tokens=6, temperature=0).duration == frames / 100


@pytest.mark.parametrize(("kind", "rate"), [("wav", 8000), ("wav", 44_100), ("flac", 48_000), ("webm", 48_000)])
def test_files_give_empty_transcripts_in_every_format(loaded, blip, kind, rate, tmp_path):
    loaded()
    (path := tmp_path / f"blip.{kind}").write_bytes(encode(np.stack([blip, blip]), kind, rate))
    done = CliRunner().invoke(app, ["transcribe", str(path), "-m", "tiny", "-f", "all", "-o", str(tmp_path / "out")])
    assert done.exit_code == 0, done.output
    assert json.loads((tmp_path / "out/blip.json").read_text())["segments"] == []
    assert (tmp_path / "out/blip.srt").read_text().strip() == ""
