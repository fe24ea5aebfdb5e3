"""Access, limits, clients that misbehave, and starting and stopping."""

import http.client
import io
import json
import signal
import socket
import sys
import threading
import wave
from contextlib import ExitStack, closing

import av
import numpy as np
import psutil
import pytest
from typer.testing import CliRunner
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from whisperjet.audio.decode import read_audio
from whisperjet.audio.sample import SAMPLE_PATH, SAMPLE_TEXT
from whisperjet.cli import app, serve
from whisperjet.errors import TooLargeError
from whisperjet.options import Options
from whisperjet.serve.service import Service
from whisperjet.transcribe import readers
from whisperjet.transcribe.plan import Plan

KEY = "sk-a-test-key"
PATH = "/v1/audio/transcriptions"
FORM = {"Content-Type": "multipart/form-data; boundary=edge-of-part"}


@pytest.fixture(scope="module")
def strict(start_server):
    limits = ["--max-upload", 12, "--max-duration", 400, "--max-requests", 2, "--client-timeout", 2]
    return start_server(*limits, "--allow-host", "speech.example", "--language", "en", key=KEY)


def form(audio, **fields):
    parts = [f'name="{name}"\r\n\r\n{value}'.encode() for name, value in fields.items()]
    parts.append(b'name="file"; filename="a"\r\n\r\n' + audio)
    start = b"--edge-of-part\r\nContent-Disposition: form-data; "
    return b"".join(start + part + b"\r\n" for part in parts) + b"--edge-of-part--\r\n"


def speech_of(repeats):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 16000, 0, "NONE", ""))
        writer.writeframes((read_audio(SAMPLE_PATH) * 32767).astype("<i2").tobytes() * repeats)
    return file.getvalue()


def send(server, method="POST", path=PATH, body=None, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    headers = FORM | server.headers | {name.replace("_", "-"): value for name, value in headers.items()}
    connection.request(method, path, body, headers)
    return connection


def answer(connection):
    with closing(connection), connection.getresponse() as reply:
        body = json.loads(reply.read())
    return reply.status, body["error"]["code"] if "error" in body else body.get("text")


def ask(*arguments, **more):
    return answer(send(*arguments, **more))


def test_the_key_covers_all_but_health(strict):
    for path in ("/v1/models", "/metrics", PATH, "/v1/realtime", "/health/"):
        assert ask(strict, "GET", path, Authorization="Bearer \xe9") == (401, "invalid_api_key")
    assert ask(strict, "GET", "/v1/models", Authorization="") == (401, "invalid_api_key")
    assert ask(strict, "GET", "/health", Authorization="")[0] == ask(strict, "GET", "/v1/models")[0] == 200
    assert KEY not in strict.log()


def test_the_guard_covers_websockets(strict):
    url = f"ws://127.0.0.1:{strict.port}/v1/realtime?intent=transcription"
    offered = ["realtime", f"openai-insecure-api-key.{KEY}"]
    for settings, status in (({}, 401), ({"subprotocols": offered, "origin": "https://other.example"}, 403)):
        with pytest.raises(InvalidStatus, match=str(status)), connect(url, proxy=None, **settings):
            pass
    with connect(url, subprotocols=offered, origin=strict.url, proxy=None) as live:
        assert json.loads(live.recv(30))["type"] == "session.created"


def test_other_origins_and_names_are_refused(server, strict):
    for origin in ("https://other.example", "null", "http://127.0.0.1:1"):
        assert ask(server, Origin=origin) == (403, "forbidden_origin")
    for host in ("other.example", "127.0.0.1.other.example", "localhost.other.example:80"):
        assert ask(server, "GET", "/health", Host=host, Origin=f"http://{host}") == (403, "forbidden_host")
    for host in ("localhost:8000", "[::1]:8000", "127.0.0.1"):
        assert ask(server, "GET", "/health", Host=host, Origin=f"http://{host}")[0] == 200
    assert ask(strict, "GET", "/v1/models", Origin="https://speech.example")[0] == 200


def test_malformed_requests_get_error_bodies(server):
    assert ask(server, "GET", "/v1/nothing") == (404, "not_found")
    assert ask(server, "GET") == (405, "method_not_allowed")
    assert ask(server, body=b"{}", Content_Type="application/json") == (400, "invalid_value")
    assert ask(server, body=b"junk") == (400, "invalid_value")
    assert ask(server, body=form(SAMPLE_PATH.read_bytes())[:-99]) == (400, "missing_required_parameter")


def test_fields_are_limited_together(server):
    fields = {f"keywords{index}": " " * 16_000 for index in range(5)}
    assert ask(server, body=form(b"", **fields)) == (400, "invalid_value")
    assert ask(server, body=form(b"", keywords0=" " * 16_000)) == (400, "unknown_parameter")


def test_a_large_upload_is_refused(strict):
    assert ask(strict, Content_Length="13000000") == (413, "too_large")  # of which nothing is sent
    assert ask(strict, body=iter([form(bytes(13_000_000))])) == (413, "too_large")


def test_a_long_recording_is_refused(strict):
    with av.open(file := io.BytesIO(), "w", format="flac") as container:
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 401 * 8000), np.int16), layout="mono")
        frame.sample_rate, stream = 8000, container.add_stream("flac", 8000, layout="mono")
        container.mux([*stream.encode(frame), *stream.encode(None)])
    assert ask(strict, body=form(file.getvalue())) == (413, "too_large")


