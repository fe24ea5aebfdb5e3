"""OpenAI's realtime client, unchanged, against a real server."""

import base64
import json
import signal

import av
import numpy as np
import pytest
from openai import OpenAI
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter
from websockets.exceptions import ConnectionClosedOK, InvalidStatus
from websockets.sync import client as websocket

from whisperjet.audio.decode import read_audio
from whisperjet.audio.sample import SAMPLE_TEXT, sample_audio
from whisperjet.evaluate.scoring import score
from whisperjet.serve.realtime import READ_AHEAD_BYTES
from whisperjet.serve.realtime_session import Session
from whisperjet.serve.service import Service
from whisperjet.transcribe.listener import Listener

TEXT = "conversation.item.input_audio_transcription"
OFFICIAL = TypeAdapter(RealtimeServerEvent)
SPEECH = sample_audio()


def encoded(samples, codec="pcm_s16le", rate=24_000):
    encoder = av.CodecContext.create(codec, "w")
    encoder.sample_rate, encoder.layout, encoder.format = rate, "mono", "s16"
    frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
    frame.sample_rate = 16_000
    return b"".join(map(bytes, [*encoder.encode(frame), *encoder.encode(None)]))


def connect(server, key=None, **query):
    client = OpenAI(base_url=f"{server.url}/v1", api_key=key or server.key or "none")
    return client.realtime.connect(**(query or {"extra_query": {"intent": "transcription"}}))


def until(connection, kind):
    """Every event of OpenAI's is checked against the package's own types."""
    events = []
    while not events or events[-1]["type"] != kind:
        events.append(json.loads(connection.recv_bytes()))
        if not events[-1]["type"].startswith("whisperjet."):
            OFFICIAL.validate_python(events[-1])
        assert events[-1]["type"] != "error" or kind == "error", events[-1]
    return events


def configure(connection, extras=None, **settings):
    session = {"type": "transcription", "audio": {"input": settings}} | ({"whisperjet": extras} if extras else {})
    connection.session.update(session=session)
    return until(connection, "session.updated")[-1]["session"]


def append(connection, data, size=4801):
    for start in range(0, len(data), size):
        connection.input_audio_buffer.append(audio=base64.b64encode(data[start : start + size]).decode())


def of(events, kind):
    return [event for event in events if event["type"] == kind]


def transcript(events):
    (completed,) = of(events, f"{TEXT}.completed")
    assert "".join(event["delta"] for event in of(events, f"{TEXT}.delta")) == completed["transcript"]
    return completed["transcript"]


def test_turns_are_detected_and_transcribed(server, spoken):
    path = list(spoken)[1]
    with connect(server) as connection:
        assert connection.recv().session.audio.input.turn_detection.silence_duration_ms == 500
        configure(connection, transcription={"model": "whisper-1", "language": "en"})
        append(connection, encoded(np.concatenate([np.pad(each, 32_000) for each in (SPEECH, read_audio(path))])))
        first, second = until(connection, "conversation.item.done"), until(connection, "conversation.item.done")
    assert [event["type"].rpartition(".")[2] for event in first] == [
        *("speech_started", "speech_stopped", "committed", "added", "delta", "completed", "done")
    ]
    assert len({event.get("item_id") or event["item"]["id"] for event in first}) == 1
    assert (first[2]["previous_item_id"], second[2]["previous_item_id"]) == (None, first[0]["item_id"])
    assert 1500 < first[0]["audio_start_ms"] < 2300
    assert abs(first[1]["audio_end_ms"] - 2000 - len(SPEECH) / 16) < 600
    assert score(SAMPLE_TEXT, transcript(first)).errors <= 1
    assert score(spoken[path], transcript(second)).errors <= 1
    assert "kitchen" not in server.log()


