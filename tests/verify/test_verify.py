"""Right conversions pass, and planted faults are named."""

import copy
import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoint import sources
from typer.testing import CliRunner

import whisperjet
from whisperjet.audio.sample import SAMPLE_TEXT
from whisperjet.backends.choose import choose, make_runner
from whisperjet.backends.cpu.runner import CpuRunner
from whisperjet.checkpoint import PRECISIONS, open_source, quantize, write_folder
from whisperjet.cli import app
from whisperjet.errors import AudioError, ModelError
from whisperjet.model import Model
from whisperjet.verify import Stage, verify

CLIPS = Path(__file__).parents[1] / "clips"


@pytest.fixture(scope="module")
def tiny():
    return open_source("tiny")


def running(checkpoint, precision):
    stored = checkpoint.at_precision(precision)
    return Model(stored, make_runner(stored, choose("cpu", threads=1)))


def with_matrix(checkpoint, name, change):
    def read(wanted):
        matrix = checkpoint.matrix(wanted)
        return quantize(change(matrix.dequantize().copy()), "float32") if wanted == name else matrix

    return replace(checkpoint, read_matrix=read)


def with_vocabulary(checkpoint, **changes):
    vocabulary = copy.copy(checkpoint.vocabulary)
    vars(vocabulary).update(changes)
    return replace(checkpoint, vocabulary=vocabulary)


