"""Ctrl-C at each stage, and pipes that nobody reads."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from audio.media import Pipe

import whisperjet
from whisperjet.audio.decode import read_audio
from whisperjet.checkpoint import cache_directory

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="these use process groups")
CLIPS = Path(__file__).parents[1] / "clips"
CLIP = CLIPS / "morning.flac"
TRANSCRIBE = ["transcribe", CLIP, "-m", "tiny"]
MAIN = "from whisperjet.cli import main; main()"
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def warm(loaded):
    loaded()


def interrupt(stage, arguments, folder, statement=MAIN):
    command = [sys.executable, Path(__file__).with_name("interrupt_at.py"), stage, statement, *arguments]
    done = subprocess.run(command, cwd=folder, input=b"", capture_output=True, timeout=120, start_new_session=True)
    return done.returncode, done.stderr.decode()


def files_in(folder):
    return [path.name for path in folder.rglob("*") if path.is_file() and not path.name.endswith("lock")]


@pytest.mark.parametrize(
    ("stage", "arguments"),
    [
        ("typer/main.py:<module>", TRANSCRIBE),
        ("scheduler.py:tick", TRANSCRIBE),
        pytest.param("numpy/_core/_exceptions.py:<module>", TRANSCRIBE, marks=slow),
        pytest.param("weakref.py:__call__", TRANSCRIBE, marks=slow),
        pytest.param("checksums.py:file_checksum", TRANSCRIBE, marks=slow),
        pytest.param("audio/source.py:read", TRANSCRIBE, marks=slow),
        pytest.param("cpu/runner.py:step", TRANSCRIBE, marks=slow),
        pytest.param("terminal.py:write", TRANSCRIBE, marks=slow),
        pytest.param("audio/source.py:read", ["convert", "tiny", "-o", "out", "--calibrate", CLIP], marks=slow),
        pytest.param("matrix.py:_round_int8", ["convert", "tiny", "-o", "out"], marks=slow),
        pytest.param("folder.py:_write_manifest", ["convert", "tiny", "-o", "out"], marks=slow),
        pytest.param("onnx/folder.py:write_side_files", ["export", "tiny", "--to", "onnx", "-o", "out"], marks=slow),
        pytest.param("torch/nn/__init__.py:<module>", ["verify", "tiny", "--against", "tiny"], marks=slow),
        pytest.param("cpu/runner.py:step", ["eval", CLIPS, "-m", "tiny"], marks=slow),
        pytest.param("cpu/runner.py:warm", ["live", "-m", "tiny"], marks=slow),
        pytest.param("cpu/runner.py:warm", ["serve", "-m", "tiny", "--port", "0"], marks=slow),
    ],
)
def test_an_interrupt_is_quiet_and_leaves_nothing(stage, arguments, tmp_path):
    assert interrupt(stage, arguments, tmp_path) == (130, "")
    assert not list(tmp_path.iterdir())


@slow
def test_the_first_run_can_be_interrupted_and_repeated(tmp_path):
    cache = tmp_path / "cache"
    cache.mkdir()
    if (downloads := cache_directory() / "downloads").exists():
        (cache / "downloads").symlink_to(downloads)
    for stage in ("matrix.py:_round_int8", "subprocess.py:communicate"):
        assert interrupt(stage, [*TRANSCRIBE, "--cache-dir", cache], tmp_path) == (130, "")
        assert files_in(cache / "models") == files_in(cache / "kernels") == []
    shutil.copytree(cache_directory() / "kernels", cache / "kernels", dirs_exist_ok=True)
    with whisperjet.load("tiny", device="cpu", cache_dir=cache) as model:
        assert model.transcribe(CLIP).text == "Good morning."


@slow
@pytest.mark.parametrize(
    ("stage", "call"),
    [
        ("cpu/runner.py:warm", "load('tiny')"),
        ("audio/source.py:read", "load('tiny').transcribe(clip)"),
        ("cpu/runner.py:step", "load('tiny').transcribe(clip)"),
        ("cpu/runner.py:step", "list(load('tiny').transcribe_many([clip] * 20))"),
        ("audio/source.py:read", "load('tiny').log_mel(clip)"),
        ("audio/source.py:seek", "load('tiny').log_mel(clip)"),
    ],
)
def test_python_gets_the_interrupt_and_the_model_goes_on(stage, call, tmp_path):
    statement = f"""
import functools, whisperjet
clip, load = sys.argv[1], functools.cache(whisperjet.load)
try:
    {call}
except KeyboardInterrupt:
    print(load('tiny').transcribe(clip).text, file=sys.stderr)
"""
    assert interrupt(stage, [CLIPS / "letter.m4a"], tmp_path, statement) == (
        0,
        "My brother wrote a long letter last week. He wants to come home for the summer.\n",
    )


def test_an_interrupt_ends_a_read_that_waits_inside_ffmpeg():
    class Stalling(Pipe):
        def read(self, count):
            if not (data := super().read(count)):
                threading.Timer(0.01, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
                assert threading.Event().wait(30)
            return data

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            read_audio(Stalling(CLIP.read_bytes()))
    finally:
        assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def run_with_closed(stream, *arguments):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, stream: pipe}
        return subprocess.run([sys.executable, "-m", "whisperjet", *arguments], **streams, timeout=120)


@pytest.mark.parametrize("arguments", [["--version"], ["--help"], pytest.param(TRANSCRIBE, marks=slow)])
def test_closed_output_is_quiet(arguments):
    done = run_with_closed("stdout", *arguments)
    assert (done.returncode, done.stderr) == (1, b"")


@slow
def test_work_goes_on_when_messages_cannot_be_written(tmp_path):
    done = run_with_closed("stderr", "convert", "tiny", "-o", tmp_path / "out")
    assert (done.returncode, done.stdout.decode()) == (0, f"{tmp_path / 'out'}\n")


def test_messages_never_join_the_results():
    command = [sys.executable, "-m", "whisperjet", "transcribe", "missing.wav"]
    done = subprocess.run(["sh", "-c", '"$@" 2>&-', "sh", *command], capture_output=True, timeout=120)
    assert (done.returncode, done.stdout) == (1, b"")
