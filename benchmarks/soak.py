"""A long run of good, corrupt, oversized and abandoned requests, to show that the server answers all and leaks nothing.

    python benchmarks/soak.py SPEECH/librispeech/test-clean --minutes 10

It needs Linux, for /proc. The exit status is 1 if an answer is wrong or anything is still held at the end.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import cycle
from pathlib import Path

import workloads
from server import PATH, Server, form, running

from whisperjet.evaluate.datasets import read_dataset

MAX_UPLOAD_MB, MAX_SECONDS = 8, 150
KINDS = ["good"] * 4 + ["streamed", "junk", "truncated", "too large", "too long", "left early", "left late"]


class Traffic:
    def __init__(self, server: Server, clips: list[bytes], long: bytes, too_long: bytes) -> None:
        self.server, self.long, self.too_long = server, long, too_long
        self.texts = {clip: server.transcribe(form(clip)) for clip in clips}

    def run(self, seed: int, deadline: float) -> Counter[tuple[str, bool]]:
        rng, outcomes = random.Random(seed), Counter[tuple[str, bool]]()
        while time.monotonic() < deadline:
            kind = rng.choice(KINDS)
            outcomes[kind, self.request(kind, rng)] += 1
        return outcomes

    def request(self, kind: str, rng: random.Random) -> bool:
        """Whether the server did as it should."""
        server, (clip, text) = self.server, rng.choice(list(self.texts.items()))
        match kind:
            case "good":
                return server.transcribe(form(clip)) == text
            case "streamed":
                events = server.ask("POST", PATH, form(clip, stream=True))[1].split(b"data: ")[1:-1]
                return "".join(json.loads(event).get("delta", "") for event in events) == text
            case "junk":
                return server.ask("POST", PATH, form(b"junk" + rng.randbytes(2000)))[0] in (400, 422)
            case "truncated":
                return server.ask("POST", PATH, form(clip[: len(clip) // 2]))[0] == 422
            case "too large":
                return server.ask("POST", PATH, form(bytes(MAX_UPLOAD_MB * 10**6)))[0] == 413
            case "too long":
                return server.ask("POST", PATH, form(self.too_long))[0] == 413
        body = form(self.long, stream=rng.random() < 0.5)
        with closing(server.send("POST", PATH, body if kind == "left late" else body[: len(body) // 2], len(body))):
            time.sleep(rng.random())
        return True


def holdings(server: Server, folder: Path) -> dict[str, float]:
    """Uploads have no name in their folder, so they are counted among the open files too."""
    targets = []
    for link in Path(f"/proc/{server.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            targets.append(link.readlink())
    return {
        "Requests": server.metric("whisperjet_requests_active"),
        "Pages in use": server.metric("whisperjet_cache_pages"),
        "Open files": len(targets),
        "Temporary files": sum(target.is_relative_to(folder) for target in targets) + len(list(folder.iterdir())),
        "Resident MB": server.metric("process_resident_memory_bytes") / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("-m", "--model", default="tiny")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--clients", type=int, default=16)
    args = parser.parse_args()
    utterances = list(read_dataset(args.dataset))
    limits = ("--max-upload", str(MAX_UPLOAD_MB), "--max-duration", str(MAX_SECONDS))
    with tempfile.TemporaryDirectory() as name:
        folder, clips = Path(name), [clip.path.read_bytes() for clip in workloads.clips(utterances, 150)]
        long, too_long = (
            workloads.join(cycle(utterances), folder / "long.wav", seconds).path.read_bytes()
            for seconds in (100, MAX_SECONDS + 1)
        )
        (spool := folder / "spool").mkdir()
        with running(args.model, *limits, environment=os.environ | {"TMPDIR": str(spool)}) as server:
            traffic = Traffic(server, clips, long, too_long)
            rows, deadline = {"Before": holdings(server, spool)}, time.monotonic() + 60 * args.minutes
            with ThreadPoolExecutor(args.clients) as pool:
                clients = [pool.submit(traffic.run, seed, deadline) for seed in range(args.clients)]
                for fifth in range(1, 6):
                    time.sleep(12 * args.minutes)
                    rows[f"{fifth * args.minutes / 5:g} min"] = holdings(server, spool)
            outcomes = sum((client.result() for client in clients), Counter[tuple[str, bool]]())
            time.sleep(2)
            rows["After"] = after = holdings(server, spool)
            ended = server.metric("whisperjet_requests_total") - len(traffic.texts)
            failed = server.metric("whisperjet_requests_total", outcome="error")
    print("| | " + " | ".join(after) + " |\n|---|" + "---|" * len(after))
    for when, row in rows.items():
        print(f"| {when} | " + " | ".join(f"{value:.0f}" for value in row.values()) + " |")
    sent, left = outcomes.total(), outcomes["left early", True] + outcomes["left late", True]
    wrong = {kind: count for (kind, right), count in outcomes.items() if not right}
    print(f"\nOf {sent} requests, the server accounted for {ended:.0f}, and failed on {failed:.0f}.")
    print(
        f"{left} were abandoned, and {sent - left - sum(wrong.values())} of the other {sent - left} rightly answered."
    )
    leaked = [held for held in ("Requests", "Pages in use", "Temporary files") if after[held] > rows["Before"][held]]
    if wrong or failed or ended != sent or leaked:
        sys.exit(f"FAILED. Wrong answers: {wrong}. Still held: {leaked}")


if __name__ == "__main__":
    main()
