"""The threads that run programs."""

import ctypes
import math
import mmap
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from whisperjet.backends.cpu import layout
from whisperjet.backends.cpu.library import Library
from whisperjet.cores import allowed_cpus

HUGE_PAGE = 1 << 21


def allocate(shape: int | tuple[int, ...], dtype: Any = np.uint8, huge: bool = False) -> np.ndarray:
    """Aligned zeros that take up memory only once they are written. Huge pages suit what is streamed through."""
    count = math.prod(shape) if isinstance(shape, tuple) else shape
    size = count * np.dtype(dtype).itemsize
    memory = mmap.mmap(-1, size + (HUGE_PAGE if huge else 1), access=mmap.ACCESS_COPY)
    start = 0
    if huge and Path("/sys/kernel/mm/transparent_hugepage").exists():
        start = -np.frombuffer(memory, np.uint8).ctypes.data % HUGE_PAGE
        memory.madvise(mmap.MADV_HUGEPAGE, start, size)
    return np.frombuffer(memory, dtype, count, start).reshape(shape)


def assemble(instructions: Sequence[tuple[Any, ...]]) -> np.ndarray:
    table = np.zeros((len(instructions), layout.INSTRUCTION_WORDS), np.int64)
    for row, instruction in zip(table, instructions, strict=True):
        words = [layout.OPCODES.index(type(instruction)), *_flatten(instruction)]
        row[: len(words)] = words
    return table


def _flatten(fields: tuple[Any, ...]) -> Iterator[int]:
    for field in fields:
        yield from _flatten(field) if isinstance(field, tuple) else (field,)


class Pool:
    """Whichever thread calls `run` leads, one at a time. The others spin briefly between programs, then sleep."""

    def __init__(self, library: Library, threads: int) -> None:
        self._library = library
        self._scratch = allocate(threads * layout.SCRATCH_BYTES)
        self._control = allocate(layout.CONTROL_WORDS, np.int64)
        if sys.platform == "win32":
            nap = ctypes.windll.kernel32.Sleep
        else:
            nap = ctypes.CDLL(None).usleep
        self._control[layout.SLEEP] = ctypes.cast(nap, ctypes.c_void_p).value
        self._control[layout.THREADS], self._control[layout.SCRATCH] = threads, self._scratch.ctypes.data
        self._claims = allocate(layout.MOST_TASKS, np.int64)
        self._control[layout.CLAIMS] = self._claims.ctypes.data
        self._control[layout.ACTIVE] = self._threads = threads
        self._spare, self._lending = max(len(allowed_cpus()) - threads, 0), threading.Lock()
        self._address = self._control.ctypes.data
        self._wanted, self._closed = threading.Event(), False
        self._workers = [
            threading.Thread(target=self._help, args=(index,), name="whisperjet-kernels", daemon=True)
            for index in range(1, threads)
        ]
        for worker in self._workers:
            worker.start()

    def run(self, program: np.ndarray) -> None:
        self._control[layout.RUNNING] = 1
        self._wanted.set()
        try:
            self._library.run(self._address, 0, program.ctypes.data, len(program))
        finally:
            self._control[layout.RUNNING] = 0

    @contextmanager
    def lend(self) -> Iterator[None]:
        """Rests a worker while another thread computes. One that lost its core in mid-task would hold up them all."""
        self._change_spare(-1)
        try:
            yield
        finally:
            self._change_spare(1)

    def _change_spare(self, change: int) -> None:
        with self._lending:
            self._spare += change
            self._control[layout.ACTIVE] = max(self._threads + min(self._spare, 0), 1)
        if change > 0:
            self._wanted.set()

    def close(self) -> None:
        self._closed = True
        self._wanted.set()
        for worker in self._workers:
            worker.join()

    def _help(self, index: int) -> None:
        while not self._closed:
            self._wanted.wait()
            self._library.run(self._address, index, 0, 0)
            self._wanted.clear()
            if self._closed or self._control[layout.RUNNING]:
                self._wanted.set()
