"""The ONNX export: its graphs, and its runner against the native back end."""

import json
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import whisperjet
from whisperjet import calibration, folding, stages
from whisperjet.audio.decode import read_audio
from whisperjet.audio.sample import SAMPLE_TEXT, sample_audio
from whisperjet.backends.onnx.arrays import TorchArrays
from whisperjet.backends.onnx.contract import GRAPHS
from whisperjet.backends.onnx.folder import open_export
from whisperjet.backends.onnx.ort import OrtRuntime
from whisperjet.backends.onnx.runner import GraphRunner
from whisperjet.backends.onnx.scores import select
from whisperjet.conversion import likeness
from whisperjet.engine.jobs import Job, States
from whisperjet.engine.runner import Step
from whisperjet.engine.scheduler import Scheduler
from whisperjet.errors import DeviceError
from whisperjet.verify import verify

ROOT = Path(__file__).parents[2]
PLAIN = {"language": "en", "temperature": 0.0}


def tokens(result):
    return [token for segment in result.segments for token in segment.tokens]


def load(model, **options):
    return whisperjet.load(model, device="cpu", threads=1, **options)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize(("precision", "error"), [("float32", 1e-4), ("float16", 0.02), ("int8", 0.1), ("int4", 0.1)])
def test_standard_graphs_give_the_native_logits(small_source, exported, precision, error):
    folder = exported(small_source, precision=precision)
    for name in GRAPHS:
        onnx.checker.check_model(folder / f"{name}.onnx", full_check=True)
        nodes = onnx.load(folder / f"{name}.onnx", load_external_data=False).graph.node
        assert not [node for node in nodes if node.domain or node.op_type in ("If", "Loop", "Scan")]
    with load(folder) as export, load(small_source, precision=precision) as native:
        for frames, count in ((2, 1), (130, 5), (3000, 80)):
            mel, ids = noise(128, frames), list(range(300, 300 + count))
            actual, expected = (model.logits(model.cross(model.encode(mel)), ids) for model in (export, native))
            assert np.abs(actual - expected).mean() < error * expected.std()


def test_graphs_take_a_batch_of_folded_windows(small_source, exported):
    runtime, fold = (
        OrtRuntime(exported(small_source), "cpu", threads=1),
        folding.padded(40, folding.Folding((700,), 8, 8)),
    )
    encoder, cross = (runtime.open(name).session for name in ("encoder", "cross"))
    mel, bias = noise(2, 128, fold.frames), np.tile(fold.bias, (2, 1))
    rows = {name: np.tile(getattr(fold, name), (2, 1)).astype(np.int64) for name in ("sources", "positions")}
    [states] = encoder.run(None, {"mel": mel, "key_bias": bias, **rows})
    with load(small_source) as native:
        expected = native.engine.call(lambda: native.engine.runner.states(mel[1], fold))
    np.testing.assert_allclose(states[1], expected, atol=1e-4)
    both, second = (cross.run(None, {"states": states[first:], "key_bias": bias[first:]}) for first in (0, 1))
    for whole, part in zip(both, second, strict=True):
        np.testing.assert_allclose(whole[len(part) :], part, atol=1e-5)


@pytest.mark.parametrize("memory_kind", ["numpy", pytest.param("torch", marks=pytest.mark.slow)])
def test_any_mix_of_requests_gets_what_each_gets_alone(small_source, exported, memory_kind):
    """Beams fork slots, prompts and alignments run alone, and the self cache grows and shrinks, all at once."""
    export, rng = open_export(exported(small_source)), np.random.default_rng(1)
    runtime = OrtRuntime(export.folder, "cpu", threads=1)
    if memory_kind == "torch":
        runtime.arrays = TorchArrays("cpu")
    requests = [
        (
            noise(int(rng.integers(1, 400)), 128, seed=seed),
            PLAIN
            | {"beam_size": int(rng.choice([1, 2, 5])), "max_tokens": int(rng.integers(3, 60))}
            | {"prompt": "x" * int(rng.choice([0, 0, 9])) or None, "word_timestamps": bool(rng.integers(2))}
            | {"logprob_threshold": None, "compression_ratio_threshold": None, "no_speech_threshold": None},
        )
        for seed in range(24)
    ]

    def decode(model, request):
        result = model.decode(model.cross(request[0]), **request[1])
        return tokens(result), [segment.avg_logprob for segment in result.segments]

    with whisperjet.Model(export.checkpoint, GraphRunner(export, runtime)) as model, ThreadPoolExecutor(8) as pool:
        mixed = list(pool.map(lambda request: decode(model, request), requests))
    with load(small_source) as native:
        for request, (ids, logprobs) in zip(requests, mixed, strict=True):
            expected = decode(native, request)
            assert ids == expected[0]
            assert logprobs == pytest.approx(expected[1], abs=1e-3)
    assert sum(len(ids) for ids, _ in mixed) > 200


