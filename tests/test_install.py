"""The package as strangers get it: built as a wheel, installed in a bare environment, and run from elsewhere."""

import os
import pickle
import shlex
import subprocess
import venv
import zipfile
from pathlib import Path

import pytest

from whisperjet import MissingExtraError
from whisperjet.audio.sample import SAMPLE_TEXT

ROOT = Path(__file__).parent.parent


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def test_a_missing_extra_names_its_packages_and_can_cross_processes():
    message = str(pickle.loads(pickle.dumps(MissingExtraError("Building", "tensorrt"))))
    assert message.startswith("Building needs the [tensorrt] extra: run pip install ")
    assert '"onnx-ir>=' in message and '"tensorrt>=' in message
    assert "whisperjet" not in message and "rtx" not in message


@pytest.mark.slow
def test_the_wheel_works_in_a_bare_environment(tmp_path):
    settings = os.environ | {"WHISPERJET_CACHE": str(tmp_path / "cache"), "PYTHONDONTWRITEBYTECODE": "1"}
    settings.pop("PYTHONPATH", None)

    def run(program, *arguments, status=0):
        command = [tmp_path / "bare/bin" / program, *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=settings, capture_output=True, text=True, timeout=600)
        assert done.returncode == status, done.stderr
        return done

    venv.create(tmp_path / "bare", with_pip=True)
    run("pip", "wheel", "--no-deps", ROOT)
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
        assert any(name.endswith(".dist-info/licenses/LICENSE") for name in archive.namelist())
    assert packed == {name for name in files_in(ROOT / "src") if "__pycache__" not in name}

    run("pip", "install", "--no-compile", wheel)
    wheel.unlink()
    installed = files_in(tmp_path / "bare")
    done = run("whisperjet", "transcribe", "--sample", "-m", "tiny")
    assert (done.stdout.split(), done.stderr) == (SAMPLE_TEXT.split(), "")
    assert files_in(tmp_path / "bare") == installed, "a read-only installation would fail"

    export = ("whisperjet", "export", "tiny", "--to", "onnx", "-o", "exported")
    run(*shlex.split(run(*export, status=1).stderr.partition(": run ")[2]))
    assert "Checked" in run(*export).stderr