def test_a_recording_whose_header_gives_no_length_is_stopped_at_the_limit(loaded):
    with av.open(file := io.BytesIO(), "w", format="webm", options={"live": "1"}) as container:
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 3 * 8000), np.int16), layout="mono")
        frame.sample_rate, stream = 8000, container.add_stream("libopus", 8000, layout="mono")
        container.mux([*stream.encode(frame), *stream.encode(None)])
    shared, plan = readers.SharedReaders(loaded().engine, longest=2), Plan(loaded().checkpoint, Options())
    transcription = shared.start(plan, file.getvalue(), lambda: None, lambda: None)
    with pytest.raises(TooLargeError):
        transcription.result()
    assert transcription.expected_duration is None


def test_stalled_uploads_fill_the_queue_only_until_they_time_out(strict):
    stalled = [send(strict, Content_Length="1000") for _ in range(2)]
    strict.wait_for(lambda: strict.metric("requests_active", protocol="http") == 2)
    assert ask(strict, Content_Length="1000") == (429, "rate_limit_exceeded")
    assert [answer(connection) for connection in stalled] == [(408, "timeout")] * 2
    assert ask(strict, body=form(SAMPLE_PATH.read_bytes())) == (200, SAMPLE_TEXT)


@pytest.mark.skipif(sys.platform != "linux", reason="it takes TCP_USER_TIMEOUT")
def test_a_client_that_stops_reading_loses_its_place_and_its_connection(strict):
    def connected():
        return any(each.raddr[1:] == (port,) for each in psutil.Process(strict.process.pid).net_connections())

    (link := socket.socket()).setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    link.connect(("127.0.0.1", strict.port))
    url, port = f"ws://127.0.0.1:{strict.port}/v1/realtime", link.getsockname()[1]
    with connect(url, sock=link, additional_headers=strict.headers, ping_interval=None, close_timeout=0) as live:
        assert connected()
        for _ in range(500):
            live.send("{}")
        strict.wait_for(lambda: not connected() and not strict.metric("requests_active"))
    assert "Traceback" not in strict.log()


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_file_lets_a_short_one_by_and_stops_when_its_client_leaves(strict, stream):
    cancelled = strict.metric("requests_total", protocol="http", outcome="cancelled")
    with closing(send(strict, body=form(speech_of(40), stream=stream, beam_size=8))):
        strict.wait_for(lambda: strict.metric("batch_windows"))
        assert ask(strict, body=form(SAMPLE_PATH.read_bytes())) == (200, SAMPLE_TEXT)
    strict.wait_for(lambda: not strict.metric("requests_active") and not strict.metric("cache_pages"))
    assert strict.metric("requests_total", protocol="http", outcome="cancelled") == cancelled + 1
    assert "Traceback" not in strict.log()


