"""Attention over a whole window, for the encoder and for cross-attention.

Both of its products are tiles. Keys are the weights of the first, and values of the second, so storing a head is
packing two small matrices, and the cross cache is those matrices.
"""

import numpy as np

from whisperjet.backends.cpu.kernels.groups import (
    LOG2_E,
    TINY,
    ceil_div,
    emit,
    exp2,
    lane_norm,
    pack,
    rough_exp2,
    share,
)
from whisperjet.backends.cpu.kernels.rows import LOOKAHEAD
from whisperjet.backends.cpu.kernels.simd import (
    ROUNDER,
    Group,
    Scalar,
    absolute,
    floats,
    input_norm,
    ints,
    kernel,
    largest,
    load,
    maximum,
    roots,
    splat,
    store,
    store_bytes,
    store_interleaved,
    tile,
    total,
    weight_max,
    weight_norm,
    weight_offset,
    words,
)
from whisperjet.backends.cpu.kernels.weights import round_weights, store_column, weight_scale
from whisperjet.backends.cpu.layout import (
    BLOCK_BYTES,
    FLOAT_GROUP,
    GROUP,
    HEAD_HEADER,
    INT8,
    MASKED,
    PACKED_GROUP,
    TILE_BYTES,
    TILE_ROWS,
    Attend,
    Heads,
    StoreHeads,
)

QUERY_SCALE = LOG2_E / GROUP**0.5
"""Scores are kept in bits, for `exp2`."""
VALUE_SCALES, VALUE_CENTRES, KEY_BALANCE = range(0, HEAD_HEADER, FLOAT_GROUP)
MAX_BLOCKS = 24
LOG2_127 = np.log2(np.float32(127))


@kernel
def _locate(heads: Heads, window: int, head: int) -> tuple[int, int, int, int, int]:
    """A head's number of blocks, and the addresses of its header, key scales, keys and values."""
    span = ints(heads.spans + 16 * window)
    blocks = ceil_div(span[3], GROUP)
    matrix = blocks * BLOCK_BYTES[heads.kind]
    size = HEAD_HEADER + blocks * FLOAT_GROUP + 2 * matrix
    header = heads.pool + span[2] // GROUP * heads.block_stride + (heads.first + head) * size
    keys = header + HEAD_HEADER + blocks * FLOAT_GROUP
    return blocks, header, header + HEAD_HEADER, keys, keys + matrix


@kernel
def _row(rows: int, index: int, length: int, centre: Group) -> Group:
    return load(rows + index * FLOAT_GROUP) - centre if index < length else splat(0.0)


