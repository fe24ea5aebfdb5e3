"""Each refusal names its cause, and leaves no folder or loses no file."""

import json
import shutil
import sys

import pytest

import whisperjet
from whisperjet.checkpoint import open_folder, write_folder
from whisperjet.errors import DeviceError, MissingExtraError, ModelError, OptionError
from whisperjet.export.ops import OnnxOps


@pytest.fixture
def copy(small_source, exported, tmp_path):
    return shutil.copytree(exported(small_source), tmp_path / "copy")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to": "coreml"}, "can be exported to onnx"),
        ({"to": "tensorrt", "precision": "float32"}, "choose from float16, int8, int4"),
        ({"to": "sherpa", "precision": "int4"}, "choose from float32, int8"),
        ({"to": "sherpa", "language": "en"}, "takes the language when it runs"),
        ({"task": "translate"}, "takes the task when it runs"),
        ({"language": "Klingon"}, "Klingon"),
    ],
)
def test_bad_options(small_source, tmp_path, options, message):
    with pytest.raises(OptionError, match=message):
        whisperjet.export_model(small_source, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("to", "modules"), [("onnx", ["onnx_ir"]), ("tensorrt", ["tensorrt", "tensorrt_rtx"])])
def test_a_missing_package(small_source, tmp_path, monkeypatch, to, modules):
    for name in modules:
        monkeypatch.setitem(sys.modules, name, None)
    for name in ("graph", "graphs"):
        monkeypatch.delitem(sys.modules, f"whisperjet.export.{name}", raising=False)
    with pytest.raises(MissingExtraError, match=rf"\[{to}\] extra: run pip install .*{to}"):
        whisperjet.export_model(small_source, tmp_path / "out", to=to)
    assert not list(tmp_path.iterdir())


def test_a_wrong_graph_fails_its_check_and_the_earlier_export_stays(small_source, copy, monkeypatch):
    before = {path.name: path.read_bytes() for path in copy.iterdir()}
    monkeypatch.setattr(OnnxOps, "norm", lambda self, name, x: x)
    with pytest.raises(ModelError, match="is wrong"):
        whisperjet.export_model(small_source, copy)
    assert {path.name: path.read_bytes() for path in copy.iterdir()} == before


def test_only_an_export_is_replaced(small_source, copy):
    whisperjet.export_model(small_source, copy, precision="int8")
    (copy / "notes.txt").write_text("mine")
    for folder in (copy, small_source):
        with pytest.raises(ModelError, match="holds other files"):
            whisperjet.export_model(small_source, folder)
    assert json.loads((copy / "export.json").read_text())["precision"] == "int8"


def test_sources_without_the_weights(small_source, copy, tmp_path):
    with pytest.raises(ModelError, match="already an export"):
        whisperjet.export_model(copy, tmp_path / "out")
    write_folder(open_folder(small_source), tmp_path / "int8", "int8")
    with pytest.raises(OptionError, match=r"holds int8 weights.*ask for precision int8"):
        whisperjet.export_model(tmp_path / "int8", tmp_path / "out", precision="float32")
    exported = whisperjet.export_model(tmp_path / "int8", tmp_path / "out")
    assert json.loads((exported / "export.json").read_text())["precision"] == "int8"


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"precision": "int8"}, OptionError, "exported in float32"),
        ({"backend": "numba"}, DeviceError, "has .*CPUExecutionProvider"),
        ({"backend": "CPUExecutionProvider", "device": "cuda"}, OptionError, "doesn't run on device cuda"),
        ({"device": "tpu"}, OptionError, "device must be"),
        ({"memory": 1000}, OptionError, "memory must be at least"),
    ],
)
def test_bad_ways_to_load(copy, options, error, message):
    with pytest.raises(error, match=message):
        whisperjet.load(copy, **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format_version": 2}, "export format 2"), ({"target": "sherpa"}, "its own runtime"), ({"dims": {}}, "damaged")],
)
def test_manifests_that_cannot_be_loaded(copy, change, message):
    (copy / "export.json").write_text(json.dumps(json.loads((copy / "export.json").read_text()) | change))
    with pytest.raises(ModelError, match=message):
        whisperjet.load(copy)


def test_lost_and_cut_files(copy):
    weights = copy / "decoder.onnx.data"
    weights.write_bytes(weights.read_bytes()[:5000])
    with pytest.raises(ModelError, match=r"can't load .*decoder\.onnx"):
        whisperjet.load(copy)
    weights.unlink()
    with pytest.raises(ModelError, match=r"decoder\.onnx\.data.* is missing"):
        whisperjet.load(copy)
