"""The server under many clients, against `transcribe_many`; and a short clip's wait, alone and beside an hour of audio.

    python benchmarks/serve.py SPEECH/librispeech/test-clean -m base

The clients run on the server's own cores, so they are as light as can be: threads that send ready-made bodies.
"""

import argparse
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import cycle
from pathlib import Path

import workloads
from server import PATH, Server, form, running

import whisperjet
from whisperjet.evaluate.datasets import read_dataset


def seconds_of(function: Callable[..., object], *arguments: object, **keywords: object) -> float:
    started = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - started


def under_load(server: Server, bodies: list[bytes], clients: int) -> tuple[list[str], float, list[float]]:
    """The texts, the seconds that they took, and those that each health check took meanwhile."""
    checks, ended = list[float](), threading.Event()

    def check() -> None:
        while not ended.wait(0.1):
            checks.append(seconds_of(server.ask, "GET", "/health"))

    with ThreadPoolExecutor(clients + 1) as pool:
        started, _ = time.perf_counter(), pool.submit(check)
        try:
            return list(pool.map(server.transcribe, bodies)), time.perf_counter() - started, checks
        finally:
            ended.set()


def beside(server: Server, long: bytes, body: bytes, count: int) -> list[float]:
    with closing(server.send("POST", PATH, long)):
        while not server.metric("whisperjet_batch_windows"):
            time.sleep(0.05)
        waits = [seconds_of(server.transcribe, body) for _ in range(count)]
        if not server.metric("whisperjet_batch_windows") + server.metric("whisperjet_queue_windows"):
            sys.exit("the long recording ended too soon; raise --long-seconds")
    return waits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("-m", "--model", default="base")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=900, help="of clips in each round")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--long-seconds", type=float, default=3600)
    args = parser.parse_args()
    utterances = list(read_dataset(args.dataset))
    clips = workloads.clips(utterances, args.seconds)
    paths, audio = [clip.path for clip in clips], sum(clip.seconds for clip in clips)
    bodies = [form(path.read_bytes(), language="en") for path in paths]
    library, served, checks, same = list[float](), list[float](), list[float](), len(clips)
    with whisperjet.load(args.model) as model, running(args.model) as server, tempfile.TemporaryDirectory() as folder:
        alone = [seconds_of(model.transcribe, paths[0], language="en") for _ in range(9)]
        over_http = [seconds_of(server.transcribe, bodies[0]) for _ in range(9)]
        for _ in range(args.rounds):
            started = time.perf_counter()
            expected = [result.text for result in model.transcribe_many(paths, language="en")]
            library.append(time.perf_counter() - started)
            texts, seconds, waits = under_load(server, bodies, args.clients)
            served.append(seconds)
            checks += waits
            same = min(same, sum(map(str.__eq__, texts, expected)))
        long = workloads.join(cycle(utterances), Path(folder, "long.wav"), args.long_seconds)
        shared = beside(server, form(long.path.read_bytes(), language="en"), bodies[0], 5)
    clip = f"A {clips[0].seconds:.1f} s clip"
    rows = {
        "`transcribe_many`": f"{audio / min(library):.1f}x real time",
        f"{args.clients} clients": f"{audio / min(served):.1f}x real time, {min(library) / min(served):.0%} of that",
        "Texts equal to the library's": f"{same} of {len(clips)}",
        "`/health` meanwhile": f"median {statistics.median(checks) * 1e3:.0f} ms, slowest {max(checks) * 1e3:.0f} ms",
        f"{clip}, in the library": f"{statistics.median(alone) * 1e3:.0f} ms",
        f"{clip}, over HTTP": f"{statistics.median(over_http) * 1e3:.0f} ms",
        f"{clip}, while a {long.seconds / 60:.0f}-minute file runs": f"{statistics.median(shared) * 1e3:.0f} ms",
    }
    print(f"| {args.model}, {model.description} | |\n|---|---|")
    print("\n".join(f"| {name} | {value} |" for name, value in rows.items()))


if __name__ == "__main__":
    main()
