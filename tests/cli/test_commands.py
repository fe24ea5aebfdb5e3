"""The commands as users run them, with the real tiny model."""

import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import wave
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from whisperjet.audio.sample import SAMPLE_PATH, SAMPLE_TEXT, sample_audio
from whisperjet.checkpoint import cached_folder
from whisperjet.cli import app
from whisperjet.evaluate.scoring import score
from whisperjet.options import Options

CLIPS = Path(__file__).parents[1] / "clips"
PROGRAM = [sys.executable, "-m", "whisperjet"]
NO_MODEL = ("-m", "/no/such/model")


def run(*arguments, status=0, input=None):
    result = CliRunner().invoke(app, list(map(str, arguments)), input=input, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def tiny(*arguments, **expected):
    return run(*arguments, "-m", "tiny", **expected)


def errors(result):
    return [line for line in result.stderr.splitlines() if line.startswith("error: ")]


def says(text, reference=SAMPLE_TEXT):
    return score(reference, text).errors <= len(reference.split()) // 10


def repeated_sample(path, times):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes((np.tile(np.pad(sample_audio(), 8000), times) * 32767).astype("<i2").tobytes())
    return path


def test_help_imports_nothing_heavy():
    lines = subprocess.run([sys.executable, "-X", "importtime", *PROGRAM[1:], "--help"], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in lines.stderr.splitlines()}
    assert "transcribe" in lines.stdout
    assert not imported & {"numpy", "numba", "av", "torch", "huggingface_hub"}


def test_every_option_is_a_flag():
    text = run("transcribe", "--help").stdout
    assert [field.name for field in fields(Options) if f"--{field.name.replace('_', '-')} " not in text] == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["transcribe"], "--sample"),
        (["transcribe", "--sample", "--beam-size", "0"], "beam_size must be from 1"),
        (["transcribe", "--sample", "--temperature", "hot"], "expected NUMBER"),
        (["transcribe", "--sample", "--ranges", "1:00-30"], "in order"),
        (["transcribe", "--sample", "--threads", "0"], "threads must be 1 or more"),
        (["transcribe", "--sample", "-f", "docx"], "'docx' is not one of"),
        (["transcribe", "--sample", "-f", "srt,vtt"], "--output-dir"),
        (["transcribe", CLIPS, "-f", "srt"], "--output-dir"),
        (["transcribe", CLIPS, "--ray", "local"], "--output-dir"),
        (["transcribe", "--sample", "--line-width", "20"], "need srt or vtt"),
        (["encode", SAMPLE_PATH, "-o", "states.wav"], ".npy or .npz"),
        (["convert", "tiny", "base", "-o", "out"], "one can be converted at a time"),
        (["eval", CLIPS, "-o", "out", "--name", "../x"], "--name"),
    ],
)
def test_wrong_usage(arguments, cause):
    assert cause in run(*arguments, status=2).stderr


def test_missing_inputs_are_reported_before_any_model_is_loaded(tmp_path):
    (tmp_path / "empty.wav").touch()
    (tmp_path / "nothing").mkdir()
    result = run(
        "transcribe", tmp_path / "a\x1b\n.wav", tmp_path / "empty.wav", tmp_path / "nothing", *NO_MODEL, status=1
    )
    for line, cause in zip(result.stderr.splitlines(), ("no such file", "is empty", "no audio"), strict=True):
        assert cause in line
    assert "\x1b" not in result.stderr
    result = run("transcribe", "--sample", "-o", tmp_path / "empty.wav", *NO_MODEL, status=1)
    assert result.stderr.endswith("it is a file\n")


def test_the_sample():
    assert says(tiny("transcribe", "--sample").stdout)


def test_flags_reach_the_model():
    flags = [
        "--language",
        "English",
        "--word-timestamps",
        "--ranges",
        "0:01-",
        "--temperature",
        "0",
        "--beam-size",
        "2",
    ]
    flags += ["--logprob-threshold", "none", "--hotwords", "train", "--hotwords", "hills", "--suppress-tokens", "-1,13"]
    data = json.loads(tiny("transcribe", "-", "-f", "json", *flags, input=SAMPLE_PATH.read_bytes()).stdout)
    words = [word for segment in data["segments"] for word in segment["words"]]
    assert data["language"] == "en"
    assert words[0]["start"] >= 1
    assert "window" in data["text"]
    assert not any(13 in segment["tokens"] for segment in data["segments"])


