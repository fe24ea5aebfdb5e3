"""Times whole processes on the sample clip, beside the same job in faster-whisper."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from statistics import median

import peers

from whisperjet.audio.sample import SAMPLE_PATH

COMMAND = [sys.executable, "-m", "whisperjet"]
# CTranslate2 imports PyTorch and Transformers where they are installed, which a plain install would not pay for.
THEIRS = """
import os, sys
sys.modules.update(torch=None, transformers=None)
from faster_whisper import WhisperModel
model = WhisperModel(sys.argv[1], "cpu", compute_type="int8", cpu_threads=os.cpu_count())
print("".join(segment.text for segment in model.transcribe(sys.argv[2], language="en", beam_size=1)[0]))
"""


def seconds(command: list[object], **environment: str) -> float:
    started = time.perf_counter()
    subprocess.run(list(map(str, command)), env=os.environ | environment, capture_output=True, check=True)
    return time.perf_counter() - started


def transcribe(model: str) -> list[object]:
    return [*COMMAND, "transcribe", SAMPLE_PATH, "-m", model, "--language", "en", "--device", "cpu"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", nargs="+", default=["base"])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print("| Model | whisperjet, s | faster-whisper, s |\n|---|--:|--:|")
    for model in args.model:
        theirs = [sys.executable, "-c", THEIRS, peers.prepare("faster-whisper", model, peers.CACHE), SAMPLE_PATH]
        _, *rounds = [(seconds(transcribe(model)), seconds(theirs)) for _ in range(args.rounds + 1)]
        print(f"| {model} |", " | ".join(f"{median(side):.2f}" for side in zip(*rounds, strict=True)), "|")
    print(f"\n--help: {median(seconds([*COMMAND, '--help']) for _ in range(args.rounds)):.2f} s")
    with tempfile.TemporaryDirectory() as empty:
        first = seconds(transcribe(args.model[0]), WHISPERJET_CACHE=empty)
    print(f"A first run of {args.model[0]}, which converts it and compiles the kernels: {first:.1f} s")


if __name__ == "__main__":
    main()
