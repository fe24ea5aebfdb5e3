"""Checks and times the GPU back end beside Transformers: `python benchmarks/gpu.py --tiny FOLDER`.

It runs offline on a bare PyTorch image. docs/gpu.md says how to make the folder, and what the figures mean.
"""

import argparse
import functools
import json
import re
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from whisperjet.audio.sample import SAMPLE_TEXT, sample_audio
from whisperjet.backends.torch import plain
from whisperjet.backends.torch.devices import open_device
from whisperjet.backends.torch.runner import TorchRunner
from whisperjet.backends.torch.weights import PRECISIONS
from whisperjet.checkpoint import OFFICIAL, Checkpoint, open_folder, random_checkpoint
from whisperjet.dims import N_AUDIO_CTX, SAMPLE_RATE, Dims
from whisperjet.engine.jobs import Features, Load, Script
from whisperjet.errors import WhisperjetError
from whisperjet.folding import Folding
from whisperjet.model import Model
from whisperjet.options import Options
from whisperjet.transcribe.fallback import Decoder
from whisperjet.transcribe.plan import Plan

WINDOW_TOKENS = 64
CLIP_SECONDS, CLIP_TOKENS = 10, 22
"""The same tokens per second as in a window."""
BASELINE_BATCH = 128
FOLDING = Folding(pinned=tuple(range(N_AUDIO_CTX - 48, N_AUDIO_CTX)), runs=96, cluster=8)
"""A cautious fold: a 10 s clip keeps 1,065 of its 1,500 positions."""


def check_text(folder: Path, precisions: list[str]) -> None:
    checkpoint = open_folder(folder)
    for precision in precisions:
        with Model(checkpoint, TorchRunner(checkpoint, device="cuda", precision=precision)) as model:
            text = model.transcribe(sample_audio(), language="en", vad=False).text
        if re.findall(r"\w+", text.lower()) != re.findall(r"\w+", SAMPLE_TEXT.lower()):
            sys.exit(f"{checkpoint.name} in {precision} misheard the sample: {text}")
    print(f"Real {checkpoint.name} weights transcribe the sample in {', '.join(precisions)}.")


@functools.cache
def random_weights(name: str, stored: str) -> Checkpoint:
    """Every layer gets its own copy of the same numbers, since drawing 1.5 billion takes longer than the benchmark."""
    checkpoint = random_checkpoint(OFFICIAL[name].dims, stored)
    read = functools.cache(checkpoint.read_matrix)
    settings = replace(checkpoint.settings, folding=FOLDING)
    return replace(checkpoint, settings=settings, read_matrix=lambda name: read(re.sub(r"\.\d+\.", ".0.", name)))


def random_model(name: str, precision: str) -> Model:
    checkpoint = random_weights(name, precision if precision.startswith("int") else "float16")
    return Model(checkpoint, TorchRunner(checkpoint, device="cuda", precision=precision))


def forced(model: Model, seconds: int, tokens: int) -> Callable[[], Script[None]]:
    """Makes jobs that go from samples in host memory to text, and must write exactly `tokens` tokens."""
    options = Options(
        language="en",
        max_tokens=tokens,
        suppress_tokens=[model.checkpoint.vocabulary.eot],
        timestamps=False,
        temperature=0,
        compression_ratio_threshold=None,
    )
    plan = Plan(model.checkpoint, options)
    samples = np.random.default_rng(0).standard_normal(seconds * SAMPLE_RATE, np.float32) / 10

    def script(load: list[Load]) -> Script[None]:
        yield load.pop()
        attempt = yield from Decoder(plan, "en", 0).first()
        assert len(attempt.tokens) == tokens

    def job() -> Script[None]:
        fold = plan.fold(len(samples))
        return script([Load(Features(model.engine.runner.prepare(samples, fold.frames), fold), 1, plan.longest())])

    return job


def windows_per_second(model: Model, count: int) -> float:
    """From an idle engine until the last window ends, with two threads preparing windows."""
    job, room = forced(model, 30, WINDOW_TOKENS), threading.Semaphore(model.engine.runner.capacity.windows + 32)

    def submit(_: int) -> object:
        room.acquire()
        future = model.engine.submit(job())
        future.add_done_callback(lambda _: room.release())
        return future

    start = time.perf_counter()
    with ThreadPoolExecutor(2) as pool:
        for future in pool.map(submit, range(count)):
            future.result()
    return count / (time.perf_counter() - start)


