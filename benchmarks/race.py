"""Races whisperjet against faster-whisper and OpenVINO GenAI on a LibriSpeech-style folder.

Every engine reads the same files on the same cores, with the same beam size and language and with timestamps on. The
first round tries each setting of each peer; only a peer's fastest setting runs in the later rounds.
"""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import peers
import workloads
from contestants import Contestant, ContestantError, Lap
from entries import BY_NAME, OURS, SETTINGS, Entry
from limit import limit_seconds
from workloads import Recording

from whisperjet.errors import WhisperjetError
from whisperjet.evaluate.datasets import read_dataset
from whisperjet.evaluate.scoring import conventions, error_rate, score

PEERS = [engine for engine in SETTINGS if engine != OURS]
WORKLOADS = ("clips", "long", "singles", "short")


@dataclass
class Record:
    entry: Entry
    laps: list[Lap] = field(default_factory=list)
    error: str | None = None

    @property
    def seconds(self) -> float:
        return median(lap.seconds for lap in self.laps)


def race(entries: Sequence[Entry], files: Sequence[Path], warm_up: Path, rounds: int) -> list[Record]:
    records = [Record(entry) for entry in entries]
    running: dict[Entry, Contestant] = {}
    with ExitStack() as stack:
        for record in records:
            contestant = running[record.entry] = Contestant(record.entry)
            stack.callback(contestant.close)
            if _lap(record, contestant, [warm_up] * record.entry.workers, "the warm-up"):
                record.laps.clear()
                _lap(record, contestant, files)
            for loser in running.keys() - {finalist.entry for finalist in finalists(records)}:
                running.pop(loser).close()
        remaining = finalists(records)
        for _ in range(1, rounds):
            remaining = [each for each in reversed(remaining) if _lap(each, running[each.entry], files)]
    return records


def _lap(record: Record, contestant: Contestant, files: Sequence[Path], label: str = "a round") -> bool:
    try:
        record.laps.append(contestant.run(files))
    except ContestantError as error:
        record.error = str(error)
    outcome = record.error or f"{record.laps[-1].seconds:.2f} s for {label}"
    print(f"  {record.entry.engine}:{record.entry.setting}: {outcome}", file=sys.stderr)
    return record.error is None


def finalists(records: Sequence[Record]) -> list[Record]:
    """Ours, and each peer's fastest setting."""
    finished = [record for record in records if record.laps and not record.error]
    by_peer = ([record for record in finished if record.entry.engine == peer] for peer in PEERS)
    fastest = [min(group, key=lambda record: record.seconds) for group in by_peer if group]
    return [record for record in finished if record.entry.engine == OURS] + fastest


def standings(records: Sequence[Record], recordings: Sequence[Recording], language: str = "en") -> list[dict[str, Any]]:
    audio = sum(recording.seconds for recording in recordings)
    to_beat = min((each.seconds for each in finalists(records) if each.entry.engine != OURS), default=None)
    rows = []
    for record in records:
        row: dict[str, Any] = {"engine": record.entry.engine, "setting": record.entry.setting, "error": record.error}
        if not record.error:
            last = record.laps[-1]
            pairs = zip(recordings, last.texts, strict=True)
            row |= {
                "description": last.description,
                "seconds": [lap.seconds for lap in record.laps],
                "rtfx": audio / record.seconds,
                "ratio": to_beat and to_beat / record.seconds,
                "error_rate": error_rate([score(a.text, b, *conventions(language)) for a, b in pairs]),
                "peak_mb": last.peak_mb,
            }
        rows.append(row)
    return rows


def table(rows: Sequence[dict[str, Any]], metric: str) -> str:
    lines = [f"| Engine | Setting | RTFx | Against the fastest peer | {metric.upper()} % | Peak MB | Rounds |"]
    lines.append("|---|---|--:|--:|--:|--:|--:|")
    finished = sorted((row for row in rows if not row["error"]), key=lambda row: -row["rtfx"])
    for row in finished:
        ratio = f"{row['ratio']:.2f}x" if row["ratio"] else ""
        figures = f"{row['rtfx']:.1f} | {ratio} | {row['error_rate']:.2f} | {row['peak_mb']:.0f}"
        lines.append(f"| {row['engine']} | {row['setting']} | {figures} | {len(row['seconds'])} |")
    lines += ["", *dict.fromkeys(f"- {row['engine']}: {row['description']}" for row in finished)]
    lines += [f"- {row['engine']}:{row['setting']} failed: {row['error']}" for row in rows if row["error"]]
    return "\n".join(lines)


def enter(args: argparse.Namespace, model: str, names: Sequence[str], n_files: int, singly: bool) -> list[Entry]:
    """Settings with workers are tried only where there are files and cores to share out."""
    entries, language = [], None if args.detect else args.language
    for name in names:
        engine, _, chosen = name.partition(":")
        source = model if engine == OURS else str(peers.prepare(engine, model, args.cache))
        for setting in [chosen] if chosen else SETTINGS[engine]:
            entry = Entry(engine, setting, source, args.threads, language, args.beam_size, args.word_timestamps, singly)
            if not setting.endswith("workers") or (min(n_files, args.threads) > 1 and not singly):
                entries.append(entry)
    return list(dict.fromkeys(entries))


