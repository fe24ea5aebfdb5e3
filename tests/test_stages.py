from dataclasses import replace

import numpy as np
import pytest
import torch
from oracles import silence

from whisperjet import AudioError, Model, OptionError
from whisperjet.audio.sample import SAMPLE_PATH, SAMPLE_TEXT
from whisperjet.backends.choose import choose, make_runner


@pytest.fixture(scope="module")
def states(loaded):
    return loaded().encode(loaded().log_mel(SAMPLE_PATH))


@pytest.mark.parametrize(
    "convert",
    [np.float16, np.float64, lambda x: torch.from_numpy(x).bfloat16()[None], np.asfortranarray],
)
def test_any_float_array_decodes(loaded, states, convert):
    result = loaded().decode(loaded().cross(convert(states)), word_timestamps=True, beam_size=2)
    assert (result.text.replace(",", ""), result.language) == (SAMPLE_TEXT, "en")
    assert result.words[-1].start == pytest.approx(8.1, abs=0.4)


def test_many_memories_can_be_held_at_once(loaded, states):
    memories = [loaded().cross(states) for _ in range(12)]
    assert loaded().decode(memories[0]) == loaded().decode(memories[-1])


def test_no_padding_encodes_the_audio_alone(loaded):
    model = loaded()
    short = model.encode(model.log_mel(SAMPLE_PATH)[:, :880])
    assert short.shape == (440, 384)
    assert "morning train" in model.transcribe(SAMPLE_PATH, padding="none").text


@pytest.mark.parametrize(
    ("stage", "array", "message"),
    [
        ("encode", np.zeros((128, 3000)), r"\(128, 3000\).*\(80, 3000\)"),
        ("encode", np.zeros((3000, 80)), r"\(3000, 80\).*\(80, 3000\)"),
        ("encode", np.zeros(80), r"\(80,\).*\(80, 3000\)"),
        ("cross", np.zeros((1500, 512)), r"\(1500, 512\).*\(1500, 384\)"),
        ("cross", np.zeros((2, 1500, 384)), r"\(2, 1500, 384\).*\(1500, 384\)"),
        ("cross", np.zeros((1500, 384), int), "must be floats"),
        ("cross", np.full((1500, 384), np.nan), "NaN"),
        ("decode", np.zeros((1500, 384)), r"what cross\(\) returns"),
    ],
)
def test_wrong_arrays(loaded, stage, array, message):
    with pytest.raises(OptionError, match=message):
        getattr(loaded(), stage)(array)


def test_other_mistakes(loaded, states):
    memory = loaded().cross(states)
    with pytest.raises(OptionError, match=r"\(4, 2, 1500, 384\).*\(6, 2, 1500, 512\)"):
        loaded("base").decode(memory)
    with pytest.raises(OptionError, match="outside the vocabulary"):
        loaded().logits(memory, [50258, 60000])
    with pytest.raises(OptionError, match="vad concerns the audio"):
        loaded().decode(memory, vad=False)
    with pytest.raises(AudioError, match="over 30 s"):
        loaded().log_mel(silence(31))


@pytest.mark.parametrize("half", ["encoder", "decoder"])
def test_one_half_never_reads_the_other(loaded, states, half):
    whole, read = loaded().checkpoint, set()
    watched = replace(whole, read_matrix=lambda name: read.add(name.partition(".")[0]) or whole.matrix(name))
    with Model(watched, make_runner(watched, choose("cpu"))) as model:
        model.encode(model.log_mel(SAMPLE_PATH)) if half == "encoder" else model.decode(model.cross(states))
    assert read == {half}