def test_an_unknown_language_is_one_line(loaded):
    loaded()
    folder = cached_folder("tiny", "int8", None)
    [line] = errors(run("transcribe", "--sample", "--language", "Elvish", "-m", folder, status=1))
    assert "Elvish" in line


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["transcribe", "--sample", "--language", "Koraen"], "did you mean 'korean'"),
        (["transcribe", "--sample", "--task", "translate"], "turbo can't translate"),
        (["bench", "-m", "openai/whisper-base.en", "--language", "fr"], "English-only"),
        (["eval", CLIPS, "-m", "large-v2", "--language", "yue"], "no token"),
        (["convert", "large", "-o", "out", "--language", "Elvish"], "Elvish"),
        (["export", "turbo", "--to", "torchscript", "-o", "out", "--task", "translate"], "can't translate"),
    ],
)
def test_what_an_official_model_cannot_do_is_refused_before_its_download(arguments, cause, tmp_path, monkeypatch):
    monkeypatch.setattr("whisperjet.checkpoint.hub.fetch_model", lambda *_: pytest.fail("it was downloaded"))
    monkeypatch.chdir(tmp_path)
    [line] = errors(run(*arguments, "--cache-dir", tmp_path, status=1))
    assert cause in line
    assert not list(tmp_path.iterdir())


def test_a_folder_with_namesakes_and_bad_files(tmp_path):
    folder, out = tmp_path / "in", tmp_path / "out"
    folder.mkdir()
    shutil.copy(CLIPS / "morning.flac", folder / "talk.flac")
    shutil.copy(SAMPLE_PATH, folder / "talk.wav")
    (folder / "bad.mp3").write_text("not audio")
    (folder / "cut.wav").write_bytes(SAMPLE_PATH.read_bytes()[:100_000])
    result = tiny("transcribe", folder, "-f", "all", "-o", out, status=1)
    bad, cut = errors(result)
    assert (bad.count("bad.mp3"), cut.count("cut.wav"), result.stdout) == (1, 1, "")
    expected = {
        f"{stem}.{kind}" for stem in ("cut", "talk.flac", "talk.wav") for kind in ("txt", "srt", "vtt", "tsv", "json")
    }
    assert {path.name for path in out.iterdir()} == expected | {".whisperjet", "whisperjet-failures.csv"}
    assert says((out / "talk.wav.txt").read_text())
    assert says((out / "talk.flac.txt").read_text(), "Good morning")
    assert "morning train" in (out / "cut.srt").read_text()
    again = tiny("transcribe", folder, "-f", "all", "-o", out, status=1)
    assert sorted(errors(again)) == sorted([bad, cut])
    assert "4 of 4 files (3 already done, 1 failed)" in again.stderr


def test_standard_input_is_never_taken_as_done(tmp_path):
    for path, text in ((SAMPLE_PATH, SAMPLE_TEXT), (CLIPS / "morning.flac", "Good morning")):
        tiny("transcribe", "-", "-o", tmp_path, input=path.read_bytes())
        assert says((tmp_path / "stdin.txt").read_text(), text)


def test_a_log_gets_lines_of_progress(tmp_path, monkeypatch):
    monkeypatch.setattr("whisperjet.cli.terminal.LOG_SECONDS", 0)
    log = tiny("transcribe", CLIPS / "manifest.jsonl", "-o", tmp_path).stderr
    assert re.search(r"Transcribing: 2 of 4 files, 0\.00 h of audio, 0:\d\d:\d\d left\n", log)


def test_several_transcripts_on_standard_output_are_told_apart():
    paths = [CLIPS / "morning.flac", SAMPLE_PATH]
    titles = [line for line in tiny("transcribe", *paths).stdout.splitlines() if line.startswith("==>")]
    assert titles == [f"==> {path} <==" for path in paths]
    lines = tiny("transcribe", *paths, "-f", "json").stdout.splitlines()
    assert [json.loads(line)["file"] for line in lines] == list(map(str, paths))


