"""When each token was said, from the cross-attention of the model's alignment heads."""

from collections.abc import Sequence

import numpy as np

from whisperjet.dims import POSITION_SECONDS
from whisperjet.engine.batch import Feed
from whisperjet.engine.jobs import Script
from whisperjet.engine.rules import Allowed
from whisperjet.engine.search import Probe
from whisperjet.transcribe.plan import Plan

MEDIAN_WIDTH = 7
LAST_WORD_POSITIONS = 50
# Exchanges that leave the median of seven in the middle.
_MEDIAN_NETWORK = (
    (0, 5),
    (0, 3),
    (1, 6),
    (2, 4),
    (0, 1),
    (3, 5),
    (2, 6),
    (2, 3),
    (3, 6),
    (4, 5),
    (1, 4),
    (1, 3),
    (3, 4),
)


def align(
    plan: Plan, language: str, text: Sequence[int], positions: int, unfinished: bool
) -> Script[tuple[list[float], list[float]]]:
    """The `len(text) + 1` edges of the tokens, in seconds within the first `positions`, and their probabilities.

    Warping spreads text over all the audio, so `unfinished` text gets only as much as its last tokens attend to.
    """
    start, vocabulary = plan.start(language, timestamps=False), plan.vocabulary
    tokens = [*start, *text, vocabulary.eot][: plan.checkpoint.dims.n_text_ctx]
    ranges = (0, vocabulary.eot, plan.times.start, plan.times.start)
    rows = range(len(start) - 1, len(start) + len(text))
    feed = Feed(tokens, rows[:-1], [Allowed(ranges, (), token) for token in text], aligned=True)
    yield (probe := Probe(feed, "alignment"))
    if unfinished:
        attended = softmax(probe.alignment[:, rows.start : rows.stop][:, -3:, :positions]).sum(axis=0).argmax(axis=1)
        positions = min(positions, int(np.median(attended)) + LAST_WORD_POSITIONS)
    affinity = np.zeros((len(rows), positions), np.float32)
    for scores in probe.alignment:
        affinity += median_filter(_standardised(scores[:, :positions])[rows.start : rows.stop])
    return (warp(affinity) * POSITION_SECONDS).tolist(), np.exp(probe.logprobs).tolist()


def softmax(scores: np.ndarray) -> np.ndarray:
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return np.divide(weights, weights.sum(axis=-1, keepdims=True), out=weights)


def _standardised(scores: np.ndarray) -> np.ndarray:
    """One head's attention [tokens, positions], as how far each token stands out at each position."""
    weights = softmax(scores)
    weights -= weights.mean(axis=0)
    weights /= np.sqrt(np.square(weights).mean(axis=0)) + np.float32(1e-20)
    return weights


def median_filter(rows: np.ndarray) -> np.ndarray:
    half, length = MEDIAN_WIDTH // 2, rows.shape[1]
    if length <= half:
        return rows
    padded = np.pad(rows, ((0, 0), (half, half)), mode="reflect")
    taps = [padded[:, shift : shift + length] for shift in range(MEDIAN_WIDTH)]
    for low, high in _MEDIAN_NETWORK:
        taps[low], taps[high] = np.minimum(taps[low], taps[high]), np.maximum(taps[low], taps[high])
    return taps[half]


def warp(affinity: np.ndarray) -> np.ndarray:
    """The column at which the best monotonic path from corner to corner enters each row.

    A path enters a row from above or diagonally, then runs along it, so a row's best scores are a running maximum.
    """
    rows, columns = affinity.shape
    through = np.cumsum(affinity, axis=1, dtype=np.float64)
    before = through - affinity
    entries, diagonal = np.empty((rows, columns)), np.zeros((rows, columns), bool)
    best = through[0]
    for row in range(1, rows):
        diagonal[row, 1:] = best[:-1] > best[1:]
        entries[row, 0], entries[row, 1:] = best[0], np.maximum(best[:-1], best[1:])
        entries[row] -= before[row]
        best = through[row] + np.maximum.accumulate(entries[row])
    starts, column = np.zeros(rows, np.int64), columns - 1
    for row in range(rows - 1, 0, -1):
        starts[row] = entries[row, : column + 1].argmax()
        column = starts[row] - diagonal[row, starts[row]]
    return starts
