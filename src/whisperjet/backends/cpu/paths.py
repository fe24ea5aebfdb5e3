"""The instruction sets that kernels are generated for, and which of them this machine has."""

import os
from dataclasses import dataclass
from functools import cache
from typing import Literal

import llvmlite.binding as llvm

from whisperjet.errors import DeviceError


@dataclass(frozen=True)
class KernelPath:
    name: str
    features: tuple[str, ...]
    lanes: int
    """32-bit lanes in a vector register."""
    vectors: int
    """The most registers across a tile."""
    dot: Literal["vnni", "pairs", "sdot", "plain"]
    """How bytes are multiplied and summed.

    `pairs` sums a whole group in 16-bit lanes before widening, which halves the multiplies that x86 needs without
    VNNI. Wrapping sums are exact if the true sum fits, and the quantisers see to that by Cauchy-Schwarz: they hold
    each lane's activations and weights to norms whose product is under 2**15.
    """

    def tile_vectors(self, integer: bool, rows: int) -> int:
        """With 24 sums, scaling one group's doesn't overlap with multiplying the next, which costs VNNI an eighth."""
        return min(self.vectors, 2) if integer and self.dot == "vnni" and rows > 3 else self.vectors

    @property
    def constants(self) -> dict[str, float]:
        """What the quantisers must know. A norm of 0 is no limit."""
        if self.dot == "pairs":
            rounding = 0.5 * 32**0.5  # the most that rounding adds to the norm of a lane's 32 values
            return {"weight_offset": 64, "weight_max": 63, "weight_norm": 150 - rounding, "input_norm": 218 - rounding}
        return {"weight_offset": 128 if self.dot == "vnni" else 0, "weight_max": 127, "weight_norm": 0, "input_norm": 0}


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
PATHS = {
    path.name: path
    for path in (
        KernelPath("avx512-vnni", (*_AVX512, "avx512vnni"), 16, 4, "vnni"),
        KernelPath("avx512", _AVX512, 16, 4, "pairs"),
        KernelPath("avx-vnni", (*_AVX2, "avxvnni"), 8, 2, "vnni"),
        KernelPath("avx2", _AVX2, 8, 2, "pairs"),
        KernelPath("arm-dot", ("dotprod",), 4, 4, "sdot"),
        KernelPath("portable", (), 4, 2, "plain"),
    )
}
"""Fastest first."""


@cache
def available_paths() -> tuple[KernelPath, ...]:
    present = {name for name, enabled in llvm.get_host_cpu_features().items() if enabled}
    if llvm.get_process_triple().startswith("arm64-apple"):
        present.add("dotprod")  # every Apple silicon Mac has it, and LLVM doesn't list it there
    return tuple(path for path in PATHS.values() if present.issuperset(path.features))


def choose_path() -> KernelPath:
    """The fastest path, or the one that WHISPERJET_KERNELS names."""
    paths = {path.name: path for path in available_paths()}
    name = os.environ.get("WHISPERJET_KERNELS") or next(iter(paths))
    if name not in paths:
        raise DeviceError(f"WHISPERJET_KERNELS is {name!r}, but this CPU runs only {', '.join(paths)}")
    return paths[name]