def test_the_longest_feeds_in_every_slot_leave_no_sequence_out_of_a_step(small_source, exported):
    export, rng, steps = open_export(exported(small_source)), np.random.default_rng(2), []

    class Watched(GraphRunner):
        def step(self, step, observe=None):
            steps.append((len(step.spans), len(set(step.block_table[:, 0].tolist())), scheduler.pages.used))
            return super().step(step, observe)

    runner = Watched(export, OrtRuntime(export.folder, "cpu", threads=1), memory=4 * 10**6)
    scheduler = Scheduler(runner, n_text_ctx := export.checkpoint.dims.n_text_ctx)
    for seed in range(2 * runner.capacity.pages):
        source, ids = States(noise(64, 128, seed=seed), np.zeros(64, np.float32)), rng.integers(300, size=n_text_ctx)
        scheduler.add(Job(stages.score(export.checkpoint.vocabulary, source, ids.tolist()), whisperjet.Timings()))
    while scheduler.busy:
        scheduler.tick()
    assert steps == [(runner.capacity.pages,) * 3] * 2
    assert runner.capacity.pages > 1


def test_a_step_only_multiplies_and_scatters_the_caches(small_source, exported, tmp_path):
    class Profiled(OrtRuntime):
        def options(self):
            options = super().options()
            options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
            return options

    export = open_export(exported(small_source))
    runner = GraphRunner(export, Profiled(export.folder, "cpu", threads=1))
    with whisperjet.Model(export.checkpoint, runner) as model:
        model.decode(model.cross(noise(640, 128)), beam_size=3, max_tokens=6, **PLAIN)
        events = json.loads(Path(runner.graph("decoder").session.end_profiling()).read_text())
    readers, writers = set(), set()
    for event in (event["args"] for event in events if event["name"].endswith("_kernel_time")):
        for found, side in ((readers, "input_type_shape"), (writers, "output_type_shape")):
            shapes = [shape for tensor in event[side] for shape in tensor.values()]
            if any(len(shape) >= 4 and sorted(shape)[-2] >= 32 for shape in shapes):  # Positions by features.
                found.add(event["op_name"])
    assert readers - {"Shape"} == {"MatMul", "TensorScatter"}
    assert writers == {"TensorScatter"}


def test_an_overflow_spoils_no_later_window(small_source, exported):
    with load(exported(small_source, precision="float16")) as model:
        memory = model.cross(noise(50, 128))
        before = model.logits(memory, [5, 6])
        with pytest.raises(DeviceError, match="overflowed"):
            model.logits(model.cross(np.full((50, 128), 1e38, np.float32)), list(range(20)))
        np.testing.assert_array_equal(model.logits(memory, [5, 6]), before)


def test_an_observer_sees_what_it_sees_natively(small_source, exported):
    def watch(model):
        seen, runner, fold = {}, model.engine.runner, folding.unpadded(70)
        states = model.engine.call(lambda: runner.states(noise(128, 140), fold, seen.__setitem__))
        source = States(states, fold.bias, seen.__setitem__)
        model.engine.submit(stages.score(model.checkpoint.vocabulary, source, [1, 2, 3], seen.__setitem__)).result()
        return seen

    with load(exported(small_source)) as export, load(small_source) as native:
        actual, expected = watch(export), watch(native)
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, atol=1e-3)


