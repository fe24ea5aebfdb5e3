"""whisperjet's features and ways in, each as a function from files to texts, and its description."""

import atexit
import json
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from entries import Entry, Transcriber

import whisperjet

CLIENTS = 32
OPTIONS = {"full-padding": {"padding": "full"}, "sequential": {"long_form": "sequential"}}
_until_exit = ExitStack()
atexit.register(_until_exit.close)


def enter(entry: Entry) -> tuple[Transcriber, str]:
    options = {"language": entry.language, "beam_size": entry.beam_size, "word_timestamps": entry.word_timestamps}
    if entry.setting in ("cli", "http", "grpc"):
        flags = ["--device=cpu", f"--threads={entry.threads}", f"--beam-size={entry.beam_size}"]
        flags += [f"--language={entry.language}"] * bool(entry.language) + ["--word-timestamps"] * entry.word_timestamps
        way = {"cli": _command, "http": _http, "grpc": _grpc}[entry.setting]
        return way(entry.model, flags), f"{entry.setting} is another process, so its memory is not counted"
    model = _load(entry)
    if entry.setting == "stages":
        return _by_clients(lambda file: _staged(model, file, options)), model.description
    options |= OPTIONS.get(entry.setting, {})
    return lambda files: [result.text for result in model.transcribe_many(files, **options)], model.description


def _load(entry: Entry) -> "whisperjet.Model":
    source: str | Path = entry.model
    if entry.setting == "onnx":
        source = Path(_until_exit.enter_context(tempfile.TemporaryDirectory()), "export")
        whisperjet.export_model(entry.model, source, to="onnx", precision="int8")
    precision = entry.setting if entry.setting in ("int4", "float32") else None
    return whisperjet.load(source, device="cpu", threads=entry.threads, precision=precision)


def _staged(model: "whisperjet.Model", file: str, options: dict[str, Any]) -> str:
    return model.decode(model.cross(model.encode(model.log_mel(file))), **options).text


def _by_clients(one: Callable[[str], str]) -> Transcriber:
    pool = _until_exit.enter_context(ThreadPoolExecutor(CLIENTS))
    return lambda files: list(pool.map(one, files))


def _command(model: str, flags: list[str]) -> Transcriber:
    """A whole process each time, with its start and the loading of the model."""

    def transcribe(files: list[str]) -> list[str]:
        command = [sys.executable, "-m", "whisperjet", "transcribe", *files, "-m", model, "-f", "json", *flags]
        lines = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()
        return [json.loads(line)["text"] for line in lines]

    return transcribe


def _http(model: str, flags: list[str]) -> Transcriber:
    from server import form, running

    server = _until_exit.enter_context(running(model, *flags))
    return _by_clients(lambda file: server.transcribe(form(Path(file).read_bytes())))


def _grpc(model: str, flags: list[str]) -> Transcriber:
    import tritonclient.grpc as triton
    from server import running

    from whisperjet.audio.decode import read_audio

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    _until_exit.enter_context(running(model, *flags, f"--grpc-port={port}"))
    client = _until_exit.enter_context(triton.InferenceServerClient(f"127.0.0.1:{port}"))

    def one(file: str) -> str:
        samples = read_audio(file)[None]
        wav = triton.InferInput("WAV", samples.shape, "FP32").set_data_from_numpy(samples)
        return str(client.infer("whisper", [wav]).as_numpy("TRANSCRIPTS")[0, 0].decode())

    return _by_clients(one)