def features_padded_with_zeros(tiny, monkeypatch):
    right = whisperjet.model.log_mel
    monkeypatch.setattr("whisperjet.model.log_mel", lambda x, n: right(x, n) * (np.arange(3000) < len(x) // 160))
    return tiny


def one_head_lost(tiny, monkeypatch):
    return with_matrix(tiny, "encoder.blocks.2.attn.out", lambda weights: weights * (np.arange(384) >= 64))


def one_matrix_transposed(tiny, monkeypatch):
    return with_matrix(tiny, "decoder.blocks.1.cross_attn.query", np.transpose)


def tasks_swapped(tiny, monkeypatch):
    v = tiny.vocabulary
    controls = v.controls | {"<|translate|>": v.transcribe, "<|transcribe|>": v.translate}
    return with_vocabulary(tiny, controls=controls, translate=v.transcribe, transcribe=v.translate)


def keys_and_values_swapped(tiny, monkeypatch):
    return with_matrix(tiny, "decoder.blocks.3.cross_attn.kv", lambda weights: np.roll(weights, 384, axis=0))


def nothing_suppressed(tiny, monkeypatch):
    return replace(tiny, settings=replace(tiny.settings, suppress_tokens=()))


def one_word_misspelt(tiny, monkeypatch):
    return with_vocabulary(tiny, pieces=["Ġtram" if piece == "Ġtrain" else piece for piece in tiny.vocabulary.pieces])


def a_rule_gone_wrong(tiny, monkeypatch):
    monkeypatch.setattr(
        "whisperjet.transcribe.plan.Plan._suppressed", lambda *_: tuple(tiny.vocabulary.encode(" train"))
    )
    return tiny


EVERYWHERE = {
    features_padded_with_zeros: "features",
    one_head_lost: "encoder layer 2",
    one_matrix_transposed: "decoder layer 1",
    tasks_swapped: "special tokens",
}
ONCE = {
    keys_and_values_swapped: "cross cache",
    nothing_suppressed: "suppression",
    a_rule_gone_wrong: "tokens",
    one_word_misspelt: "text",
}
QUICK = [(one_matrix_transposed, "int8")]
FAULTS = [(fault, precision) for fault in EVERYWHERE for precision in PRECISIONS] + [(fault, "int8") for fault in ONCE]


@pytest.mark.parametrize(
    ("fault", "precision"), [pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow) for case in FAULTS]
)
def test_a_planted_fault_is_named(tiny, monkeypatch, fault, precision):
    with running(fault(tiny, monkeypatch), precision) as model:
        report = verify(model, "tiny")
    stage = (EVERYWHERE | ONCE)[fault]
    assert report.first_failure == stage, str(report)
    assert str(report).splitlines()[-1].endswith(f": {stage}")
    if "layer" in stage:  # later layers are judged on their own work
        assert [each.name for each in report.stages if each.failed and "layer" in each.name] == [stage]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_right_conversion_passes(precision, backend):
    with whisperjet.load("tiny", precision=precision, device="cpu", threads=1, backend=backend) as model:
        report = verify(model, "tiny", [CLIPS / "garden.opus", CLIPS / "morning.flac"])
    assert report.first_failure is None, str(report)
    assert all(stage.error is not None for stage in report.stages)


@pytest.mark.slow
def test_outlying_positions_and_channels_neither_fail_nor_hide_a_fault(cache):
    """Large models keep a few positions at tens of times the size of the rest."""
    network, folder = sources.tiny(), cache.parent / "outliers"
    with torch.no_grad():
        network.model.encoder.embed_positions.weight[[565, 971, 1490], 7] += 3000
    network.save_pretrained(folder)
    for checkpoint, stage in ((source := open_source(folder), None), (one_head_lost(source, None), "encoder layer 2")):
        with running(checkpoint, "int8") as model:
            assert verify(model, folder).first_failure == stage


@pytest.mark.slow
def test_a_runner_that_shows_no_layers_is_compared_where_it_can_be(tiny, monkeypatch):
    monkeypatch.setattr(CpuRunner, "states", lambda self, mel, fold, _, own=CpuRunner.states: own(self, mel, fold))
    monkeypatch.setattr(CpuRunner, "project", lambda self, *given, own=CpuRunner.project: own(self, *given[:3]))
    monkeypatch.setattr(CpuRunner, "step", lambda self, step, observe=None, own=CpuRunner.step: own(self, step))
    with running(tiny, "int8") as model:
        report = verify(model, "tiny")
    assert str(report).count("not observable") == 9
    assert str(report).endswith("Every observable stage is within the int8 tolerance")
    with running(one_head_lost(tiny, None), "float16") as model:
        assert verify(model, "tiny").first_failure == "encoder output"


def test_the_command_prints_both_sides_and_ends_with_the_stage(tiny, tmp_path):
    write_folder(tiny, tmp_path, "int8")
    command = ["verify", str(tmp_path), "--against", "tiny", "--device", "cpu", "--threads", "1"]
    result = CliRunner().invoke(app, command)
    assert result.exit_code == 0, result.output
    assert result.stdout.count(SAMPLE_TEXT) == 2
    assert result.stdout.count("<|startoftranscript|><|en|><|transcribe|> [50258, 50259, 50359]") == 2
    vocabulary = json.loads((tmp_path / "vocabulary.json").read_text("utf-8"))
    vocabulary["languages"] = {code: token + 1 for code, token in vocabulary["languages"].items()}
    (tmp_path / "vocabulary.json").write_text(json.dumps(vocabulary))
    config = json.loads((tmp_path / "whisperjet.json").read_text("utf-8"))
    del config["checksums"]
    (tmp_path / "whisperjet.json").write_text(json.dumps(config))
    result = CliRunner().invoke(app, [*command, str(CLIPS / "morning.flac")])
    assert result.exit_code == 1
    assert result.stdout.endswith("int8 tolerance: special tokens\n")


def test_what_cannot_be_compared_is_refused(loaded, tmp_path):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"dims": Code()}, tmp_path / "code.pt")
    model = loaded("tiny", "float32")
    with pytest.raises(ModelError, match="holds more than tensors"):
        verify(model, tmp_path / "code.pt")
    with pytest.raises(ModelError, match=r"not made from tiny\.en: its n_vocab"):
        verify(model, "tiny.en")
    with pytest.raises(AudioError, match="no speech"):
        verify(model, "tiny", np.zeros(16000, np.float32))
    assert not (tmp_path / "ran").exists()


def test_nan_is_beyond_any_tolerance():
    assert Stage("logits", float("nan"), 1).failed
