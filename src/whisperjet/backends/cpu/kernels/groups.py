"""Arithmetic on one group, and its ways in and out of memory."""

import numpy as np

from whisperjet.backends.cpu.kernels.simd import (
    FIXED,
    ROUNDER,
    Group,
    absolute,
    fixed_as_float,
    floats,
    input_norm,
    ints,
    kernel,
    lane_total,
    largest,
    load,
    load_bytes,
    load_halves,
    load_nibbles,
    mantissa,
    maximum,
    root,
    scale_by_power,
    splat,
    store,
    store_bytes,
    total,
    weight_offset,
)
from whisperjet.backends.cpu.layout import FLOAT16, FLOAT32, FLOAT_GROUP, GROUP, INT8, PACKED_GROUP, Output, Table

LOG2_E = 1.4426950408889634
TINY = np.float32(1e-30)


@kernel
def share(count: int, task: int, tasks: int) -> tuple[int, int]:
    """A task's part of `count` items."""
    return count * task // tasks, count * (task + 1) // tasks


@kernel
def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


@kernel
def rough_exp2(x: Group, shift: float) -> Group:
    """2**(x - shift) to 0.35%, which is enough to round to seven bits.

    Its exponent is read as a float's bits, which is exact at whole numbers and straight between; a parabola bends that.
    """
    straight = fixed_as_float(maximum(splat(FIXED + 1.0), x + (np.float32(FIXED + 127) - shift)))
    m = mantissa(straight)
    return straight * ((0.23370716 * m - 0.69423718) * m + 1.45708904)


@kernel
def exp2(x: Group) -> Group:
    """2**x to float32's precision, for x up to 0. It stops at -60, so that nothing later is denormal."""
    x = maximum(splat(-60.0), x)
    rounded = x + ROUNDER
    f = x - (rounded - ROUNDER)
    series = (((1.3276472e-3 * f + 9.6755413e-3) * f + 5.5507133e-2) * f + 2.4022120e-1) * f + 6.9314697e-1
    return scale_by_power(series * f + 1.0000001, rounded)


@kernel
def gelu(x: Group) -> Group:
    """Exact GELU, with erfc to 1.5e-7 by formula 7.1.26 of Abramowitz and Stegun."""
    size = absolute(x)
    t = 1.0 / (1.0 + 0.2316419 * size)
    series = ((((0.5307027145 * t - 0.7265760135) * t + 0.7107068705) * t - 0.142248368) * t + 0.127414796) * t
    return maximum(x, splat(0.0)) - size * series * exp2(x * (x * (-0.5 * LOG2_E)))


@kernel
def rough_gelu(x: Group) -> Group:
    """GELU to 0.00013, for a result that is rounded to eight bits. The polynomial fits its distance from ReLU."""
    u = maximum(splat(0.0), 4.0 - absolute(x))
    high = ((4.8119802e-05 * u - 0.0001096002) * u - 0.0033113841) * u + 0.019768122
    return (
        maximum(x, splat(0.0))
        - ((((high * u - 0.041693015) * u + 0.046271353) * u - 0.021472349) * u + 0.0046444056) * u
    )


@kernel
def lane_norm(x: Group) -> float:
    squares = x * x
    return root(max(lane_total(squares, 0), lane_total(squares, 1)))


@kernel
def pack(at: int, x: Group, peak: float) -> float:
    """Quantises a group whose largest size is `peak`, and returns the sum of the values that it now stands for."""
    scale = max(peak * np.float32(1 / 127), TINY)
    if input_norm():
        scale = max(scale, lane_norm(x) / input_norm())
    rounded = x * (np.float32(1) / scale) + ROUNDER
    store_bytes(at, rounded)
    floats(at + GROUP)[0] = scale
    steps = rounded - ROUNDER
    if input_norm():
        low, high = np.int32(-weight_offset() * lane_total(steps, 0)), np.int32(-weight_offset() * lane_total(steps, 1))
        ints(at + GROUP)[1] = (low & 0xFFFF) | (high << 16)
    else:
        ints(at + GROUP)[1] = np.int32(-weight_offset() * total(steps))
    return scale * total(steps)


@kernel
def float_address(out: Output, row: int, index: int) -> int:
    return out.floats + row * out.row_stride + index * out.group_stride


@kernel
def emit(out: Output, row: int, index: int, x: Group) -> None:
    if out.floats:
        store(float_address(out, row, index), x)
    if out.packed:
        at = row * out.packed_stride + index * PACKED_GROUP
        pack(out.packed + at, x, largest(absolute(x)))
        if out.remainder:
            rest = x - load_bytes(out.packed + at) * floats(out.packed + at + GROUP)[0]
            pack(out.remainder + at, rest, largest(absolute(rest)))


@kernel
def table_group(table: Table, row: int, index: int) -> Group:
    place = row * table.groups + index
    if table.kind == FLOAT32:
        return load(table.values + place * FLOAT_GROUP)
    if table.kind == FLOAT16:
        return load_halves(table.values + place * 2 * GROUP)
    if table.kind == INT8:
        return load_bytes(table.values + place * GROUP) * floats(table.scales)[row]
    return (load_nibbles(table.values + place * GROUP // 2) - 8.0) * floats(table.scales)[place]
