"""The time that whisperjet's multiplications would take at a CPU's peak rate, with everything else free."""

from collections.abc import Sequence

import workloads

import whisperjet
from whisperjet.audio.decode import Recording
from whisperjet.audio.windows import cut_windows
from whisperjet.transcribe.plan import Plan


def limit_seconds(model: str, recordings: Sequence[workloads.Recording], beams: int, rate: float) -> float:
    with whisperjet.load(model, device="cpu", only="encoder") as loaded:
        plan, dims = Plan(loaded.checkpoint, whisperjet.Options()), loaded.dims
    width, products = dims.width, 0.0
    for recording in recordings:
        with Recording(recording.path) as blocks:
            rows = [len(plan.fold(len(window.samples))) for window in cut_windows(blocks)]
        for n in rows:
            products += n * width * (dims.n_encoder_layers * (12 * width + 2 * n) + dims.n_decoder_layers * 2 * width)
        token = width * (dims.n_decoder_layers * (14 * width + 2 * sum(rows) / len(rows)) + dims.n_vocab)
        products += beams * len(plan.vocabulary.encode(recording.text.lower())) * token
    return products / rate
