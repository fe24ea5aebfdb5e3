"""Live transcription: error rate beside the file's, and the delay of final text as streams are added.

python benchmarks/live.py LibriSpeech/test-clean -m base
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from pathlib import Path

import numpy as np
from workloads import chapters

import whisperjet
from whisperjet.audio.decode import read_audio
from whisperjet.audio.windows import speech_spans
from whisperjet.dims import SAMPLE_RATE
from whisperjet.evaluate.datasets import read_dataset
from whisperjet.evaluate.scoring import error_rate, score

CHUNK = SAMPLE_RATE // 25
DEADLINE = 1.0


def accuracy(model: whisperjet.Model, recordings: list[np.ndarray], texts: list[str]) -> None:
    def live(audio: np.ndarray) -> str:
        return "".join(update.text for update in model.live([audio], partials=False))

    with ThreadPoolExecutor(len(recordings)) as pool:
        heard = [result.text for result in model.transcribe_many(recordings)], list(pool.map(live, recordings))
    whole, turns = (list(map(score, texts, each)) for each in heard)
    print("| Words | WER % as files | WER % live |\n|--:|--:|--:|")
    print(f"| {sum(each.length for each in whole)} | {error_rate(whole):.2f} | {error_rate(turns):.2f} |\n")


def listen(model: whisperjet.Model, audio: np.ndarray, ends: list[int], start: float) -> tuple[list[float], int]:
    """The delay of each final after the speech that it ends with, and the count of partials."""

    def microphone() -> Iterator[np.ndarray]:
        for first in range(0, len(audio), CHUNK):
            time.sleep(max(start + (first + CHUNK) / SAMPLE_RATE - time.perf_counter(), 0))
            yield audio[first : first + CHUNK]

    delays, partials = [], 0
    for update in model.live(microphone()):
        partials += not update.final
        if update.segments:
            end = min(ends, key=lambda end: abs(end / SAMPLE_RATE - update.segments[-1].end))
            delays.append(time.perf_counter() - start - end / SAMPLE_RATE)
    return delays, partials


def excerpt(audio: np.ndarray, seconds: float, rng: np.random.Generator) -> tuple[np.ndarray, list[int]]:
    """With a second of silence after it, and the samples at which speech ends, as the whole excerpt shows them."""
    length = round(seconds * SAMPLE_RATE * rng.uniform(0.6, 1))  # so that the streams don't all end together
    part = np.pad(audio[rng.integers(max(len(audio) - length, 1)) :][:length], (0, SAMPLE_RATE))
    return part, [end for _, end in speech_spans(part)]


def hold(model: whisperjet.Model, recordings: list[np.ndarray], streams: int, seconds: float) -> bool:
    """Prints a row, and returns whether 95% of the finals met the deadline."""
    rng = np.random.default_rng(0)
    parts = [excerpt(recordings[index % len(recordings)], seconds, rng) for index in range(streams)]
    start = time.perf_counter()
    with ThreadPoolExecutor(streams) as pool:
        runs = list(pool.map(lambda part: listen(model, *part, start), parts))
    delays = [delay for each, _ in runs for delay in each]
    median, high, worst = np.percentile(delays, [50, 95, 100])
    rate = sum(partials for _, partials in runs) / sum(len(audio) / SAMPLE_RATE for audio, _ in parts)
    print(f"| {streams} | {len(delays)} | {median:.2f} | {high:.2f} | {worst:.2f} | {rate:.1f} |", flush=True)
    return bool(high <= DEADLINE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", help="LibriSpeech, whose chapters are joined")
    parser.add_argument("-m", "--model", default="base")
    parser.add_argument("--chapters", type=int, default=10)
    parser.add_argument("--chapter-seconds", type=float, default=180)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 16, 24, 32, 48], help="tried until one is late")
    parser.add_argument("--seconds", type=float, default=20, help="of each paced run")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        joined = chapters(read_dataset(args.dataset), Path(folder), args.chapters, args.chapter_seconds)
        recordings = [read_audio(chapter.path) for chapter in joined]
    with whisperjet.load(args.model) as model:
        print(f"{args.model} on {model.description}\n")
        accuracy(model, recordings, [chapter.text for chapter in joined])
        print("| Streams | Finals | Median delay, s | 95th percentile | Worst | Partials a second, each |")
        print("|--:|--:|--:|--:|--:|--:|")
        held = max(takewhile(lambda count: hold(model, recordings, count, args.seconds), args.streams), default=0)
    print(f"\nThe most streams with 95% of finals within {DEADLINE:g} s: {held}")


if __name__ == "__main__":
    main()
