"""Measures how far a model's padding can be folded."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from whisperjet import folding, stages
from whisperjet.checkpoint import Vocabulary
from whisperjet.dims import HEAD_SIZE, N_AUDIO_CTX, SAMPLE_RATE
from whisperjet.engine.jobs import Features
from whisperjet.folding import Folding
from whisperjet.model import Model
from whisperjet.options import Options
from whisperjet.progress import SILENT, Progress
from whisperjet.results import Result
from whisperjet.transcribe.alignment import softmax
from whisperjet.transcribe.plan import Plan

KL_BOUND = 0.002
"""Nats per token that folding may cost: half of what the defaults may cost in all."""
N_PINNED = 48
SIZES = (72, 84, 100, 120, 144, 176, 216, 264, 320, 384, 448)
"""The positions that the runs of a whole window of padding may keep."""
CAUTIOUS = Folding((), runs=56, cluster=8)
"""For a model with no measured relative. It is what the largest measured encoder needs."""
MEASURED = Path(__file__).with_name("folding.json")
"""The official models' calibrations, written by scripts/calibrate.py."""


@dataclass(frozen=True, eq=False)
class Reference:
    """What a model makes of one clip."""

    samples: np.ndarray
    result: Result
    tokens: list[int]
    """Its own prompt and text."""
    start: int
    """The row of logits that chooses the first token of text."""


@cache
def measured_foldings() -> dict[str, Folding | None]:
    """None for a model that can't be folded within the bound."""
    stored = json.loads(MEASURED.read_text("utf-8"))
    return {name: entry and Folding.from_json(entry) for name, entry in stored.items()}


def listen(
    model: Model,
    samples: np.ndarray,
    language: str | None = None,
    timestamps: bool | None = None,
    padding: str = "full",
) -> Reference:
    plan = Plan(model.checkpoint, Options(language=language, timestamps=timestamps))
    result = model.transcribe(
        samples, language=language, timestamps=plan.timestamps, padding=padding, temperature=0.0, vad=False
    )
    prompt = plan.start(result.language or "en", plan.timestamps)
    tokens = prompt + [token for segment in result.segments for token in segment.tokens]
    return Reference(samples, result, tokens[: model.dims.n_text_ctx], len(prompt) - 1)


def forced_logits(model: Model, reference: Reference, folded: Folding | None) -> np.ndarray:
    """The logits that choose each token of the reference's text, and its end."""
    fold = folding.padded(folding.audio_positions(len(reference.samples)), folded)
    features = Features(model.engine.runner.prepare(reference.samples, fold.frames), fold)
    script = stages.score(model.checkpoint.vocabulary, features, reference.tokens)
    logits, vocabulary = model.engine.submit(script).result()[reference.start :], model.checkpoint.vocabulary
    return without_controls(logits, vocabulary)


def without_controls(logits: np.ndarray, vocabulary: Vocabulary) -> np.ndarray:
    """Decoding never chooses a control token, so their share is no part of a divergence."""
    return np.delete(logits, slice(vocabulary.eot + 1, vocabulary.timestamp_begin), axis=1)


def divergence(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """KL divergence in nats for each row of logits."""
    p, q = (_log_softmax(logits) for logits in (expected, actual))
    return (np.exp(p) * (p - q)).sum(axis=1)


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def pinned_positions(model: Model, speech: np.ndarray, count: int) -> tuple[int, ...]:
    """The padding that two seconds of speech attend to most, over all layers and heads."""
    samples, received = speech[: 2 * SAMPLE_RATE], np.zeros(N_AUDIO_CTX)
    heard = folding.audio_positions(len(samples))

    def observe(name: str, qkv: np.ndarray) -> None:
        if name.endswith(".qkv"):
            queries, keys, _ = qkv.reshape(N_AUDIO_CTX, 3, -1, HEAD_SIZE).transpose(1, 2, 0, 3)
            scores = (queries[:, :heard] @ keys.transpose(0, 2, 1)).reshape(-1, N_AUDIO_CTX) / HEAD_SIZE**0.5
            received[:] += softmax(scores).sum(axis=0)

    runner, fold = model.engine.runner, folding.padded(heard, None)
    model.engine.call(lambda: runner.states(runner.prepare(samples, fold.frames), fold, observe))
    received[: heard + folding.NEARBY] = 0
    return tuple(sorted(np.argsort(-received, kind="stable")[:count].tolist()))


def calibrate(
    model: Model,
    references: Sequence[Reference],
    cluster: int,
    least_runs: int = 0,
    n_pinned: int = N_PINNED,
    progress: Progress = SILENT,
) -> tuple[Folding | None, float]:
    """The smallest folding that keeps within `KL_BOUND`, or None, and the last divergence measured."""
    pinned, kl = pinned_positions(model, references[0].samples, n_pinned), 0.0
    exact = [forced_logits(model, reference, None) for reference in references]
    for runs in (size // cluster for size in SIZES if size // cluster >= least_runs):
        task, candidate, rows = f"Trying {runs} runs of padding", Folding(pinned, runs, cluster), []
        for reference, logits in zip(references, exact, strict=True):
            rows.append(divergence(logits, forced_logits(model, reference, candidate)))
            progress.update(task, len(rows), len(references))
        if (kl := float(np.concatenate(rows).mean())) < KL_BOUND:
            return candidate, kl
    return None, kl
