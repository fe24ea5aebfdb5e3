"""`whisperjet live`, at the end of a real pipe."""

import json
import os
import pty
import select
import signal
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

from whisperjet.audio.sample import SAMPLE_PATH, SAMPLE_TEXT, sample_audio
from whisperjet.cli import app
from whisperjet.evaluate.scoring import score

LIVE = [sys.executable, "-m", "whisperjet", "live", "-m", "tiny"]
PCM = (sample_audio() * 32767).astype("<i2")


@pytest.mark.slow
def test_partials_are_drawn_on_a_terminal_and_an_interrupt_keeps_the_last_words():
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(
        [*LIVE, "--rate", "32000", "--channels", "2", "--pause", "10", "-f", "json"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=terminal,
        env=environment,
    ) as process:
        os.close(terminal)
        drawn, audio = b"", np.repeat(np.pad(PCM, (0, 16_000)), 4).tobytes()
        for start in range(0, len(audio), 12_800):
            process.stdin.write(audio[start : start + 12_800])
            process.stdin.flush()
            drawn += os.read(screen, 1 << 16) if select.select([screen], [], [], 0.05)[0] else b""
        process.send_signal(signal.SIGINT)
        result = json.loads(process.stdout.read())
        assert process.wait() == 0
    os.close(screen)
    assert b"\x1b[2K" in drawn
    assert score(SAMPLE_TEXT, result["text"]).errors <= 1


def test_a_wav_becomes_subtitles():
    done = subprocess.run([*LIVE, "-f", "vtt"], input=SAMPLE_PATH.read_bytes(), capture_output=True, check=True)
    header, *lines = done.stdout.decode().splitlines()
    assert (header, done.stderr) == ("WEBVTT", b"")
    assert score(SAMPLE_TEXT, " ".join(line for line in lines if "-->" not in line)).errors <= 1


@pytest.mark.slow
@pytest.mark.parametrize(("data", "message"), [(b"", b"the input is empty"), (b"fLaC" + bytes(99), b"another format")])
def test_bad_input_fails_in_one_line(data, message):
    done = subprocess.run([*LIVE, "-f", "json"], input=data, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr.count(b"\n")) == (1, b"", 1)
    assert message in done.stderr


@pytest.mark.parametrize("flags", ["--rate 16", "--channels 0", "--pause 60", "--line-width 9", "--track 1", "-f doc"])
def test_wrong_usage_is_found_before_the_model_loads(flags):
    assert CliRunner().invoke(app, ["live", "-m", "/no/such/model", *flags.split()]).exit_code == 2
