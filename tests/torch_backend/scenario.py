"""A fixed run of a `Runner`, without the engine, that touches everything in its contract."""

import re
from dataclasses import replace
from itertools import pairwise

import numpy as np

from whisperjet.checkpoint import random_checkpoint
from whisperjet.dims import Dims
from whisperjet.engine.runner import Encoding, Extent, Step
from whisperjet.folding import Folding, audio_positions, padded, unpadded

DIMS = Dims(n_mels=80, n_vocab=2000, width=128, n_encoder_layers=2, n_decoder_layers=2)
OVERFLOWS = ["encoder.blocks.0.mlp_ln.weight", "ln_post.weight", "cross_attn_ln.weight", "decoder.ln.weight"]


def small_checkpoint(precision="float32"):
    return random_checkpoint(DIMS, precision)


def overflowing_checkpoint(name, factor):
    """The small one, with the vectors whose names end in `name` multiplied."""
    checkpoint = small_checkpoint()
    return replace(
        checkpoint, read_vector=lambda asked: checkpoint.vector(asked) * (factor if asked.endswith(name) else 1)
    )


def words(text):
    return re.findall(r"\w+", text.lower())


def encoding(runner, n_samples, offset, padding="fold"):
    samples = np.random.default_rng(n_samples).standard_normal(n_samples, np.float32) / 10
    n = audio_positions(n_samples)
    fold = unpadded(n) if padding == "none" else padded(n, Folding((700, 1490), 2, 8) if padding == "fold" else None)
    return Encoding(runner.prepare(samples, fold.frames), fold, Extent(offset, len(fold)))


def make_step(sequences, copies=(), timestamp_begin=499, **keywords):
    """`sequences` holds (extent, first position, tokens, pages). Neighbours with one extent share a span."""
    tokens, positions, table, spans, outputs = [], [], [], [], []
    for extent, start, fed, pages in sequences:
        if not spans or tuple(spans[-1][2:]) != extent:
            spans.append([len(tokens), 0, *extent])
        spans[-1][1] += len(fed)
        tokens += fed
        positions += range(start, start + len(fed))
        table += [pages + [0] * (28 - len(pages))] * len(fed)
        outputs.append(len(tokens) - 1)
    rules = [(0, timestamp_begin, timestamp_begin, timestamp_begin + 1501, row % 2, 5) for row in range(len(outputs))]
    arrays = [np.array(values, np.int32) for values in (tokens, positions, table, copies, spans, outputs, rules)]
    arrays[3] = arrays[3].reshape(-1, 2)
    return Step(*arrays, **{"masks": [(), tuple(range(0, 2000, 2))], "k": 3} | keywords)


def run_scenario(runner):
    """Each step's scores. Steps and lone windows repeat their sizes, so that a GPU replays its graphs."""
    batch = [encoding(runner, 16_000, 0), encoding(runner, 50_000, 128), encoding(runner, 3_000, 384, "none")]
    lone = [encoding(runner, 20_000, 448), encoding(runner, 17_000, 576), encoding(runner, 30_000, 704, "full")]
    for windows in (batch, *([window] for window in lone)):
        list(runner.encode(windows))
    extents = [window.extent for window in batch + lone]
    assert all(sum(extent) <= after.offset for extent, after in pairwise(extents))
    prompt = list(range(10, 30))
    prefill = [(extent, 0, prompt[: 20 - n], [2 * n, 2 * n + 1]) for n, extent in enumerate(extents)]
    scores = [runner.step(make_step(prefill, dense=range(6), aligned=[1]))]
    moved = Extent(2240, extents[0].length)
    runner.restore(runner.save(extents[0]), moved)
    for position in (20, 21, 22):
        beams = [(moved, position, [position + beam], [0, page]) for beam, page in enumerate((1, 12, 13))]
        others = [(extents[n], position - n, [7], [2 * n, 2 * n + 1]) for n in (1, 4)]
        copies = [(1, 12), (1, 13)] if position == 20 else []
        scores.append(runner.step(make_step(beams + others, copies, dense=range(5))))
    return scores


def relative_error(found, expected):
    """Of the whole logits, in the worst step."""
    pairs = [(np.array(one.dense), np.array(other.dense)) for one, other in zip(found, expected, strict=True)]
    return np.max([np.linalg.norm(one - other) / np.linalg.norm(other) for one, other in pairs])
