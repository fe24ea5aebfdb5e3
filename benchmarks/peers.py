"""The peers' int8 models, each made once by its own project's converter."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "whisperjet-race"
NO_TELEMETRY = {"OPENVINO_TELEMETRY_OPTOUT": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}
TORCH = "torch==2.13.0"


def prepare(peer: str, model: str, cache: Path) -> Path:
    """`model` is a size name or a Hugging Face id."""
    source = model if "/" in model else "openai/whisper-" + {"turbo": "large-v3-turbo"}.get(model, model)
    folder = cache / peer / source.replace("/", "--")
    if not folder.exists():
        print(f"Converting {source} for {peer}", file=sys.stderr)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            output = Path(scratch, "model")
            if peer == "openvino":
                _export_openvino(source, output, cache)
            else:
                _convert_ctranslate2(source, output)
            output.rename(folder)
    return folder


def _convert_ctranslate2(source: str, output: Path) -> None:
    converter = Path(sysconfig.get_path("scripts"), "ct2-transformers-converter")
    files = ("tokenizer.json", "preprocessor_config.json")
    _run(converter, "--model", source, "--output_dir", output, "--quantization", "int8", "--copy_files", *files)


def _export_openvino(source: str, output: Path, cache: Path) -> None:
    options = ("--task", "automatic-speech-recognition-with-past", "--weight-format", "int8")
    _run(_optimum(cache / "optimum") / "optimum-cli", "export", "openvino", "--model", source, *options, output)


def _optimum(environment: Path) -> Path:
    """The scripts of Optimum's own environment: it pins an older Transformers, and fails beside torchvision."""
    scripts, ready = environment / "bin", environment / "ready"
    if not ready.exists():
        print(f"Installing Optimum in {environment}", file=sys.stderr)
        shutil.rmtree(environment, ignore_errors=True)
        _run(sys.executable, "-m", "venv", environment)
        _run(scripts / "pip", "install", "--no-compile", TORCH)
        _run(scripts / "pip", "install", "--no-compile", TORCH, "optimum-intel[openvino]", "nncf")
        _run(scripts / "pip", "uninstall", "--yes", "torchvision")
        ready.touch()
    return scripts


def _run(*command: str | Path) -> None:
    done = subprocess.run(command, env=os.environ | NO_TELEMETRY, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stderr[-2000:]}\n{' '.join(map(str, command))} failed")
