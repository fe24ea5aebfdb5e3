"""Live audio, from chunks to turns."""

import io
import struct
import wave
from itertools import pairwise

import av
import numpy as np
import pytest

from whisperjet import AudioError, OptionError
from whisperjet.audio.decode import read_audio
from whisperjet.audio.raw import read_chunks
from whisperjet.audio.sample import sample_audio
from whisperjet.audio.turns import Ended, Pacing, Started, TurnCutter
from whisperjet.audio.windows import Window, speech_spans

RATE = 16_000
SPEECH = sample_audio()
PCM = np.round(SPEECH * 32767).astype("<i2")


def split(data, seed, count=60):
    edges = [0, *sorted(np.random.default_rng(seed).integers(len(data), size=count)), len(data)]
    return [data[start:stop] for start, stop in pairwise(edges)]


def decoded(chunks, rate=None, channels=None):
    return np.concatenate(list(read_chunks(chunks, rate, channels)))


def cut(chunks, vad=True, **pacing):
    cutter = TurnCutter(Pacing(**pacing), vad)
    return [event for chunk in chunks for event in cutter.push(chunk)] + list(cutter.flush())


def windows(events):
    found = (event.window if isinstance(event, Ended) else event for event in events)
    return [window for window in found if isinstance(window, Window)]


class Pipe(io.BytesIO):
    def seekable(self):
        return False


def piped_wav(codec, rate, layout):
    """As FFmpeg writes to a pipe: with tags before the samples, and no sizes."""
    with av.open(pipe := Pipe(), "w", "wav") as container:
        stream = container.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(PCM[None], "s16", "mono")
        frame.sample_rate = RATE
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return pipe.getvalue()


def saved_wav():
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(PCM.tobytes())
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("codec", "rate", "layout"),
    [
        ("pcm_u8", 8000, "mono"),
        ("pcm_s16le", 44_100, "stereo"),
        ("pcm_s24le", 22_050, "5.1"),
        ("pcm_s32le", 48_000, "stereo"),
        ("pcm_f32le", 16_000, "mono"),
        ("pcm_mulaw", 8000, "mono"),
    ],
)
def test_a_wav_stream_gives_its_files_samples_however_it_is_split(codec, rate, layout):
    data = piped_wav(codec, rate, layout)
    whole = decoded([data])
    assert np.array_equal(decoded([*split(data[:200], 0), *split(data[200:], 1)]), whole)
    expected = read_audio(data)
    assert len(whole) == len(expected)
    assert np.corrcoef(whole, expected)[0, 1] > 0.999


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0x80000000, 0xFFFFFFFF])
def test_a_recorder_that_cannot_know_the_size_is_read_to_the_end(size):
    data = saved_wav()
    assert np.array_equal(decoded([data[:40] + struct.pack("<I", size) + data[44:]]), PCM / 32768)


def test_tags_after_a_saved_files_samples_are_not_sound():
    assert np.array_equal(decoded(io.BytesIO(saved_wav() + b"LIST\4\0\0\0INFO")), PCM / 32768)


def test_bytes_and_arrays_agree():
    stereo = np.stack([PCM, -PCM], axis=1)
    expected = decoded(split(stereo.tobytes(), 0), 24_000, 2)
    assert abs(len(expected) - len(PCM) * 2 / 3) < 1
    assert expected.std() > 0.9 * SPEECH.std()
    assert np.array_equal(decoded(split(stereo, 1), 24_000, 2), expected)
    assert np.array_equal(decoded(split(stereo / 32768, 2), 24_000, 2), expected)


@pytest.mark.parametrize(
    ("chunks", "given", "error", "message"),
    [
        (PCM, {}, OptionError, "iterator of chunks"),
        ("talk.wav", {}, OptionError, "iterator of chunks"),
        ([PCM], {"rate": 16}, OptionError, "sample rate"),
        ([PCM], {"channels": 0}, OptionError, "channels"),
        ([np.zeros((100, 2))], {}, AudioError, r"channels=1.*\(100, 2\)"),
        ([PCM.astype("i4")], {}, AudioError, "float or int16"),
        ([PCM.astype("f4")], {}, AudioError, "between -1 and 1"),
        ([np.full(9, np.nan)], {}, AudioError, "NaN"),
        ([PCM, b"ab"], {}, AudioError, "all arrays or all bytes"),
        ([b"ab", PCM], {}, AudioError, "started as bytes"),
        ([b"OggS" + bytes(99)], {}, AudioError, "another format"),
        ([saved_wav()[:30]], {}, AudioError, "cut short"),
        ([saved_wav()[:20] + bytes(16) + saved_wav()[36:99]], {}, AudioError, "damaged"),
        ([saved_wav()], {"rate": 8000}, AudioError, "header says 16000"),
        ([piped_wav("adpcm_ms", RATE, "mono")], {}, AudioError, "must be PCM"),
    ],
)
def test_bad_input_is_named(chunks, given, error, message):
    with pytest.raises(error, match=message):
        decoded(chunks, **given)


@pytest.mark.parametrize("gain", [1, 0.002])
def test_turns_hold_the_speech_at_any_level(gain):
    audio = np.tile(np.pad(SPEECH, RATE), 3) * np.float32(gain)
    events = cut([audio], pause=1)
    assert [type(event) for event in events] == [Started, Ended] * 3
    for start, stop in speech_spans(audio):
        assert any(each.start <= start and stop <= each.start + len(each.samples) for each in windows(events))


def test_a_turn_ends_as_soon_as_its_pause_has_passed():
    end = speech_spans(np.pad(SPEECH, (0, RATE)))[-1][1]
    audio = np.pad(SPEECH, (0, RATE))[: end + round(0.65 * RATE)]
    assert isinstance(list(TurnCutter(Pacing()).push(audio))[-1], Ended)
    assert isinstance(list(TurnCutter(Pacing(pause=1)).push(audio))[-1], Started)


@pytest.mark.parametrize("vad", [True, False])
def test_unbroken_speech_is_cut_without_loss_however_it_is_split(vad):
    audio = np.tile(SPEECH, 70 * RATE // len(SPEECH))
    found = windows(cut([audio], vad, pause=5))
    assert len(found) >= 3
    assert max(len(window.samples) for window in found) <= 30 * RATE
    joined = np.concatenate([window.samples for window in found])
    assert np.array_equal(joined, audio[found[0].start :][: len(joined)])
    assert len(audio) - len(joined) < RATE
    again = windows(cut(split(audio, 0, 500), vad, pause=5))
    assert [(each.start, each.speech) for each in again] == [(each.start, each.speech) for each in found]


@pytest.mark.parametrize("level", [0, 1e-4, 0.2])
def test_noise_starts_no_turn(level):
    assert cut([np.random.default_rng(0).normal(0, level, 35 * RATE).astype("f4")]) == []