def run(args: argparse.Namespace, scratch: Path) -> list[dict[str, Any]]:
    utterances = read_dataset(args.dataset)
    clips = workloads.clips(utterances, args.clip_seconds)
    if not clips:
        sys.exit(f"{args.dataset} holds no files of 30 s or less")
    warm_up = min(clips, key=lambda clip: clip.seconds).path
    loads = {"clips": (clips, args.clip_engines), "singles": (clips[::2], args.clip_engines)}
    if "short" in args.workload:
        loads["short"] = workloads.shortest(utterances, 12), args.clip_engines
    if args.recording:
        loads["long"] = [workloads.stored(args.recording)], args.long_engines
    elif "long" in args.workload:
        loads["long"] = workloads.chapters(utterances, scratch, args.long_files, args.long_seconds), args.long_engines
    results = []
    for model in args.model:
        for workload in args.workload:
            recordings, names = loads[workload]
            entries = enter(args, model, names or args.engines, len(recordings), workload in ("singles", "short"))
            if workload == args.workload[0]:
                # Conversion and compilation happen once, and not in a process whose memory is measured.
                race([entry for entry in entries if entry.engine == OURS][:1], [warm_up], warm_up, rounds=1)
            records = race(entries, [recording.path for recording in recordings], warm_up, args.rounds)
            audio, rows = (
                sum(recording.seconds for recording in recordings),
                standings(records, recordings, args.language),
            )
            mode = f"beam {args.beam_size}" + ", word timestamps" * args.word_timestamps
            print(f"\n### {model}, {workload}: {len(recordings)} files, {audio:.0f} s, {mode}, {args.threads} cores\n")
            print(table(rows, conventions(args.language)[0]), flush=True)
            if args.peak:
                limit = audio / limit_seconds(model, recordings, args.beam_size, args.peak * 1e9 * args.threads)
                print(f"- The limit for whisperjet's multiplications alone is {limit:.1f} RTFx", flush=True)
            results.append(
                {"model": model, "workload": workload, "files": len(recordings), "audio_seconds": audio, "rows": rows}
            )
            if args.json:
                args.json.write_text(json.dumps({"settings": vars(args), "races": results}, indent=2, default=str))
    return results


def arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    known = (*SETTINGS.items(), *BY_NAME.items())
    names = [*SETTINGS, *(f"{engine}:{setting}" for engine, settings in known for setting in settings)]
    engines: dict[str, Any] = {"nargs": "+", "choices": names, "metavar": "ENGINE[:SETTING]"}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("dataset", type=Path, help="a folder of *.trans.txt files and their recordings")
    add("-m", "--model", nargs="+", default=["base"], help="size names or Hugging Face ids")
    add("--workload", nargs="+", choices=WORKLOADS, default=["clips", "long"], help="which races to run")
    add("--language", default="en", help="a language code")
    add("--detect", action="store_true", help="don't tell the engines the language")
    add("--beam-size", type=_positive, default=1, help="1 is greedy")
    add("--word-timestamps", action="store_true", help="time every word too")
    add("--clip-seconds", type=_positive, default=180, help="seconds of clips in all")
    add("--long-seconds", type=_positive, default=240, help="seconds of each long recording, at most a chapter")
    add("--long-files", type=_positive, default=1, help="long recordings")
    add("--recording", type=Path, help="the long recording, with its words in a .txt file beside it")
    add("--peak", type=float, help="a core's most int8 multiply-adds a second, in billions, to give the limit")
    add("--rounds", type=_positive, default=3, help="the median is reported")
    add("--threads", type=_positive, default=len(cores()), help="cores for every engine")
    add("--engines", **engines, default=list(SETTINGS), help=f"any of {', '.join(names)}")
    add("--clip-engines", **engines, help="replaces --engines for clips")
    add("--long-engines", **engines, help="replaces --engines for long recordings")
    add("--cache", type=Path, default=peers.CACHE, help="where the peers' models are kept")
    add("--json", type=Path, help="write the results here too")
    return parser.parse_args(argv)


def cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else list(range(os.cpu_count() or 1))


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def main(argv: Sequence[str] | None = None) -> int:
    args = arguments(argv)
    if sys.platform == "linux":
        os.sched_setaffinity(0, cores()[: args.threads])  # The contestants inherit it.
    with tempfile.TemporaryDirectory() as scratch:
        try:
            results = run(args, Path(scratch))
        except WhisperjetError as error:
            sys.exit(str(error))
    return any(row["error"] for result in results for row in result["rows"] if row["engine"] == OURS)


if __name__ == "__main__":
    sys.exit(main())
