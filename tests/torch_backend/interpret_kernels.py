"""Runs the kernels on the CPU: `TRITON_INTERPRET=1 python interpret_kernels.py trials PRECISION`, or `clip FOLDER`.

Triton chooses between interpreting and compiling when it is imported, so this needs a process of its own.
"""

import json
import sys
from dataclasses import replace

import numpy as np
import torch
import triton.language as tl
from kernel_suite import SHAPES, kernel_trials
from triton.runtime import interpreter

from whisperjet.audio.sample import sample_audio
from whisperjet.backends.torch import decoder, kernels
from whisperjet.backends.torch.runner import TorchRunner
from whisperjet.backends.torch.weights import PRECISIONS
from whisperjet.checkpoint import open_folder
from whisperjet.folding import Folding
from whisperjet.model import Model

FIRST_SENTENCE = 66_000


def round_to_float8(values, source, target, rounding):
    """Stands in for the interpreter's own conversion, which drops the carry when 1.97 rounds up to 2."""
    assert (source, target) == (tl.float32, tl.float8e4nv)
    return torch.tensor(np.array(values)).to(torch.float8_e4m3fn).view(torch.uint8).numpy()


def trials(precision):
    interpreter._convert_float = round_to_float8
    PRECISIONS["float8"] = replace(PRECISIONS["float8"], dtype=torch.float16)  # The interpreter lacks bfloat16.
    results = []
    for shape in ["ragged"] if precision in ("float8", "int8", "int4") else SHAPES:
        suite, named = kernel_trials(precision, "cpu", shape)
        results += [(name, shape, suite.matches(trial, kernels)) for name, trial in named]
    return results


def clip(folder):
    """Folded, so that the encoder's attention is the kernel's, and with few programs, since each takes milliseconds."""
    decoder._SHARES = (2,)
    checkpoint = open_folder(folder)
    checkpoint = replace(checkpoint, settings=replace(checkpoint.settings, folding=Folding((), 20, 8)))
    with Model(checkpoint, TorchRunner(checkpoint, device="cpu", precision="float16", operations=kernels)) as model:
        return model.transcribe(sample_audio()[:FIRST_SENTENCE], language="en", vad=False).text


if __name__ == "__main__":
    print(json.dumps({"trials": trials, "clip": clip}[sys.argv[1]](sys.argv[2])))