@pytest.mark.parametrize(("format", "codec"), [("audio/pcmu", "pcm_mulaw"), ("audio/pcma", "pcm_alaw")])
def test_telephone_audio_is_committed_by_hand(server, spoken, format, codec):
    path = list(spoken)[1]
    with connect(server, model="whisper-1") as connection:
        configure(connection, format={"type": format}, turn_detection=None)
        append(connection, encoded(SPEECH, codec, 8000))
        connection.input_audio_buffer.clear()
        until(connection, "input_audio_buffer.cleared")
        append(connection, encoded(np.concatenate([np.pad(read_audio(path), (0, 24_000)), SPEECH]), codec, 8000))
        connection.input_audio_buffer.commit()
        events = until(connection, "conversation.item.done")
        assert not of(events, "input_audio_buffer.speech_started")
        assert score(f"{spoken[path]} {SAMPLE_TEXT}", transcript(events)).errors <= 3
        append(connection, encoded(np.zeros(8000, "f4"), codec, 8000))
        connection.input_audio_buffer.commit()
        assert transcript(until(connection, "conversation.item.done")) == ""


@pytest.mark.slow
def test_a_longer_silence_setting_joins_turns(server):
    with connect(server) as connection:
        configure(connection, turn_detection={"type": "server_vad", "silence_duration_ms": 2500})
        settings = configure(connection, turn_detection={"type": "server_vad", "prefix_padding_ms": 1500})
        assert settings["audio"]["input"]["turn_detection"]["silence_duration_ms"] == 2500
        append(connection, encoded(np.pad(np.tile(np.pad(SPEECH, (0, 16_000)), 2), 48_000)), size=1 << 20)
        started, stopped, *_ = until(connection, "conversation.item.done")
    assert 1300 < started["audio_start_ms"] < 2000
    assert stopped["audio_end_ms"] > 3000 + 2 * len(SPEECH) / 16


def setting(**settings):
    return {"type": "session.update", "session": {"type": "transcription", "audio": {"input": settings}}}


BAD_EVENTS = [
    ({"type": "response.create"}, "type must be one of"),
    ({"type": ["session.update"]}, "type must be one of"),
    ({"type": "input_audio_buffer.commit"}, "no audio"),
    ({"type": "input_audio_buffer.append", "audio": "é!"}, "base64"),
    ({"type": "input_audio_buffer.append"}, "base64"),
    ({"type": "session.update"}, "must be an object"),
    ({"type": "session.update", "session": {"type": "realtime"}}, "'transcription'"),
    ({"type": "session.update", "session": {"include": ["item.input_audio_transcription.logprobs"]}}, "not supported"),
    (setting(format={"type": "audio/pcm", "rate": 16_000}), "24000"),
    (setting(noise_reduction={"type": "near_field"}), "not supported"),
    (setting(turn_detection={"type": "semantic_vad"}), "server_vad"),
    (setting(turn_detection={"type": "server_vad", "threshold": 2}), "threshold"),
    (setting(turn_detection={"type": "server_vad", "create_response": True}), "create_response"),
    (setting(transcription={"model": "large-v3"}), "no model"),
    (setting(transcription={"language": "klingon"}, turn_detection=None), "klingon"),
    (setting(transcription={"prompt": "word " * 500}), "limit"),
    (setting(transcription={"language": "x" * 20_000}), "at most 16384"),
    (setting(transcription={"colour": "red"}), "unknown"),
]


def test_bad_events_are_refused_and_change_nothing(server):
    with connect(server) as connection:
        created = until(connection, "session.created")[0]["session"]
        for index, (event, message) in enumerate(BAD_EVENTS):
            connection.send_raw(json.dumps(event | {"event_id": str(index)}))
            (refusal,) = until(connection, "error")
            assert message in refusal["error"]["message"]
            assert (refusal["error"]["event_id"], refusal["error"]["type"]) == (str(index), "invalid_request_error")
        for message in ("[1]", "{", b"\0\1"):
            connection.send_raw(message)
            assert until(connection, "error")[0]["error"]["code"] == "invalid_json"
        connection.send_raw(json.dumps(setting(transcription={"keywords": [""] * 2000})))
        assert until(connection, "error")[0]["error"]["code"] == "too_large"
        assert configure(connection) == created