def test_readers_take_turns_in_order(loaded, monkeypatch):
    monkeypatch.setattr(readers, "usable_cores", lambda: 2)
    shared, order = readers.SharedReaders(loaded().engine, 1), []

    def take(name):
        with shared._turn():
            order.append(name)

    with ExitStack() as threads:
        with shared._turn():
            for name in range(3):
                (thread := threading.Thread(target=take, args=(name,))).start()
                threads.callback(thread.join)
                while len(shared._line) <= name and thread.is_alive():
                    thread.join(0.001)
            assert order == []
        take("again")
    assert order == [0, 1, 2, "again"]


def test_defaults_give_way_to_a_request(loaded):
    service = Service(loaded(), "tiny", defaults=Options(language="de", beam_size=12, patience=2, prompt="Hallo"))
    assert service.options(vad=False) == Options(language="de", beam_size=12, patience=2, prompt="Hallo", vad=False)
    assert service.options(temperature=0.5, multilingual=True) == Options(
        temperature=0.5, multilingual=True, prompt="Hallo"
    )


def test_shutdown_finishes_accepted_work(start_server):
    server, body = start_server(), form(SAMPLE_PATH.read_bytes())
    accepted = send(server, Content_Length=str(len(body)))
    server.wait_for(lambda: server.metric("requests_active"))
    server.process.send_signal(signal.SIGTERM)
    server.wait_for(lambda: ask(server, "GET", "/health")[0] == 503)
    assert ask(server, body=body) == (503, "shutting_down")
    accepted.send(body)
    assert answer(accepted) == (200, SAMPLE_TEXT)
    assert server.process.wait(30) == 0


@pytest.mark.slow
def test_a_second_signal_stops_at_once(start_server):
    server = start_server(grpc=True)
    with closing(send(server, body=form(speech_of(400), beam_size=8))):
        server.wait_for(lambda: server.metric("batch_windows"))
        server.process.send_signal(signal.SIGINT)
        server.wait_for(lambda: "Finishing" in server.log())
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == 1
    assert server.log().endswith("error: stopped before the accepted work was finished\n")
    assert "Traceback" not in server.log()


def run_cli(*flags):
    """With a model that can't be loaded, so any other message shows that its check came first."""
    result = CliRunner().invoke(app, ["serve", "-m", "./missing", *map(str, flags)], env={serve.KEY_VARIABLE: None})
    return result.exit_code, " ".join(result.output.split())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--host", "0.0.0.0"], "--allow-no-key"),
        (["--api-key", " "], "not empty"),
        (["--api-key-file", "missing.key"], "No such file"),
        (["--max-requests", 0], "above 0"),
    ],
)
def test_wrong_usage(flags, message):
    status, output = run_cli(*flags)
    assert status == 2
    assert message in output


@pytest.mark.parametrize("flags", [["--port"], ["--port", 0, "--grpc-port"]])
def test_a_port_in_use_is_reported_before_the_model_loads(flags):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, output = run_cli(*flags, port := taken.getsockname()[1])
    assert status == 1
    assert output.startswith(f"error: can't listen on port {port}")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(serve, "find_spec", lambda name: None)
    assert "needs the [serve] extra: run pip install" in run_cli()[1]


def test_a_key_file_as_notepad_saves_it(tmp_path):
    (path := tmp_path / "key").write_bytes(b"\xef\xbb\xbf" + KEY.encode() + b"\r\n")
    assert serve.Access(api_key_file=path).key == KEY


def test_the_served_name_is_never_a_path(tmp_path):
    assert serve._served_name(f"{tmp_path}/") == tmp_path.name
    assert serve._served_name("openai/whisper-tiny") == "openai/whisper-tiny"