def test_stages_chain_through_files(tmp_path):
    mel, states = tmp_path / "mel.npy", tmp_path / "states.npz"
    tiny("features", SAMPLE_PATH, "-o", mel)
    tiny("encode", mel, "-o", states)
    assert (np.load(mel).shape, np.load(states)["states"].shape) == ((80, 3000), (1500, 384))
    assert says(tiny("decode", states).stdout)
    tiny("decode", states, "-o", tmp_path)
    assert says((tmp_path / "states.txt").read_text())
    [line] = errors(tiny("decode", mel, status=1))
    assert "3000" in line and "384" in line
    assert "overwrite" in tiny("encode", mel, "-o", mel, status=2).stderr


def test_bench():
    report = json.loads(tiny("bench", "--repeat", "1", "--json").stdout)
    assert list(report["stages"]) == ["features", "encoder", "cross", "decoding", "transcribe"]
    assert report["tokens"] >= len(SAMPLE_TEXT.split())


def test_eval_scores_and_writes_reports(tmp_path):
    result = tiny("eval", CLIPS, "-o", tmp_path, "--static-batches", "--batch-size", "2", "--max-error-rate", "15")
    assert "4 utterances, 0 unreadable" in result.stdout
    names = {"rtf-clips.txt", "errs-clips.txt", "recogs-clips.txt", "eval-clips.json"}
    assert {path.name for path in tmp_path.iterdir()} == names


def test_eval_prints_its_result_when_a_report_cannot_be_written(tmp_path):
    (tmp_path / "rtf-clips.txt").mkdir()
    prefix = "<|startoftranscript|><|ko|><|translate|><|notimestamps|>"
    result = tiny("eval", CLIPS, "--limit", "1", "-o", tmp_path, "--prefix", prefix, "--temperature", "0", status=1)
    [line] = errors(result)
    assert "rtf-clips.txt" in line
    assert result.stdout.startswith("WER") and "english normaliser" in result.stdout  # It is a translation.


def test_eval_counts_what_it_cannot_read(tmp_path):
    (tmp_path / "wav.scp").write_text(f"a cat x |\nb gone.wav\nc {CLIPS / 'morning.flac'}\n")
    (tmp_path / "text").write_text("a red\nb green\nc good morning\n")
    result = tiny("eval", tmp_path, "--json", "--max-error-rate", "10", status=1)
    data = json.loads(result.stdout)
    assert (data["error_rate"], data["deletions"], data["unreadable"]) == (50, 2, 2)
    for line, cause in zip(errors(result), ("never run", "gone.wav", "above 10%"), strict=True):
        assert cause in line


@pytest.mark.slow
def test_convert(tmp_path):
    recordings = (CLIPS / "kitchen.mp3", CLIPS / "garden.opus")
    result = run("convert", "tiny", "-o", tmp_path / "model", "--calibrate", *recordings, "--language", "en")
    assert result.stdout == f"{tmp_path / 'model'}\n"
    assert says(run("transcribe", "--sample", "-m", tmp_path / "model").stdout)


@pytest.fixture
def interruptible():
    """A test run in the background ignores SIGINT, and its children would too."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["interrupt", "closed pipe"])
def test_endings_are_quiet(tmp_path, interruptible, ending):
    tiny("transcribe", "--sample")
    command = [*PROGRAM, "transcribe", repeated_sample(tmp_path / "long.wav", 300), "-m", "tiny"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert b"train" in process.stdout.readline()
        if ending == "interrupt":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 130 if ending == "interrupt" else 1)


@pytest.mark.slow
def test_an_interrupt_while_waiting_for_standard_input_is_quiet(tmp_path, interruptible):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    tiny("transcribe", "--sample")
    with subprocess.Popen([*PROGRAM, "transcribe", "-", "-m", "tiny"], **pipes) as process:
        process.stdin.write(repeated_sample(tmp_path / "long.wav", 10).read_bytes()[:-1000])
        process.stdin.flush()
        assert b"train" in process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == (b"", 130)


@pytest.mark.slow
def test_bars_go_to_the_terminal_and_text_to_the_pipe():
    screen, terminal = pty.openpty()
    command = [*PROGRAM, "transcribe", "--sample", "-m", "tiny"]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=terminal, env={**os.environ, "TERM": "xterm"})
    os.close(terminal)
    with open(screen, "rb", buffering=0) as file:
        shown = file.read(65536)
    assert says(done.stdout.decode()) and b"\x1b" not in done.stdout
    assert b"Transcribing" in shown and b"morning" not in shown
