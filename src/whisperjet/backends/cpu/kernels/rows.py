"""Kernels that treat each row alone: linear layers, layer norm and gathering."""

import numpy as np

from whisperjet.backends.cpu.kernels.groups import ceil_div, emit, float_address, gelu, rough_gelu, share, table_group
from whisperjet.backends.cpu.kernels.simd import ints, kernel, load, prefetch, root, splat, tile, total, words
from whisperjet.backends.cpu.layout import BLOCK_BYTES, FLOAT_GROUP, GROUP, TILE_ROWS, Gather, Linear, Norm

BAND = 16 * TILE_ROWS
"""Rows that go through a panel while it is in the cache."""
LOOKAHEAD = 4096
"""How far ahead to prefetch weights that are read only once."""


@kernel
def linear_tasks(op: Linear, threads: int) -> int:
    """Bands of rows, each split by columns too: finely enough to even out, or once per thread when decoding."""
    bands = ceil_div(words(op.rows)[0], BAND)
    wanted = threads if bands == 1 else 16 * threads
    return bands * min(ceil_div(wanted, max(bands, 1)), op.n_panels)


@kernel
def linear(op: Linear, task: int, tasks: int, scratch: int) -> None:
    rows = words(op.rows)[0]
    bands = ceil_div(rows, BAND)
    n_tiles = ceil_div(rows, TILE_ROWS)
    first_tile, last_tile = share(n_tiles, task // (tasks // bands), bands)
    first_panel, last_panel = share(op.n_panels, task % (tasks // bands), tasks // bands)
    panel_bytes, tiles = op.groups * BLOCK_BYTES[op.kind], last_tile - first_tile
    for column in range(first_panel, last_panel):
        panel = op.panels + column * panel_bytes
        for t in range(tiles):
            row, end = share(rows, first_tile + t, n_tiles)  # even heights keep the prefetches' pace even
            height = end - row
            if op.out.floats:
                for line in range(4 * height):
                    prefetch(float_address(op.out, row + line // 4, column) + line % 4 * 64)
            ahead = panel + (LOOKAHEAD if tiles == 1 else panel_bytes + t * panel_bytes // tiles)
            tile(op.kind, height, op.x + row * op.x_stride, op.x_stride, panel, op.groups, scratch, ahead, 64 // tiles)
            _finish_tile(op, row, height, column, scratch)


@kernel
def _finish_tile(op: Linear, row: int, height: int, column: int, sums: int) -> None:
    for r in range(height):
        y = load(sums + r * FLOAT_GROUP) * load(op.scales + column * FLOAT_GROUP) + load(op.bias + column * FLOAT_GROUP)
        if op.gelu:
            y = gelu(y) if op.out.floats or op.out.remainder else rough_gelu(y)
        if op.accumulate:
            y += load(float_address(op.out, row + r, column))
        emit(op.out, row + r, column, y)


@kernel
def row_tasks(rows: int, threads: int) -> int:
    return min(ceil_div(words(rows)[0], 16), 4 * threads)


@kernel
def norm(op: Norm, task: int, tasks: int) -> None:
    first, last = share(words(op.rows)[0], task, tasks)
    inverse_width = np.float32(1 / (op.groups * GROUP))
    for row in range(first, last):
        x = op.x + row * op.groups * FLOAT_GROUP
        sums, squares = splat(0.0), splat(0.0)
        for g in range(op.groups):
            sums += load(x + g * FLOAT_GROUP)
        mean = total(sums) * inverse_width
        for g in range(op.groups):
            centred = load(x + g * FLOAT_GROUP) - mean
            squares += centred * centred
        gain = np.float32(1) / root(total(squares) * inverse_width + np.float32(1e-5))
        for g in range(op.groups):
            at = g * FLOAT_GROUP
            emit(op.out, row, g, (load(x + at) - mean) * gain * load(op.weight + at) + load(op.bias + at))


@kernel
def gather(op: Gather, task: int, tasks: int) -> None:
    first, last = share(words(op.rows)[0], task, tasks)
    for row in range(first, last):
        for g in range(op.table.groups):
            y = table_group(op.table, np.int64(ints(op.indices)[row]), g)
            if op.accumulate:
                y += load(float_address(op.out, row, g))
            emit(op.out, row, g, y)