def test_a_page_gets_partials_word_times_and_subtitles(server):
    extras = {"partials": True, "segments": True, "word_timestamps": True, "downloads": ["vtt", "txt"]}
    with connect(server) as connection:
        configure(connection, extras)
        events, data = [], encoded(np.pad(SPEECH, (32_000, 0)))
        for start in range(0, len(data), 9600):
            append(connection, data[start : start + 9600], 9600)
            server.wait_for(lambda start=start: server.metric("batch_windows") == 0)
            connection.session.update(session={"type": "transcription"})
            events += until(connection, "session.updated")
        connection.send_raw(json.dumps({"type": "whisperjet.finish"}))
        events += until(connection, "whisperjet.finished")
    partials = [event["text"] for event in of(events, "whisperjet.partial")]
    assert partials[0]
    assert partials[-1] == ""
    words = [word for event in of(events, f"{TEXT}.delta") for each in event["segments"] for word in each["words"]]
    assert "".join(word["text"] for word in words).strip() == transcript(events)
    assert 1.6 < words[0]["start"] < 2.6
    assert events[-1]["downloads"]["vtt"].startswith("WEBVTT\n\n00:00:0")
    assert events[-1]["downloads"]["txt"].split() == transcript(events).split()


def test_an_item_that_fails_says_so_and_the_next_one_is_heard(loaded, monkeypatch):
    def say():
        audio = base64.b64encode(encoded(np.pad(SPEECH, (0, 16_000)))).decode()
        events = list(session.handle(json.dumps({"type": "input_audio_buffer.append", "audio": audio})))
        assert all(map(OFFICIAL.validate_python, events))
        return events

    def fail(*_):
        raise OSError("/a/private/path")

    session = Session(Service(loaded(), "tiny"))
    with monkeypatch.context() as patch:
        patch.setattr(Listener, "final", fail)
        events = say()
    assert [event["type"].rpartition(".")[2] for event in events[2:]] == ["committed", "added", "failed", "done"]
    assert (events[4]["item_id"], events[4]["error"]["code"]) == (events[0]["item_id"], "server_error")
    assert "private" not in json.dumps(events)
    assert score(SAMPLE_TEXT, transcript(say())).errors <= 1


def test_a_ping_does_not_wait_for_the_audio_before_it(server):
    """Python's clients hang up after 20 s without a pong."""
    heard, turn = server.metric("audio_seconds_total"), np.pad(SPEECH, 8000)
    message = json.dumps({"type": "input_audio_buffer.append", "audio": base64.b64encode(encoded(turn)).decode()})
    with websocket.connect(f"ws://127.0.0.1:{server.port}/v1/realtime", proxy=None, max_queue=None) as connection:
        for _ in range(40):
            connection.send(message)
        assert connection.ping().wait(60)
        assert server.metric("audio_seconds_total") - heard < 30 * len(turn) / 16_000


def test_a_client_that_is_far_ahead_is_held_back_and_loses_nothing(server):
    with connect(server) as connection:
        append(connection, encoded(np.pad(SPEECH, (0, 16_000))))
        for _ in range(5):
            connection.send_raw(json.dumps({"type": "input_audio_buffer.clear"}) + " " * (READ_AHEAD_BYTES // 2))
        events = [event for _ in range(5) for event in until(connection, "input_audio_buffer.cleared")]
    assert score(SAMPLE_TEXT, transcript(events)).errors <= 1


def test_a_disconnect_frees_everything(server):
    with connect(server) as connection:
        append(connection, encoded(np.tile(np.pad(SPEECH, 8000), 40)), size=1 << 23)
        until(connection, "input_audio_buffer.committed")
    server.wait_for(lambda: server.metric("requests_active") == server.metric("batch_windows") == 0)
    assert "Traceback" not in server.log()


def refused(manager):
    with pytest.raises(InvalidStatus) as refusal, manager:
        pass
    return refusal.value.response.status_code


@pytest.mark.slow
def test_the_key_the_limit_and_a_shutdown_that_finishes_the_audio(start_server):
    server = start_server("--max-streams", 1, key="secret")
    assert refused(connect(server, key="wrong")) == 401
    assert refused(connect(server, model="large-v3")) == 404
    with connect(server) as connection:
        configure(connection, turn_detection=None)
        assert refused(connect(server)) == 429
        append(connection, encoded(np.concatenate([np.pad(SPEECH, (0, 16_000)), SPEECH])))
        server.process.send_signal(signal.SIGTERM)
        events = until(connection, "error")
        with pytest.raises(ConnectionClosedOK):
            connection.recv()
    assert events[-1]["error"]["code"] == "shutting_down"
    assert score(f"{SAMPLE_TEXT} {SAMPLE_TEXT}", transcript(events)).errors <= 2
    assert server.process.wait(60) == 0
    assert "Traceback" not in server.log()
    assert "ERROR" not in server.log()
