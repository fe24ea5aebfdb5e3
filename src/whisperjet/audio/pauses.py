"""Reading voice detection's scores: where the speech is, and where to cut. Positions are in frames of 32 ms."""

import numpy as np

LIKELY = 0.3
_DOUBTFUL = 0.1
_EVIDENCE = ((3, 0.7), (8, 0.5), (32, LIKELY))
"""A span is speech if it has this many likely frames and this peak. Background gives brief, weak spans."""
_SHORTEST_PAUSE = 10
"""Spans of speech that are closer than this are one span."""
_SENTENCE_PAUSE = 32
"""Pauses are no better for being longer than this."""
LONG_SILENCE = 94
MARGIN = 16
_SMOOTHING = np.hanning(9)[1:-1] / 4

Span = tuple[int, int]


def find_speech(scores: np.ndarray) -> list[Span]:
    candidates = _merge(_runs(scores >= LIKELY), _SHORTEST_PAUSE)
    return [(low, high) for low, high in candidates if _is_speech(scores[low:high])]


def find_passages(scores: np.ndarray) -> list[Span]:
    """What lies between long silences: speech, with the doubtful sounds that are near it."""
    speech = find_speech(scores)
    near = np.zeros(len(scores), bool)
    for low, high in speech:
        near[max(0, low - LONG_SILENCE) : high + LONG_SILENCE] = True
    return _merge(sorted(speech + _runs(near & (scores >= _DOUBTFUL))), LONG_SILENCE)


def choose_cut(scores: np.ndarray, levels: np.ndarray, limit: int) -> int:
    """Where to end a window of at most `limit` frames: in a long, late pause, or failing that at a quiet point.

    `levels` reach the limit. `scores` run on past it, and stop soon after it only if the recording does.
    """
    earliest = limit // 3
    worth = np.interp(np.arange(limit + 1), [earliest, limit], [0.4, 1])
    worth[len(scores) - LONG_SILENCE :] /= 3  # A scrap at the end would be decoded with no context.
    pauses = [(low, high) for low, high in _runs(scores < LIKELY) if low < limit - 1 and (low + high) // 2 >= earliest]
    if pauses:
        low, high = max(pauses, key=lambda pause: min(pause[1] - pause[0], _SENTENCE_PAUSE) * worth[pause[0]])
        # The quietest point of the middle third, which leaves a margin on both sides.
        third = (high - low) // 3
        low, high = min(low + third, limit - 1), min(high - third, limit)
    else:
        low, high = limit // 2, limit
    smoothed = np.convolve(np.pad(levels, len(_SMOOTHING) // 2, "edge"), _SMOOTHING, "valid")
    decibels = 20 * np.log10(smoothed[low:high] + 1e-9)
    return low + int(np.argmin(decibels + 20 * scores[low:high] - 10 * worth[low:high]))


def _is_speech(scores: np.ndarray) -> bool:
    likely = scores[scores >= LIKELY]
    return any(len(likely) >= count and likely.max() >= peak for count, peak in _EVIDENCE)


def _runs(mask: np.ndarray) -> list[Span]:
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def _merge(spans: list[Span], distance: int) -> list[Span]:
    merged: list[Span] = []
    for low, high in spans:
        if merged and low - merged[-1][1] < distance:
            merged[-1] = merged[-1][0], max(high, merged[-1][1])
        else:
            merged.append((low, high))
    return merged
