import json
import os
import weakref
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

from whisperjet.checkpoint import (
    PRECISIONS,
    is_converted,
    matrix_shapes,
    open_folder,
    quantize,
    random_checkpoint,
    vector_sizes,
    write_folder,
    write_settings,
)
from whisperjet.dims import Dims
from whisperjet.errors import ModelError, OptionError
from whisperjet.folding import Folding

from .sources import edit_json, flip_last_bit

DIMS = Dims(80, 2000, 128, 2, 1)
FC2 = "decoder.blocks.0.mlp.fc2"


@pytest.fixture
def folder(tmp_path):
    write_folder(random_checkpoint(DIMS), tmp_path, "int8")
    return tmp_path


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_folder_holds_the_quantised_source(precision, tmp_path):
    source = random_checkpoint(DIMS)
    write_folder(source, tmp_path, precision)
    stored, by_library = open_folder(tmp_path), load_file(tmp_path / "weights.safetensors")
    assert (stored.dims, stored.precision, stored.settings) == (DIMS, precision, source.settings)
    for name in matrix_shapes(DIMS):
        matrix = stored.matrix(name)
        assert np.array_equal(matrix.dequantize(), quantize(source.matrix(name).values, matrix.kind).dequantize())
        assert np.array_equal(matrix.values, by_library[f"{name}.weight"])
    assert all(np.array_equal(stored.vector(name), source.vector(name)) for name in vector_sizes(DIMS))
    kinds = [stored.matrix(n).kind for n in ("encoder.conv1", "decoder.positions", "encoder.conv2", "decoder.output")]
    assert kinds == ([precision] * 4 if "float" in precision else ["float32", "float32", "int8", "float16"])
    assert stored.matrix(FC2).kind == precision


def test_an_untied_output_is_stored(tmp_path):
    source = random_checkpoint(DIMS)
    output = quantize(np.ones((DIMS.n_vocab, DIMS.width)), "float32")
    untied = replace(source, tied=False, read_matrix=lambda n: output if n == "decoder.output" else source.matrix(n))
    write_folder(untied, tmp_path, "int8")
    stored = open_folder(tmp_path)
    assert (stored.matrix("decoder.output").values == 1).all()
    assert (stored.matrix("decoder.embedding").values != 1).all()


def test_compact_tiny_is_small_and_keeps_its_vocabulary(tiny_source, tmp_path):
    write_folder(tiny_source, tmp_path, "int8", compact=True)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 43e6
    stored, text = open_folder(tmp_path), " Grüße, 세계 ♪\r\n"
    assert stored.matrix("decoder.embedding").kind == "int8"
    assert stored.vocabulary.encode(text) == tiny_source.vocabulary.encode(text)
    assert stored.vocabulary.languages == tiny_source.vocabulary.languages


def test_each_matrix_is_its_own_read_only_map(folder):
    values = open_folder(folder).matrix(FC2).values
    assert not values.flags.writeable
    pages = weakref.ref(values.base.base.obj)
    del values
    assert pages() is None


def test_an_open_model_outlives_its_folder(folder):
    stored = open_folder(folder)
    for path in folder.iterdir():
        path.unlink()
    assert not is_converted(folder)
    assert np.array_equal(stored.matrix(FC2).values, random_checkpoint(DIMS, "int8").matrix(FC2).values)
    assert stored.vocabulary.decode(stored.vocabulary.encode("hi")) == "hi"


def test_settings_can_be_rewritten(folder):
    folding = Folding(tuple(np.arange(3)), 80, 4)
    settings = replace(open_folder(folder).settings, language="ko", timestamps=False, folding=folding)
    write_settings(folder, settings)
    assert open_folder(folder).settings == settings


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: edit_json(f / "whisperjet.json", format_version=2), "format version 2.*upgrade"),
        (lambda f: edit_json(f / "whisperjet.json", precision="int4", checksums=None), "tensors"),
        (lambda f: edit_json(f / "whisperjet.json", settings={}), "damaged"),
        (lambda f: edit_json(f / "whisperjet.json", name="other"), "whisperjet.json fails its checksum"),
        (lambda f: flip_last_bit(f / "weights.safetensors"), "weights.safetensors fails its checksum"),
        (lambda f: (f / "merges.txt").write_text("a b"), "merges.txt fails its checksum"),
        (lambda f: os.truncate(f / "weights.safetensors", 100_000), "truncated"),
        (lambda f: os.truncate(f / "vocabulary.json", 100), "damaged"),
        (lambda f: (f / "merges.txt").unlink(), "merges.txt"),
        (lambda f: (f / "whisperjet.json").unlink(), "not a converted model"),
    ],
)
def test_a_damaged_folder_is_refused(folder, damage, message):
    damage(folder)
    with pytest.raises(ModelError, match=message):
        open_folder(folder)


def test_checksums_survive_a_windows_checkout_and_may_be_absent(tiny_source, tmp_path):
    write_folder(
        replace(random_checkpoint(replace(DIMS, n_vocab=51865)), vocabulary=tiny_source.vocabulary), tmp_path, "int8"
    )
    for path in (tmp_path / "whisperjet.json", tmp_path / "merges.txt"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert open_folder(tmp_path).vocabulary.encode(" Hello") == [2425]
    manifest = json.loads((tmp_path / "whisperjet.json").read_text())
    del manifest["checksums"]
    (tmp_path / "whisperjet.json").write_text(json.dumps(manifest | {"name": "edited"}))
    assert open_folder(tmp_path).name == "edited"


@pytest.mark.parametrize(
    "setting",
    [
        {"suppress_tokens": (DIMS.n_vocab,)},
        {"suppress_tokens": (-5,)},
        {"alignment_heads": ((0, 2),)},
        {"alignment_heads": ((1, 0),)},
        {"alignment_heads": ((0, 0), (0, 0))},
        {"folding": Folding((1500,), 8, 4)},
        {"folding": Folding((), 0, 4)},
        {"folding": Folding((), 8, 0)},
        {"language": "xx"},
    ],
)
def test_numbers_that_kernels_index_with_are_checked(folder, setting):
    write_settings(folder, replace(open_folder(folder).settings, **setting))
    with pytest.raises(ModelError, match=f"{next(iter(setting))} has an impossible value"):
        open_folder(folder)


def test_an_unknown_precision_is_refused(tmp_path):
    with pytest.raises(OptionError, match="int4"):
        write_folder(random_checkpoint(DIMS), tmp_path, "int3")
