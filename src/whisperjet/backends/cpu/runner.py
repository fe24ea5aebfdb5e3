"""The CPU's `Runner`."""

import platform
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from whisperjet.audio.mel import log_mel
from whisperjet.backends.cpu.caches import HeadPool, PagePool, head_bytes, page_bytes
from whisperjet.backends.cpu.layout import FLOAT16, FLOAT32, GROUP, INT8, PAGE_SIZE, TILE_ROWS
from whisperjet.backends.cpu.library import load_library
from whisperjet.backends.cpu.paths import choose_path
from whisperjet.backends.cpu.pool import Pool
from whisperjet.backends.cpu.stages import Decoder, Encoder, Projector
from whisperjet.backends.cpu.weights import Packer
from whisperjet.checkpoint import Checkpoint
from whisperjet.cores import usable_cores
from whisperjet.dims import N_AUDIO_CTX, Dims
from whisperjet.engine.runner import Capacity, Encoding, Extent, Observer, Scores, Step
from whisperjet.errors import OptionError
from whisperjet.folding import Fold
from whisperjet.options import MAX_BEAMS
from whisperjet.progress import SILENT, Progress

WINDOW_BLOCKS = -(-N_AUDIO_CTX // GROUP)
MOST_WINDOWS = 256
DEFAULT_WINDOWS = 8
"""Full windows in the default budget. By then a step reads far more of the cross cache than of the weights."""


class CpuRunner:
    def __init__(
        self,
        checkpoint: Checkpoint,
        kernel_cache: Path,
        threads: int | None = None,
        memory: int | None = None,
        progress: Progress = SILENT,
    ) -> None:
        path, threads, dims = choose_path(), threads or usable_cores(), checkpoint.dims
        self._kind, page_kind = (INT8, FLOAT16) if checkpoint.precision in ("int8", "int4") else (FLOAT32, FLOAT32)
        capacity = _capacity(dims, self._kind, page_kind, threads, memory)
        self.description = f"{_cpu_name()}, {path.name} kernels, {threads} thread{'s' * (threads > 1)}"
        self._cross = HeadPool(dims.n_decoder_layers, dims.n_head, self._kind, capacity.positions)
        self._pages = PagePool(dims, page_kind, capacity.pages)
        self._pool = Pool(load_library(path, kernel_cache, progress), threads)
        self.capacity = replace(capacity, lend=self._pool.lend)
        self._parts = (checkpoint, self._pool, Packer(self._pool))
        self._n_mels = dims.n_mels

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(*self._parts, self._kind)

    @cached_property
    def _projector(self) -> Projector:
        return Projector(*self._parts, self._cross)

    @cached_property
    def _decoder(self) -> Decoder:
        return Decoder(*self._parts, self._cross, self._pages, self.capacity)

    def warm(self) -> None:
        _ = self._encoder, self._projector, self._decoder

    def prepare(self, samples: np.ndarray, frames: int) -> np.ndarray:
        return log_mel(samples, self._n_mels, frames)

    def encode(self, windows: Sequence[Encoding]) -> Iterator[str | None]:
        for mel, fold, extent in windows:
            states = self._encoder.load(mel, fold)
            for _ in self._encoder.slices():
                yield None
            self.project(states, fold.bias, extent)
            yield "cross"

    def states(self, features: np.ndarray, fold: Fold, observe: Observer | None = None) -> np.ndarray:
        states = self._encoder.load(features, fold)
        self._encoder.run(observe)
        return states.copy()

    def project(self, states: np.ndarray, bias: np.ndarray, extent: Extent, observe: Observer | None = None) -> None:
        self._projector.load(states, bias, extent)
        self._projector.run(observe)

    def save(self, extent: Extent) -> list[np.ndarray]:
        return [view.copy() for view in self._cross.views(extent)]

    def restore(self, saved: list[np.ndarray], extent: Extent) -> None:
        for view, array in zip(self._cross.views(extent), saved, strict=True):
            view[:] = array

    def step(self, step: Step, observe: Observer | None = None) -> Scores:
        return self._decoder.step(step, observe)

    def close(self) -> None:
        self._pool.close()


def _capacity(dims: Dims, kind: int, page_kind: int, threads: int, memory: int | None) -> Capacity:
    """Windows reserve pages for their worst case and touch few of them, so by default pages are plentiful."""
    block, page = dims.n_decoder_layers * dims.n_head * head_bytes(kind), page_bytes(dims, page_kind)
    sequence = -(-dims.n_text_ctx // PAGE_SIZE) + 1
    blocks, pages = (DEFAULT_WINDOWS + 1) * WINDOW_BLOCKS, 3 * MAX_BEAMS * sequence
    tiles = max(threads, 2) * (2 if dims.width > 512 else 1)  # Large weights are best shared among more windows.
    batch, spare = (TILE_ROWS * tiles, N_AUDIO_CTX) if memory is None else (None, 0)
    if memory is not None:
        least = WINDOW_BLOCKS * block + sequence * page
        if memory < least:
            raise OptionError(f"memory must be at least {-(-least // 10**6)} MB, which one window of this model needs")
        blocks = min(WINDOW_BLOCKS + (memory - least) // 2 // block, MOST_WINDOWS * WINDOW_BLOCKS)
        pages = min((memory - blocks * block) // page, MOST_WINDOWS * sequence)
    rows = max(512, dims.n_text_ctx)
    return Capacity(blocks * GROUP, pages, PAGE_SIZE, rows, MOST_WINDOWS, 1, batch=batch, spare=spare)


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor() or platform.machine()
