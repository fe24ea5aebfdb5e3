"""`Model.live`, with the real tiny model."""

import gc
import itertools
import threading
import time

import numpy as np
import pytest

from whisperjet import AudioError, OptionError
from whisperjet.audio.decode import read_audio
from whisperjet.audio.sample import SAMPLE_TEXT, sample_audio
from whisperjet.evaluate.datasets import read_dataset
from whisperjet.evaluate.scoring import error_rate, score
from whisperjet.transcribe.live import READ_AHEAD

RATE = 16_000


@pytest.fixture(scope="module")
def model(loaded):
    return loaded()


@pytest.fixture(scope="module")
def talk(spoken):
    paths = list(spoken)[1:3]
    return np.concatenate([np.pad(read_audio(path), RATE) for path in paths]), " ".join(map(spoken.get, paths))


def finals(updates):
    return [segment for update in updates for segment in update.segments]


def text_of(updates):
    return "".join(update.text for update in updates if update.final)


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def in_step(model, audio, **options):
    """Each chunk comes once the engine has dealt with the one before, as a microphone's would on an idle machine."""

    def chunks():
        for start in range(0, len(audio), RATE // 5):
            yield audio[start : start + RATE // 5]
            wait_for(lambda start=start: stream.duration * RATE >= start and model.lane.has_room)
            time.sleep(0.002)

    stream = model.live(chunks(), **options)
    return stream


def test_partials_come_first_and_finals_do_not_depend_on_pacing(model, talk):
    audio, text = talk
    stream = in_step(model, audio, word_timestamps=True)
    updates = list(stream)
    assert not updates[0].final
    assert updates[0].text.startswith(" Please")
    assert updates[-1].final
    assert score(text, text_of(updates)).errors <= 3
    assert (stream.language, stream.duration) == ("en", len(audio) / RATE)
    at_once = list(model.live([audio], word_timestamps=True, partials=False))
    assert at_once == [update for update in updates if update.final]


def test_times_are_on_the_streams_clock(model, talk):
    live = [word for segment in finals(model.live([talk[0]], word_timestamps=True)) for word in segment.words]
    whole = model.transcribe(talk[0], word_timestamps=True).words
    times = [time for word in live for time in (word.start, word.end)]
    assert times == sorted(times)
    assert np.median([abs(ours.end - theirs.end) for ours, theirs in zip(live, whole, strict=True)]) < 0.1


def test_unbroken_speech_loses_and_doubles_nothing(model, spoken):
    clips = [*spoken, *reversed(spoken)]
    audio = np.concatenate([*map(read_audio, clips)])
    updates = list(model.live([audio], pause=5, language="en", partials=False))
    assert len(updates) > 1
    text = " ".join(map(spoken.get, clips))
    assert len(score(text, text_of(updates)).hypothesis) == len(score(text, model.transcribe(audio).text).hypothesis)


def test_a_repeated_phrase_comes_once_each_time(model, spoken):
    path, text = next(iter(spoken.items()))
    updates = model.live([np.tile(np.pad(read_audio(path), RATE), 8)], partials=False)
    assert [update.text.strip() for update in updates] == [text] * 8


def test_a_fast_source_is_held_back_and_a_dropped_stream_lets_go(model):
    taken = itertools.count()
    stream = model.live(np.pad(sample_audio(), RATE) for _ in taken)
    assert score(SAMPLE_TEXT, next(update for update in stream if update.final).text).errors <= 1
    time.sleep(0.2)
    assert (next(taken) - 3) * (len(sample_audio()) + 2 * RATE) < READ_AHEAD
    gc.disable()
    try:
        stream = None
        wait_for(lambda: all(thread.name != "whisperjet-live" for thread in threading.enumerate()))
    finally:
        gc.enable()


def test_stop_gives_the_last_words_of_a_source_that_never_ends(model):
    release = threading.Event()

    def microphone():
        yield sample_audio()
        stream.stop()
        release.wait()

    stream = model.live(microphone())
    assert score(SAMPLE_TEXT, text_of(stream)).errors <= 1
    release.set()


def test_the_words_before_a_bad_chunk_are_kept(model):
    updates = []
    with pytest.raises(AudioError, match="NaN"):
        updates.extend(model.live([sample_audio(), np.full(9, np.nan)]))
    assert score(SAMPLE_TEXT, text_of(updates)).errors <= 1


@pytest.mark.parametrize("option", [{"ranges": [(0, 1)]}, {"track": 0}, {"long_form": "sequential"}, {"pause": -1}])
def test_what_cannot_be_honoured_is_refused(model, option):
    with pytest.raises(OptionError, match=next(iter(option))):
        model.live([], **option)


@pytest.mark.slow
def test_a_turn_that_starts_by_repeating_the_last_one_is_whole(loaded, spoken):
    short, sentence = list(spoken)[:2]
    audio = np.concatenate([np.pad(read_audio(sentence), (0, RATE)), read_audio(sentence), read_audio(short)])
    heard = text_of(loaded("base").live([audio], pause=0.8))
    assert score(" ".join(map(spoken.get, [sentence, sentence, short])), heard).errors <= 1


@pytest.mark.slow
def test_real_speech_scores_as_its_file_does(loaded, speech):
    utterances = read_dataset(speech / "librispeech/test-clean/8455")[:30]
    audio, text = np.concatenate([read_audio(u.audio) for u in utterances]), " ".join(u.text for u in utterances)
    live, whole = text_of(loaded("base").live([audio])), loaded("base").transcribe(audio).text
    assert error_rate([score(text, live)]) < error_rate([score(text, whole)]) + 1


@pytest.mark.slow
def test_real_noise_gives_no_text(loaded, speech):
    sounds = [path for path in speech.glob("nonspeech/*.ogg") if path.stem != "city"]
    assert {text_of(loaded("base").live([read_audio(path)])) for path in sounds} == {""}
    sounds = [path for path in sounds if path.stem not in ("esc10_baby_cry", "esc10_person_sneeze")]  # "Oh!"
    after_speech = (loaded("base").live([np.pad(sample_audio(), RATE), read_audio(path)]) for path in sounds)
    assert len(set(map(text_of, after_speech))) == 1
