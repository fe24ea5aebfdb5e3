"""The official client against a real server. The library, in this process, says what each reply must hold."""

import io
import json
import wave
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.audio import Transcription, TranscriptionVerbose, TranslationVerbose, transcription_create_params

from whisperjet.audio.sample import SAMPLE_PATH, SAMPLE_TEXT
from whisperjet.results import Result, Segment
from whisperjet.serve.replies import _Prose
from whisperjet.transcribe.writers import render

REFUSED = {
    "include": ["logprobs"],
    "known_speaker_names": ["agent"],
    "known_speaker_references": ["data:audio/wav;base64,AAAA"],
    "languages": ["en", "de"],
    "chunking_strategy": {"type": "server_vad", "threshold": 0.9},
    "response_format": "diarized_json",
    "timestamp_granularities": ["word"],
    "language": "klingon",
    "temperature": 7,
}


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def transcribe(client):
    return lambda file=SAMPLE_PATH, model="whisper-1", **more: client.audio.transcriptions.create(
        file=file, model=model, **more
    )


@pytest.fixture(scope="module")
def expected(loaded):
    return loaded().transcribe(SAMPLE_PATH)


def test_json(transcribe):
    reply = Transcription.model_validate(transcribe().to_dict())
    assert (reply.text, reply.usage.seconds) == (SAMPLE_TEXT, 9)


@pytest.mark.parametrize("format", ["json", "verbose_json", "text", "srt", "vtt"])
def test_deltas_join_to_the_plain_reply(transcribe, expected, format):
    plain = transcribe(response_format=format)
    text = plain if isinstance(plain, str) else plain.text
    assert text == (render(expected, format) if format in ("srt", "vtt") else SAMPLE_TEXT + "\n" * (format == "text"))
    *deltas, done = transcribe(response_format=format, stream=True)
    assert len(deltas) > 1
    assert {event.type for event in deltas} == {"transcript.text.delta"}
    assert ("".join(event.delta for event in deltas), done.text, done.type) == (text, text, "transcript.text.done")


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text(" \n\u3000a語", max_size=4)))
def test_pieces_of_any_text_join_to_it(texts):
    segments = tuple(Segment(text, 0, 1, "en") for text in texts)
    assert "".join(map(_Prose().add, segments)) == Result(segments, "en", 1).text


def test_word_and_segment_times(transcribe, loaded):
    result = loaded().transcribe(SAMPLE_PATH, word_timestamps=True)
    reply = transcribe(response_format="verbose_json", timestamp_granularities=["word", "segment"])
    reply = TranscriptionVerbose.model_validate(reply.to_dict())
    assert (reply.language, reply.duration) == ("english", pytest.approx(result.duration))
    assert [word.word for word in reply.words] == SAMPLE_TEXT.split()
    assert [word.start for word in reply.words] == pytest.approx([word.start for word in result.words])
    assert [segment.end for segment in reply.segments] == pytest.approx([segment.end for segment in result.segments])
    assert transcribe(response_format="verbose_json", timestamp_granularities=["word"]).segments is None


def test_one_upload_gives_timed_words_as_they_come_and_every_download(transcribe, loaded):
    result, formats = loaded().transcribe(SAMPLE_PATH, word_timestamps=True), ["txt", "srt", "vtt", "tsv"]
    extra = {"word_timestamps": True, "downloads": [*formats, "json"]}
    *deltas, done = transcribe(response_format="verbose_json", stream=True, extra_body=extra)
    assert [word["word"] for event in deltas for word in event.segment["words"]] == [word.text for word in result.words]
    assert json.loads(done.downloads.pop("json"))["text"] == result.text
    assert done.downloads == {format: render(result, format) for format in formats}


@pytest.mark.filterwarnings("ignore:deprecated")
def test_translation(client, loaded):
    reply = client.audio.translations.create(
        file=SAMPLE_PATH, model="tiny", response_format="verbose_json", extra_body={"language": "de"}
    )
    assert TranslationVerbose.model_validate(reply.to_dict()).language == "english"
    result = loaded().transcribe(SAMPLE_PATH, task="translate", language="de")
    assert reply.segments[0].avg_logprob == pytest.approx(result.segments[0].avg_logprob, abs=1e-5)


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ({"prompt": "[null] trains", "temperature": 0}, {"prompt": "[null] trains"}),
        ({"keywords": ["hills", "rain"], "chunking_strategy": "auto"}, {"hotwords": ["hills", "rain"]}),
        ({"languages": ["en"], "temperature": 0.3}, {"language": "en", "temperature": 0.3}),
        (
            {"extra_body": {"beam_size": 2, "ranges": "[[4.6, 9]]", "suppress_tokens": [-1, 492], "vad": False}},
            {"beam_size": 2, "ranges": [(4.6, 9)], "suppress_tokens": [-1, 492], "vad": False},
        ),
    ],
)
def test_parameters_are_honoured(transcribe, loaded, sent, meant):
    got, want = transcribe(response_format="verbose_json", **sent), loaded().transcribe(SAMPLE_PATH, **meant)
    assert got.text == want.text
    assert got.segments[0].temperature == want.segments[0].temperature
    assert got.segments[0].avg_logprob == pytest.approx(want.segments[0].avg_logprob, abs=1e-5)


