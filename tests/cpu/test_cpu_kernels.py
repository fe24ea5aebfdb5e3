"""The kernels against plain NumPy, on every path that this CPU has."""

import math
from contextlib import closing
from dataclasses import replace

import llvmlite.binding as llvm
import numpy as np
import pytest
from engine.paged_fake import select

from whisperjet import DeviceError, folding, network
from whisperjet.backends.cpu import library, selfcheck
from whisperjet.backends.cpu.paths import PATHS, available_paths, choose_path
from whisperjet.backends.cpu.pool import Pool
from whisperjet.backends.cpu.program import Count, Program
from whisperjet.backends.cpu.runner import CpuRunner
from whisperjet.backends.cpu.weights import Packer
from whisperjet.checkpoint import cache_directory, quantize, random_checkpoint
from whisperjet.cores import cpu_quota
from whisperjet.dims import Dims
from whisperjet.engine.runner import Extent, Step

DIMS = Dims(n_mels=80, n_vocab=51865, width=128, n_encoder_layers=2, n_decoder_layers=3)
EVERY_PATH = [
    pytest.param(path.name, marks=[pytest.mark.slow] if index else []) for index, path in enumerate(available_paths())
]
TOLERANCES = {"float32": 1e-4, "float16": 1e-4, "int8": 0.05, "int4": 0.05}


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def kernels(name):
    return library.load_library(PATHS[name], cache_directory() / "kernels")


class Plain:
    """`network.Ops` and `network.Cache` in float64, for one window and one sequence."""

    def __init__(self, checkpoint, bias):
        self.weights, self.vector, self.bias, self.cross = checkpoint.matrix, checkpoint.vector, bias, {}
        self.scores = {}

    def conv(self, name, x, stride):
        padded = np.pad(x, ((1, 1), (0, 0)))
        return self.linear(name, np.hstack([padded[tap : tap + len(x) : stride] for tap in range(3)]), gelu=True)

    def gather(self, x, rows):
        return x[rows]

    def lookup(self, name, rows, residual=0):
        return self.weights(name).dequantize(rows) + residual

    def norm(self, name, x):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return x * self.vector(f"{name}.weight") + self.vector(f"{name}.bias")

    def linear(self, name, x, gelu=False, residual=0):
        y = x.astype(float) @ self.weights(name).dequantize().T + self.vector(f"{name}.bias")
        return (y * (1 + np.vectorize(math.erf)(y / 2**0.5)) / 2 if gelu else y) + residual

    def _attend(self, q, k, v, bias, label=None):
        q, k, v = (part.reshape(len(part), -1, 64).transpose(1, 0, 2) for part in (q, k, v))
        scores = self.scores[label] = q @ k.transpose(0, 2, 1) / 8 + bias
        weights = np.exp(scores - scores.max(2, keepdims=True))
        return np.hstack(list(weights / weights.sum(2, keepdims=True) @ v))

    def attention(self, qkv):
        return self._attend(*np.split(qkv, 3, 1), self.bias)

    def store_cross(self, layer, kv):
        self.cross[layer] = np.split(kv, 2, 1)

    def attend_self(self, layer, qkv):
        return self._attend(*np.split(qkv, 3, 1), np.triu(np.full((len(qkv),) * 2, -np.inf), 1))

    def attend_cross(self, layer, query):
        return self._attend(query, *self.cross[layer], self.bias, layer)

    def mark(self, name, x):
        pass


def prefill(tokens, extent, rules, masks=((),), k=1, dense=(), aligned=()):
    rows = np.arange(len(tokens), dtype=np.int32)
    table = np.tile(np.arange(28, dtype=np.int32)[::-1], (len(tokens), 1))
    spans = np.array([[0, len(tokens), *extent]], np.int32)
    return Step(tokens, rows, table, np.empty((0, 2), np.int32), spans, rows, np.array(rules), masks, k, dense, aligned)


