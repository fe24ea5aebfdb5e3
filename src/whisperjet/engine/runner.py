"""The seam between host and device.

The engine decides where everything goes, as integers. A runner owns the storage and the arithmetic. Only the
engine's thread calls it, apart from `prepare`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from whisperjet.folding import Fold

CROSS_BLOCK = 64
"""A window's place in the cross pool starts at a multiple of this many positions, and is rounded up to one."""

Observer = Callable[[str, np.ndarray], None]
"""Receives a float32 copy of each value that the network marks, [rows, columns]."""


@dataclass(frozen=True)
class Capacity:
    positions: int
    """The size of the cross-attention pool."""
    pages: int
    page_size: int
    """Tokens in a page of self-attention keys and values."""
    rows: int
    """Tokens in one step: at least `n_text_ctx`."""
    windows: int
    """Windows in flight."""
    encode_positions: int
    """Positions in one call of `encode`. A single window always fits."""
    concurrent: bool = False
    """Whether the device goes on encoding while the engine runs steps."""
    batch: int | None = None
    """Windows in flight unless the user asks for more, if a larger batch would only cost memory."""
    spare: int = 0
    """Positions that a call may take only for its first window in flight, so that a newcomer need not wait."""
    lend: Callable[[], AbstractContextManager[None]] = nullcontext
    """Any thread enters this while it computes, so that a runner on the same cores can leave it one."""


class Extent(NamedTuple):
    """A window's place in the cross pool."""

    offset: int
    length: int


class Encoding(NamedTuple):
    features: Any
    """What `prepare` returned, or float32 log-mel [n_mels, fold.frames]."""
    fold: Fold
    extent: Extent


class Rule(NamedTuple):
    """What one row may say next: a token from either half-open range that is not masked.

    Tokens added after the last timestamp count as text, and are allowed whenever token 0 is.
    """

    text_start: int
    text_stop: int
    time_start: int
    time_stop: int
    mask: int
    """An index into `Step.masks`."""
    target: int
    """A token whose logit is wanted whatever the rule says."""


@dataclass(frozen=True, eq=False)
class Step:
    """One pass of the decoder over T tokens, which scores R of them. Arrays are int32."""

    tokens: np.ndarray
    positions: np.ndarray
    block_table: np.ndarray
    """[T, ceil(n_text_ctx / page_size)]: the pages of each token's sequence. Entries past its position are 0."""
    copies: np.ndarray
    """[C, 2]: pages to copy before anything else, as source and destination. No page is both."""
    spans: np.ndarray
    """[W, 4], one for each window: its first token, its number of tokens, and its extent's offset and length."""
    outputs: np.ndarray
    """[R]: the tokens to score."""
    rules: np.ndarray
    """[R, 6]: a `Rule` for each. Text ranges end at or before the first timestamp, where time ranges may start."""
    masks: Sequence[tuple[int, ...]]
    """Sets of suppressed tokens."""
    k: int
    """Candidates wanted from each range, at most `MAX_CANDIDATES`."""
    dense: Sequence[int] = ()
    """Indices into `outputs` whose whole logits are wanted. Their rules allow every token."""
    aligned: Sequence[int] = ()
    """Indices into `spans` whose alignment heads' scores are wanted."""


MAX_CANDIDATES = 32


@dataclass(frozen=True, eq=False)
class Scores:
    """A step's answer, in arrays that the caller may keep. The axis of 2 is text, then timestamps."""

    tokens: np.ndarray
    """int32 [R, 2, k]: the best allowed tokens, best first, the lower id first among equals."""
    logits: np.ndarray
    """float32 [R, 2, k]: their logits, or -inf once a range has no more."""
    totals: np.ndarray
    """float32 [R, 2]: log-sum-exp over the allowed tokens, or -inf. NaN if the arithmetic overflowed."""
    targets: np.ndarray
    """float32 [R]"""
    dense: Sequence[np.ndarray] = ()
    """float32 [n_vocab] for each of `Step.dense`."""
    alignments: Sequence[np.ndarray] = ()
    """float32 [heads, tokens, extent length] for each of `Step.aligned`: scaled scores, before the softmax."""


class Runner(Protocol):
    """Loads each half of the network when it is first needed."""

    capacity: Capacity
    description: str
    """The hardware and kernels, for people."""

    def warm(self) -> None:
        """Loads both halves now."""

    def prepare(self, samples: np.ndarray, frames: int) -> Any:
        """The host's share of turning 16 kHz audio into `frames` of log-mel. Any thread may call it."""

    def encode(self, windows: Sequence[Encoding]) -> Iterator[str | None]:
        """Fills each window's extent. The engine may run steps at any yield, or stop there for good.

        Yielding "cross" says that the time since the last yield went to the cross projection.
        """

    def states(self, features: Any, fold: Fold, observe: Observer | None = None) -> np.ndarray:
        """The encoder alone: float32 [len(fold), width]."""

    def project(self, states: np.ndarray, bias: np.ndarray, extent: Extent, observe: Observer | None = None) -> None:
        """Fills an extent from float32 encoder output and its key bias."""

    def save(self, extent: Extent) -> Any:
        """A copy of an extent, outside the pool."""

    def restore(self, saved: Any, extent: Extent) -> None: ...

    def step(self, step: Step, observe: Observer | None = None) -> Scores: ...

    def close(self) -> None: ...
