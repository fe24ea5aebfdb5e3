"""The manual's examples, run in page order, with tiny for every model and our clips for the files that they name."""

import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from typer.main import get_command
from typer.testing import CliRunner

import whisperjet
from whisperjet.audio.sample import SAMPLE_PATH
from whisperjet.cli import app

ROOT = Path(__file__).parent.parent
CLIPS = ROOT / "tests/clips"
PAGES = {page.stem: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
QUICK = ["python", "audio", "from-faster-whisper"]
HEAVY = ["README", "cli", "models", "format", "verify", "evaluation", "export", "torchscript", "from-tensorrt-llm"]
LARGER_MODEL = re.compile(r"""(?:(?<=[ "])|(?<=openai/whisper-))(base|small|turbo|large-v3)(?=[ "\n])""")
NOT_RUN = re.compile(
    r"whisperjet serve|--to tensorrt|hf-internal-testing"  # These never end, or need a GPU or a dataset.
    r"|faster_whisper"
    r"|ort\.InferenceSession|torch\.jit\.load"  # tests/export runs these, and checks their text.
)
ONLY_PARSE = """
import argparse, runpy, sys
parse = argparse.ArgumentParser.parse_args
argparse.ArgumentParser.parse_args = lambda parser, *_: (print(parse(parser)), sys.exit())
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def examples(page):
    """Each Python block, and each command of a shell block, with its language."""
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", PAGES[page].read_text("utf-8"), re.DOTALL):
        if language == "python":
            yield language, code
        else:
            for line in code.replace("\\\n", "").splitlines():
                for command in re.split(r" (?:&&|\|) ", re.sub(r"(^|\s)[#>].*", "", line)):
                    yield language, command.strip()


def commands(program):
    found = ((page, code) for page in PAGES for language, code in examples(page) if language == "sh")
    return [pytest.param(shlex.split(code), id=f"{page}: {code}") for page, code in found if code.startswith(program)]


@pytest.fixture
def named_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(CLIPS / "letter.m4a", "talk.mp4")
    shutil.copy(CLIPS / "kitchen.mp3", "talk.mp3")
    for name in ("call.wav", "clip.wav", "extra.wav"):
        shutil.copy(SAMPLE_PATH, name)
    for name in ("calls", "more-calls", "lectures", "notes", "LibriSpeech/test-clean"):
        Path(name).mkdir(parents=True)
        shutil.copy(CLIPS / "morning.flac", f"{name}/1-2-0000.flac")
    Path("LibriSpeech/test-clean/1-2.trans.txt").write_text("1-2-0000 GOOD MORNING\n")
    Path("calls.csv").write_text("audio,text\ncalls/1-2-0000.flac,Good morning.\n")


@pytest.fixture
def named_models(named_files):
    tiny = snapshot_download("openai/whisper-tiny", allow_patterns=["*.json", "*.txt", "*.safetensors"])
    Path("runs/korean").mkdir(parents=True)
    for name in ("my-fine-tune", "runs/korean/checkpoint-4000"):
        Path(name).symlink_to(tiny)
    whisperjet.convert("tiny", "model")
    Path("korean-int8").symlink_to("model")


def run_command(words):
    defaults = {words[1]: {"model": "tiny"}}
    done = CliRunner().invoke(app, words[1:], SAMPLE_PATH.read_bytes(), catch_exceptions=False, default_map=defaults)
    assert done.exit_code == 0, f"{shlex.join(words)}\n{done.output}"


@pytest.mark.parametrize("page", [*QUICK, *(pytest.param(page, marks=pytest.mark.slow) for page in HEAVY)])
def test_the_examples_run(page, request):
    request.getfixturevalue("named_files" if page in QUICK else "named_models")
    names = {"whisperjet": whisperjet}
    runnable = [
        (language, LARGER_MODEL.sub("tiny", f"{code}\n"))
        for language, code in examples(page)
        if (language == "python" or code.startswith("whisperjet ")) and not NOT_RUN.search(code)
    ]
    assert runnable
    for language, code in runnable:
        if language == "python":
            exec(code, names)
        else:
            run_command(shlex.split(code))
    if isinstance(names.get("model"), whisperjet.Model):
        names["model"].close()


@pytest.mark.parametrize("words", commands("whisperjet "))
def test_commands_parse(words):
    command = get_command(app).commands[words[1]]
    assert command.make_context(words[1], words[2:]).params


@pytest.mark.parametrize("words", commands("pip install "))
def test_extras_exist(words):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
    named = [name for group in re.findall(r" \.\[(.*?)\]", " ".join(words)) for name in group.split(",")]
    assert set(named) <= set(extras)


@pytest.mark.slow
@pytest.mark.parametrize("words", commands("python benchmarks/"))
def test_benchmarks_take_their_arguments(words):
    program = [sys.executable, "-c", ONLY_PARSE, Path(words[1]).name, *words[2:]]
    done = subprocess.run(program, cwd=ROOT / "benchmarks", capture_output=True, text=True, timeout=120)
    assert done.stdout.startswith("Namespace("), done.stderr
