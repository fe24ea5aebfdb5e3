"""Runs many damaged inputs in this one process, where a crash or a hang is plain to the test that started it.

    python mutations.py KIND SCRATCH

Each case prints its name, and then its outcome. Anything but a right result or a one-line error of ours is raised.
The last line is the peak resident size, in bytes.
"""

import faulthandler
import json
import random
import re
import resource
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

from audio.media import encode, encode_video

import whisperjet
from whisperjet.audio.decode import read_audio
from whisperjet.backends.cpu import library
from whisperjet.backends.cpu.paths import choose_path
from whisperjet.checkpoint import cache_directory, cached_folder

CLIPS = Path(__file__).parents[1] / "clips"
CASE_SECONDS = 60
ADDRESS_SPACE = 16 << 30
"""Thread stacks and untouched pools count too, so the test also caps the resident size."""
ODD_VALUES = (-1, 0, 1, 63, 1500, 51865, 10**9, 2**63, 0.5, 384.0, float("nan"), None, True, "x", [], {})
rng = random.Random(0)


def flip(data, start=0, stop=None, count=1):
    data = bytearray(data)
    for _ in range(count):
        data[rng.randrange(start, stop or len(data))] ^= 1 << rng.randrange(8)
    return bytes(data)


def cut(data):
    return data[: rng.randrange(len(data))]


def report(name, case):
    print(name, end="\t", flush=True)
    faulthandler.dump_traceback_later(CASE_SECONDS, exit=True)
    try:
        outcome = case()
    except whisperjet.WhisperjetError as error:
        assert str(error) and "\n" not in str(error), error
        outcome = "error"
    print(outcome, flush=True)


def hear(model, audio, **options):
    result = model.transcribe(audio, word_timestamps=True, **options)
    times = [time for segment in result.segments for time in (segment.start, segment.end)]
    assert times == sorted(times) and all(0 <= time <= result.duration + 0.02 for time in times), result
    return result


def recordings(scratch):
    samples = read_audio(CLIPS / "morning.flac")
    files = {path.name: path.read_bytes() for path in sorted(CLIPS.iterdir()) if path.suffix != ".jsonl"}
    files |= {"made.wav": encode(samples), "made.webm": encode(samples, "webm")}
    files["made.mp4"] = encode_video(2, [samples], "mp4", "aac")
    damages = {
        "cut": cut,
        "head": lambda data: flip(data, 0, 64),
        "start": lambda data: flip(data, 0, 1024, 4),
        "end": lambda data: flip(data, len(data) - 1024, None, 4),
        "anywhere": lambda data: flip(data, count=20),
    }
    model = whisperjet.load("tiny", device="cpu")

    def judge(data, expected):
        result = hear(model, data, language="en", temperature=0)
        return "reported" if result.damage else "same" if result.text == expected else "different"

    for name, data in files.items():
        expected = hear(model, data, language="en", temperature=0).text
        for kind, damage in [*damages.items()] * 6:
            report(f"{name} {kind}", lambda: judge(damage(data), expected))  # noqa: B023


@contextmanager
def changed(path, data, at=None):
    """With other contents for a while, or with other bytes `at` one place."""
    with path.open("r+b", buffering=0) as file:
        file.seek(at or 0)
        before = file.read(-1 if at is None else len(data))
        for content in (data, before):
            file.seek(at or 0)
            file.write(content)
            if at is None:
                file.truncate()
            if content is data:
                yield


def folder_damages(folder, rounds):
    """(name, context) for each file cut short or with one bit flipped."""
    weights = folder / "weights.safetensors"
    stored = weights.read_bytes()
    body = 8 + int.from_bytes(stored[:8], "little")
    for _ in range(rounds):
        for path in (folder / name for name in ("whisperjet.json", "vocabulary.json", "merges.txt")):
            yield f"{path.name} flip", changed(path, flip(path.read_bytes()))
            yield f"{path.name} cut", changed(path, cut(path.read_bytes()))
        for part, at in (("header", rng.randrange(body)), ("body", rng.randrange(body, len(stored)))):
            yield f"{part} flip", changed(weights, flip(stored[at : at + 1]), at)
    for _ in range(3):
        yield "weights cut", changed(weights, cut(stored))


def numbers(node):
    """(parent, key) for each value of a JSON document, but for the middles of long lists."""
    for key in node if isinstance(node, dict) else sorted({0, len(node) - 1}) if node else ():
        yield node, key
        if isinstance(node[key], dict | list):
            yield from numbers(node[key])


def odd_values(folder):
    for name, repeats in (("whisperjet.json", 3), ("vocabulary.json", 2)):
        document = json.loads((folder / name).read_bytes())
        places = [(parent, key) for parent, key in numbers(document) if not 2 <= len(str(key).strip("<|>")) <= 3]
        for parent, key in places * repeats:
            usual, parent[key] = parent[key], rng.choice(ODD_VALUES)
            yield f"{name} {key}={parent[key]}", changed(folder / name, json.dumps(document).encode())
            parent[key] = usual


def odd_weights(folder):
    """NaN, or the largest float32, in the middle of a tensor."""
    with (folder / "weights.safetensors").open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    for name in ["encoder.conv1.weight", "decoder.positions.weight", *rng.sample(sorted(header), 14)]:
        at = 8 + size + header[name]["data_offsets"][0]
        for value in (b"\xff\xff\xff\x7f", b"\xff\xff\x7f\x7f"):
            yield f"{name} {value.hex()}", changed(folder / "weights.safetensors", value, at)


def run_folder(folder, *damages):
    def listen():
        with whisperjet.load(folder, device="cpu") as model:
            return hear(model, CLIPS / "morning.flac", prompt="Hello.", temperature=0, max_tokens=12).text

    expected = listen()
    for each in damages:
        for name, damage in each:
            with damage:
                report(name, lambda: "same" if listen() == expected else "different")


def copy_of_tiny(scratch):
    return shutil.copytree(cached_folder("tiny", "int8", None), scratch / "model")


def folders(scratch):
    run_folder(folder := copy_of_tiny(scratch), folder_damages(folder, 20))


def unchecked_folders(scratch):
    """With no checksums to catch it, damage reaches the validation and the kernels."""
    manifest = json.loads(((folder := copy_of_tiny(scratch)) / "whisperjet.json").read_text())
    manifest.pop("checksums", None)
    (folder / "whisperjet.json").write_text(json.dumps(manifest))
    run_folder(folder, folder_damages(folder, 3), odd_values(folder), odd_weights(folder))


def kernels(scratch):
    """Compiling takes many seconds, so its output is replayed."""
    path, compiled = choose_path(), []
    good = (cache_directory() / "kernels" / (name := f"{path.name}-{library._fingerprint()}.bin")).read_bytes()
    library._compile = lambda *_: compiled.append(None) or good[32:]

    def load(data):
        compiled.clear()
        (scratch / name).write_bytes(data)
        library.load_library(path, scratch)
        return "healed" if compiled and (scratch / name).read_bytes() == good else "different"

    for damage in [cut, flip, lambda data: flip(data, 0, 32)] * 20:
        report("kernels", lambda: load(damage(good)))  # noqa: B023


if __name__ == "__main__":
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE, ADDRESS_SPACE))
    globals()[sys.argv[1]](Path(sys.argv[2]))
    print(1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]))
