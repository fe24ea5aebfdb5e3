"""A short turn is hard to make out alone. It is heard after the turns before it, whose text the model is given."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from whisperjet.audio.windows import Window
from whisperjet.dims import SAMPLE_RATE
from whisperjet.engine.search import Request
from whisperjet.results import Segment, Word
from whisperjet.transcribe.plan import Plan

Timed = TypeVar("Timed", Segment, Word)
LONGEST_WINDOW = 14 * SAMPLE_RATE
"""With the earlier turns in it. More costs time and gains little."""
MOST_SAID = 128
"""Tokens of earlier turns. Text whose audio is gone is no prompt: the model would skip a sentence that came again."""


class _Turn(NamedTuple):
    samples: np.ndarray
    tokens: tuple[int, ...]
    spoken: int
    """Samples of speech."""


class Continuation(NamedTuple):
    plan: Plan
    window: Window
    """The earlier turns lead straight into the new one, and only that counts as speech."""
    expected: float
    """The tokens that the new turn would have at the earlier ones' pace."""


class Context:
    """A stream's latest turns."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []

    def add(self, window: Window, tokens: Sequence[int]) -> None:
        turn = _Turn(window.samples, tuple(tokens), _spoken(window))
        if not tokens or any(turn.tokens == each.tokens for each in self._turns):
            return  # A phrase that is shown again and again would be said once too often.
        self._turns.append(turn)
        self._turns = self._fitting(0)

    def continuation(self, plan: Plan, window: Window) -> Continuation | None:
        """None if no turn fits, or if the options say how the text starts or that the model must time it."""
        if not (turns := self._fitting(len(window.samples))) or plan.forced or plan.options.timestamps:
            return None
        samples = np.concatenate([*(turn.samples for turn in turns), window.samples])
        lead = len(samples) - len(window.samples)
        joined = Window(window.start - lead, samples, tuple((low + lead, high + lead) for low, high in window.speech))
        said = [token for turn in turns for token in turn.tokens]
        expected = len(said) * _spoken(window) / sum(turn.spoken for turn in turns)
        return Continuation(_Continuing(plan, said), joined, expected)

    def _fitting(self, n_samples: int) -> list[_Turn]:
        """The latest turns that fit in a window with `n_samples` more."""
        n_tokens = 0
        for index, turn in reversed(list(enumerate(self._turns, 1))):
            n_samples, n_tokens = n_samples + len(turn.samples), n_tokens + len(turn.tokens)
            if n_samples > LONGEST_WINDOW or n_tokens > MOST_SAID:
                return self._turns[index:]
        return self._turns


class _Continuing(Plan):
    """The text starts with `said`, which is in no result. It has no timestamps, so voice detection times it."""

    def __init__(self, plan: Plan, said: list[int]) -> None:
        vars(self).update(vars(plan))
        self._said, self.doubts_timestamps = said, False

    def start(self, language: str, timestamps: bool) -> list[int]:
        return [*super().start(language, False), *self._said]

    def request(
        self, language: str, timestamps: bool, previous: Sequence[int] = (), forced: Sequence[int] = ()
    ) -> Request:
        return super().request(language, False, previous, forced)

    def longest(self, previous: Sequence[int] = ()) -> int:
        return super().longest([*previous, *self._said])


def not_before(time: float, segment: Segment) -> Segment:
    """Alignment may put a word among the earlier turns."""

    def later(timed: Timed) -> Timed:
        return replace(timed, start=max(timed.start, time), end=max(timed.end, time))

    return replace(later(segment), words=tuple(map(later, segment.words)))


def _spoken(window: Window) -> int:
    return sum(high - low for low, high in window.speech)
