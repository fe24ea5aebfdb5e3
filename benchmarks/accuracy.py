"""What the default settings cost in accuracy, against the exact path and against faster-whisper on long audio.

    python benchmarks/accuracy.py SPEECH -m base --store /tmp/accuracy

SPEECH is laid out as docs/development.md describes.
"""

import argparse
import math
import pickle
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import peers
import workloads

import whisperjet
from whisperjet import calibration
from whisperjet.audio.decode import read_audio
from whisperjet.backends.choose import choose, make_runner
from whisperjet.checkpoint import open_source
from whisperjet.dims import SAMPLE_RATE, WINDOW_SAMPLES
from whisperjet.evaluate.datasets import read_dataset
from whisperjet.evaluate.manifests import read_json_lines
from whisperjet.evaluate.scoring import confidence_interval, conventions, error_rate, score

SETS = {"librispeech/test-clean": "en", "librispeech/test-other": "en"} | {
    f"multilingual/{code}": code for code in ("ko", "zh", "ja", "de", "fr", "es")
}


def spread(items: Sequence[Any], count: int | None) -> list[Any]:
    count = min(count or len(items), len(items))
    return [items[index * len(items) // count] for index in range(count)]


def manifest(folder: Path) -> list[tuple[Path, str]]:
    return [(utterance.audio, utterance.text) for utterance in read_json_lines(folder / "manifest.jsonl")]


def end_of_speech(samples: np.ndarray) -> float:
    """The end of the last 20 ms that is within 30 dB of the loud ones. It owes nothing to voice detection."""
    power = np.square(samples[: len(samples) // 320 * 320]).reshape(-1, 320).mean(axis=1)
    return float(np.flatnonzero(power > np.percentile(power, 95) / 1000)[-1] + 1) * 320 / SAMPLE_RATE


class Study:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.default = args, whisperjet.load(args.model, device="cpu")
        self.exact = cache(self._load_exact)

    def _load_exact(self) -> whisperjet.Model:
        source = open_source(self.args.model)
        return whisperjet.Model(source, make_runner(source, choose("cpu", precision="float32")))

    def stored(self, name: str, compute: Callable[[], Any]) -> Any:
        """The slow side of each comparison is kept, so that trying a change costs only the fast side."""
        file = self.args.store / f"{self.args.model}-{self.args.limit}-{name.replace('/', '-')}.pickle"
        if not file.exists():
            file.write_bytes(pickle.dumps(compute()))
        return pickle.loads(file.read_bytes())

    def both(self, name: str, files: list[Any]) -> tuple[list[whisperjet.Result], list[whisperjet.Result]]:
        """The language is detected, so a wrong guess counts as errors."""
        exact = self.stored(name, lambda: list(self.exact().transcribe_many(files, padding="full")))
        return exact, list(self.default.transcribe_many(files))

    def clips(self) -> None:
        pairs = []
        for name in self.args.sets:
            utterances = spread(read_dataset(self.args.speech / name), self.args.limit)
            files, rules = [utterance.audio for utterance in utterances], conventions(SETS[name])
            results = self.both(name, files)
            exact, default = (
                [score(u.text, r.text, *rules) for u, r in zip(utterances, side, strict=True)] for side in results
            )
            low, high = confidence_interval(default, exact)
            rates = f"exact {error_rate(exact):.2f}, default {error_rate(default):.2f} ({low:+.2f} to {high:+.2f})"
            ends = [end_of_speech(read_audio(file)) for file in files]
            misses = [
                np.mean([abs(r.segments[-1].end - end) for r, end in zip(side, ends, strict=True) if r.segments])
                for side in results
            ]
            print(f"{name} ({len(files)}): {rules[0]} {rates}; last end off by {misses[0]:.3f} and {misses[1]:.3f} s")
            pairs += zip(*results, strict=True)
        quiet = self.both("nonspeech", [file for file, _ in manifest(self.args.speech / "nonspeech")])
        print(f"nonspeech: text from {[result.text for result in quiet[1] if result.text]}")
        pairs += zip(*quiet, strict=True)
        languages, speech = (
            sum(a.language == b.language for a, b in pairs),
            sum(bool(a.text) == bool(b.text) for a, b in pairs),
        )
        print(f"of {len(pairs)} clips, the language agrees on {languages} and speech-or-not on {speech}")

    def divergence(self) -> None:
        def references() -> list[tuple[calibration.Reference, np.ndarray]]:
            files = [utterance.audio for name in self.args.sets for utterance in read_dataset(self.args.speech / name)]
            clips = [read_audio(file)[:WINDOW_SAMPLES] for file in spread(files, self.args.kl_clips)]
            heard = [calibration.listen(self.default, clip, padding="fold") for clip in clips]
            return [(reference, calibration.forced_logits(self.exact(), reference, None)) for reference in heard]

        exact = self.stored(f"logits{self.args.kl_clips}", references)
        for label, folding in (("default", self.default.checkpoint.settings.folding), ("int8 alone", None)):
            rows = [
                calibration.divergence(logits, calibration.forced_logits(self.default, r, folding))
                for r, logits in exact
            ]
            print(f"KL per token over {len(exact)} clips, {label}: {np.concatenate(rows).mean():.4f}")

    def long(self) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            utterances = read_dataset(self.args.speech / "librispeech/test-clean")
            joined = [
                (each.path, each.text)
                for each in workloads.chapters(utterances, Path(scratch), self.args.chapters, math.inf)
            ]
            for name, rows in (("chapters", joined), ("longform", manifest(self.args.speech / "longform"))):
                files = [file for file, _ in rows]
                texts = {
                    "faster-whisper": self.stored(
                        f"{name}{len(files)}", lambda files=files: self._faster_whisper(files)
                    )
                }
                for mode in self.args.long_forms:
                    texts[mode] = [r.text for r in self.default.transcribe_many(files, language="en", long_form=mode)]
                for label, heard in texts.items():
                    scores = [score(text, each) for (_, text), each in zip(rows, heard, strict=True)]
                    print(f"{name}, {label}: wer {error_rate(scores):.2f}, errors {[each.errors for each in scores]}")

    def _faster_whisper(self, files: list[Path]) -> list[str]:
        """Its sequential mode at its defaults, but greedy."""
        from faster_whisper import WhisperModel

        model = WhisperModel(
            str(peers.prepare("faster-whisper", self.args.model, peers.CACHE)),
            "cpu",
            compute_type="int8",
            cpu_threads=self.args.threads,
        )
        return ["".join(s.text for s in model.transcribe(str(file), language="en", beam_size=1)[0]) for file in files]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", type=Path)
    parser.add_argument("-m", "--model", default="base")
    parser.add_argument("--store", type=Path, required=True, help="a folder of your own for the slow side's results")
    parser.add_argument("--sets", nargs="+", default=list(SETS), choices=list(SETS))
    parser.add_argument("--parts", nargs="+", default=["clips", "divergence", "long"])
    parser.add_argument("--limit", type=int, help="clips from each set")
    parser.add_argument("--chapters", type=int, help="the first of test-clean, to join into long recordings")
    parser.add_argument("--long-forms", nargs="+", default=["parallel", "sequential"])
    parser.add_argument("--kl-clips", type=int, default=40)
    parser.add_argument("--threads", type=int, default=2, help="for faster-whisper")
    args = parser.parse_args()
    args.store.mkdir(parents=True, exist_ok=True)
    study = Study(args)
    print(f"{args.model} on {study.default.description}")
    for part in args.parts:
        getattr(study, part)()
        sys.stdout.flush()


if __name__ == "__main__":
    main()
