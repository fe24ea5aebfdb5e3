"""Joins a dataset into one long MP3, as podcasts are saved: `python benchmarks/hour.py DATASET OUT.mp3`."""

import argparse
from itertools import cycle
from pathlib import Path

import av

from whisperjet.audio.decode import read_audio
from whisperjet.dims import SAMPLE_RATE
from whisperjet.evaluate.datasets import read_dataset


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("output", type=Path, help="its words go beside it, in a .txt file")
    parser.add_argument("--minutes", type=float, default=60)
    args = parser.parse_args()
    texts, seconds = [], 0.0
    with av.open(args.output, "w") as file:
        stream = file.add_stream("libmp3lame", 44100, {"compression_level": "9"}, layout="stereo", bit_rate=128_000)
        for utterance in cycle(read_dataset(args.dataset)):
            samples = read_audio(utterance.audio)
            frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
            frame.sample_rate = SAMPLE_RATE
            file.mux(stream.encode(frame))
            texts.append(utterance.text)
            if (seconds := seconds + len(samples) / SAMPLE_RATE) >= 60 * args.minutes:
                break
        file.mux(stream.encode(None))
    args.output.with_suffix(".txt").write_text(" ".join(texts), "utf-8")


if __name__ == "__main__":
    main()