@kernel
def _store_keys(kind: int, rows: int, length: int, header: int, scales: int, keys: int, scratch: int) -> None:
    """A softmax ignores what all keys share, so that is taken out. Queries take on half of each channel's spread."""
    centre, balance = splat(0.0), splat(1.0)
    if kind == INT8:
        squares = splat(0.0)
        for i in range(length):
            key = load(rows + i * FLOAT_GROUP)
            centre, squares = centre + key, squares + key * key
        centre = centre / length
        balance = roots(roots(maximum(squares / length - centre * centre, splat(1e-4))))
    store(header + KEY_BALANCE, balance * QUERY_SCALE)
    inverse = 1.0 / balance
    for i in range(ceil_div(length, GROUP) * GROUP):
        key = _row(rows, i, length, centre) * inverse
        scale = weight_scale(largest(absolute(key)), lane_norm(key)) if kind == INT8 else np.float32(1)
        floats(scales)[i] = scale
        store_column(kind, keys + i // GROUP * BLOCK_BYTES[kind], i % GROUP, key * (np.float32(1) / scale), scratch)


@kernel
def _value_range(rows: int, length: int) -> tuple[Group, Group]:
    """Each channel's centre and quantisation step."""
    high, low = splat(MASKED), splat(MASKED)
    for i in range(length):
        value = load(rows + i * FLOAT_GROUP)
        high, low = maximum(high, value), maximum(low, 0.0 - value)
    centre, scales = (high - low) * 0.5, maximum((high + low) * (0.5 / weight_max()), splat(TINY))
    if weight_norm():
        for lane in range(2 * ceil_div(length, GROUP)):
            squares = splat(0.0)
            for i in range(GROUP // 2):
                value = _row(rows, lane // 2 * GROUP + lane % 2 * 2 + i // 2 * 4 + i % 2, length, centre)
                squares += value * value
            scales = maximum(scales, roots(squares) / weight_norm())
    return centre, scales


@kernel
def _store_values(kind: int, rows: int, length: int, header: int, values: int) -> None:
    padded = ceil_div(length, GROUP) * GROUP
    centre, scales = _value_range(rows, length) if kind == INT8 else (splat(0.0), splat(1.0))
    store(header + VALUE_CENTRES, centre)
    store(header + VALUE_SCALES, scales)
    if kind != INT8:
        for i in range(padded):
            store(values + i * FLOAT_GROUP, _row(rows, i, length, centre))
        return
    inverse = 1.0 / scales
    for i in range(0, padded, 4):
        store_interleaved(
            values + i * GROUP,
            round_weights(_row(rows, i, length, centre) * inverse),
            round_weights(_row(rows, i + 1, length, centre) * inverse),
            round_weights(_row(rows, i + 2, length, centre) * inverse),
            round_weights(_row(rows, i + 3, length, centre) * inverse),
        )


@kernel
def store_heads(op: StoreHeads, task: int, scratch: int) -> None:
    """Two tasks a head."""
    head, length = task // 2, np.int64(ints(op.heads.spans)[3])
    _, header, scales, keys, values = _locate(op.heads, 0, head)
    if task % 2:
        _store_values(op.heads.kind, op.values + head * op.head_stride, length, header, values)
    else:
        _store_keys(op.heads.kind, op.keys + head * op.head_stride, length, header, scales, keys, scratch)


@kernel
def attend_tasks(op: Attend, threads: int) -> int:
    """One for each head of each window. A lone window's many queries are split further."""
    windows = words(op.rows)[0]
    parts = min(ceil_div(ints(op.heads.spans)[1], 16 * TILE_ROWS), 2 * threads) if windows == 1 else 1
    return windows * op.heads.n_head * parts


@kernel
def _put(kind: int, at: int, x: Group, peak: float) -> float:
    if kind == INT8:
        return pack(at, x, peak)
    store(at, x)
    return total(x)


@kernel
def _finish_scores(scores: int, blocks: int, key_scales: int, bias: int, peaks: int) -> None:
    """Scales and biases one row of scores in place, and notes each block's largest in `peaks`."""
    store(peaks, splat(MASKED))
    for block in range(blocks):
        at, along = scores + block * TILE_BYTES, block * FLOAT_GROUP
        score = load(at) * load(key_scales + along) + load(bias + along)
        store(at, score)
        floats(peaks)[block] = largest(score)


@kernel
def _weights(kind: int, scores: int, blocks: int, peaks: int, out: int, out_step: int) -> Scalar:
    """Writes one row's softmax, not yet normalised, and returns its sum."""
    peak, mass = largest(load(peaks)), np.float32(0)
    for block in range(blocks):
        weights = exp2(load(scores + block * TILE_BYTES) - peak)
        mass += _put(kind, out + block * out_step, weights, largest(weights))
    return mass


@kernel
def _quick_weights(scores: int, blocks: int, peaks: int, out: int) -> float:
    """The same where sums can't overflow, with no sum or division across a group.

    The values' offset is not cancelled here: it comes through the weighted mean unchanged.
    """
    scales, mass = peaks + FLOAT_GROUP, splat(0.0)
    store(scales, exp2(load(peaks) - largest(load(peaks))))
    for block in range(blocks):
        at, scale = out + block * PACKED_GROUP, floats(scales)[block]
        rounded = rough_exp2(load(scores + block * TILE_BYTES), floats(peaks)[block] - LOG2_127) + ROUNDER
        store_bytes(at, rounded)
        floats(at + GROUP)[0], ints(at + GROUP)[1] = scale, 0
        mass += (rounded - ROUNDER) * scale
    return total(mass)


@kernel
def _report(op: Attend, window: int, head: int, query: int, scores: int, blocks: int) -> None:
    """Copies one row of an alignment head's scores out, as [slot][query][whole blocks]."""
    if op.slots and words(op.alignments)[window] and ints(op.slots)[head] >= 0:
        row = ints(op.slots)[head] * ints(op.heads.spans + 16 * window)[1] + query
        for block in range(blocks):
            at = words(op.alignments)[window] + (row * blocks + block) * FLOAT_GROUP
            store(at, load(scores + block * TILE_BYTES) * (1 / LOG2_E))


@kernel
def attend(op: Attend, task: int, tasks: int, scratch: int) -> None:
    kind, parts = op.heads.kind, tasks // (words(op.rows)[0] * op.heads.n_head)
    window, head = divmod(task // parts, op.heads.n_head)
    span = ints(op.heads.spans + 16 * window)
    blocks, header, key_scales, keys, values = _locate(op.heads, window, head)
    step, block_bytes = PACKED_GROUP if kind == INT8 else FLOAT_GROUP, BLOCK_BYTES[kind]
    queries, sums, masses, scores = scratch, scratch + TILE_BYTES, scratch + 2 * TILE_BYTES, scratch + 3 * TILE_BYTES
    peaks, weights = scores + MAX_BLOCKS * TILE_BYTES, scores + (MAX_BLOCKS + 2) * TILE_BYTES
    quick, bias = kind == INT8 and not input_norm(), op.bias + 4 * span[2]
    offset = weight_offset() if quick else np.float32(0)
    first, last = share(ceil_div(span[1], TILE_ROWS), task % parts, parts)
    for t in range(first, last):
        row, height = span[0] + t * TILE_ROWS, min(TILE_ROWS, span[1] - t * TILE_ROWS)
        pace = 64 if t == first else 0
        for r in range(height):
            query = load(op.query + head * op.head_stride + (row + r) * FLOAT_GROUP) * load(header + KEY_BALANCE)
            _put(kind, queries + r * step, query, largest(absolute(query)))
        for block in range(blocks):
            at = keys + block * block_bytes
            tile(kind, height, queries, step, at, 1, scores + block * TILE_BYTES, at + LOOKAHEAD, pace)
        for r in range(height):
            _finish_scores(scores + r * FLOAT_GROUP, blocks, key_scales, bias, peaks + r * 2 * FLOAT_GROUP)
        for r in range(height):
            own, out = scores + r * FLOAT_GROUP, weights + r * blocks * step
            if quick:
                floats(masses)[r] = _quick_weights(own, blocks, peaks + r * 2 * FLOAT_GROUP, out)
            else:
                floats(masses)[r] = _weights(kind, own, blocks, peaks + r * 2 * FLOAT_GROUP, out, step)
            _report(op, window, head, t * TILE_ROWS + r, own, blocks)
        tile(kind, height, weights, blocks * step, values, blocks, sums, values + LOOKAHEAD, pace)
        for r in range(height):
            mean = load(sums + r * FLOAT_GROUP) * (np.float32(1) / floats(masses)[r]) - offset
            emit(op.out, row + r, head, mean * load(header + VALUE_SCALES) + load(header + VALUE_CENTRES))
