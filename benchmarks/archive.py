"""Times whole `transcribe` jobs: a two-node Ray cluster against one process, and ten times the files."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

from local_cluster import local_cluster

from whisperjet.audio.decode import read_audio
from whisperjet.audio.files import find_recordings
from whisperjet.dims import SAMPLE_RATE

CLIPS = Path(__file__).parents[1] / "tests/clips"


@dataclass
class Run:
    seconds: float
    peak_mb: float
    written: list[float]
    """When each transcript appeared, in seconds from the start."""
    transcripts: dict[Path, str]

    @property
    def steady(self) -> float:
        """Files a second, after the first fifth of them."""
        first = len(self.written) // 5
        return (len(self.written) - 1 - first) / (self.written[-1] - self.written[first])


def run(folder: Path, output: Path, model: str, *flags: str, environment: dict[str, str] | None = None) -> Run:
    command = [sys.executable, "-m", "whisperjet", "transcribe", str(folder), "-o", str(output), "-m", model]
    start = time.time()
    process = subprocess.Popen([*command, "--language", "en", *flags], env=environment)
    _, status, usage = os.wait4(process.pid, 0)
    seconds, process.returncode = time.time() - start, status
    if status:
        sys.exit("the job failed")
    files = list(output.rglob("*.txt"))
    written = sorted(file.stat().st_mtime - start for file in files)
    return Run(seconds, usage.ru_maxrss / 1000, written, {file.relative_to(output): file.read_text() for file in files})


def fill(folder: Path, recordings: list[Path], count: int) -> float:
    """Copies the recordings over and over, a hundred to a folder. Returns the seconds of audio."""
    seconds = {path: len(read_audio(path)) / SAMPLE_RATE for path in recordings[:count]}
    chosen = list(islice(cycle(recordings), count))
    for index, path in enumerate(chosen):
        (parent := folder / f"{index // 100:03}").mkdir(parents=True, exist_ok=True)
        shutil.copy(path, parent / f"{index:05}{path.suffix}")
    return sum(seconds[path] for path in chosen)


def on_ray(scratch: Path, recordings: list[Path], count: int, model: str) -> None:
    audio = fill(folder := scratch / "audio", recordings, count)
    runs = {"One process": run(folder, scratch / "one", model)}
    with local_cluster() as cluster:
        flags = ("--ray", cluster.address)
        runs["Two Ray nodes"] = run(folder, scratch / "ray", model, *flags, environment=cluster.driver_environment)
    one = runs["One process"]
    print(f"{model}, {count:,} files, {audio / 60:.0f} minutes of audio\n")
    print("| | Start-up, s | Steady RTFx | Whole job, s | Whole RTFx | Same transcripts |\n|---|--:|--:|--:|--:|--:|")
    for name, each in runs.items():
        steady = f"{each.steady * audio / count:.1f} ({each.steady / one.steady:.0%})"
        whole = f"{audio / each.seconds:.1f} ({one.seconds / each.seconds:.0%})"
        same = sum(each.transcripts.get(path) == text for path, text in one.transcripts.items())
        print(f"| {name} | {each.written[0]:.1f} | {steady} | {each.seconds:.1f} | {whole} | {same:,} |", flush=True)


def ten_times(scratch: Path, count: int, model: str) -> None:
    print("| Files | Seconds | Peak MB | Rerun, s |\n|--:|--:|--:|--:|")
    for files in (count, 10 * count):
        fill(folder := scratch / f"in{files}", [CLIPS / "morning.flac"], files)
        first, again = (run(folder, scratch / f"out{files}", model) for _ in range(2))
        print(f"| {files:,} | {first.seconds:.1f} | {first.peak_mb:.0f} | {again.seconds:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("part", choices=["ray", "files"])
    parser.add_argument("--files", type=int, help="by default 1,000 for ray, and 100 for files (and ten times that)")
    parser.add_argument("--audio", type=Path, default=CLIPS, help="the recordings for the ray part")
    parser.add_argument("-m", "--model", default="base")
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    with tempfile.TemporaryDirectory() as scratch:
        # An unreported run pays for conversion and compilation.
        run(CLIPS, Path(scratch, "warm"), args.model)
        if args.part == "ray":
            on_ray(Path(scratch), find_recordings(args.audio), args.files or 1000, args.model)
        else:
            ten_times(Path(scratch), args.files or 100, args.model)


if __name__ == "__main__":
    main()
