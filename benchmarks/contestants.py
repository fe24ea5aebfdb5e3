"""Each engine behind one interface, in a process of its own so that its memory and threads are its own.

The parent holds a `Contestant`. The child is this file run as a script: it reads a list of files from each line of
standard input, and answers with their transcripts.
"""

import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import ours
import theirs
from entries import OURS, Entry
from peers import NO_TELEMETRY


@dataclass(frozen=True)
class Lap:
    texts: list[str]
    seconds: float
    peak_mb: float
    description: str


class ContestantError(Exception):
    pass


class Contestant:
    def __init__(self, entry: Entry) -> None:
        command = [sys.executable, __file__, json.dumps(asdict(entry))]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=os.environ | NO_TELEMETRY
        )

    def run(self, files: Sequence[Path]) -> Lap:
        assert self._process.stdin and self._process.stdout
        print(json.dumps([str(file) for file in files]), file=self._process.stdin, flush=True)
        reply = json.loads(self._process.stdout.readline() or '{"error": "its process died"}')
        if "error" in reply:
            raise ContestantError(reply["error"])
        return Lap(**reply)

    def close(self) -> None:
        if self._process.returncode is None:
            self._process.communicate()  # It ends with its input, and stops any server that it started.


def _peak_mb() -> float:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    # On Linux, ru_maxrss starts from the parent's peak.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def _serve(entry: Entry) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # What an engine prints must not pass for a reply.
    load = {OURS: ours.enter, "faster-whisper": theirs.faster_whisper, "openvino": theirs.openvino}[entry.engine]
    try:
        transcribe, description = load(entry)
        for line in sys.stdin:
            start = time.perf_counter()
            files = json.loads(line)
            texts = [transcribe([file])[0] for file in files] if entry.singly else transcribe(files)
            print(json.dumps(asdict(Lap(texts, time.perf_counter() - start, _peak_mb(), description))), file=replies)
    except Exception as error:
        print(json.dumps({"error": " ".join(f"{type(error).__name__}: {error}".split())}), file=replies)


if __name__ == "__main__":
    _serve(Entry(**json.loads(sys.argv[1])))