def test_every_parameter_of_the_client_is_covered():
    honoured = {"file", "model", "prompt", "keywords"}
    assert set(transcription_create_params.TranscriptionCreateParamsBase.__annotations__) == honoured | set(REFUSED)


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_honoured_is_refused_by_name(transcribe, name):
    with pytest.raises(openai.BadRequestError, match=name):
        transcribe(**{name: REFUSED[name]})


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"beam_sise": 2}, "did you mean 'beam_size'"),
        ({"beam_size": 16}, "at most 8"),
        ({"beam_size": "many"}, "beam_size is invalid"),
        ({"max_tokens": 4}, "at least 32"),
        ({"temperature": [0.1] * 7}, "at most 6"),
        ({"ranges": "[[0, 1"}, "isn't JSON"),
        ({"prompt": "word " * 400}, "the limit is"),
        ({"language": "de", "languages": ["fr"]}, "disagree"),
    ],
)
def test_bad_extra_fields(transcribe, extra, message):
    with pytest.raises(openai.BadRequestError, match=message):
        transcribe(extra_body=extra)


def test_models(client, transcribe):
    assert [model.id for model in client.models.list()] == ["tiny", "whisper-1"]
    assert client.models.retrieve("tiny").object == "model"
    for ask in (lambda: client.models.retrieve("openai/whisper-base"), lambda: transcribe(model="base")):
        with pytest.raises(openai.NotFoundError) as refusal:
            ask()
        assert (refusal.value.code, refusal.value.param) == ("model_not_found", "model")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("content", [b"", b"not audio" * 99, b"#EXTM3U\n#EXTINF:9,\nsample.wav\n"])
def test_what_is_not_audio(transcribe, content, stream):
    with pytest.raises(openai.BadRequestError) as refusal:
        transcribe(("list.m3u8", content), stream=stream)
    assert refusal.value.code == "invalid_audio"


def test_a_truncated_file_is_not_passed_off_as_whole(transcribe, loaded):
    cut = SAMPLE_PATH.read_bytes()[: SAMPLE_PATH.stat().st_size * 53 // 100]
    text = loaded().transcribe(cut).text
    with pytest.raises(openai.UnprocessableEntityError, match="truncated") as refusal:
        transcribe(cut, response_format="srt")
    assert refusal.value.body["text"] == text
    with pytest.raises(openai.APIError, match="truncated"):
        list(transcribe(cut, stream=True))
    accepted = transcribe(cut, extra_body={"allow_damage": True})
    assert accepted.text == text
    assert "truncated" in accepted.damage


def test_silence(transcribe):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 16000, 0, "NONE", ""))
        writer.writeframes(np.zeros(16000, "<i2").tobytes())
    reply = TranscriptionVerbose.model_validate(transcribe(file.getvalue(), response_format="verbose_json").to_dict())
    assert (reply.text, reply.segments) == ("", [])
    assert [event.text for event in transcribe(file.getvalue(), stream=True)] == [""]


@pytest.mark.parametrize("clients", [12, pytest.param(64, marks=pytest.mark.slow)])
def test_concurrent_clients_get_what_each_would_alone(server, transcribe, loaded, spoken, clients):
    alone = {path: loaded().transcribe(path) for path in spoken}
    paths, before = list(spoken) * (clients // len(spoken)), server.metric("audio_seconds_total")
    with ThreadPoolExecutor(clients) as pool:
        assert [reply.text for reply in pool.map(transcribe, paths)] == [alone[path].text for path in paths]
    assert server.metric("audio_seconds_total") - before == pytest.approx(sum(alone[path].duration for path in paths))
    assert server.metric("cache_pages") == server.metric("batch_windows") == 0
    assert "morning" not in server.log()
    assert "Traceback" not in server.log()
