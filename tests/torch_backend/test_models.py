"""Whole models, on the CPU and, in the tests marked gpu, offline on a GPU."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scenario import overflowing_checkpoint, words

from whisperjet.audio.sample import SAMPLE_TEXT, sample_audio
from whisperjet.backends.torch.devices import cuda_available
from whisperjet.backends.torch.runner import TorchRunner
from whisperjet.backends.torch.weights import PRECISIONS
from whisperjet.checkpoint import open_folder
from whisperjet.errors import DeviceError
from whisperjet.folding import Folding
from whisperjet.model import Model

GPU = [pytest.mark.gpu, pytest.mark.skipif(not cuda_available(), reason="needs an NVIDIA GPU")]
DEVICES = [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=GPU)]


def load(checkpoint, device, precision, memory=10**9):
    return Model(checkpoint, TorchRunner(checkpoint, device=device, precision=precision, memory=memory))


def tokens(result):
    return [token for segment in result.segments for token in segment.tokens]


@pytest.fixture(scope="module")
def tiny(tiny_folder):
    return open_folder(tiny_folder)


@pytest.mark.parametrize("precision", [pytest.param(name, marks=GPU) for name in PRECISIONS])
def test_every_precision_hears_the_sample(tiny, precision):
    if precision == "float8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no float8")
    with load(tiny.at_precision("int4") if precision == "int4" else tiny, "cuda", precision) as model:
        for options in ({}, {"beam_size": 5}, {"temperature": 0.2, "best_of": 3}, {"timestamps": False}):
            result = model.transcribe(sample_audio(), vad=False, **options)
            assert (result.language, words(result.text)) == ("en", words(SAMPLE_TEXT))


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=GPU)])
@pytest.mark.parametrize("folding", [None, Folding((), 40, 8)])
def test_float32_gives_the_cpus_tokens_and_word_times(tiny, device, folding):
    tiny = replace(tiny, settings=replace(tiny.settings, folding=folding))
    options = {"vad": False, "beam_size": 3, "word_timestamps": True, "prompt": "A journey by rail, long ago. " * 4}
    with load(tiny, "cpu", "float32") as cpu, load(tiny, device, "float32") as gpu:
        expected, found = (model.transcribe(sample_audio(), **options) for model in (cpu, gpu))
    assert tokens(found) == tokens(expected)
    times = [[word.end for segment in result.segments for word in segment.words] for result in (found, expected)]
    np.testing.assert_allclose(*times, atol=0.021)


@pytest.mark.parametrize("device", DEVICES)
def test_the_stages_give_the_same_text(tiny, device):
    with load(tiny, device, "float16" if device == "cuda" else "float32") as model:
        memory = model.cross(model.encode(model.log_mel(sample_audio())))
        assert words(model.decode(memory, language="en").text) == words(SAMPLE_TEXT)
        assert model.logits(memory, [tiny.vocabulary.sot])[0].argmax() == tiny.vocabulary.languages["en"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("memory", [60 * 10**6, 10**9])
def test_requests_wait_for_memory_and_keep_their_own_results(tiny, device, memory):
    clips = [sample_audio()[: n * 16_000] for n in (7, 3, 5, 2)]
    with load(tiny, device, "float32", memory) as model:
        alone = [tokens(model.transcribe(clip, language="en", vad=False)) for clip in clips]
        repeats = 20 if device == "cuda" else 1
        together = model.transcribe_many(clips * repeats, language="en", vad=False)
        assert [tokens(result) for result in together] == alone * repeats


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU)])
def test_float16_overflow_is_an_error_that_bfloat16_cures(device):
    checkpoint = overflowing_checkpoint("ln_post.weight", 1e5)
    options = {"language": "en", "vad": False, "temperature": 0, "max_tokens": 4, "padding": "none"}
    with load(checkpoint, device, "float16") as model, pytest.raises(DeviceError, match=r"overflowed.*bfloat16"):
        model.transcribe(sample_audio()[:8000], **options)
    with load(checkpoint, device, "bfloat16") as model:
        assert model.transcribe(sample_audio()[:8000], **options).duration == 0.5
