"""Decoding one loaded window: its language, its attempts, and the quality checks between them."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from whisperjet.checkpoint import Vocabulary
from whisperjet.dims import N_AUDIO_CTX, POSITION_SECONDS
from whisperjet.engine.batch import Feed
from whisperjet.engine.jobs import Load, Script
from whisperjet.engine.rules import anything
from whisperjet.engine.search import BeamSearch, Decoding, Greedy, Probe, Sampling, loop_start
from whisperjet.transcribe.alignment import softmax
from whisperjet.transcribe.plan import Plan

FASTEST_SPEECH = 40
"""Characters a second, about twice a quick speaker's."""


class Detection(NamedTuple):
    probabilities: dict[str, float]
    """Likeliest first."""
    no_speech_prob: float

    @property
    def language(self) -> str:
        return next(iter(self.probabilities))


@dataclass(frozen=True)
class Attempt:
    tokens: tuple[int, ...]
    ended: bool
    """False if it ran into the token limit or a loop."""
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float
    repetitive: bool
    unlikely: bool
    silent: bool
    mistimed: bool

    @property
    def passed(self) -> bool:
        return self.silent or not (self.repetitive or self.unlikely or self.mistimed)


def plausibly_timed(tokens: Sequence[int], vocabulary: Vocabulary) -> bool:
    """Whether some segment is closed, and none says more than anyone could in its time."""
    begin = vocabulary.timestamp_begin
    marks = [index for index, token in enumerate(tokens) if begin <= token <= begin + N_AUDIO_CTX]
    return len(marks) > 1 and all(
        len(vocabulary.decode(tokens[start:end]))
        <= FASTEST_SPEECH * ((tokens[end] - tokens[start]) * POSITION_SECONDS + 0.5)
        for start, end in pairwise(marks)
    )


def detect_language(plan: Plan) -> Script[Detection]:
    vocabulary = plan.vocabulary
    yield (probe := Probe(Feed([vocabulary.sot], [0], [anything(vocabulary, vocabulary.no_speech)], dense=True)))
    logits, codes = probe.logits[0][list(vocabulary.languages.values())], list(vocabulary.languages)
    shares = softmax(logits).tolist()
    probabilities = {codes[index]: shares[index] for index in np.argsort(-logits, kind="stable").tolist()}
    return Detection(probabilities, float(np.exp(probe.logprobs[0])))


class Decoder:
    """Tries one window until it passes. `seed` comes from the window's content, so sampling repeats anywhere."""

    def __init__(
        self, plan: Plan, language: str, seed: int, previous: Sequence[int] = (), resumed: bool = False
    ) -> None:
        self._plan, self._language, self._seed, self._previous = plan, language, seed, previous
        self._forced = [] if resumed else plan.forced

    def first(self) -> Script[Attempt]:
        return self._attempt(self._plan.options.temperatures[0], self._plan.timestamps)

    def retry(self, failed: Attempt, unfolded: Load | None) -> Script[Attempt]:
        """The first attempt that passes, or else the least bad."""
        options, timestamps = self._plan.options, self._plan.timestamps
        ways = [(temperature, timestamps) for temperature in options.temperatures[1:]]
        if self._plan.doubts_timestamps:
            ways.insert(0, (options.temperatures[0], False))
        attempts = [failed]
        if unfolded:
            yield unfolded
            attempts, ways = [], [(options.temperatures[0], timestamps), *ways]
        for way in ways:
            attempts.append((yield from self._attempt(*way)))
            if attempts[-1].passed:
                return attempts[-1]
        return max(attempts, key=lambda attempt: (not attempt.repetitive, attempt.avg_logprob))

    def _attempt(self, temperature: float, timestamps: bool) -> Script[Attempt]:
        plan, options = self._plan, self._plan.options
        yield (search := self._search(temperature, timestamps))
        best = search.best()
        text = plan.vocabulary.decode(best.tokens).strip().encode()
        ratio, avg_logprob = len(text) / len(zlib.compress(text)), best.logprob / (len(best.tokens) + 1)
        tokens, repetitive = best.tokens, False
        if options.compression_ratio_threshold is not None:
            loop = None if best.ended else loop_start(tokens, plan.times)
            tokens, repetitive = tokens[:loop], loop is not None or ratio > options.compression_ratio_threshold
        unlikely = options.logprob_threshold is not None and avg_logprob < options.logprob_threshold
        quiet = options.no_speech_threshold is not None and search.no_speech_prob > options.no_speech_threshold
        silent = quiet and (unlikely or options.logprob_threshold is None)
        measures = (temperature, avg_logprob, ratio, search.no_speech_prob)
        mistimed = timestamps and best.ended and plan.doubts_timestamps and not plausibly_timed(tokens, plan.vocabulary)
        return Attempt((*self._forced, *tokens), best.ended, *measures, repetitive, unlikely, silent, mistimed)

    def _search(self, temperature: float, timestamps: bool) -> Decoding:
        options = self._plan.options
        request = self._plan.request(self._language, timestamps, self._previous, self._forced)
        if temperature:
            return Sampling(request, temperature, options.best_of, self._seed)
        return BeamSearch(request, options.beam_size, options.patience) if options.beam_size > 1 else Greedy(request)
