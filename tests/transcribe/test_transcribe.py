"""Whole recordings, through the public API."""

import io
import itertools
import subprocess
import sys
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from oracles import silence, words_of

import whisperjet
from whisperjet import AudioError, OptionError, WhisperjetError
from whisperjet.audio.decode import read_audio
from whisperjet.audio.sample import SAMPLE_PATH, SAMPLE_TEXT, sample_audio
from whisperjet.evaluate.manifests import read_json_lines
from whisperjet.evaluate.scoring import error_rate, score
from whisperjet.transcribe.plan import Plan


@pytest.fixture(scope="module")
def story(spoken):
    """About 38 s, with its text."""
    parts = [*((read_audio(path), text) for path, text in spoken.items()), (sample_audio(), SAMPLE_TEXT)]
    return np.concatenate([x for audio, _ in parts for x in (audio, silence(0.6))]), " ".join(text for _, text in parts)


def wer(reference, result):
    return error_rate([score(reference, result.text)])


def assert_well_timed(result):
    for parts in (result.segments, result.words):
        times = [time for part in parts for time in (part.start, part.end)]
        assert times == sorted(times)
        assert all(0 <= time <= result.duration for time in times)
    assert all("".join(word.text for word in s.words) == s.text for s in result.segments if result.words)


def test_every_kind_of_input(loaded):
    data, pcm = SAMPLE_PATH.read_bytes(), np.round(sample_audio() * 32768).astype(np.int16)
    for audio in (SAMPLE_PATH, str(SAMPLE_PATH), data, io.BytesIO(data), pcm, sample_audio().astype(float)):
        result = loaded().transcribe(audio)
        assert (result.text, result.language) == (SAMPLE_TEXT, "en")
    assert result.duration == pytest.approx(len(pcm) / 16_000)
    assert next(iter(result.language_probabilities)) == "en"
    assert sum(result.language_probabilities.values()) == pytest.approx(1)
    assert min(result.timings.encoder, result.timings.cross, result.timings.decoder, result.timings.features) > 0


@pytest.mark.parametrize("precision", ["float32", "float16", "int8", "int4"])
def test_every_precision_runs(loaded, precision):
    assert wer(SAMPLE_TEXT, loaded("tiny", precision).transcribe(SAMPLE_PATH)) < 5


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"word_timestamps": True, "beam_size": 3},
        {"long_form": "sequential", "word_timestamps": True},
        {"long_form": "sequential", "timestamps": False},
        {"vad": False},
        {"max_tokens": 40},
        {"max_tokens": 40, "timestamps": False},
        {"temperature": 0.3, "best_of": 3},
    ],
    ids=str,
)
def test_long_audio_loses_no_words(loaded, story, options):
    result = loaded("base").transcribe(story[0], **options)
    assert wer(story[1], result) < 4
    assert_well_timed(result)
    assert options.get("timestamps") is False or max(s.end - s.start for s in result.segments) < 16


def test_results_are_the_same_alone_and_in_any_batch(loaded, spoken, story):
    model, audio = loaded("base"), [*spoken, story[0]]
    ways = [{}, {"beam_size": 3, "word_timestamps": True}, {"temperature": 0.8, "best_of": 2, "prompt": "Hm."}]
    ways += [{"language": "fr", "task": "translate", "timestamps": False, "temperature": 0}]
    jobs = list(zip(audio * 2, itertools.cycle(ways)))
    alone = [model.transcribe(item, **way) for item, way in jobs]
    with ThreadPoolExecutor(len(jobs)) as pool:
        assert list(pool.map(lambda job: model.transcribe(job[0], **job[1]), jobs)) == alone
    with whisperjet.load("base", device="cpu", threads=1, memory=40_000_000, static_batches=True) as tight:
        assert list(tight.transcribe_many([item for item, way in jobs if not way])) == alone[::4]
    assert (model.engine.scheduler.pages.used, len(model.engine.scheduler.cross)) == (0, 0)


@pytest.mark.parametrize("gap", [3, 40])
@pytest.mark.parametrize("word_timestamps", [False, True])
def test_nothing_is_timed_in_a_gap(loaded, spoken, gap, word_timestamps):
    first, second = (read_audio(path) for path in list(spoken)[1:3])
    result = loaded("base").transcribe(
        np.concatenate([silence(4), first, silence(gap), second]), word_timestamps=word_timestamps
    )
    start = 4 + len(first) / 16_000
    assert_well_timed(result)
    assert result.segments[0].start > 3.7
    for part in (*result.segments, *result.words):
        assert part.end < start + 0.3 or part.start > start + gap - 0.3
    assert next(s for s in result.segments if "brother" in s.text).start > start + gap - 0.3


