"""Truncated and bit-flipped recordings, folders and kernels."""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from audio.media import Pipe, read

HERE = Path(__file__).parent
MOST_BYTES = 1 << 30


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the caps on memory are Linux's")
@pytest.mark.parametrize(
    ("kind", "least", "may_differ"),
    [
        ("recordings", 200, r"made\.wav"),  # WAV has no checksum.
        ("folders", 160, None),
        ("unchecked_folders", 160, r"vocabulary\.json|\S+ (ffff|flip)"),
        ("kernels", 60, None),
    ],
)
def test_seeded_damage_gives_a_right_result_or_a_clear_error(loaded, tmp_path, kind, least, may_differ):
    loaded()
    command = [sys.executable, HERE / "mutations.py", kind, tmp_path]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": str(HERE.parent)}, capture_output=True, text=True, timeout=600
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stdout[-100:]
    *lines, peak = done.stdout.splitlines()
    cases = [line.split("\t") for line in lines]
    print(json.dumps(Counter(outcome for _, outcome in cases)), peak)
    assert len(cases) >= least and int(peak) < MOST_BYTES
    wrong = [name for name, outcome in cases if outcome == "different"]
    assert [name for name in wrong if not (may_differ and re.match(may_differ, name))] == []


@pytest.mark.parametrize("source", [bytes, Pipe])
def test_losing_any_page_of_an_ogg_file_is_reported(source):
    whole = (HERE.parent / "clips/garden.opus").read_bytes()
    assert read(source(whole))[0].damage is None
    for page in list(re.finditer(b"OggS", whole))[2:]:
        data = bytearray(whole)
        data[page.start() + 200] ^= 1
        assert "corrupt" in read(source(data))[0].damage
