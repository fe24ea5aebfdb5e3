"""Measures whisperjet's peak memory on recordings of several lengths, each in a fresh process."""

import argparse
import tempfile
from contextlib import closing
from itertools import cycle
from pathlib import Path

import workloads
from contestants import Contestant
from entries import OURS, Entry
from race import cores

from whisperjet.evaluate.datasets import read_dataset


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("dataset", type=Path, help="a LibriSpeech-style folder, joined and repeated to length")
    parser.add_argument("-m", "--model", default="base", help="any model")
    parser.add_argument("--minutes", nargs="+", type=float, default=[6, 60], help="the recordings' lengths")
    args = parser.parse_args()
    utterances, entry = read_dataset(args.dataset), Entry(OURS, "default", args.model, len(cores()))
    print("| Minutes | Peak MB | RTFx |\n|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        # The first, unreported run pays for conversion and compilation.
        for minutes in [0, *args.minutes]:
            recording = workloads.join(cycle(utterances), Path(scratch, "joined.wav"), 60 * minutes)
            with closing(Contestant(entry)) as contestant:
                lap = contestant.run([recording.path])
            if minutes:
                figures = f"{recording.seconds / 60:.1f} | {lap.peak_mb:.0f} | {recording.seconds / lap.seconds:.1f}"
                print(f"| {figures} |", flush=True)
    print(f"\n{args.model} on {lap.description}")


if __name__ == "__main__":
    main()
