"""How kernels and the Python that drives them lay out memory.

Everything comes in groups of 64 values, which is also the size of an attention head.

Activations are float32, or *packed*: each group is 64 signed bytes, a float32 scale, and the value that its integer
sums start from, which cancels the offset of unsigned weights. Each group is quantised alone, so a row's result
never depends on its batch, and any kernel can pack its output as it goes.

Weights come in *blocks* of 64 inputs by 64 outputs. A *panel* is all the blocks of 64 outputs. A float block is
[input][output]. An int8 block is [input // 4][output][input % 4]. An int4 block keeps two such steps in the low and
high nibbles, and ends with a float32 scale for each output.

A program is a table of instructions, each an opcode and one of the tuples below. Fields are integers: addresses,
sizes in bytes, or counts. `rows` is the address of a count, so that one program serves any batch.
"""

from typing import NamedTuple

GROUP = 64
FLOAT_GROUP = 4 * GROUP
PACKED_GROUP = GROUP + 8
TILE_ROWS = 6
TILE_BYTES = TILE_ROWS * FLOAT_GROUP

FLOAT32, FLOAT16, INT8, INT4 = range(4)
KINDS = {"float32": FLOAT32, "float16": FLOAT16, "int8": INT8, "int4": INT4}
BLOCK_BYTES = (4 * GROUP * GROUP, 2 * GROUP * GROUP, GROUP * GROUP, GROUP * GROUP // 2 + FLOAT_GROUP)

HEAD_HEADER = 3 * FLOAT_GROUP
"""One head's keys and values start with three vectors: the values' scales and centres, and the keys' balance.
Then come the keys' scales, a block of keys for each 64 positions, and a panel of values."""

PAGE_SIZE = 16
"""Tokens in a page, which is [layer][head][key or value][token][64]."""

MASKED = -1e30
SCRATCH_BYTES = 1 << 17
INSTRUCTION_WORDS = 24

# The words of a thread pool's control block, a cache line apart.
CONTROL_WORDS = 8 * 16
TICKET, DONE, CURRENT, THREADS, SLEEP, SCRATCH, ACTIVE, RUNNING = range(0, CONTROL_WORDS, 16)
TURN, CLAIMS = CURRENT + 1, SCRATCH + 1
"""The number of instructions so far, and the address of a word for each task: the last turn in which it was claimed."""
MOST_TASKS = 1 << 20


class Output(NamedTuple):
    """Where a result goes: as floats, packed, or both. An address of 0 is not written."""

    floats: int = 0
    row_stride: int = 0
    group_stride: int = 0
    packed: int = 0
    packed_stride: int = 0
    remainder: int = 0
    """What packing rounded away, itself packed, in rows of the same stride."""


class Table(NamedTuple):
    """A matrix as the checkpoint stores it, row by row."""

    kind: int
    values: int
    scales: int
    groups: int


class Pack(NamedTuple):
    rows: int
    table: Table
    kind: int
    panels: int
    scales: int


class Linear(NamedTuple):
    rows: int
    x: int
    x_stride: int
    groups: int
    kind: int
    panels: int
    n_panels: int
    scales: int
    bias: int
    gelu: int
    accumulate: int
    out: Output = Output()


class Norm(NamedTuple):
    rows: int
    x: int
    groups: int
    weight: int
    bias: int
    out: Output = Output()


class Gather(NamedTuple):
    rows: int
    indices: int
    table: Table
    accumulate: int
    out: Output = Output()


class Heads(NamedTuple):
    """One layer of keys and values, for the windows that `spans` lists as `Step.spans` does."""

    spans: int
    pool: int
    block_stride: int
    """Pool bytes per 64 positions."""
    first: int
    """Heads of earlier layers, which come before these in a window's extent."""
    n_head: int
    kind: int


class StoreHeads(NamedTuple):
    rows: int
    """Windows: always 1."""
    heads: Heads
    keys: int
    values: int
    head_stride: int


class Attend(NamedTuple):
    rows: int
    """Windows."""
    heads: Heads
    query: int
    head_stride: int
    bias: int
    slots: int
    """int32 per head: its place among the alignment heads, or -1. 0 if this layer has none."""
    alignments: int
    """int64 per window: where its alignment scores go, or 0."""
    out: Output = Output()


class Pages(NamedTuple):
    """One layer of the self-attention cache, and the tokens that use it."""

    positions: int
    block_table: int
    table_width: int
    pool: int
    page_stride: int
    n_head: int
    kind: int
    qkv: int
    head_stride: int


class StoreSelf(NamedTuple):
    rows: int
    pages: Pages


class AttendSelf(NamedTuple):
    rows: int
    pages: Pages
    out: Output = Output()


class Select(NamedTuple):
    rows: int
    logits: int
    n_vocab: int
    timestamp_begin: int
    hidden: int
    exact: Table
    """The output matrix to rescore the leaders with. Its `values` are 0 if the logits are exact already."""
    rules: int
    masks: int
    """int32: each mask's first index in this same array, the last one's end, then their tokens."""
    k: int
    """The address of a count."""
    tokens: int
    best: int
    masses: int
    targets: int


OPCODES = (Pack, Linear, Norm, Gather, StoreHeads, Attend, StoreSelf, AttendSelf, Select)