def test_silence_gives_no_text_and_a_quiet_clip_does(loaded):
    noise = np.random.default_rng(0).standard_normal(160_000).astype(np.float32) / 20
    for audio in (silence(0.01), silence(70), noise):
        result = loaded().transcribe(audio)
        assert (result.text, result.language) == ("", None)
    assert wer(SAMPLE_TEXT, loaded().transcribe(sample_audio() / 200)) < 10


def test_a_word_on_its_own_is_kept(loaded, spoken):
    audio = np.concatenate([silence(3), read_audio(next(iter(spoken))), silence(40)])
    assert words_of(loaded().transcribe(audio).text) == ["good", "morning"]


def test_ranges(loaded):
    result = loaded().transcribe(SAMPLE_PATH, ranges=[(4.7, float("inf"))])
    assert words_of(result.text) == words_of(SAMPLE_TEXT.split(". ")[1])
    assert result.segments[0].start >= 4.7
    with pytest.raises(AudioError, match="after the recording ends"):
        loaded().transcribe(SAMPLE_PATH, ranges=[(100, 200)])


def test_prompt_hotwords_and_prefix(loaded):
    checkpoint = loaded().checkpoint
    vocabulary = checkpoint.vocabulary

    def prompt(**options):
        plan = Plan(checkpoint, whisperjet.Options(**options))
        return list(plan.request(plan.language or "en", plan.timestamps).prompt)

    tokens = prompt(prompt="<|ko|> Hi", hotwords=["Kyiv", "Łódź"])
    assert (vocabulary.decode(tokens), tokens[0]) == (" Kyiv, Łódź <|ko|> Hi", vocabulary.start_of_prev)
    raw = "<|startofprev|> Hello<|startoftranscript|><|ko|><|translate|><|notimestamps|>"
    assert prompt(prefix=raw) == list(vocabulary.parse_special(raw))
    assert "Green Hills" in loaded().transcribe(SAMPLE_PATH, hotwords="the Green Hills").text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beams": 2}, "beam_size"),
        ({"language": "klingon"}, "klingon"),
        ({"beam_size": 0}, "from 1 to 16"),
        ({"padding": "some"}, "fold or full or none"),
        ({"temperature": float("nan")}, "temperature"),
        ({"patience": 2}, "needs a beam_size"),
        ({"prompt": "word " * 300}, "the limit is 223"),
        ({"prefix": "<|ko|>"}, "must have the form"),
        ({"prefix": "<|startoftranscript|><|ko|>", "language": "en"}, "the prefix says"),
        ({"suppress_tokens": [10**6]}, "below 51865"),
        ({"ranges": [(5, 2)]}, "ranges"),
        ({"max_tokens": 999}, "at most 444"),
        ({"vad": "no"}, "True or False"),
    ],
)
def test_bad_options_are_refused_at_the_call(loaded, options, message):
    with pytest.raises(OptionError, match=message):
        loaded().transcribe_many([], **options)


def test_a_model_that_cannot_translate_says_which_can(loaded):
    checkpoint = loaded().checkpoint
    turbo = replace(checkpoint, name="turbo", settings=replace(checkpoint.settings, translates=False))
    with pytest.raises(OptionError, match=r"turbo can't translate.*large-v3 can"):
        Plan(turbo, whisperjet.Options(task="translate"))


def test_a_bad_recording_fails_alone(loaded):
    recordings = [SAMPLE_PATH, "missing.wav", np.array([np.nan] * 99), SAMPLE_PATH]
    results = list(loaded().transcribe_many(recordings, errors="return"))
    assert [type(result) for result in results] == [whisperjet.Result, AudioError, AudioError, whisperjet.Result]
    with pytest.raises(AudioError, match=r"missing\.wav"):
        list(loaded().transcribe_many(recordings))


