"""Windows that go wrong, with the runner told what to say."""

from dataclasses import replace

import numpy as np
import pytest
from engine.paged_fake import select

from whisperjet.audio.sample import sample_audio
from whisperjet.engine.runner import Capacity
from whisperjet.folding import Folding
from whisperjet.model import Model


class Scripted:
    """Says the next of `lines` each time that it is prompted. A float in a line is a timestamp."""

    capacity, description = Capacity(4096, 64, 16, 512, 1, 1), "scripted"

    def __init__(self, vocabulary, lines, no_speech=False):
        self.vocabulary, self.lines, self.no_speech = vocabulary, iter(lines), no_speech
        self.encoded, self.steps = [], 0

    def prepare(self, samples, frames):
        return samples

    def encode(self, windows):
        self.encoded += [(len(samples) / 16_000, len(fold)) for samples, fold, _ in windows]
        yield None

    def step(self, step, observe):
        vocabulary, logits = self.vocabulary, np.full((len(step.outputs), 51865), -30, np.float32)
        if len(step.tokens) > 1:
            line = next(self.lines)
            self.unsure = line[0] == "?"
            parts = (
                vocabulary.encode(p) if isinstance(p, str) else [50364 + round(50 * p)] for p in line[self.unsure :]
            )
            self.line = iter([token for part in parts for token in part])
            logits[1, vocabulary.no_speech if self.no_speech else 0] = 0
        logits[0, 1000 : 1000 + 30 * self.unsure] = -0.1
        logits[0, next(self.line, vocabulary.eot)] = 0
        self.steps += 1
        return select(logits, step, vocabulary.timestamp_begin)

    def close(self):
        pass


@pytest.fixture
def run(loaded):
    def run(*lines, folding=None, no_speech=False, audio=None, **options):
        checkpoint = loaded().checkpoint
        checkpoint = replace(checkpoint, settings=replace(checkpoint.settings, folding=folding))
        with Model(checkpoint, runner := Scripted(checkpoint.vocabulary, lines, no_speech)) as model:
            result = model.transcribe(sample_audio() if audio is None else audio, language="en", **options)
        assert next(runner.lines, None) is None
        return result, runner

    return run


GOOD, LOOP = (0.0, " All is well.", 8.5), (0.0, " Round and round we go again." * 30, 8.5)


def test_a_loop_is_stopped_early_and_the_window_is_decoded_again(run):
    result, runner = run(LOOP, GOOD)
    assert (result.text, result.segments[0].temperature) == ("All is well.", 0.2)
    assert runner.steps < 70


def test_a_folded_window_that_fails_is_retried_unfolded_first(run):
    result, runner = run(LOOP, GOOD, folding=Folding((), 8, 8))
    assert (result.text, result.segments[0].temperature) == ("All is well.", 0)
    assert [positions == 1500 for _, positions in runner.encoded] == [False, True]


def test_unlikely_text_is_decoded_again_or_dropped_if_there_is_no_speech(run):
    assert run(("?", *GOOD), GOOD)[0].segments[0].temperature == 0.2
    assert run(("?", *GOOD), no_speech=True)[0].segments == ()
    assert run(GOOD, no_speech=True)[0].text == "All is well."
    assert run(("?", *GOOD), logprob_threshold=None)[0].segments[0].temperature == 0


@pytest.mark.parametrize("first", [(0.0, " The rain had stopped.", 4.5), (0.0, " The rain had stopped.", 4.5, 4.5)])
def test_speech_after_the_last_timestamp_is_decoded_and_no_word_comes_twice(run, first):
    result, runner = run(first, (0.0, " had stopped, We looked out.", 4.0))
    assert result.text == "The rain had stopped. We looked out."
    assert runner.encoded[1][0] == pytest.approx(4.2, abs=0.2)
    assert result.segments[1].start >= 4.5


def test_words_said_again_after_a_clear_pause_are_kept(run):
    audio = np.concatenate([sample_audio()[:74_000], np.zeros(16_000, np.float32), sample_audio()[74_000:]])
    result, _ = run((0.0, " He knows them both.", 4.6), (0.0, " He knows them both.", 5.0), audio=audio)
    assert result.text == "He knows them both. He knows them both."


def test_a_word_at_the_token_limit_stays_if_no_speech_is_left_to_decode(run):
    assert run((0.0, " Are you coming?", 8.5, 8.5, " Yes"), max_tokens=8)[0].text == "Are you coming? Yes"


def test_a_segment_cut_by_the_token_limit_is_decoded_whole(run):
    result, _ = run(
        (0.0, " One two.", 4.5, 4.5, " Three four five six."), (0.0, " Three four five six.", 4.0), max_tokens=8
    )
    assert result.text == "One two. Three four five six."


def test_times_past_the_recording_or_missing_are_put_inside_it(run):
    for line in [(0.0, " Hello there.", 29.0), (0.0, " Hello there.")]:
        result, _ = run(line)
        assert 8 < result.segments[0].end <= result.duration