@pytest.mark.parametrize("path", EVERY_PATH)
@pytest.mark.parametrize("kind", TOLERANCES)
def test_products_of_any_shape(path, kind):
    random, code = np.random.default_rng(1), kernels(path)
    for rows, inputs, outputs in [(1, 64, 64), (7, 192, 100), (97, 128, 192), (203, 320, 64)]:
        x, weights = (random.standard_normal(shape, np.float32) for shape in ((rows, inputs), (outputs, inputs)))
        x[-1, 5], weights[3] = 40, 0
        x[: rows // 2][:1] = 0
        matrix = quantize(weights, kind)
        product = selfcheck.multiply(code, x, matrix, threads=3)
        assert error(product, x @ matrix.dequantize().T) < TOLERANCES[kind]
        assert np.array_equal(selfcheck.multiply(code, x[-1:], matrix), product[-1:])


@pytest.mark.parametrize("path", EVERY_PATH)
@pytest.mark.parametrize(("precision", "length"), [("float32", 1), ("float16", 64), ("int8", 131), ("int4", 30)])
def test_the_whole_network(path, precision, length, monkeypatch):
    monkeypatch.setenv("WHISPERJET_KERNELS", path)
    checkpoint, random = random_checkpoint(DIMS, precision), np.random.default_rng(2)
    checkpoint = replace(checkpoint, settings=replace(checkpoint.settings, alignment_heads=((2, 1), (0, 0))))
    runner, tolerance = CpuRunner(checkpoint, cache_directory() / "kernels", threads=2), TOLERANCES[precision]
    fold = folding.padded(length, folding.Folding((700, 1499), 3, 8)) if length > 1 else folding.unpadded(1)
    mel, plain = random.standard_normal((80, fold.frames), np.float32), Plain(checkpoint, fold.bias)
    states = runner.states(mel, fold)
    assert error(states, network.encode(plain, DIMS, mel.T, fold.sources, fold.positions)) < tolerance

    tokens, extent, begin = random.integers(0, 51865, 70), Extent(128, len(fold)), 50364
    network.project_cross(plain, plain, DIMS, states)
    hidden = network.decode(plain, plain, DIMS, tokens, np.arange(70), np.arange(70))
    runner.project(states, fold.bias, extent)
    scores = runner.step(prefill(tokens, extent, [(0, begin, begin, 51865, 0, 0)] * 70, dense=range(70), aligned=[0]))
    assert error(np.stack(scores.dense), hidden @ checkpoint.matrix("decoder.output").dequantize().T) < tolerance
    ours, theirs = scores.alignments[0], np.stack([plain.scores[2][1], plain.scores[0][0]])
    assert np.abs((ours - theirs) - (ours - theirs).mean(2, keepdims=True)).max() < 10 * tolerance
    runner.close()


@pytest.mark.parametrize("path", EVERY_PATH)
def test_a_deep_encoders_first_layers_keep_small_inputs_beside_huge_ones(path):
    checkpoint = random_checkpoint(replace(DIMS, n_encoder_layers=24), "int8")
    x = np.random.default_rng(4).standard_normal((7, 4 * DIMS.width), np.float32)
    outliers = np.zeros_like(x)
    outliers[:, ::64] = 300
    with closing(Pool(kernels(path), 2)) as pool:

        def product(name, rows):
            program = Program(checkpoint, pool, Packer(pool))
            source = program.input(Count(len(rows)), rows.shape[1])
            program.floats(result := program.linear(name, program.copy(source)))
            program.finish()
            source.fill(rows)
            program.run()
            return result.array.copy()

        def loss(name):
            return error(
                product(name, x + outliers) - product(name, outliers), x @ checkpoint.matrix(name).dequantize().T
            )

        assert loss("encoder.blocks.2.mlp.fc2") < 0.05 < 0.3 < loss("encoder.blocks.3.mlp.fc2")


def test_candidates_follow_the_rules():
    checkpoint, random, begin = random_checkpoint(replace(DIMS, n_vocab=51865)), np.random.default_rng(3), 50364
    runner, extent = CpuRunner(checkpoint, cache_directory() / "kernels"), Extent(0, 5)
    runner.project(random.standard_normal((5, 128), np.float32), np.zeros(5, np.float32), extent)
    ranges = [
        (0, 50258, begin, begin),
        (0, 0, begin, begin + 51),
        (50257, 50258, 51863, 51865),
        (0, 50258, 50400, 51865),
    ]
    tokens = random.integers(0, 51865, 8)
    logits = np.stack(runner.step(prefill(tokens, extent, [(0, begin, begin, 51865, 0, 0)] * 8, dense=range(8))).dense)
    masks = [(), (*logits[:, :begin].argmax(1).tolist(), 51864)]
    step = prefill(tokens, extent, [(*each, mask, 77) for each in ranges for mask in (0, 1)], masks, k=6)
    actual, expected = runner.step(step), select(logits, step, begin)
    runner.close()
    assert np.array_equal(actual.logits, expected.logits)
    assert np.array_equal(*(scores.tokens[np.isfinite(expected.logits)] for scores in (actual, expected)))
    assert np.array_equal(actual.targets, expected.targets)
    np.testing.assert_allclose(actual.totals, expected.totals, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "triple", "instruction"),
    [
        ("arm-dot", "aarch64-unknown-linux-gnu", "sdot"),
        ("portable", "aarch64-unknown-linux-gnu", "fmla"),
        ("avx512-vnni", "x86_64-unknown-linux-gnu", "vpdpbusd"),
        ("avx-vnni", "x86_64-unknown-linux-gnu", "vpdpbusd"),
        ("avx512", "x86_64-unknown-linux-gnu", "vpmaddubsw"),
        ("avx2", "x86_64-unknown-linux-gnu", "vpmaddubsw"),
    ],
)
def test_every_path_compiles_on_any_machine(path, triple, instruction):
    from whisperjet.backends.cpu.compiler import optimised

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = library.target_machine(PATHS[path], triple)
    module = optimised(PATHS[path], machine)
    assert all(function.name.startswith("llvm.") for function in module.functions if function.is_declaration)
    assert instruction in machine.emit_assembly(module)


def test_the_self_check_notices_wrong_arithmetic():
    right = kernels(choose_path().name)

    class Idle:
        def run(self, *args):
            pass

    assert selfcheck.compare(right, right) is None
    assert selfcheck.compare(Idle(), right) == "float32 product of 1 rows"


def test_a_damaged_kernel_file_is_compiled_again_and_a_good_one_is_not(tmp_path, monkeypatch):
    path, compiled = choose_path(), []
    kernels(path.name)
    good = library._read(cache_directory() / "kernels" / f"{path.name}-{library._fingerprint()}.bin")
    monkeypatch.setattr(library, "_compile", lambda *_: compiled.append(1) or good)
    for _ in range(2):
        library.load_library(path, tmp_path)
    (file,) = tmp_path.glob("*.bin")
    file.write_bytes(file.read_bytes()[:-100])
    library.load_library(path, tmp_path)
    assert len(compiled) == 2


def test_an_unknown_path_is_refused(monkeypatch):
    monkeypatch.setenv("WHISPERJET_KERNELS", "mmx")
    with pytest.raises(DeviceError, match="portable"):
        choose_path()


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, math.inf),
        ({"cpu.max": "max 100000"}, math.inf),
        ({"cpu.max": "800000 100000", "pod/cpu.max": "150000 100000", "pod/app/cpu.max": "max 100000"}, 1.5),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
    ],
)
def test_container_limits(tmp_path, files, cores):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu_quota(tmp_path, "0::/pod/app") == cores
