"""Which of a window's 1,500 positions the encoder computes.

Most of a short clip's window is padding. Cutting it makes the decoder loop, because attention expects that mass of
silence. Folding keeps a few positions from each run of padding instead, and counts each as a key once per position
that it stands for.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from whisperjet.dims import HOP, N_AUDIO_CTX

MARGIN = 25
"""Positions after the audio that are always kept."""
NEARBY = 60
"""Speech attends most to about this many positions after it, so runs there are up to four times shorter."""


@dataclass(frozen=True)
class Folding:
    """A model's calibration."""

    pinned: tuple[int, ...]
    """Padding positions on which this model parks attention."""
    runs: int
    """How many runs a whole window of padding is cut into. Less padding takes fewer."""
    cluster: int
    """Neighbours kept from each run. Some heads look only a few positions away, and go astray if nothing is there."""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Folding":
        return cls(tuple(fields["pinned"]), fields["runs"], fields["cluster"])


@dataclass(frozen=True, eq=False)
class Fold:
    """One window's plan. The audio's own positions come first, in order."""

    frames: int
    """Log-mel frames to convolve. Later ones would only repeat the padding."""
    positions: np.ndarray
    """int32 [kept]: each row's place among the 1,500."""
    sources: np.ndarray
    """int32 [kept]: the row of the convolutions' output, of `frames // 2`, that it starts from."""
    bias: np.ndarray
    """float32 [kept]: added to its score as a key, in the encoder and in cross-attention."""

    def __len__(self) -> int:
        return len(self.positions)


def audio_positions(n_samples: int) -> int:
    return min(max(-(-n_samples // (2 * HOP)), 1), N_AUDIO_CTX)


def unpadded(n_positions: int) -> Fold:
    """Just the first `n_positions`."""
    positions = np.arange(n_positions, dtype=np.int32)
    return Fold(2 * n_positions, positions, positions, np.zeros(n_positions, np.float32))


def padded(n_positions: int, folding: Folding | None) -> Fold:
    """`n_positions` of audio and the padding after them: folded, or all of it if `folding` is None."""
    kept = min(n_positions + MARGIN, N_AUDIO_CTX)
    positions, counts = _fold_tail(kept, folding)
    rows = min(kept + 2, N_AUDIO_CTX)
    # All padding convolves to the same row, except the last position, which sees the window's edge.
    sources = np.where(positions == N_AUDIO_CTX - 1, rows - 1, np.minimum(positions, rows - 2))
    return Fold(2 * rows, positions.astype(np.int32), sources.astype(np.int32), np.log(counts))


def _fold_tail(kept: int, folding: Folding | None) -> tuple[np.ndarray, np.ndarray]:
    """The positions to compute, and how many positions each stands for."""
    counts = np.ones(N_AUDIO_CTX, np.float32)
    if folding is not None:
        foldable = np.arange(N_AUDIO_CTX) >= kept
        foldable[list(folding.pinned)] = False
        rest = np.flatnonzero(foldable)
        if len(rest):
            detail = np.cumsum(1 + 3 * np.exp((kept - rest) / NEARBY))
            runs = math.ceil(folding.runs * detail[-1] / (N_AUDIO_CTX + 3 * NEARBY))
            edges = np.unique([0, *np.searchsorted(detail, np.linspace(0, detail[-1], runs + 1)[1:]) + 1])
            counts[rest] = 0
            for start, stop in pairwise(edges.tolist()):
                cluster = rest[max(start, (start + stop - folding.cluster) // 2) : stop][: folding.cluster]
                counts[cluster] = (stop - start) / len(cluster)
    positions = np.flatnonzero(counts)
    return positions, counts[positions]