def test_an_endless_iterable_is_read_lazily_and_closing_frees_the_engine(loaded, spoken):
    model, taken, clip = loaded(), itertools.count(), read_audio(next(iter(spoken)))
    results = model.transcribe_many(clip for _ in taken)
    assert words_of(next(results).text) == ["good", "morning"]
    results.close()
    model.transcribe(clip)
    assert next(taken) < 300
    assert not model.engine.scheduler.busy


def test_files_and_buffers_may_be_reused_by_the_iterable(loaded, spoken):
    def opened():
        for path in spoken:
            with path.open("rb") as file:
                yield file

    assert list(loaded().transcribe_many(opened())) == list(loaded().transcribe_many(spoken))

    def refilled(buffer):
        for _ in range(3):
            buffer[:] = sample_audio()
            yield buffer
            buffer[:] = 0

    results = loaded().transcribe_many(refilled(sample_audio().copy()), max_tokens=20)
    assert list(results) == [loaded().transcribe(sample_audio(), max_tokens=20)] * 3


def test_cancelling_wakes_whoever_waits(loaded, story):
    transcription = loaded().stream(np.tile(story[0], 40))
    segments = iter(transcription)
    assert next(segments).text
    threading.Timer(0.05, transcription.cancel).start()
    with pytest.raises(CancelledError):
        transcription.result()
    while loaded().engine.scheduler.busy:
        time.sleep(0.01)
    assert transcription.position < 1000


def test_leaving_a_stream_early_cancels_it(loaded, story):
    transcription = loaded().stream(np.tile(story[0], 40))
    for _ in transcription:
        break
    with pytest.raises(CancelledError):
        transcription.result()


def test_a_closed_model_says_so():
    with whisperjet.load("tiny", device="cpu", only="encoder") as model:
        pass
    with pytest.raises(WhisperjetError, match="closed"):
        model.transcribe(SAMPLE_PATH)


def test_exiting_in_the_middle_of_work_is_clean_and_needs_no_heavy_library(loaded):
    loaded()
    program = """import sys, numpy, whisperjet
from whisperjet.audio.sample import sample_audio
results = whisperjet.load("tiny", device="cpu").transcribe_many([numpy.tile(sample_audio(), 40)] * 9)
next(results)
print({"torch", "numba", "huggingface_hub", "av"} & set(sys.modules))"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "set()\n", "")


def manifest(folder):
    return {utterance.audio: utterance.text for utterance in read_json_lines(folder / "manifest.jsonl")}


def test_music_and_noise_give_no_text(loaded, speech):
    assert {result.text for result in loaded("base").transcribe_many(manifest(speech / "nonspeech"))} == {""}


def test_opening_music_does_not_decide_the_language(loaded, speech):
    music = read_audio(speech / "nonspeech/music_vibe_ace.ogg")[:400_000]
    korean = read_audio(next(iter(manifest(speech / "multilingual/ko"))))
    result = loaded("base").transcribe(np.concatenate([music, silence(30), korean]))
    assert {result.language, next(iter(result.language_probabilities)), *(s.language for s in result.segments)} == {
        "ko"
    }


def test_real_words_on_their_own_are_kept(loaded, speech):
    model, words = loaded("base"), []
    for file in sorted((speech / "librispeech/test-clean").rglob("*.flac"))[::25]:
        samples = read_audio(file)
        words.append(samples[int(model.transcribe(samples, word_timestamps=True).words[-1].start * 16_000) :])
    assert sum(not result.text for result in model.transcribe_many(words, language="en")) <= 1


@pytest.mark.parametrize("language", ["ko", "zh", "ja"])
def test_words_are_whole_characters(loaded, speech, language):
    files = list(manifest(speech / "multilingual" / language))[:4]
    for result in loaded("base").transcribe_many(files, language=language, word_timestamps=True):
        assert_well_timed(result)
        assert len(result.words) > 2
        assert "\ufffd" not in result.text


def test_a_language_for_each_window_and_translation(loaded, speech):
    german, spanish = (read_audio(next(iter(manifest(speech / "multilingual" / code)))) for code in ("de", "es"))
    mixed = np.concatenate([german, silence(30), spanish, silence(30), sample_audio()])
    result = loaded("base").transcribe(mixed, multilingual=True)
    assert [language for language, _ in itertools.groupby(s.language for s in result.segments)] == ["de", "es", "en"]
    assert {segment.language for segment in loaded("base").transcribe(mixed).segments} == {"de"}
    assert "the" in words_of(loaded("base").transcribe(german, task="translate").text)