def clip_seconds(model: Model, tokens: int) -> float:
    job = forced(model, CLIP_SECONDS, tokens)
    return median_seconds(lambda: model.engine.submit(job()).result(), 11)


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def measure_ceilings(float8: bool) -> dict[str, float]:
    """Bytes a second in a large copy, and operations a second in a large product."""
    size = 8192
    x, block = torch.randn(size, size, device="cuda").half(), torch.randn(2**28, device="cuda")
    rates = {"bytes": (2 * block.nbytes, block.clone), "half": (2 * size**3, lambda: x @ x.T)}
    if float8:
        small, one = x.to(plain.FLOAT8), torch.ones((), device="cuda")
        product = functools.partial(torch._scaled_mm, small, small.T, one, one, None, None, torch.bfloat16, True)
        rates["float8"] = (2 * size**3, product)
    return {
        name: 10 * amount / median_seconds(lambda work=work: [work().shape for _ in range(10)], 5)
        for name, (amount, work) in rates.items()
    }


def limit(dims: Dims, precision: str, ceilings: dict[str, float]) -> float:
    """Windows a second if the encoder's products and reading the cross cache were all, and both ran at the ceilings."""
    blocks = dims.n_encoder_layers * 2 * N_AUDIO_CTX * 12 * dims.width**2
    attention = dims.n_encoder_layers * 4 * N_AUDIO_CTX**2 * dims.width
    cache = dims.n_decoder_layers * N_AUDIO_CTX * 2 * dims.width
    seconds = blocks / ceilings["float8" if PRECISIONS[precision].float8 else "half"]
    seconds += (attention + 2 * cache * dims.width) / ceilings["half"]
    return 1 / (seconds + WINDOW_TOKENS * cache / ceilings["bytes"])


def time_whisperjet(names: list[str], precisions: list[str], count: int) -> dict[tuple[str, str], float]:
    ceilings, rates = measure_ceilings("float8" in precisions), {}
    print("Ceilings:", ", ".join(f"{name} {rate / 1e12:.4g}e12/s" for name, rate in ceilings.items()))
    for name in names:
        for precision in precisions:
            with random_model(name, precision) as model:
                windows_per_second(model, count // 2)  # Warms up.
                rate = rates[name, precision] = windows_per_second(model, count)
                share = rate / limit(model.dims, precision, ceilings)
                clips = (f"{1e3 * clip_seconds(model, n):.1f} ms for {n} tokens" for n in (CLIP_TOKENS, WINDOW_TOKENS))
                print(f"{name} {precision}: {rate:.1f} windows/s, {share:.0%} of the limit;", end=" ")
                print(f"a {CLIP_SECONDS} s clip takes {', '.join(clips)}", flush=True)
    return rates


def time_transformers(names: list[str], rates: dict[tuple[str, str], float], timeout: float) -> None:
    cases = [f"{name}:{BASELINE_BATCH}:{WINDOW_TOKENS}" for name in names] + [f"{names[-1]}:1:{CLIP_TOKENS}"]
    command = [sys.executable, Path(__file__).with_name("gpu_transformers.py"), *cases]
    try:
        done = subprocess.run(command, capture_output=True, timeout=timeout)
        output, remark = done.stdout, done.returncode and "It failed: " + done.stderr.decode().strip()[-300:]
    except subprocess.TimeoutExpired as expired:
        output, remark = expired.stdout or b"", f"It was stopped after {timeout:.0f} s; raise --baseline-seconds."
    for result in map(json.loads, output.splitlines()):
        name, batch, _ = result["case"].split(":")
        label = f"Transformers {name} float16, {'static cache, compiled' if result['compiled'] else 'eager'}:"
        if batch == "1":
            print(label, f"a clip takes {1e3 * result['seconds']:.1f} ms for {CLIP_TOKENS} tokens")
        else:
            rate = int(batch) / result["seconds"]
            leads = (f"{ours / rate:.2f}x in {precision}" for (n, precision), ours in rates.items() if n == name)
            print(label, f"{rate:.1f} windows/s; whisperjet is {', '.join(leads)}")
    if remark:
        print("Transformers did not finish.", remark)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", type=Path, required=True, help="a converted Whisper tiny, to check the text with")
    parser.add_argument("--models", nargs="+", choices=OFFICIAL, default=["large-v3", "turbo"])
    parser.add_argument("--precisions", nargs="+", choices=[name for name in PRECISIONS if name != "float32"])
    parser.add_argument("--windows", type=int, default=1024, help="30 s windows in each timed run")
    parser.add_argument("--baseline-seconds", type=float, default=600, help="Transformers' time limit; 0 skips it")
    args = parser.parse_args()
    open_device("cuda", float8=False)
    precisions = args.precisions or ["float16", "float8"][: 1 + (torch.cuda.get_device_capability() >= (8, 9))]
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    check_text(args.tiny, precisions)
    print(f"Times are for RANDOM WEIGHTS and {WINDOW_TOKENS} forced tokens a window. They are not MLPerf results.")
    rates = time_whisperjet(args.models, precisions, args.windows)
    if args.baseline_seconds:
        time_transformers(args.models, rates, args.baseline_seconds)


if __name__ == "__main__":
    try:
        main()
    except WhisperjetError as error:
        sys.exit(str(error))