@pytest.mark.parametrize("k", [1, 6])
def test_candidates_follow_the_rules(k):
    rng, begin, size = np.random.default_rng(k), 40, 40 + 1501 + 7
    logits = rng.integers(-4, 4, (50, size)).astype(np.float32)  # With many ties.
    ranges = [(0, 30, begin, begin), (0, 0, begin, 45), (29, 30, 1538, 1541), (0, begin, begin, 1541)]
    rules = np.array([(*ranges[row % 4], row % 2, row) for row in range(50)])
    masks = [(), (3, 29, 41)]
    scores = select(list(logits.copy()), Step(*[None] * 6, rules, masks, k), begin, [])
    for row, (text_start, text_stop, time_start, time_stop, mask, target) in enumerate(rules):
        text = [*range(text_start, text_stop), *(range(1541, size) if text_start == 0 < text_stop else ())]
        assert scores.targets[row] == logits[row, target]
        for part, candidates in enumerate((text, range(time_start, time_stop))):
            allowed = [token for token in candidates if token not in masks[mask]]
            best = sorted(allowed, key=lambda token: -logits[row, token])[:k]
            assert scores.tokens[row, part, : len(best)].tolist() == best
            assert scores.logits[row, part].tolist() == [*logits[row, best], *[-np.inf] * (k - len(best))]
            assert scores.totals[row, part] == pytest.approx(np.logaddexp.reduce(logits[row, allowed]), abs=1e-3)


def test_beams_and_word_times_match_on_speech(tiny_pair):
    clips = [sample_audio(), read_audio(ROOT / "tests/clips/morning.flac")]
    actual, expected = (list(model.transcribe_many(clips, beam_size=3, word_timestamps=True)) for model in tiny_pair)
    for ours, native in zip(actual, expected, strict=True):
        assert tokens(ours) == tokens(native) != []
        times = [[(word.start, word.end) for each in one.segments for word in each.words] for one in (ours, native)]
        np.testing.assert_allclose(*times, atol=0.021)


def test_the_example_in_the_docs(exported, tiny_pair):
    page, model = (ROOT / "docs/export.md").read_text("utf-8"), tiny_pair[0]
    names = {"folder": exported("tiny"), "mel": model.log_mel(sample_audio())}
    exec(re.search(r"```python\n(import json.*?)```", page, re.DOTALL)[1], names)
    assert likeness(model.checkpoint.vocabulary.decode(names["tokens"]), SAMPLE_TEXT) > 0.95


def test_the_command_needs_no_pytorch(small_source, tmp_path):
    program = "import sys; sys.modules['torch'] = None; from whisperjet.cli import main; main()"
    arguments = ["export", small_source, "--to", "onnx", "--language", "Korean", "-o", tmp_path / "out"]
    done = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, f"{tmp_path / 'out'}\n"), done.stderr
    assert open_export(tmp_path / "out").checkpoint.settings.language == "ko"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tiny", "tiny.en", "base"])
def test_one_export_gives_the_native_tokens_at_every_length(name, exported, loaded, speech):
    files = sorted((speech / "librispeech/test-clean").rglob("*.flac"))[:80]
    long = np.concatenate([read_audio(file) for file in files])[: 300 * 16_000]
    clips = [long[: seconds * 16_000] for seconds in (1, 4, 30, 300)]
    assert len(long) == 300 * 16_000
    expected = [tokens(result) for result in loaded(name, "float32").transcribe_many(clips, **PLAIN)]
    with whisperjet.load(exported(name), device="cpu") as export:
        assert [tokens(export.transcribe(clip, **PLAIN)) for clip in clips] == expected
        order = [0, 3, 1, 2]
        mixed = export.transcribe_many([clips[index] for index in order], **PLAIN)
        assert [tokens(result) for result in mixed] == [expected[index] for index in order]
    assert len(expected[3]) > 500
    if name != "tiny":
        shutil.rmtree(exported(name))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float16", "int8", "int4"])
def test_lower_precisions_hear_the_sample(exported, precision):
    with load(exported("tiny", precision=precision)) as model:
        assert likeness(calibration.listen(model, sample_audio(), padding="fold").result.text, SAMPLE_TEXT) > 0.95


@pytest.mark.slow
def test_verify_sees_every_stage_of_an_export(tiny_pair):
    report = verify(tiny_pair[0], "tiny")
    assert report.first_failure is None, str(report)
    assert all(stage.error is not None for stage in report.stages)
